//! Alias checks, which take on the health of another service or node.

use std::collections::BTreeSet;

use super::{LocalRegistry, probe::CheckResult};
use crate::{
    cluster::catalog::by_node::OwnerId,
    model::{Check, Health, Instance, Namespace, Service, check::CheckDefinition},
    runtime::error::Result,
    server::node::auth::{
        authorizer::{Authorizer, denied},
        rules::{Level, Resource},
    },
};

impl LocalRegistry {
    pub(super) fn follows_another_node(
        &self,
        CheckDefinition { alias_node, .. }: &CheckDefinition,
    ) -> bool {
        !alias_node.is_empty() && !alias_node.eq_ignore_ascii_case(&self.node.name)
    }

    /// Ties an alias to the names of services that `authorizer` may read, unless `authorizer` may read them all.
    ///
    /// An alias names an instance by its ID, while ACLs go by service name. Without the tie, an alias would show the
    /// health of whichever service takes that ID later. `registering` is a service that is not in the catalog yet.
    pub(super) fn pin_alias(
        &self,
        authorizer: &Authorizer,
        namespace: &Namespace,
        check: &mut Check,
        registering: Option<&Service>,
    ) -> Result<()> {
        let Some(definition) = &mut check.definition else {
            return Ok(());
        };
        definition.alias_pinned_names.clear();
        let services = Resource::Service
            .of(&self.partition)
            .within(namespace.as_str());
        let id = &definition.alias_service;
        if id.is_empty() || authorizer.allow(Level::Read, services) {
            return Ok(());
        }
        let is_on_other_node = self.follows_another_node(definition);
        let node = if is_on_other_node {
            &definition.alias_node
        } else {
            &self.node.name
        };
        let registered = self
            .catalog
            .node(&self.partition, node)
            .instance(namespace, id);
        let target = registering
            .filter(|service| !is_on_other_node && service.id == *id)
            .or(registered.as_ref().map(|instance| &instance.service));
        let mut names = match target {
            Some(service) => vec![service.name.as_str()],
            None => likely_names(id).collect(),
        };
        names.retain(|name| authorizer.allow(Level::Read, services.named(name)));
        if names.is_empty() {
            return Err(denied(
                "the token may not read the service that the alias follows",
            ));
        }
        definition.alias_pinned_names = names.into_iter().map(String::from).collect();
        Ok(())
    }

    /// The worst status among the checks of what `alias` follows on this node, or `None` if that is not registered.
    /// Adds whatever the answer depends on to `dependencies`.
    ///
    /// Further aliases are followed to their end. Their own status is not used, since aliases that name each other
    /// would pass it round for ever.
    pub(super) fn aliased_health(
        &self,
        namespace: &Namespace,
        alias: &CheckDefinition,
        dependencies: &mut BTreeSet<OwnerId>,
    ) -> Option<Health> {
        if alias.alias_service.is_empty() {
            dependencies.insert(None);
            let is_not_node_alias = |check: &&Check| {
                check
                    .definition
                    .as_ref()
                    .is_none_or(|definition| definition.alias_node.is_empty())
            };
            return Some(Health::worst_of(
                self.own_node()
                    .node_checks()
                    .iter()
                    .filter(is_not_node_alias),
            ));
        }
        let mut find = |alias: &CheckDefinition| {
            dependencies.insert(Some((namespace.clone(), alias.alias_service.clone())));
            self.own_node()
                .instance(namespace, &alias.alias_service)
                .filter(|found| may_follow(alias, found))
        };
        let mut pending = vec![find(alias)?];
        let mut seen = BTreeSet::from([alias.alias_service.clone()]);
        let mut worst = Health::Passing;
        while let Some(instance) = pending.pop() {
            for check in &instance.checks {
                let is_local_alias = |definition: &&CheckDefinition| {
                    !definition.alias_service.is_empty() && !self.follows_another_node(definition)
                };
                match check.definition.as_deref().filter(is_local_alias) {
                    None => worst = worst.max(check.status),
                    Some(next) if !seen.insert(next.alias_service.clone()) => {}
                    Some(next) => match find(next) {
                        Some(instance) => pending.push(instance),
                        None => worst = Health::Critical,
                    },
                }
            }
        }
        Some(worst)
    }
}

/// The names that the service of an instance which is not registered yet is likely to have, such as `web` for `web-1`.
fn likely_names(id: &str) -> impl Iterator<Item = &str> {
    const MAX_PREFIXES: usize = 8;
    let boundaries = id
        .match_indices(|letter: char| !letter.is_ascii_alphabetic())
        .take(MAX_PREFIXES);
    boundaries
        .map(|(end, _)| &id[..end])
        .filter(|prefix| prefix.ends_with(char::is_alphanumeric))
        .chain([id])
}

pub(super) fn may_follow(alias: &CheckDefinition, instance: &Instance) -> bool {
    let names = &alias.alias_pinned_names;
    names.is_empty()
        || names
            .iter()
            .any(|name| instance.service.name == name.as_str())
}

/// What an alias reports, given the health of its target if that is registered.
pub(super) fn check_result(alias: &CheckDefinition, health: Option<Health>) -> CheckResult {
    let target = if alias.alias_service.is_empty() {
        &alias.alias_node
    } else {
        &alias.alias_service
    };
    match health {
        Some(health) => (health, format!("{target} is {health}")),
        None if alias.alias_pinned_names.is_empty() => {
            (Health::Critical, format!("{target} is not registered"))
        }
        None => {
            let names = alias.alias_pinned_names.join(" or ");
            (
                Health::Critical,
                format!("{target} is not registered as an instance of {names}"),
            )
        }
    }
}
