//! Expands a partition's exports, with their wildcards, into the services that they cover.
//!
//! Names are looked up in lowercase, because TLS server names and config entries ignore case. A
//! *spelling* is a name in the case in which it was registered or exported.

use std::collections::BTreeSet;

use super::set::{ExportSet, ExportedNames};
use crate::{
    model::{ConfigKind, Partition, Protocol, Scope, ServiceKey},
    policy::config_snapshot::ConfigReader,
    runtime::{error::Result, persistent_map::PersistentMap},
};

/// A set of services, as the keys of a map.
pub type ServiceSet = PersistentMap<ServiceKey, ()>;

/// Exported services. Each has its routing, or the reason why peers cannot send requests to it.
pub(crate) type ExportedServices = PersistentMap<ServiceKey, Result<ServiceRouting>>;

/// How requests to an exported service are routed.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ServiceRouting {
    pub(crate) protocol: Protocol,
    /// The targets of the service's discovery chain, or `None` if no router, splitter or resolver
    /// is configured for the service.
    pub(crate) targets: Option<Vec<ServiceKey>>,
}

/// A partition's exports, together with the services that are registered in it.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct ExportView {
    partition: Partition,
    pub(crate) exports: ExportSet,
    registered: ServiceSet,
    /// The spellings of each registered name. There are several only if a custom `Catalog` allows
    /// names that differ in nothing but case.
    spellings: PersistentMap<ServiceKey, BTreeSet<ServiceKey>>,
}

/// Keeps the list of one audience's services current, at a cost that follows each change.
pub(crate) struct ExportExpansion {
    /// The peer or partition, or `None` for all of them together.
    audience: Option<Scope>,
    view: ExportView,
    services: ExportedServices,
    /// The lowercased names in `services` that do not set a protocol of their own.
    on_default_protocol: BTreeSet<ServiceKey>,
}

impl ExportView {
    pub(crate) fn new(partition: Partition) -> Self {
        Self {
            partition,
            ..Self::default()
        }
    }

    pub(crate) fn update(&mut self, exports: &ExportSet, registered: &ServiceSet) {
        for change in registered.changes_since(&self.registered) {
            let name = change.key.lowercased();
            let mut spellings = self.spellings.get(&name).cloned().unwrap_or_default();
            match change.new {
                Some(()) => spellings.insert(change.key.clone()),
                None => spellings.remove(change.key),
            };
            let spellings = (!spellings.is_empty()).then_some(spellings);
            self.spellings.set(name, spellings);
        }
        self.exports = exports.clone();
        self.registered = registered.clone();
    }

    /// Returns the exported or registered service with the lowercased `name`. An exported service
    /// takes precedence. If two exported services have that name, it is ambiguous and has no service.
    pub(crate) fn find(&self, name: &ServiceKey) -> Option<ServiceKey> {
        let mut exported = self.exported_spellings(name, None).into_iter();
        match (exported.next(), exported.next()) {
            (None, _) => self.spellings.get(name)?.last().cloned(),
            (only, None) => only,
            (Some(_), Some(_)) => None,
        }
    }

    /// Returns the services with the lowercased `name` that are exported to `audience`.
    ///
    /// A service that is exported by name counts whether or not it has instances. A wildcard covers
    /// the registered services, and the *virtual* ones, which have only a valid discovery chain.
    fn exported_spellings(
        &self,
        name: &ServiceKey,
        audience: Option<&Scope>,
    ) -> BTreeSet<ServiceKey> {
        let exported = self.exports.exported_names(audience);
        let Some(exported) = exported.filter(|_| name.partition == self.partition) else {
            return BTreeSet::new();
        };
        let mut services = self.spellings.get(name).cloned().unwrap_or_else(|| {
            let chain = self.exports.routing.chains.get(name);
            let valid_chain = chain.filter(|chain| chain.targets.is_ok());
            BTreeSet::from_iter(valid_chain.map(|chain| chain.service.clone()))
        });
        let spellings = self.exports.spellings_of(name);
        services.extend(spellings.filter(|service| exported.lists(service)));
        services.retain(|service| exported.covers(service));
        services
    }

    fn routing_of(&self, service: &ServiceKey) -> Result<ServiceRouting> {
        let routing = &self.exports.routing;
        Ok(ServiceRouting {
            protocol: routing.config.protocol(service),
            targets: routing.targets_of(service).cloned().transpose()?,
        })
    }

    fn default_protocol(&self) -> Protocol {
        self.exports
            .routing
            .config
            .default_protocol(&self.partition)
    }

    /// Returns the lowercased names whose export to `audience` may differ from that in `old`, other than
    /// through the default protocol.
    fn changed_names(&self, old: &Self, audience: Option<&Scope>) -> BTreeSet<ServiceKey> {
        let nothing = ExportedNames::default();
        let patterns = self.exports.exported_names(audience).unwrap_or(&nothing);
        let old_patterns = old.exports.exported_names(audience).unwrap_or(&nothing);
        let routing = &self.exports.routing;
        let old_routing = &old.exports.routing;
        let partition = &self.partition;
        let mut names = BTreeSet::new();

        if !self.exports.shares_patterns_with(&old.exports) {
            names.extend(patterns.listed_in_only_one(old_patterns, partition));
        }
        if !patterns.has_same_wildcards(old_patterns) {
            names.extend(patterns.listed_in_only_one(&nothing, partition));
            if patterns.has_wildcard() || old_patterns.has_wildcard() {
                names.extend(self.spellings.keys().chain(old.spellings.keys()).cloned());
                names.extend(routing.chains.keys().cloned());
            }
        } else if patterns.has_wildcard() {
            let registrations = self.spellings.changes_since(&old.spellings);
            names.extend(registrations.map(|change| change.key.clone()));
        }
        let chains = routing.chains.changes_since(&old_routing.chains);
        names.extend(chains.map(|change| change.key.clone()));
        let defaults = routing
            .config
            .changed_since(&old_routing.config, ConfigKind::ServiceDefaults);
        names.extend(
            defaults
                .iter()
                .filter_map(|key| Some(key.service()?.lowercased())),
        );
        names
    }
}

impl ExportExpansion {
    pub(crate) fn new(audience: Option<Scope>) -> Self {
        Self {
            audience,
            view: ExportView::default(),
            services: ExportedServices::default(),
            on_default_protocol: BTreeSet::new(),
        }
    }

    /// Returns the services that `view` exports to the audience.
    pub(crate) fn update(&mut self, view: &ExportView) -> &ExportedServices {
        let audience = self.audience.as_ref();
        let mut changed_names = view.changed_names(&self.view, audience);
        if view.default_protocol() != self.view.default_protocol() {
            changed_names.extend(self.on_default_protocol.iter().cloned());
        }
        for name in changed_names {
            let exported = view.exported_spellings(&name, audience);
            if exported.is_empty() || view.exports.routing.config.own_protocol(&name).is_some() {
                self.on_default_protocol.remove(&name);
            } else {
                self.on_default_protocol.insert(name.clone());
            }
            for withdrawn in self
                .view
                .exported_spellings(&name, audience)
                .difference(&exported)
            {
                self.services.remove(withdrawn);
            }
            for service in exported {
                let routing = view.routing_of(&service);
                self.services.set(service, Some(routing));
            }
        }
        self.view = view.clone();
        &self.services
    }
}

impl ExportSet {
    /// Lists the services that `local_partition` exports to `audience`, if the services `registered`
    /// exist there.
    pub(crate) fn services_exported_to(
        &self,
        audience: &Scope,
        local_partition: &Partition,
        registered: &[ServiceKey],
    ) -> BTreeSet<ServiceKey> {
        let registered = registered.iter().map(|service| (service.clone(), ()));
        let mut view = ExportView::new(local_partition.clone());
        view.update(self, &registered.collect());
        let mut expansion = ExportExpansion::new(Some(audience.clone()));
        expansion.update(&view).keys().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, sync::Arc};

    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::{
        model::{ConfigEntry, target::Consumer},
        policy::exports::routing::{ExportRouting, RoutingCompiler},
    };

    const NAMES: [&str; 4] = ["a", "A", "b", "c"];

    /// Builds one of a few entries for the service `name`, which may lead to `other`.
    fn entry(shape: u8, name: &str, other: &str) -> Option<ConfigEntry> {
        let document = match shape {
            0 => json!({"Kind": "service-resolver", "Name": name, "Redirect": {"Service": other}}),
            1 => json!({"Kind": "service-resolver", "Name": name}),
            2 => json!({"Kind": "service-defaults", "Name": name, "Protocol": "http"}),
            3 => {
                json!({"Kind": "proxy-defaults", "Name": "global", "Config": {"protocol": "http"}})
            }
            _ => json!({"Kind": "service-splitter", "Name": name,
                        "Splits": [{"Weight": 100, "Service": other}]}),
        };
        ConfigEntry::from_json(document.to_string()).ok()
    }

    proptest! {
        #[test]
        fn following_changes_gives_the_same_result_as_starting_afresh(
            steps in prop::collection::vec((0..8_u8, 0..4_usize, 0..4_usize, any::<bool>()), 1..40),
        ) {
            let west = Scope::new(Partition::default(), Some("west".parse().unwrap()));
            let mut entries = BTreeMap::new();
            let mut registered = ServiceSet::default();
            let mut patterns = BTreeSet::new();
            let mut compiler = RoutingCompiler::default();
            let mut view = ExportView::default();
            let mut expansion = ExportExpansion::new(Some(west.clone()));
            for (index, (shape, name, other, adds)) in (1..).zip(steps) {
                let name = NAMES[name];
                let service = ServiceKey::new(name.parse().unwrap());
                let pattern = if shape == 6 { name } else { "*" };
                let entry = entry(shape, name, NAMES[other]).map(|it| it.with_indexes(1, index));
                match (shape, entry) {
                    (5, _) => registered.set(service, adds.then_some(())),
                    (6 | 7, _) if adds => _ = patterns.insert(pattern),
                    (6 | 7, _) => _ = patterns.remove(pattern),
                    (_, Some(entry)) if adds => _ = entries.insert(entry.key().clone(), entry),
                    (_, Some(entry)) => _ = entries.remove(entry.key()),
                    (_, None) => {}
                }
                let config = entries.values().cloned().collect();
                let routing = compiler.update(&config).clone();
                prop_assert_eq!(&routing, &ExportRouting::new(&config));

                let export = |set: ExportSet, name: &&str| set.with(*name, Consumer::peer("west"));
                let exports = patterns.iter().try_fold(ExportSet::default(), export).unwrap();
                view.update(&exports.with_routing(&Arc::new(routing)), &registered);
                let mut fresh_view = ExportView::default();
                fresh_view.update(&view.exports, &registered);
                let mut fresh = ExportExpansion::new(Some(west.clone()));
                prop_assert_eq!(expansion.update(&view), fresh.update(&fresh_view));
            }
        }
    }
}
