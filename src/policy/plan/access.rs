//! Which peer gains or loses which service, and which caller gains or loses access.

use std::{collections::BTreeSet, sync::Arc};

use super::{Effect, PlanInputs, Sign};
use crate::{
    model::{
        ConfigEntry, ConfigKey, Namespace, Scope, ServiceKey, ServiceName,
        config::intentions::Permission, name::Pattern,
    },
    policy::{
        config_snapshot::{ConfigReader, ConfigSnapshot},
        exports::{routing::Routing, set::ExportSet},
        intentions::policy::{Policy, covering_keys, origins},
    },
};

/// Stands for every name that no entry mentions.
const OTHER: &str = "_other_";

/// The entries of one partition, before or after.
struct PartitionEntries<'a> {
    rules: &'a ConfigSnapshot,
    groups: Vec<ConfigEntry>,
    exports: ExportSet,
    place: &'a PlanInputs,
}

#[derive(PartialEq)]
enum Access {
    None,
    Some(Vec<Permission>),
    All,
}

pub(super) fn effects(rules: [&ConfigSnapshot; 2], place: &PlanInputs) -> Vec<Effect> {
    let states = rules.map(|rules| PartitionEntries::new(rules, place));
    let home = Scope::new(place.partition.clone(), None);
    let audiences: BTreeSet<_> = states
        .iter()
        .flat_map(|state| state.exports.audiences(&place.partition))
        .collect();
    let mut destinations: BTreeSet<_> = place
        .services
        .iter()
        .filter(|service| service.name != "consul")
        .cloned()
        .collect();
    let mut effects = Vec::new();
    for audience in &audiences {
        let [old, new] = states.each_ref().map(|state| state.offered(audience));
        effects.extend(
            old.symmetric_difference(&new)
                .map(|service| export_effect(audience, service, new.contains(service))),
        );
        destinations.extend(old.into_iter().chain(new));
    }
    let keys = rules
        .iter()
        .flat_map(|rules| rules.entries())
        .filter(|entry| entry.as_intentions().is_some());
    let keys = keys
        .map(ConfigEntry::key)
        .filter(|key| key.partition == place.partition);
    destinations.extend(keys.filter_map(|key| example(&home, &key.namespace, &key.name)));

    for destination in &destinations {
        let mut callers: BTreeSet<_> = states
            .iter()
            .flat_map(|state| state.callers_named(destination))
            .collect();
        let strangers = audiences.iter().chain([&home]);
        callers.extend(
            strangers.filter_map(|scope| example(scope, &Pattern::default(), &Pattern::Any)),
        );
        let judges = states
            .each_ref()
            .map(|state| (state, state.policy(destination)));
        for caller in &callers {
            let [old, new] = judges
                .each_ref()
                .map(|(state, policy)| state.access(caller, destination, policy));
            effects.extend((old != new).then(|| access_effect(caller, destination, &old, &new)));
        }
    }
    effects
}

impl<'a> PartitionEntries<'a> {
    fn new(rules: &'a ConfigSnapshot, place: &'a PlanInputs) -> Self {
        let groups = rules.groups(&place.partition);
        let entry = ConfigKey::exports(&place.partition)
            .ok()
            .and_then(|key| rules.entry(&key));
        let exports = entry
            .map(|entry| ExportSet::from_entry(&entry, &groups))
            .unwrap_or_default();
        Self {
            rules,
            exports: exports.routed_by(&Arc::new(Routing::new(rules))),
            groups,
            place,
        }
    }

    /// A peer does not get a name whose calls would leave the partition.
    fn can_serve(&self, name: &ServiceKey, audience: &Scope) -> bool {
        audience.peer.is_none() || self.exports.routing.ends_of(name).is_none_or(Result::is_ok)
    }

    fn offered(&self, audience: &Scope) -> BTreeSet<ServiceKey> {
        let mut selected =
            self.exports
                .selected(audience, &self.place.partition, &self.place.services);
        selected.retain(|name| self.can_serve(name, audience));
        selected
    }

    fn is_open_to(&self, destination: &ServiceKey, audience: &Scope) -> bool {
        self.exports.admits(destination, audience)
            && self
                .exports
                .exported_ways_to(destination, audience)
                .any(|name| self.can_serve(name, audience))
    }

    fn covering(&self, destination: &ServiceKey) -> Vec<ConfigEntry> {
        covering_keys(destination)
            .iter()
            .filter_map(|key| self.rules.entry(key))
            .collect()
    }

    fn policy(&self, destination: &ServiceKey) -> Policy {
        Policy::new(
            destination,
            self.place.default,
            self.covering(destination).iter().chain(&self.groups),
        )
    }

    fn callers_named(&self, destination: &ServiceKey) -> Vec<ServiceKey> {
        let mut callers = Vec::new();
        for entry in self.covering(destination) {
            for source in entry
                .as_intentions()
                .into_iter()
                .flat_map(|body| &body.sources)
            {
                let (namespace, scopes) = (
                    source.namespace_in(entry.key()),
                    origins(source, entry.key(), &self.groups),
                );
                callers.extend(
                    scopes
                        .iter()
                        .filter_map(|scope| example(scope, &namespace, &source.name)),
                );
            }
        }
        callers
    }

    fn access(&self, caller: &ServiceKey, destination: &ServiceKey, policy: &Policy) -> Access {
        let decision = policy.decide(caller);
        let gets_there =
            caller.scope() == destination.scope() || self.is_open_to(destination, &caller.scope());
        match decision.permissions() {
            Some(permissions) if gets_there => Access::Some(permissions.to_vec()),
            _ if gets_there && decision.is_allowed() => Access::All,
            _ => Access::None,
        }
    }
}

/// A service that the patterns cover, and no narrower ones do.
fn example(
    scope: &Scope,
    namespace: &Pattern<Namespace>,
    name: &Pattern<ServiceName>,
) -> Option<ServiceKey> {
    let namespace = namespace.exact().cloned().or_else(|| OTHER.parse().ok())?;
    Some(scope.service(
        namespace,
        name.exact().cloned().or_else(|| OTHER.parse().ok())?,
    ))
}

fn export_effect(audience: &Scope, service: &ServiceKey, gained: bool) -> Effect {
    let (role, noun, name) = match &audience.peer {
        Some(peer) => ("Peer", "peer", peer.as_str()),
        None => ("Partition", "partition", audience.partition.as_str()),
    };
    let (sign, verb) = Sign::of(gained);
    let effect = Effect::new(
        "export",
        sign,
        format!("the {noun} {name} {verb} the service {service}"),
    );
    effect.about(role, name).about("Service", service)
}

fn access_effect(
    caller: &ServiceKey,
    destination: &ServiceKey,
    old: &Access,
    new: &Access,
) -> Effect {
    let [caller, destination] =
        [caller, destination].map(|service| service.to_string().replace(OTHER, "*"));
    let (sign, text) = match (old, new) {
        (_, Access::None) => (
            Sign::Loss,
            format!("{caller} loses access to {destination}"),
        ),
        (Access::None, Access::All) => (
            Sign::Gain,
            format!("{caller} gains access to {destination}"),
        ),
        (Access::None, _) => (
            Sign::Gain,
            format!("{caller} gains access to {destination}, for some requests"),
        ),
        (_, Access::All) => (
            Sign::Gain,
            format!("{caller} gains access to {destination} for all requests"),
        ),
        (Access::All, _) => (
            Sign::Loss,
            format!("{caller} keeps access to {destination} for some requests only"),
        ),
        _ => (
            Sign::Change,
            format!("{caller} has access to {destination} for other requests than before"),
        ),
    };
    Effect::new("access", sign, text)
        .about("Caller", caller)
        .about("Service", destination)
}
