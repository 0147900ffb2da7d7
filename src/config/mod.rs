//! Config entries: the [`Config`] trait, the rules between entries, and the stored implementation.

pub(crate) mod chain;
mod rulebook;
mod rules;
mod stored;

pub(crate) use self::{
    rulebook::{Lookup, Rulebook},
    stored::{ConfigTable, StoredConfig},
};
use crate::{
    base::{BoxFuture, error::Result, ready, watch::Watch},
    model::{ConfigEntry, ConfigKey, ConfigKind, Partition},
};

/// Where config entries come from. The built-in intentions and exports are read from here too.
pub trait Config: Send + Sync + 'static {
    /// Every entry of `kind` in `partition`.
    fn entries(
        &self,
        kind: ConfigKind,
        partition: Partition,
    ) -> BoxFuture<'_, Result<Watch<Vec<ConfigEntry>>>>;

    /// One entry, or `None` while it does not exist. By default it is picked out of
    /// [`entries`](Self::entries).
    fn entry(&self, key: ConfigKey) -> BoxFuture<'_, Result<Watch<Option<ConfigEntry>>>> {
        Box::pin(async move {
            let entries = self.entries(key.kind(), key.partition.clone()).await?;
            Ok(entries.map(move |entries| entries.iter().find(|entry| *entry.key() == key).cloned()))
        })
    }

    /// The partitions that have any entry, or `None`, the default, if they cannot be listed.
    ///
    /// Without the list a gateway relays to other partitions only from a trusted network, and a plan
    /// checks only the partitions that its own refer to.
    fn partitions(&self) -> BoxFuture<'_, Result<Option<Watch<Vec<Partition>>>>> {
        ready(Ok(None))
    }

    /// The way to change entries, or `None`, the default, if they are read-only.
    fn writer(&self) -> Option<&dyn ConfigWriter> {
        None
    }
}

/// The writing half of [`Config`].
pub trait ConfigWriter: Send + Sync {
    /// Checks the state that `changes` lead to as a whole, and makes none of them if it is invalid.
    fn write(&self, changes: Vec<ConfigChange>) -> BoxFuture<'_, Result<()>>;
}

/// A write or deletion of one config entry.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConfigChange {
    /// The entry's key.
    pub key: ConfigKey,
    /// Its new content, or `None` to delete it.
    pub entry: Option<ConfigEntry>,
    /// The modify index that it must still have (0 for "absent"), or else the write is a `Conflict`.
    pub if_index: Option<u64>,
}

impl ConfigChange {
    /// Creates or replaces `entry`.
    pub fn put(entry: ConfigEntry) -> Self {
        Self { key: entry.key().clone(), entry: Some(entry), if_index: None }
    }

    /// Deletes the entry at `key`, if there is one.
    pub fn delete(key: ConfigKey) -> Self {
        Self { key, entry: None, if_index: None }
    }

    /// Makes the change only if the entry's modify index is `index`; 0 if it must not exist.
    #[must_use]
    pub fn if_index(self, index: u64) -> Self {
        Self { if_index: Some(index), ..self }
    }
}

/// Whether `entries` would be accepted by an empty cluster.
pub(crate) fn check_together(entries: &[ConfigEntry]) -> Result<()> {
    let changes: Vec<_> = entries.iter().cloned().map(ConfigChange::put).collect();
    check_changes(&Rulebook::default(), &changes)
}

/// Whether `changes` would be accepted by a cluster that holds `current`.
pub(crate) fn check_changes(current: &Rulebook, changes: &[ConfigChange]) -> Result<()> {
    rules::Proposal::check(&current.entries().cloned().collect(), changes)
}
