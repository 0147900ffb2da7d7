//! Checks that config entries are consistent with each other before a write is accepted.
//!
//! The rules that concern a single entry are in `model::config`, and those about discovery chains are
//! in `chains`.

mod chains;

use std::collections::HashMap;

use super::{
    config_index::{ConfigIndex, GroupClaim, claims_of, referenced_groups},
    config_snapshot::{ConfigReader, ConfigSnapshot},
};
use crate::{
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Partition, PeerName, Scope, ServiceKey,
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
            (ConfigKind::ProxyDefaults, _) if self.changes_default_protocol(&key.partition) => {
                let entries = self.current.relying_on_default_protocol(&key.partition);
                let mut services = entries.filter_map(|entry| entry.key().service());
                services.try_for_each(|service| {
                    self.check_permissions(&service)?;
                    self.check_rate_limits(&service)
                })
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
        for claim in self.get(key).map(claims_of).unwrap_or_default() {
            let mut claimants = self.claiming(&claim).map(ConfigEntry::key);
            let Some(other) = claimants.find(|other| *other != key) else {
                continue;
            };
            return Err(match &claim {
                GroupClaim::DefaultForFailover(_) => {
                    error!(Invalid, "{other} is already the default group for failover")
                        .at("DefaultForFailover")
                }
                GroupClaim::Member(_, Scope { partition, peer }) => {
                    let name = peer.as_ref().map_or(partition.as_str(), PeerName::as_str);
                    error!(Invalid, "{name} is already a member of {other}").at("Members")
                }
            });
        }
        Ok(())
    }

    /// Returns the sameness groups that would make `claim` after the changes.
    fn claiming(&self, claim: &GroupClaim) -> impl Iterator<Item = &'a ConfigEntry> {
        let unchanged = self.current.claiming(claim);
        let unchanged = unchanged.filter(|entry| !self.changed.contains_key(entry.key()));
        let written = self.changed.values().flatten().copied();
        unchanged.chain(written.filter(|entry| claims_of(entry).contains(claim)))
    }

    /// Fails if any entry still refers to `group`, a sameness group that is being deleted.
    fn check_group_unused(&self, group: &ConfigKey) -> Result<()> {
        let unchanged = self.current.using_group(group);
        let unchanged = unchanged.filter(|entry| !self.changed.contains_key(entry.key()));
        let written = self.changed.values().flatten().copied();
        for entry in unchanged.chain(written.filter(|it| it.key().partition == group.partition)) {
            let uses_group = referenced_groups(entry)
                .any(|name| name.as_str().eq_ignore_ascii_case(group.name()));
            ensure!(!uses_group, Conflict, "it is still used by {}", entry.key());
        }
        Ok(())
    }

    /// Returns the config as it is before the changes.
    fn before(&self) -> Self {
        Self {
            current: self.current,
            changed: HashMap::new(),
        }
    }

    fn changes_default_protocol(&self, partition: &Partition) -> bool {
        self.default_protocol(partition) != self.before().default_protocol(partition)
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

    fn default_failover_group(&self, partition: &Partition) -> Option<ConfigEntry> {
        let claim = GroupClaim::DefaultForFailover(partition.clone());
        self.claiming(&claim).next().cloned()
    }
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
