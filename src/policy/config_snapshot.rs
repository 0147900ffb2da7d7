//! Synchronous access to config entries: the [`ConfigReader`] trait, and an immutable snapshot that
//! implements it.

use std::{collections::HashMap, sync::Arc};

use crate::model::{ConfigEntry, ConfigKey, ConfigKind, Partition, Protocol, ServiceKey};

/// A set of config entries that can be read synchronously.
pub(crate) trait ConfigReader {
    fn entry(&self, key: &ConfigKey) -> Option<ConfigEntry>;

    /// Returns the `sameness-group` entries of `partition`.
    fn sameness_groups(&self, partition: &Partition) -> Vec<ConfigEntry>;

    /// Returns the entry of a kind that has at most one entry per partition, such as `mesh` or
    /// `proxy-defaults`.
    fn singleton(&self, kind: ConfigKind, partition: &Partition) -> Option<ConfigEntry> {
        self.entry(&ConfigKey::singleton(kind, partition).ok()?)
    }

    /// Returns the protocol of `service`: from its `service-defaults`, otherwise from the
    /// partition's `proxy-defaults`, otherwise TCP.
    fn protocol(&self, service: &ServiceKey) -> Protocol {
        let service_defaults = self.entry(&ConfigKey::for_service(
            ConfigKind::ServiceDefaults,
            service,
        ));
        let from_proxy_defaults = || {
            self.singleton(ConfigKind::ProxyDefaults, &service.partition)?
                .as_proxy_defaults()?
                .protocol()
        };
        service_defaults
            .and_then(|entry| entry.as_defaults()?.protocol)
            .or_else(from_proxy_defaults)
            .unwrap_or_default()
    }

    /// Returns the sameness group of `partition` that sets `DefaultForFailover`, if there is one.
    fn default_failover_group(&self, partition: &Partition) -> Option<ConfigEntry> {
        let is_default = |entry: &ConfigEntry| {
            entry
                .as_group()
                .is_some_and(|group| group.default_for_failover)
        };
        self.sameness_groups(partition).into_iter().find(is_default)
    }
}

/// An immutable set of config entries. Cloning is cheap.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ConfigSnapshot(Arc<HashMap<ConfigKey, ConfigEntry>>);

impl ConfigSnapshot {
    pub(crate) fn entries(&self) -> impl Iterator<Item = &ConfigEntry> {
        self.0.values()
    }
}

impl FromIterator<ConfigEntry> for ConfigSnapshot {
    fn from_iter<I: IntoIterator<Item = ConfigEntry>>(entries: I) -> Self {
        Self(Arc::new(
            entries
                .into_iter()
                .map(|entry| (entry.key().clone(), entry))
                .collect(),
        ))
    }
}

impl ConfigReader for ConfigSnapshot {
    fn entry(&self, key: &ConfigKey) -> Option<ConfigEntry> {
        self.0.get(key).cloned()
    }

    fn sameness_groups(&self, partition: &Partition) -> Vec<ConfigEntry> {
        let is_group = |entry: &&ConfigEntry| {
            entry.as_group().is_some() && entry.key().partition == *partition
        };
        self.entries().filter(is_group).cloned().collect()
    }
}
