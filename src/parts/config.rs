//! The [`Config`] trait, which supplies config entries.

use crate::{
    model::{ConfigEntry, ConfigKey, ConfigKind, Partition, config::change::ConfigChange},
    runtime::{BoxFuture, error::Result, ready, watch::Watch},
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
            Ok(entries
                .map(move |entries| entries.iter().find(|entry| *entry.key() == key).cloned()))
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
