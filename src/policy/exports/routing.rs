//! Works out which services a peer's calls can end at, once a partition's routers, splitters and
//! resolvers have been applied.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    model::{ConfigKind, ServiceKey},
    policy::{
        chain::{DiscoveryChain, TrafficOrigin},
        config_snapshot::ConfigSnapshot,
    },
    runtime::error::Result,
};

/// The discovery chains of one partition, compiled for traffic from peers and indexed in both
/// directions.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct ExportRouting {
    /// The entries that the chains were compiled from.
    pub(crate) config: ConfigSnapshot,
    /// The targets of each service that has a router, splitter or resolver, by lowercased service
    /// name.
    chains: BTreeMap<ServiceKey, ChainTargets>,
    /// The reverse of `chains`: for each lowercased target, the other services whose chains lead to
    /// that target.
    routed_from: BTreeMap<ServiceKey, Vec<ServiceKey>>,
}

/// The services that one service's chain leads to.
#[derive(Debug, PartialEq)]
struct ChainTargets {
    /// The service that owns the chain, with its name in the original case.
    service: ServiceKey,
    /// The chain's targets, or the reason why the chain cannot be compiled for peers.
    targets: Result<Vec<ServiceKey>>,
}

impl ExportRouting {
    pub(crate) fn new(config: &ConfigSnapshot) -> Self {
        let mut routing = Self {
            config: config.clone(),
            ..Self::default()
        };
        let keys = config
            .entries()
            .map(|entry| entry.key())
            .filter(|key| ConfigKind::DISCOVERY_CHAIN.contains(&key.kind()));
        for service in keys
            .filter_map(|key| key.service())
            .collect::<BTreeSet<_>>()
        {
            let targets = DiscoveryChain::compile(config, &service, TrafficOrigin::Peer)
                .map(|chain| chain.services());
            for target in targets
                .iter()
                .flatten()
                .filter(|target| **target != service)
            {
                routing
                    .routed_from
                    .entry(target.lowercased())
                    .or_default()
                    .push(service.clone());
            }
            routing
                .chains
                .insert(service.lowercased(), ChainTargets { service, targets });
        }
        routing
    }

    /// Returns the services that a peer's calls to `service` can end at, or `None` if the service
    /// has no router, splitter or resolver.
    ///
    /// The inner value is an error if the chain cannot serve peers, for example because it leaves
    /// the partition.
    pub(crate) fn targets_of(&self, service: &ServiceKey) -> Option<&Result<Vec<ServiceKey>>> {
        self.chains
            .get(&service.lowercased())
            .map(|chain| &chain.targets)
    }

    /// Returns `service` itself, followed by the other services whose chains lead to it.
    pub(super) fn names_routed_to<'a>(
        &'a self,
        service: &'a ServiceKey,
    ) -> impl Iterator<Item = &'a ServiceKey> {
        [service].into_iter().chain(
            self.routed_from
                .get(&service.lowercased())
                .into_iter()
                .flatten(),
        )
    }

    /// Returns the virtual services: names that are not in `registered`, but that peers can call
    /// because they have a valid chain.
    pub(super) fn virtual_names(&self, registered: &[ServiceKey]) -> Vec<ServiceKey> {
        // If there are no chains, the set is never consulted, so `take_while` leaves it empty.
        let registered: BTreeSet<_> = registered
            .iter()
            .take_while(|_| !self.chains.is_empty())
            .map(ServiceKey::lowercased)
            .collect();
        let virtual_chains = self.chains.iter().filter(|(lowercased, chain)| {
            chain.targets.is_ok() && !registered.contains(lowercased)
        });
        virtual_chains
            .map(|(_, chain)| chain.service.clone())
            .collect()
    }
}
