//! Synchronous access to config entries: the [`ConfigReader`] trait, and an immutable snapshot that
//! implements it.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    model::{ConfigEntry, ConfigKey, ConfigKind, Partition, Protocol, ServiceKey},
    runtime::persistent_map::PersistentMap,
};

/// Config entries by key.
pub type EntryMap = PersistentMap<ConfigKey, ConfigEntry>;

/// A set of config entries that can be read synchronously.
pub(crate) trait ConfigReader {
    fn entry(&self, key: &ConfigKey) -> Option<ConfigEntry>;

    /// Returns the sameness group of `partition` that sets `DefaultForFailover`, if there is one.
    fn default_failover_group(&self, partition: &Partition) -> Option<ConfigEntry>;

    /// Returns the entry of a kind that has at most one entry per partition, such as `mesh` or
    /// `proxy-defaults`.
    fn singleton(&self, kind: ConfigKind, partition: &Partition) -> Option<ConfigEntry> {
        self.entry(&ConfigKey::singleton(kind, partition).ok()?)
    }

    /// Returns the protocol of `service`: from its `service-defaults`, otherwise from the
    /// partition's `proxy-defaults`, otherwise TCP.
    fn protocol(&self, service: &ServiceKey) -> Protocol {
        self.own_protocol(service)
            .unwrap_or_else(|| self.default_protocol(&service.partition))
    }

    /// Returns the protocol that the `service-defaults` of `service` set.
    fn own_protocol(&self, service: &ServiceKey) -> Option<Protocol> {
        let key = ConfigKey::for_service(ConfigKind::ServiceDefaults, service);
        self.entry(&key)?.as_defaults()?.protocol
    }

    /// Returns the protocol of the services in `partition` that do not set their own.
    fn default_protocol(&self, partition: &Partition) -> Protocol {
        self.singleton(ConfigKind::ProxyDefaults, partition)
            .and_then(|entry| entry.as_proxy_defaults()?.protocol())
            .unwrap_or_default()
    }
}

pub(crate) fn is_default_failover_group(entry: &ConfigEntry) -> bool {
    entry
        .as_group()
        .is_some_and(|group| group.default_for_failover)
}

/// An immutable set of config entries. Cloning is cheap.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ConfigSnapshot(Arc<BTreeMap<ConfigKind, EntryMap>>);

impl ConfigSnapshot {
    pub(crate) fn new(by_kind: impl IntoIterator<Item = (ConfigKind, EntryMap)>) -> Self {
        let in_use = by_kind
            .into_iter()
            .filter(|(_, entries)| !entries.is_empty());
        Self(Arc::new(in_use.collect()))
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = &ConfigEntry> {
        self.0.values().flat_map(EntryMap::values)
    }

    pub(crate) fn sameness_groups(&self, partition: &Partition) -> Vec<ConfigEntry> {
        let groups = self.0.get(&ConfigKind::SamenessGroup);
        groups
            .into_iter()
            .flat_map(EntryMap::values)
            .filter(|entry| entry.key().partition == *partition)
            .cloned()
            .collect()
    }

    /// Returns the keys of the entries of `kind` that differ from those in `old`.
    pub(crate) fn changed_since(&self, old: &Self, kind: ConfigKind) -> Vec<ConfigKey> {
        let entries = |snapshot: &Self| snapshot.0.get(&kind).cloned().unwrap_or_default();
        entries(self)
            .changes_since(&entries(old))
            .map(|change| change.key.clone())
            .collect()
    }
}

impl FromIterator<ConfigEntry> for ConfigSnapshot {
    fn from_iter<I: IntoIterator<Item = ConfigEntry>>(entries: I) -> Self {
        let mut by_kind = BTreeMap::<_, EntryMap>::new();
        for entry in entries {
            let key = entry.key().clone();
            by_kind.entry(key.kind()).or_default().insert(key, entry);
        }
        Self(Arc::new(by_kind))
    }
}

impl ConfigReader for ConfigSnapshot {
    fn entry(&self, key: &ConfigKey) -> Option<ConfigEntry> {
        self.0.get(&key.kind())?.get(key).cloned()
    }

    fn default_failover_group(&self, partition: &Partition) -> Option<ConfigEntry> {
        let mut groups = self.sameness_groups(partition).into_iter();
        groups.find(is_default_failover_group)
    }
}
