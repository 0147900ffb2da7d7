//! The rules that hold between config entries.

use std::collections::HashMap;

use super::{ConfigChange, stored::Entries};
use crate::{
    base::error::{Result, ResultExt, each, ensure, error},
    model::{ConfigEntry, ConfigKey, ConfigKind, Protocol, Scope, ServiceKey, ServiceName, name::Pattern},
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
            let group_key =
                ConfigKey::new(ConfigKind::SamenessGroup, group.as_str())?.in_partition(&key.partition);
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
                self.check_exports(key)
            }
            (ConfigKind::ExportedServices, _) => self.check_exports(key),
            (ConfigKind::SamenessGroup, _) if entry.is_some() => self.check_members(key),
            (ConfigKind::SamenessGroup, _) => self.check_unused(key),
            _ => Ok(()),
        }
    }

    fn check_permissions(&self, service: &ServiceKey) -> Result<()> {
        let intentions = self.get(&ConfigKey::for_service(ConfigKind::ServiceIntentions, service));
        let per_request =
            intentions.and_then(ConfigEntry::as_intentions).is_some_and(|body| body.has_permissions());
        ensure!(
            !per_request || self.protocol(service).is_http_like(),
            Invalid.at("Permissions"),
            "the intentions of {service} look at requests, so its service-defaults must set Protocol to http, http2 or grpc"
        );
        Ok(())
    }

    fn check_exports(&self, key: &ConfigKey) -> Result<()> {
        let Some(exports) = self.get(&ConfigKey::exports(&key.partition)?).and_then(ConfigEntry::as_exports)
        else {
            return Ok(());
        };
        let checked = each("Services", &exports.services, |item| {
            let (Pattern::Exact(namespace), Pattern::Exact(name)) = (&item.namespace, &item.name) else {
                return Ok(());
            };
            let service = Scope::new(key.partition.clone(), None).service(namespace.clone(), name.clone());
            let protocol = self.protocol(&service);
            ensure!(
                !protocol.is_http_like(),
                Unsupported,
                "{service} cannot be both exported and of protocol {protocol}: only tcp services cross a peering (HTTP can ride on one)"
            );
            Ok(())
        });
        checked.map(drop)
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
            let uses = groups_named_by(user).any(|name| name.as_str().eq_ignore_ascii_case(group.name()));
            ensure!(!uses, Conflict, "it is still used by {}", user.key());
        }
        Ok(())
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

fn groups_named_by(entry: &ConfigEntry) -> impl Iterator<Item = &ServiceName> {
    let sources = entry.as_intentions().into_iter().flat_map(|body| &body.sources);
    let consumers =
        entry.as_exports().into_iter().flat_map(|body| &body.services).flat_map(|item| &item.consumers);
    sources
        .map(|source| &source.sameness_group)
        .chain(consumers.map(|consumer| &consumer.sameness_group))
        .flatten()
}
