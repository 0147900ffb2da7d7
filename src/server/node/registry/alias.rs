//! Alias checks, which mirror the health of another service or node: the alias's *target*.

use std::collections::BTreeSet;

use super::{LocalRegistry, probe::CheckResult};
use crate::{
    cluster::catalog::by_node::OwnerId,
    model::{Check, Health, Instance, Namespace, Service, check::CheckDefinition},
    runtime::error::Result,
    server::node::auth::{
        authorizer::{Authorizer, permission_denied},
        rules::{Level, Resource},
    },
};

impl LocalRegistry {
    /// Returns whether the definition is an alias whose target is on a different node.
    pub(super) fn is_alias_of_other_node(
        &self,
        CheckDefinition { alias_node, .. }: &CheckDefinition,
    ) -> bool {
        !alias_node.is_empty() && !alias_node.eq_ignore_ascii_case(&self.node.name)
    }

    /// Restricts an alias check to the service names that `authorizer` may read. Does nothing if it
    /// may read all services.
    ///
    /// An alias names its target by instance ID, but ACLs apply to service names. An unrestricted
    /// alias would reveal the health of any service that is later registered under that ID.
    ///
    /// `registering` is the service that is being registered with the check, and is not in the
    /// catalog yet.
    pub(super) fn restrict_alias_target(
        &self,
        authorizer: &Authorizer,
        namespace: &Namespace,
        check: &mut Check,
        registering: Option<&Service>,
    ) -> Result<()> {
        let Some(definition) = &mut check.definition else {
            return Ok(());
        };
        definition.alias_permitted_names.clear();
        let services = Resource::Service
            .in_partition(&self.partition)
            .in_namespace(namespace.as_str());
        let id = &definition.alias_service;
        if id.is_empty() || authorizer.allows(Level::Read, services) {
            return Ok(());
        }
        let is_on_other_node = self.is_alias_of_other_node(definition);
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
        names.retain(|name| authorizer.allows(Level::Read, services.named(name)));
        if names.is_empty() {
            return Err(permission_denied(
                "the token may not read the alias's target service",
            ));
        }
        definition.alias_permitted_names = names.into_iter().map(String::from).collect();
        Ok(())
    }

    /// Returns the worst status among the checks of the alias's target on this node, or `None` if
    /// the target is not registered. Adds the owner of each check that it reads to `dependencies`.
    /// An owner is a service instance, or the node itself, which is represented by `None`.
    ///
    /// If the target has alias checks of its own, their targets are followed too. The stored status
    /// of those aliases is ignored, because aliases that point at each other would pass a status
    /// back and forth for ever.
    pub(super) fn aliased_health(
        &self,
        namespace: &Namespace,
        alias: &CheckDefinition,
        dependencies: &mut BTreeSet<OwnerId>,
    ) -> Option<Health> {
        // An alias that names no service mirrors the node's own checks.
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
        let mut find_target = |alias: &CheckDefinition| {
            dependencies.insert(Some((namespace.clone(), alias.alias_service.clone())));
            self.own_node()
                .instance(namespace, &alias.alias_service)
                .filter(|instance| is_permitted_target(alias, instance))
        };
        let mut to_visit = vec![find_target(alias)?];
        let mut visited_ids = BTreeSet::from([alias.alias_service.clone()]);
        let mut worst = Health::Passing;
        while let Some(instance) = to_visit.pop() {
            for check in &instance.checks {
                let is_local_alias = |definition: &&CheckDefinition| {
                    !definition.alias_service.is_empty() && !self.is_alias_of_other_node(definition)
                };
                match check.definition.as_deref().filter(is_local_alias) {
                    None => worst = worst.max(check.status),
                    Some(next) if !visited_ids.insert(next.alias_service.clone()) => {}
                    Some(next) => match find_target(next) {
                        Some(instance) => to_visit.push(instance),
                        None => worst = Health::Critical,
                    },
                }
            }
        }
        Some(worst)
    }
}

/// Guesses the service name of an instance that is not registered yet from its ID. Returns the ID
/// and its prefixes, such as `web` for `web-1`.
fn likely_names(id: &str) -> impl Iterator<Item = &str> {
    /// The limit keeps a long ID from adding many names to the stored check.
    const MAX_PREFIXES: usize = 8;
    let boundaries = id
        .match_indices(|letter: char| !letter.is_ascii_alphabetic())
        .take(MAX_PREFIXES);
    boundaries
        .map(|(end, _)| &id[..end])
        .filter(|prefix| prefix.ends_with(char::is_alphanumeric))
        .chain([id])
}

/// Returns whether `instance` has one of the service names that the alias is restricted to, or the
/// alias is unrestricted.
pub(super) fn is_permitted_target(alias: &CheckDefinition, instance: &Instance) -> bool {
    let names = &alias.alias_permitted_names;
    names.is_empty()
        || names
            .iter()
            .any(|name| instance.service.name == name.as_str())
}

/// Returns the status and output of an alias check. `health` is the health of its target, or `None`
/// if the target is not registered.
pub(super) fn check_result(alias: &CheckDefinition, health: Option<Health>) -> CheckResult {
    let target = if alias.alias_service.is_empty() {
        &alias.alias_node
    } else {
        &alias.alias_service
    };
    match health {
        Some(health) => (health, format!("{target} is {health}")),
        None if alias.alias_permitted_names.is_empty() => {
            (Health::Critical, format!("{target} is not registered"))
        }
        None => {
            let names = alias.alias_permitted_names.join(" or ");
            (
                Health::Critical,
                format!("{target} is not registered as an instance of {names}"),
            )
        }
    }
}
