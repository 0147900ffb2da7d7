//! Predicts which peers and partitions gain or lose an exported service, and which callers gain or
//! lose access to a service.

use std::{collections::BTreeSet, sync::Arc};

use super::{Effect, EffectSign, PlanInputs};
use crate::{
    model::{
        ConfigEntry, ConfigKey, Namespace, Scope, ServiceKey, ServiceName,
        config::intentions::Permission, name::Pattern,
    },
    policy::{
        config_snapshot::{ConfigReader, ConfigSnapshot},
        exports::{routing::ExportRouting, set::ExportSet},
        intentions::policy::{Policy, intention_keys_for, source_scopes},
    },
};

/// A service or namespace name that represents all the names that no entry mentions. It is used to
/// evaluate wildcards, and is displayed as `*`.
const PLACEHOLDER_NAME: &str = "_other_";

/// The access rules of one partition, either before or after the change.
struct AccessRules<'a> {
    config: &'a ConfigSnapshot,
    /// The partition's sameness groups.
    groups: Vec<ConfigEntry>,
    exports: ExportSet,
    inputs: &'a PlanInputs,
}

/// The access that one caller has to one destination.
#[derive(PartialEq)]
enum Access {
    Denied,
    /// Each request is decided by these L7 permissions.
    PerRequest(Vec<Permission>),
    Allowed,
}

/// Returns the changes to exports, followed by the changes to each caller's access. `configs` holds
/// the config entries before and after the planned change, in that order.
pub(super) fn effects(configs: [&ConfigSnapshot; 2], inputs: &PlanInputs) -> Vec<Effect> {
    let states = configs.map(|config| AccessRules::new(config, inputs));
    let local_scope = Scope::new(inputs.partition.clone(), None);
    // An audience is a peer or another partition to which this partition exports something.
    let audiences: BTreeSet<_> = states
        .iter()
        .flat_map(|state| state.exports.audiences(&inputs.partition))
        .collect();
    let mut destinations: BTreeSet<_> = inputs
        .services
        .iter()
        .filter(|service| service.name != "consul")
        .cloned()
        .collect();
    let mut effects = Vec::new();
    for audience in &audiences {
        let [old, new] = states.each_ref().map(|state| state.exported_to(audience));
        effects.extend(
            old.symmetric_difference(&new)
                .map(|service| export_effect(audience, service, new.contains(service))),
        );
        destinations.extend(old.into_iter().chain(new));
    }
    let keys = configs
        .iter()
        .flat_map(|config| config.entries())
        .filter(|entry| entry.as_intentions().is_some());
    let keys = keys
        .map(ConfigEntry::key)
        .filter(|key| key.partition == inputs.partition);
    destinations.extend(
        keys.filter_map(|key| representative_service(&local_scope, &key.namespace, &key.name)),
    );

    for destination in &destinations {
        // Evaluate every source that an intention names, and placeholders for the callers that no
        // intention names. There is one placeholder for this partition, and one for each peer or
        // partition that it exports to.
        let mut callers: BTreeSet<_> = states
            .iter()
            .flat_map(|state| state.intention_sources(destination))
            .collect();
        let caller_scopes = audiences.iter().chain([&local_scope]);
        callers.extend(
            caller_scopes.filter_map(|scope| {
                representative_service(scope, &Pattern::default(), &Pattern::Any)
            }),
        );
        let policies = states
            .each_ref()
            .map(|state| (state, state.policy(destination)));
        for caller in &callers {
            let [old, new] = policies
                .each_ref()
                .map(|(state, policy)| state.access(caller, destination, policy));
            if old != new {
                effects.push(access_effect(caller, destination, &old, &new));
            }
        }
    }
    effects
}

impl<'a> AccessRules<'a> {
    fn new(config: &'a ConfigSnapshot, inputs: &'a PlanInputs) -> Self {
        let groups = config.sameness_groups(&inputs.partition);
        let entry = ConfigKey::exports(&inputs.partition)
            .ok()
            .and_then(|key| config.entry(&key));
        let exports = entry
            .map(|entry| ExportSet::from_entry(&entry, &groups))
            .unwrap_or_default();
        Self {
            config,
            exports: exports.with_routing(&Arc::new(ExportRouting::new(config))),
            groups,
            inputs,
        }
    }

    /// Returns whether the discovery chain of `name` is usable by `audience`, which is a peer or
    /// another partition. A service is not exported to a peer if its chain would leave the
    /// partition.
    fn can_serve(&self, name: &ServiceKey, audience: &Scope) -> bool {
        // `targets_of` returns `None` for a service without a router, splitter or resolver, and an
        // error for a chain that cannot serve peers.
        audience.peer.is_none()
            || self
                .exports
                .routing
                .targets_of(name)
                .is_none_or(Result::is_ok)
    }

    /// Returns the services that are exported to `audience`, except for those whose discovery chain
    /// `audience` cannot use.
    fn exported_to(&self, audience: &Scope) -> BTreeSet<ServiceKey> {
        let mut services = self.exports.services_exported_to(
            audience,
            &self.inputs.partition,
            &self.inputs.services,
        );
        services.retain(|name| self.can_serve(name, audience));
        services
    }

    /// Returns whether the exports let calls from `audience` reach `destination`, regardless of
    /// intentions.
    fn is_reachable_from(&self, destination: &ServiceKey, audience: &Scope) -> bool {
        self.exports.accepts_calls_from(destination, audience)
            && self
                .exports
                .exported_names_routed_to(destination, audience)
                .any(|name| self.can_serve(name, audience))
    }

    /// Returns the `service-intentions` entries that apply to `destination`.
    fn intention_entries(&self, destination: &ServiceKey) -> Vec<ConfigEntry> {
        intention_keys_for(destination)
            .iter()
            .filter_map(|key| self.config.entry(key))
            .collect()
    }

    fn policy(&self, destination: &ServiceKey) -> Policy {
        Policy::new(
            destination,
            self.inputs.default_action,
            self.intention_entries(destination)
                .iter()
                .chain(&self.groups),
        )
    }

    /// Returns a representative caller for each source in the intentions of `destination`.
    fn intention_sources(&self, destination: &ServiceKey) -> Vec<ServiceKey> {
        let mut callers = Vec::new();
        for entry in self.intention_entries(destination) {
            for source in entry
                .as_intentions()
                .into_iter()
                .flat_map(|body| &body.sources)
            {
                let namespace = source.namespace_in(entry.key());
                let scopes = source_scopes(source, entry.key(), &self.groups);
                callers.extend(
                    scopes.iter().filter_map(|scope| {
                        representative_service(scope, &namespace, &source.name)
                    }),
                );
            }
        }
        callers
    }

    /// Returns the access that `caller` has to `destination`, considering both exports and
    /// intentions.
    fn access(&self, caller: &ServiceKey, destination: &ServiceKey, policy: &Policy) -> Access {
        let decision = policy.decide(caller);
        let is_reachable = caller.scope() == destination.scope()
            || self.is_reachable_from(destination, &caller.scope());
        match decision.permissions() {
            Some(permissions) if is_reachable => Access::PerRequest(permissions.to_vec()),
            _ if is_reachable && decision.is_allowed() => Access::Allowed,
            _ => Access::Denied,
        }
    }
}

/// Returns a service that matches the patterns but no more specific pattern, by substituting
/// [`PLACEHOLDER_NAME`] for each wildcard.
fn representative_service(
    scope: &Scope,
    namespace: &Pattern<Namespace>,
    name: &Pattern<ServiceName>,
) -> Option<ServiceKey> {
    let namespace = namespace
        .exact()
        .cloned()
        .or_else(|| PLACEHOLDER_NAME.parse().ok())?;
    Some(
        scope.service(
            namespace,
            name.exact()
                .cloned()
                .or_else(|| PLACEHOLDER_NAME.parse().ok())?,
        ),
    )
}

fn export_effect(audience: &Scope, service: &ServiceKey, gained: bool) -> Effect {
    let (field, noun, name) = match &audience.peer {
        Some(peer) => ("Peer", "peer", peer.as_str()),
        None => ("Partition", "partition", audience.partition.as_str()),
    };
    let (sign, verb) = EffectSign::gain_or_loss(gained);
    let effect = Effect::new(
        "export",
        sign,
        format!("the {noun} {name} {verb} the service {service}"),
    );
    effect
        .with_subject(field, name)
        .with_subject("Service", service)
}

/// Displays `service`, with `*` for a namespace or service name that is the placeholder.
fn display_with_wildcards(service: &ServiceKey) -> String {
    let text = service.to_string();
    let names =
        text.split_inclusive(['/', '@'])
            .map(|name| match name.strip_prefix(PLACEHOLDER_NAME) {
                Some(separator @ ("" | "/" | "@")) => format!("*{separator}"),
                _ => name.into(),
            });
    names.collect()
}

fn access_effect(
    caller: &ServiceKey,
    destination: &ServiceKey,
    old: &Access,
    new: &Access,
) -> Effect {
    let [caller, destination] = [caller, destination].map(display_with_wildcards);
    let (sign, text) = match (old, new) {
        (_, Access::Denied) => (
            EffectSign::Loss,
            format!("{caller} loses access to {destination}"),
        ),
        (Access::Denied, Access::Allowed) => (
            EffectSign::Gain,
            format!("{caller} gains access to {destination}"),
        ),
        (Access::Denied, _) => (
            EffectSign::Gain,
            format!("{caller} gains access to {destination}, for some requests"),
        ),
        (_, Access::Allowed) => (
            EffectSign::Gain,
            format!("{caller} gains access to {destination} for all requests"),
        ),
        (Access::Allowed, _) => (
            EffectSign::Loss,
            format!("{caller} keeps access to {destination} for some requests only"),
        ),
        _ => (
            EffectSign::Change,
            format!("{caller} has access to {destination} for other requests than before"),
        ),
    };
    Effect::new("access", sign, text)
        .with_subject("Caller", caller)
        .with_subject("Service", destination)
}
