//! Where a partition's routers, splitters and resolvers lead the calls that arrive from outside.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    model::{ConfigKind, ServiceKey},
    policy::{
        chain::{DiscoveryChain, TrafficOrigin},
        config_snapshot::ConfigSnapshot,
    },
    runtime::error::Result,
};

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Routing {
    pub(crate) rules: ConfigSnapshot,
    /// By folded name: the name as it is spelt, and the services at which its calls end.
    chains: BTreeMap<ServiceKey, (ServiceKey, Result<Vec<ServiceKey>>)>,
    /// By folded name: the other names whose calls can end there.
    fronts: BTreeMap<ServiceKey, Vec<ServiceKey>>,
}

impl Routing {
    pub(crate) fn new(rules: &ConfigSnapshot) -> Self {
        let mut routing = Self {
            rules: rules.clone(),
            ..Self::default()
        };
        let keys = rules
            .entries()
            .map(|entry| entry.key())
            .filter(|key| ConfigKind::CHAIN.contains(&key.kind()));
        for service in keys
            .filter_map(|key| key.service())
            .collect::<BTreeSet<_>>()
        {
            let ends = DiscoveryChain::compile(rules, &service, TrafficOrigin::Arriving)
                .map(|chain| chain.services());
            for end in ends.iter().flatten().filter(|end| **end != service) {
                routing
                    .fronts
                    .entry(end.folded())
                    .or_default()
                    .push(service.clone());
            }
            routing.chains.insert(service.folded(), (service, ends));
        }
        routing
    }

    /// `None` for a service that no entry routes. An error if its calls would leave the partition.
    pub(crate) fn ends_of(&self, service: &ServiceKey) -> Option<&Result<Vec<ServiceKey>>> {
        self.chains.get(&service.folded()).map(|(_, ends)| ends)
    }

    /// `service`, and the names whose calls can end at it.
    pub(super) fn ways_to<'a>(
        &'a self,
        service: &'a ServiceKey,
    ) -> impl Iterator<Item = &'a ServiceKey> {
        [service]
            .into_iter()
            .chain(self.fronts.get(&service.folded()).into_iter().flatten())
    }

    /// The names that can be called although nothing is `registered` under them.
    pub(super) fn virtual_names(&self, registered: &[ServiceKey]) -> Vec<ServiceKey> {
        let real: BTreeSet<_> = registered
            .iter()
            .take_while(|_| !self.chains.is_empty())
            .map(ServiceKey::folded)
            .collect();
        let usable = self
            .chains
            .iter()
            .filter(|(folded, (_, ends))| ends.is_ok() && !real.contains(folded));
        usable.map(|(_, (name, _))| name.clone()).collect()
    }
}
