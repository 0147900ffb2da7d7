//! Checks that config entries are consistent with each other before a write is accepted.
//!
//! The rules that concern a single entry are in `model::config`, and those about discovery chains are
//! in `chains`.

mod chains;

use std::collections::HashMap;

use super::{
    config_index::ConfigIndex,
    config_snapshot::{ConfigReader, ConfigSnapshot},
};
use crate::{
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Partition, Scope, ServiceKey, ServiceName,
        config::{change::ConfigChange, proxy_settings::InboundSettings},
    },
    runtime::error::{Result, ResultExt, ensure, error},
};

/// The config entries as they would be after a set of changes.
pub(crate) struct ProposedConfig<'a> {
    current: &'a ConfigIndex,
    /// The new content of each changed entry, or `None` if the entry is being deleted.
    changed: HashMap<&'a ConfigKey, Option<&'a ConfigEntry>>,
}

impl<'a> ProposedConfig<'a> {
    /// Checks that `changes` can be applied to `current`.
    ///
    /// Only the rules that the changes could break are checked, so the cost of writing an intention
    /// does not grow with the number of intentions.
    pub(crate) fn check(current: &'a ConfigIndex, changes: &'a [ConfigChange]) -> Result<()> {
        let mut proposal = Self {
            current,
            changed: HashMap::new(),
        };
        for ConfigChange {
            key,
            entry,
            if_index,
        } in changes
        {
            ensure!(
                proposal.changed.insert(key, entry.as_ref()).is_none(),
                Invalid,
                "{key} is changed twice in one write"
            );
            ensure!(
                entry.as_ref().is_none_or(|entry| entry.key() == key),
                Invalid,
                "the change to {key} contains an entry with a different key"
            );
            let index = current.get(key).map_or(0, ConfigEntry::modify_index);
            ensure!(
                if_index.is_none_or(|expected| expected == index),
                Conflict,
                "{key} has been changed meanwhile, and is now at index {index}"
            );
        }
        changes
            .iter()
            .try_for_each(|change| proposal.check_entry(&change.key).context(&change.key))?;
        proposal.check_chains(changes)
    }

    /// Checks the rules that writing or deleting the entry at `key` could break, apart from those
    /// about discovery chains.
    fn check_entry(&self, key: &ConfigKey) -> Result<()> {
        let entry = self.get(key);
        if let Some(intentions) = entry.and_then(ConfigEntry::as_intentions) {
            intentions.check_new_permissions(
                self.current.get(key).and_then(ConfigEntry::as_intentions),
            )?;
        }
        if let Some(defaults) = entry.and_then(ConfigEntry::as_defaults) {
            defaults
                .upstream_config
                .check_new_blocks()
                .at("UpstreamConfig")?;
        }
        if let Some(defaults) = entry.and_then(ConfigEntry::as_proxy_defaults) {
            InboundSettings::check_new(&defaults.config).at("Config")?;
        }
        for group in entry.into_iter().flat_map(referenced_groups) {
            let group_key = ConfigKey::sameness_group(&group, &key.partition);
            ensure!(
                self.get(&group_key).is_some(),
                Invalid.at("SamenessGroup"),
                "{group_key} does not exist; write it first"
            );
        }
        match (key.kind(), key.service()) {
            (ConfigKind::ServiceIntentions | ConfigKind::ServiceDefaults, Some(service)) => {
                self.check_permissions(&service)?;
                self.check_rate_limits(&service)
            }
            (ConfigKind::ProxyDefaults, _) => {
                let services = |kind| {
                    self.list(kind, &key.partition)
                        .filter_map(|entry| entry.key().service())
                };
                services(ConfigKind::ServiceIntentions)
                    .try_for_each(|service| self.check_permissions(&service))?;
                services(ConfigKind::ServiceDefaults)
                    .try_for_each(|service| self.check_rate_limits(&service))
            }
            (ConfigKind::SamenessGroup, _) if entry.is_some() => self.check_group_members(key),
            (ConfigKind::SamenessGroup, _) => self.check_group_unused(key),
            _ => Ok(()),
        }
    }

    /// Fails if the intentions of `service` have L7 permissions but its protocol is not HTTP-based.
    fn check_permissions(&self, service: &ServiceKey) -> Result<()> {
        let intentions = self.get(&ConfigKey::for_service(
            ConfigKind::ServiceIntentions,
            service,
        ));
        let has_permissions = intentions
            .and_then(ConfigEntry::as_intentions)
            .is_some_and(|intentions| intentions.has_permissions());
        ensure!(
            !has_permissions || self.protocol(service).is_http_like(),
            Invalid.at("Permissions"),
            "the intentions of {service} have L7 permissions, so its service-defaults must set \
             Protocol to http, http2 or grpc"
        );
        Ok(())
    }

    /// Fails if `service` limits its requests but its protocol is not HTTP-based.
    fn check_rate_limits(&self, service: &ServiceKey) -> Result<()> {
        let key = ConfigKey::for_service(ConfigKind::ServiceDefaults, service);
        let has_limits = self
            .get(&key)
            .and_then(ConfigEntry::as_defaults)
            .is_some_and(|defaults| defaults.rate_limits.is_set());
        ensure!(
            !has_limits || self.protocol(service).is_http_like(),
            Invalid.at("RateLimits"),
            "{service} has limits on requests, so its service-defaults must set Protocol to http, \
             http2 or grpc; to limit a tcp service, use MaxInboundConnections"
        );
        Ok(())
    }

    /// Checks the sameness group at `key` against the other groups in its partition. Groups may not
    /// share members, and only one group may set `DefaultForFailover`.
    fn check_group_members(&self, key: &ConfigKey) -> Result<()> {
        let members = |entry: &ConfigEntry| {
            entry
                .as_group()
                .into_iter()
                .flat_map(|group| group.members(&key.partition))
                .collect::<Vec<_>>()
        };
        let group_members = self.get(key).map(members).unwrap_or_default();
        // The group's own partition is exempt: every group may include it.
        let is_shared_member = |member: &Scope| {
            group_members.contains(member) && *member != Scope::new(key.partition.clone(), None)
        };
        for other in self
            .list(ConfigKind::SamenessGroup, &key.partition)
            .filter(|other| other.key() != key)
        {
            let is_default = |entry: &ConfigEntry| {
                entry
                    .as_group()
                    .is_some_and(|group| group.default_for_failover)
            };
            ensure!(
                !(is_default(other) && self.get(key).is_some_and(is_default)),
                Invalid.at("DefaultForFailover"),
                "{} is already the default group for failover",
                other.key()
            );
            if let Some(member) = members(other).into_iter().find(is_shared_member) {
                let name = member
                    .peer
                    .map_or(member.partition.to_string(), |peer| peer.to_string());
                return Err(
                    error!(Invalid, "{name} is already a member of {}", other.key()).at("Members"),
                );
            }
        }
        Ok(())
    }

    /// Fails if any entry still refers to `group`, a sameness group that is being deleted.
    fn check_group_unused(&self, group: &ConfigKey) -> Result<()> {
        let kinds = [
            ConfigKind::ServiceIntentions,
            ConfigKind::ExportedServices,
            ConfigKind::ServiceResolver,
        ];
        for entry in kinds
            .into_iter()
            .flat_map(|kind| self.list(kind, &group.partition))
        {
            let uses_group = referenced_groups(entry)
                .any(|name| name.as_str().eq_ignore_ascii_case(group.name()));
            ensure!(!uses_group, Conflict, "it is still used by {}", entry.key());
        }
        Ok(())
    }

    /// Returns the entry at `key` as it would be after the changes.
    fn get(&self, key: &ConfigKey) -> Option<&'a ConfigEntry> {
        self.changed
            .get(key)
            .copied()
            .unwrap_or_else(|| self.current.get(key))
    }

    /// Returns the entries of `kind` in `partition` as they would be after the changes.
    fn list(
        &self,
        kind: ConfigKind,
        partition: &Partition,
    ) -> impl Iterator<Item = &'a ConfigEntry> {
        let unchanged = self
            .current
            .list(kind, partition)
            .filter(|entry| !self.changed.contains_key(entry.key()));
        let written = self.changed.values().flatten().copied();
        unchanged.chain(
            written.filter(move |entry| {
                entry.key().kind() == kind && entry.key().partition == *partition
            }),
        )
    }
}

impl ConfigReader for ProposedConfig<'_> {
    fn entry(&self, key: &ConfigKey) -> Option<ConfigEntry> {
        self.get(key).cloned()
    }

    fn sameness_groups(&self, partition: &Partition) -> Vec<ConfigEntry> {
        self.list(ConfigKind::SamenessGroup, partition)
            .cloned()
            .collect()
    }
}

/// Returns the names of the sameness groups that `entry` refers to.
fn referenced_groups(entry: &ConfigEntry) -> impl Iterator<Item = ServiceName> {
    let sources = entry
        .as_intentions()
        .into_iter()
        .flat_map(|body| &body.sources);
    let consumers = entry
        .as_exports()
        .into_iter()
        .flat_map(|body| &body.services)
        .flat_map(|item| &item.consumers);
    let references = entry
        .as_resolver()
        .into_iter()
        .flat_map(|resolver| resolver.references());
    sources
        .map(|source| source.sameness_group.clone())
        .chain(consumers.map(|consumer| consumer.sameness_group.clone()))
        .chain(references.map(|reference| reference.sameness_group))
        .flatten()
}

/// Checks that a cluster with no config entries would accept `entries` in one write.
pub(crate) fn check_entries(entries: &[ConfigEntry]) -> Result<()> {
    let changes: Vec<_> = entries.iter().cloned().map(ConfigChange::put).collect();
    check_changes(&ConfigSnapshot::default(), &changes)
}

/// Checks that a cluster whose entries are `current` would accept `changes`.
pub(crate) fn check_changes(current: &ConfigSnapshot, changes: &[ConfigChange]) -> Result<()> {
    ProposedConfig::check(&current.entries().cloned().collect(), changes)
}
