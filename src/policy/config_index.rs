//! Config entries in a sorted map, so that all entries of one kind and partition can be listed,
//! and a reverse index of the services that routing entries lead to.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::Bound,
    sync::Arc,
};

use crate::model::{
    Partition, ServiceName,
    config::{
        ConfigEntry,
        key::{ConfigKey, ConfigKind},
    },
};

/// Config entries indexed by [`record_key`]. That key sorts by partition and then by kind, so each
/// listing is a range scan.
#[derive(Default)]
pub(crate) struct ConfigIndex {
    entries: BTreeMap<Arc<str>, ConfigEntry>,
    /// The record keys of the routers, splitters and resolvers that mention each lowercased name.
    mentions: HashMap<ServiceName, BTreeSet<Arc<str>>>,
}

impl FromIterator<ConfigEntry> for ConfigIndex {
    fn from_iter<I: IntoIterator<Item = ConfigEntry>>(entries: I) -> Self {
        let mut index = Self::default();
        for entry in entries {
            index.set(record_key(entry.key()).into(), Some(entry));
        }
        index
    }
}

impl ConfigIndex {
    /// Stores or removes the entry with the record key `key`, and returns the previous one.
    pub(crate) fn set(&mut self, key: Arc<str>, entry: Option<ConfigEntry>) -> Option<ConfigEntry> {
        let old = self.entries.remove(&key);
        for name in old.iter().flat_map(mentioned_names) {
            if let Some(keys) = self.mentions.get_mut(&name)
                && keys.remove(&key)
                && keys.is_empty()
            {
                self.mentions.remove(&name);
            }
        }
        for name in entry.iter().flat_map(mentioned_names) {
            self.mentions.entry(name).or_default().insert(key.clone());
        }
        self.entries.extend(entry.map(|entry| (key, entry)));
        old
    }

    /// Returns the routers, splitters and resolvers that belong to, or lead to, a service called
    /// `name` in any namespace or partition.
    pub(crate) fn mentioning(
        &self,
        name: &ServiceName,
    ) -> impl Iterator<Item = &ConfigEntry> + use<'_> {
        let keys = self.mentions.get(&name.lowercased()).into_iter().flatten();
        keys.filter_map(|key| self.entries.get(key))
    }

    pub(crate) fn get_by_record_key(&self, key: &str) -> Option<&ConfigEntry> {
        self.entries.get(key)
    }

    /// Returns the partitions that have at least one entry, without visiting every entry.
    pub(crate) fn partitions(&self) -> impl Iterator<Item = &Partition> {
        // `0` is the character after `/` in ASCII, so `config/<partition>0` is the first key past
        // all of the partition's entries.
        let first_in_next_partition = |entry: &&ConfigEntry| {
            let partition_end = format!("config/{}0", entry.key().partition);
            self.entries
                .range::<str, _>((Bound::Included(partition_end.as_str()), Bound::Unbounded))
                .next()
                .map(|(_, entry)| entry)
        };
        std::iter::successors(self.entries.values().next(), first_in_next_partition)
            .map(|entry| &entry.key().partition)
    }

    pub(crate) fn get(&self, key: &ConfigKey) -> Option<&ConfigEntry> {
        self.entries.get(record_key(key).as_str())
    }

    /// Returns all entries of `kind` in `partition`.
    pub(crate) fn list<'a>(
        &'a self,
        kind: ConfigKind,
        partition: &Partition,
    ) -> impl Iterator<Item = &'a ConfigEntry> + use<'a> {
        let prefix = format!("config/{partition}/{kind}/");
        let from_prefix = self
            .entries
            .range::<str, _>((Bound::Included(prefix.as_str()), Bound::Unbounded));
        from_prefix
            .take_while(move |(key, _)| key.starts_with(&prefix))
            .map(|(_, entry)| entry)
    }
}

/// Returns the lowercased names of the service of a router, splitter or resolver, and of the services
/// that it leads to.
fn mentioned_names(entry: &ConfigEntry) -> Vec<ServiceName> {
    let mut names = Vec::new();
    if let Some(router) = entry.as_router() {
        names.extend(
            router
                .routes
                .iter()
                .map(|route| route.destination.service.clone()),
        );
    } else if let Some(splitter) = entry.as_splitter() {
        names.extend(splitter.splits.iter().map(|split| split.service.clone()));
    } else if let Some(resolver) = entry.as_resolver() {
        names.extend(resolver.references().map(|reference| reference.service));
    } else {
        return Vec::new();
    }
    names.push(entry.key().service().map(|service| service.name));
    names
        .iter()
        .flatten()
        .map(ServiceName::lowercased)
        .collect()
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
