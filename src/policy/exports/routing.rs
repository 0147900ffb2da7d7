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
    chains: BTreeMap<ServiceKey, ChainTargets>,
    /// By folded name: the other names whose calls can end there.
    routed_from: BTreeMap<ServiceKey, Vec<ServiceKey>>,
}

#[derive(Debug, PartialEq)]
struct ChainTargets {
    service: ServiceKey,
    targets: Result<Vec<ServiceKey>>,
}

impl Routing {
    pub(crate) fn new(config: &ConfigSnapshot) -> Self {
        let mut routing = Self {
            rules: config.clone(),
            ..Self::default()
        };
        let keys = config
            .entries()
            .map(|entry| entry.key())
            .filter(|key| ConfigKind::CHAIN.contains(&key.kind()));
        for service in keys
            .filter_map(|key| key.service())
            .collect::<BTreeSet<_>>()
        {
            let targets = DiscoveryChain::compile(config, &service, TrafficOrigin::Arriving)
                .map(|chain| chain.services());
            for target in targets
                .iter()
                .flatten()
                .filter(|target| **target != service)
            {
                routing
                    .routed_from
                    .entry(target.folded())
                    .or_default()
                    .push(service.clone());
            }
            routing
                .chains
                .insert(service.folded(), ChainTargets { service, targets });
        }
        routing
    }

    /// `None` for a service that no entry routes. An error if its calls would leave the partition.
    pub(crate) fn ends_of(&self, service: &ServiceKey) -> Option<&Result<Vec<ServiceKey>>> {
        self.chains
            .get(&service.folded())
            .map(|chain| &chain.targets)
    }

    /// `service`, and the names whose calls can end at it.
    pub(super) fn names_routed_to<'a>(
        &'a self,
        service: &'a ServiceKey,
    ) -> impl Iterator<Item = &'a ServiceKey> {
        [service].into_iter().chain(
            self.routed_from
                .get(&service.folded())
                .into_iter()
                .flatten(),
        )
    }

    /// The names that can be called although nothing is `registered` under them.
    pub(super) fn virtual_names(&self, registered: &[ServiceKey]) -> Vec<ServiceKey> {
        let registered: BTreeSet<_> = registered
            .iter()
            .take_while(|_| !self.chains.is_empty())
            .map(ServiceKey::folded)
            .collect();
        let usable = self.chains.iter().filter(|(lowercased, chain)| {
            chain.targets.is_ok() && !registered.contains(lowercased)
        });
        usable.map(|(_, chain)| chain.service.clone()).collect()
    }
}
