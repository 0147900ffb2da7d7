//! The rules that hold between config entries.

use std::collections::HashMap;

use super::{ConfigChange, stored::Entries};
use crate::{
    base::error::{Result, ResultExt, each, ensure, error},
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Partition, Protocol, Scope, ServiceKey, ServiceName,
        config::exports::ExportedService, name::Pattern,
    },
};

/// The entries as they would be after some changes.
pub(super) struct Proposal<'a> {
    current: &'a Entries,
    changed: HashMap<&'a ConfigKey, Option<&'a ConfigEntry>>,
}

impl<'a> Proposal<'a> {
    /// Checks only what `changes` touch, so that a write costs the same however many entries exist.
    pub(super) fn check(current: &'a Entries, changes: &'a [ConfigChange]) -> Result<()> {
        let mut proposal = Self { current, changed: HashMap::new() };
        for ConfigChange { key, entry, if_index } in changes {
            ensure!(
                proposal.changed.insert(key, entry.as_ref()).is_none(),
                Invalid,
                "{key} is changed twice in one write"
            );
            ensure!(
                entry.as_ref().is_none_or(|entry| entry.key() == key),
                Invalid,
                "{key} is given another entry's content"
            );
            let index = current.get(key).map_or(0, ConfigEntry::modify_index);
            ensure!(
                if_index.is_none_or(|expected| expected == index),
                Conflict,
                "{key} has been changed meanwhile, and is now at index {index}"
            );
        }
        changes.iter().try_for_each(|change| proposal.check_around(&change.key).context(&change.key))
    }

    fn check_around(&self, key: &ConfigKey) -> Result<()> {
        let entry = self.get(key);
        for group in entry.into_iter().flat_map(groups_named_by) {
            let group_key = group_key(group, &key.partition)?;
            ensure!(
                self.get(&group_key).is_some(),
                Invalid.at("SamenessGroup"),
                "{group_key} does not exist; write it first"
            );
        }
        match (key.kind(), key.service()) {
            (ConfigKind::ServiceIntentions, Some(service)) => self.check_permissions(&service),
            (ConfigKind::ServiceDefaults, Some(service)) => {
                self.check_permissions(&service)?;
                let mut exports = self.exports(&key.partition)?.iter();
                match exports.any(|item| names(item, &service)) {
                    true => self.check_exportable(&service).at("Protocol"),
                    false => Ok(()),
                }
            }
            (ConfigKind::ExportedServices, _) => self.check_exports(key),
            (ConfigKind::SamenessGroup, _) if entry.is_some() => {
                self.check_members(key)?;
                let exports = self.get(&ConfigKey::exports(&key.partition)?);
                match exports.into_iter().flat_map(groups_named_by).any(|name| is_group(name, key)) {
                    true => self.check_only_peers(key).at("Members"),
                    false => Ok(()),
                }
            }
            (ConfigKind::SamenessGroup, _) => self.check_unused(key),
            _ => Ok(()),
        }
    }

    fn check_permissions(&self, service: &ServiceKey) -> Result<()> {
        let intentions = self.get(&ConfigKey::for_service(ConfigKind::ServiceIntentions, service));
        let intentions =
            intentions.and_then(ConfigEntry::as_intentions).filter(|body| body.has_permissions());
        let Some(intentions) = intentions.filter(|_| !self.protocol(service).is_http_like()) else {
            return Ok(());
        };
        const NEEDS_HTTP: &str = "its service-defaults must set Protocol to http, http2 or grpc";
        const STAYS_HOME: &str = "rules about requests do not cross a peering";
        let exports = self.exports(&service.partition)?;
        let by_wildcard = |item: &ExportedService| {
            item.name.is_any()
                && item.namespace.exact().is_none_or(|namespace| *namespace == service.namespace)
        };
        let mut per_request = intentions.sources.iter().filter(|source| !source.permissions.is_empty());
        let advice = if exports.iter().any(|item| names(item, service)) {
            format!("but it is exported, and {STAYS_HOME}; give each source an Action instead")
        } else if let Some(peer) = per_request.find_map(|source| source.peer.as_ref()) {
            format!("but a source has the Peer {peer}, and {STAYS_HOME}; give it an Action instead")
        } else if exports.iter().any(by_wildcard) {
            format!("so {NEEDS_HTTP}; * will then no longer export it, because {STAYS_HOME}")
        } else {
            format!("so {NEEDS_HTTP}")
        };
        Err(error!(Invalid, "the intentions of {service} look at requests, {advice}").at("Permissions"))
    }

    fn check_exports(&self, key: &ConfigKey) -> Result<()> {
        let checked = each("Services", self.exports(&key.partition)?, |item| {
            each("Consumers", &item.consumers, |consumer| match &consumer.sameness_group {
                Some(name) => self.check_only_peers(&group_key(name, &key.partition)?).at("SamenessGroup"),
                None => Ok(()),
            })?;
            let (Pattern::Exact(namespace), Pattern::Exact(name)) = (&item.namespace, &item.name) else {
                return Ok(());
            };
            self.check_exportable(
                &Scope::new(key.partition.clone(), None).service(namespace.clone(), name.clone()),
            )
        });
        checked.map(drop)
    }

    fn check_exportable(&self, service: &ServiceKey) -> Result<()> {
        let protocol = self.protocol(service);
        ensure!(
            !protocol.is_http_like(),
            Unsupported,
            "{service} cannot be both exported and of protocol {protocol}: only tcp services cross a peering (HTTP can ride on one)"
        );
        Ok(())
    }

    /// A group that is exported to may hold no partition but its own, which needs no export.
    fn check_only_peers(&self, key: &ConfigKey) -> Result<()> {
        let group = self.get(key).and_then(ConfigEntry::as_group);
        for Scope { partition, .. } in group.into_iter().flat_map(|group| group.members(&key.partition)) {
            ensure!(
                partition == key.partition,
                Unsupported,
                "{key} cannot both be exported to and hold the partition {partition}: exporting to another partition is not supported"
            );
        }
        Ok(())
    }

    fn check_members(&self, key: &ConfigKey) -> Result<()> {
        let members = |entry: &ConfigEntry| {
            entry.as_group().into_iter().flat_map(|group| group.members(&key.partition)).collect::<Vec<_>>()
        };
        let own = self.get(key).map(members).unwrap_or_default();
        // Every group may include its own partition.
        let shared =
            |member: &Scope| own.contains(member) && *member != Scope::new(key.partition.clone(), None);
        for other in self.all(ConfigKind::SamenessGroup, key).filter(|other| other.key() != key) {
            if let Some(member) = members(other).into_iter().find(shared) {
                let name = member.peer.map_or(member.partition.to_string(), |peer| peer.to_string());
                return Err(error!(Invalid, "{name} is already a member of {}", other.key()).at("Members"));
            }
        }
        Ok(())
    }

    fn check_unused(&self, group: &ConfigKey) -> Result<()> {
        let users = self
            .all(ConfigKind::ServiceIntentions, group)
            .chain(self.all(ConfigKind::ExportedServices, group));
        for user in users {
            let uses = groups_named_by(user).any(|name| is_group(name, group));
            ensure!(!uses, Conflict, "it is still used by {}", user.key());
        }
        Ok(())
    }

    fn exports(&self, partition: &Partition) -> Result<&'a [ExportedService]> {
        let exports = self.get(&ConfigKey::exports(partition)?).and_then(ConfigEntry::as_exports);
        Ok(exports.map_or(&[], |body| &body.services))
    }

    fn protocol(&self, service: &ServiceKey) -> Protocol {
        let defaults = self.get(&ConfigKey::for_service(ConfigKind::ServiceDefaults, service));
        defaults.and_then(|entry| entry.as_defaults()?.protocol).unwrap_or_default()
    }

    fn get(&self, key: &ConfigKey) -> Option<&'a ConfigEntry> {
        self.changed.get(key).copied().unwrap_or_else(|| self.current.get(key))
    }

    /// The entries of `kind` in the partition of `beside`.
    fn all(&self, kind: ConfigKind, beside: &ConfigKey) -> impl Iterator<Item = &'a ConfigEntry> {
        let kept = self
            .current
            .list(kind, &beside.partition)
            .filter(|entry| !self.changed.contains_key(entry.key()));
        let written = self.changed.values().flatten().copied();
        kept.chain(
            written
                .filter(move |entry| entry.key().kind() == kind && entry.key().partition == beside.partition),
        )
    }
}

/// Whether `item` exports `service` by name.
fn names(item: &ExportedService, service: &ServiceKey) -> bool {
    item.namespace.exact() == Some(&service.namespace)
        && item.name.exact().is_some_and(|name| name.folded() == service.name.folded())
}

fn group_key(name: &ServiceName, partition: &Partition) -> Result<ConfigKey> {
    Ok(ConfigKey::new(ConfigKind::SamenessGroup, name.as_str())?.in_partition(partition))
}

fn is_group(name: &ServiceName, group: &ConfigKey) -> bool {
    name.as_str().eq_ignore_ascii_case(group.name())
}

fn groups_named_by(entry: &ConfigEntry) -> impl Iterator<Item = &ServiceName> {
    let sources = entry.as_intentions().into_iter().flat_map(|body| &body.sources);
    let consumers =
        entry.as_exports().into_iter().flat_map(|body| &body.services).flat_map(|item| &item.consumers);
    sources
        .map(|source| &source.sameness_group)
        .chain(consumers.map(|consumer| &consumer.sameness_group))
        .flatten()
}
