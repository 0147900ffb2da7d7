//! Config entries in a sorted map, so that all entries of one kind and partition can be listed.

use std::{collections::BTreeMap, ops::Bound, sync::Arc};

use crate::model::{
    Partition,
    config::{
        ConfigEntry,
        key::{ConfigKey, ConfigKind},
    },
};

/// Config entries indexed by [`record_key`]. That key sorts by partition and then by kind, so each
/// listing is a range scan.
#[derive(Default)]
pub(crate) struct ConfigIndex(pub(crate) BTreeMap<Arc<str>, ConfigEntry>);

impl FromIterator<ConfigEntry> for ConfigIndex {
    fn from_iter<I: IntoIterator<Item = ConfigEntry>>(entries: I) -> Self {
        Self(
            entries
                .into_iter()
                .map(|entry| (record_key(entry.key()).into(), entry))
                .collect(),
        )
    }
}

impl ConfigIndex {
    /// Returns the partitions that have at least one entry, without visiting every entry.
    pub(crate) fn partitions(&self) -> impl Iterator<Item = &Partition> {
        // `0` is the character after `/` in ASCII, so `config/<partition>0` is the first key past
        // all of the partition's entries.
        let first_in_next_partition = |entry: &&ConfigEntry| {
            let partition_end = format!("config/{}0", entry.key().partition);
            self.0
                .range::<str, _>((Bound::Included(partition_end.as_str()), Bound::Unbounded))
                .next()
                .map(|(_, entry)| entry)
        };
        std::iter::successors(self.0.values().next(), first_in_next_partition)
            .map(|entry| &entry.key().partition)
    }

    pub(crate) fn get(&self, key: &ConfigKey) -> Option<&ConfigEntry> {
        self.0.get(record_key(key).as_str())
    }

    /// Returns all entries of `kind` in `partition`.
    pub(crate) fn list<'a>(
        &'a self,
        kind: ConfigKind,
        partition: &Partition,
    ) -> impl Iterator<Item = &'a ConfigEntry> + use<'a> {
        let prefix = format!("config/{partition}/{kind}/");
        let from_prefix = self
            .0
            .range::<str, _>((Bound::Included(prefix.as_str()), Bound::Unbounded));
        from_prefix
            .take_while(move |(key, _)| key.starts_with(&prefix))
            .map(|(_, entry)| entry)
    }
}

/// Returns the key under which an entry is stored. The name is lowercased because entry names are
/// case-insensitive.
pub(crate) fn record_key(key: &ConfigKey) -> String {
    format!(
        "config/{}/{}/{}/{}",
        key.partition,
        key.kind(),
        key.namespace,
        key.name().to_ascii_lowercase()
    )
}
