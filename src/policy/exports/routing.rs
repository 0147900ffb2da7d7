//! Works out which services a peer's calls can end at, once a partition's routers, splitters and
//! resolvers have been applied.

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashMap, HashSet},
};

use crate::{
    model::{ConfigEntry, ConfigKey, ConfigKind, Partition, Protocol, ServiceKey},
    policy::{
        chain::{DiscoveryChain, TrafficOrigin},
        config_snapshot::{ConfigReader, ConfigSnapshot},
    },
    runtime::{error::Result, persistent_map::PersistentMap, set_map::SetMap},
};

/// The kinds of entry that discovery chains are compiled from.
pub(crate) const ROUTING_KINDS: [ConfigKind; 6] = [
    ConfigKind::ProxyDefaults,
    ConfigKind::ServiceDefaults,
    ConfigKind::SamenessGroup,
    ConfigKind::ServiceResolver,
    ConfigKind::ServiceSplitter,
    ConfigKind::ServiceRouter,
];

/// The discovery chains of one partition, compiled for traffic from peers and indexed in both
/// directions.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ExportRouting {
    /// The entries that the chains were compiled from.
    pub(crate) config: ConfigSnapshot,
    /// The targets of each service that has a router, splitter or resolver, by lowercased service
    /// name.
    pub(super) chains: PersistentMap<ServiceKey, ChainTargets>,
    /// The reverse of `chains`: for each lowercased target, the other services whose chains lead to
    /// that target, in order.
    pub(crate) routed_from: PersistentMap<ServiceKey, Vec<ServiceKey>>,
}

/// The services that one service's chain leads to.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct ChainTargets {
    /// The service that owns the chain, with its name in the original case.
    pub(super) service: ServiceKey,
    /// The chain's targets, or the reason why the chain cannot be compiled for peers.
    pub(super) targets: Result<Vec<ServiceKey>>,
}

/// Keeps an [`ExportRouting`] current. After a change, it compiles only the chains that have read one
/// of the changed entries.
#[derive(Default)]
pub(crate) struct RoutingCompiler {
    routing: ExportRouting,
    /// The entries that each chain has read, whether or not they exist.
    reads: HashMap<ServiceKey, HashSet<ConfigKey>>,
    /// The reverse of `reads`.
    readers: SetMap<ConfigKey, ServiceKey>,
}

/// Records which entries a chain reads.
struct RecordingReader<'a> {
    config: &'a ConfigSnapshot,
    reads: RefCell<HashSet<ConfigKey>>,
}

impl ExportRouting {
    pub(crate) fn new(config: &ConfigSnapshot) -> Self {
        RoutingCompiler::default().update(config).clone()
    }

    /// Returns a routing that knows only which names lead to `service`.
    pub(crate) fn leading_to(service: &ServiceKey, routed_from: &[ServiceKey]) -> Self {
        Self {
            routed_from: PersistentMap::from_iter([(service.lowercased(), routed_from.to_vec())]),
            ..Self::default()
        }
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
        let others = self.routed_from.get(&service.lowercased());
        [service].into_iter().chain(others.into_iter().flatten())
    }

    /// Replaces the chain of the lowercased service `name` in both indexes.
    fn set_chain(&mut self, name: &ServiceKey, chain: Option<ChainTargets>) {
        let old = self.chains.get(name).cloned();
        if old == chain {
            return;
        }
        let targets = old.iter().chain(&chain).flat_map(ChainTargets::others);
        for target in targets.collect::<BTreeSet<_>>() {
            let mut sources = self.routed_from.get(&target).cloned().unwrap_or_default();
            sources.retain(|source| source.lowercased() != *name);
            if let Some(chain) = &chain
                && chain.others().any(|other| other == target)
            {
                let position = sources.partition_point(|source| *source < chain.service);
                sources.insert(position, chain.service.clone());
            }
            let sources = (!sources.is_empty()).then_some(sources);
            self.routed_from.set(target, sources);
        }
        self.chains.set(name.clone(), chain);
    }
}

impl ChainTargets {
    /// Returns the lowercased targets, other than the chain's own service.
    fn others(&self) -> impl Iterator<Item = ServiceKey> {
        let targets = self.targets.iter().flatten();
        targets
            .filter(|target| **target != self.service)
            .map(ServiceKey::lowercased)
    }
}

impl RoutingCompiler {
    /// Returns the routing for `config`.
    pub(crate) fn update(&mut self, config: &ConfigSnapshot) -> &ExportRouting {
        let old = std::mem::replace(&mut self.routing.config, config.clone());
        let mut outdated = HashSet::new();
        for key in ROUTING_KINDS
            .into_iter()
            .flat_map(|kind| config.changed_since(&old, kind))
        {
            if key.kind() != ConfigKind::ProxyDefaults
                || config.default_protocol(&key.partition) != old.default_protocol(&key.partition)
            {
                outdated.extend(self.readers.get(&key).cloned());
            }
            if ConfigKind::DISCOVERY_CHAIN.contains(&key.kind()) {
                outdated.extend(key.service().as_ref().map(ServiceKey::lowercased));
            }
        }
        for name in outdated {
            self.compile(config, name);
        }
        &self.routing
    }

    /// Compiles the chain of the lowercased service `name`, or removes it if it has no entry left.
    fn compile(&mut self, config: &ConfigSnapshot, name: ServiceKey) {
        for key in self.reads.remove(&name).into_iter().flatten() {
            self.readers.remove(&key, &name);
        }
        // The service's entries may spell its name differently. Any fixed choice will do.
        let spelling = |kind| {
            let entry = config.entry(&ConfigKey::for_service(kind, &name))?;
            entry.key().service()
        };
        let spellings = ConfigKind::DISCOVERY_CHAIN.into_iter().filter_map(spelling);
        let Some(service) = spellings.max() else {
            return self.routing.set_chain(&name, None);
        };
        let reader = RecordingReader {
            config,
            reads: RefCell::default(),
        };
        let targets = DiscoveryChain::compile(&reader, &service, TrafficOrigin::Peer)
            .map(|chain| chain.services());
        self.routing
            .set_chain(&name, Some(ChainTargets { service, targets }));
        let reads = reader.reads.into_inner();
        for key in &reads {
            self.readers.insert(key.clone(), name.clone());
        }
        self.reads.insert(name, reads);
    }
}

impl ConfigReader for RecordingReader<'_> {
    fn entry(&self, key: &ConfigKey) -> Option<ConfigEntry> {
        // Every chain reads `proxy-defaults`, but only `default_protocol` can change a chain's targets.
        if key.kind() != ConfigKind::ProxyDefaults {
            self.reads.borrow_mut().insert(key.clone());
        }
        self.config.entry(key)
    }

    fn default_protocol(&self, partition: &Partition) -> Protocol {
        let key = ConfigKey::singleton(ConfigKind::ProxyDefaults, partition);
        self.reads.borrow_mut().extend(key);
        self.config.default_protocol(partition)
    }

    /// Returns nothing, because a peer's calls never fail over.
    fn default_failover_group(&self, _: &Partition) -> Option<ConfigEntry> {
        None
    }
}
