//! [`ExportSet`]: the services that a partition exports, indexed by peer and by partition.
//!
//! Wildcards are stored unexpanded, so the set does not change when services are registered. In
//! this file, an *audience* is a peer or another partition that services are exported to. An
//! audience is represented as a `Scope`: it is the scope's peer if there is one, and otherwise the
//! scope's partition.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::routing::ExportRouting;
use crate::{
    model::{
        ConfigEntry, Namespace, Partition, PeerName, Scope, ServiceKey, ServiceName,
        config::exports::{ExportedService, is_exportable},
        name::{Pattern, check_wildcards},
        target::{Consumer, Target},
    },
    runtime::error::{Result, ResultExt, ensure},
    tls::{
        bundle::{PeerBundle, TrustBundle},
        trust::Trust,
    },
};

/// The services of one partition that each peer, and each other partition, may discover and call.
///
/// Each of those peers and partitions is a *consumer*, and gets the union of all the exports that
/// name it.
///
/// ```
/// use meshpact::{Consumer, parts::ExportSet};
///
/// let exports = ExportSet::default()
///     .with("api", Consumer::peer("west"))?
///     .with("*", Consumer::peer("backup"))?;
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ExportSet {
    peers: Arc<BTreeMap<PeerName, ExportedNames>>,
    partitions: Arc<BTreeMap<Partition, ExportedNames>>,
    /// What is exported to at least one audience.
    anyone: Arc<ExportedNames>,
    /// The exported names that have an uppercase letter, by lowercased name.
    mixed_case: Arc<BTreeMap<ServiceName, BTreeSet<ServiceName>>>,
    /// The partition's discovery chains. Empty until `with_routing` attaches them.
    pub(crate) routing: Arc<ExportRouting>,
}

/// The (namespace, service name) patterns that are exported to one audience.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct ExportedNames {
    exact: BTreeSet<NamePattern>,
    wildcards: BTreeSet<NamePattern>,
}

type NamePattern = (Pattern<Namespace>, Pattern<ServiceName>);

impl ExportSet {
    /// Exports `service` to `consumer`. The name `*` exports every local service other than sidecar
    /// proxies and gateways.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if a name is malformed, or if `consumer` is a sameness group: export to
    /// each of the group's members instead.
    pub fn with(mut self, service: impl Into<Target>, consumer: Consumer) -> Result<Self> {
        let item = Self::exported_service(&service.into(), &consumer)?;
        let consumer = consumer.parse()?;
        ensure!(
            consumer.sameness_group.is_none(),
            Invalid.at("SamenessGroup"),
            "is not supported here; export to each of the group's members instead"
        );
        self.insert(
            Scope::new(consumer.partition.unwrap_or_default(), consumer.peer),
            &item,
        );
        Ok(self)
    }

    /// Returns whether `service` is exported to `peer`. A service that was imported from a peer is
    /// never exported.
    pub fn covers(&self, service: &ServiceKey, peer: &PeerName) -> bool {
        self.peers
            .get(peer)
            .is_some_and(|exported| exported.covers(service))
    }

    /// Returns whether `service` is exported to `audience`, which is a peer or another partition.
    pub(crate) fn is_exported_to(&self, service: &ServiceKey, audience: &Scope) -> bool {
        self.exported_names(Some(audience))
            .is_some_and(|exported| exported.covers(service))
    }

    /// Returns the namespace and name patterns that are exported to `audience`.
    pub(crate) fn patterns_exported_to(
        &self,
        audience: &Scope,
    ) -> impl Iterator<Item = &NamePattern> + use<'_> {
        self.exported_names(Some(audience))
            .into_iter()
            .flat_map(|exported| exported.wildcards.union(&exported.exact))
    }

    /// Returns whether calls from `audience` may be delivered to `service`.
    ///
    /// A peer may reach a service that is not exported itself, by calling an exported name that
    /// this cluster's gateway routes to the service. Another partition may reach only the services
    /// that are exported to it. Callers in that partition evaluate the discovery chain themselves,
    /// so nothing would force them to follow the chain's rules.
    pub(crate) fn accepts_calls_from(&self, service: &ServiceKey, audience: &Scope) -> bool {
        match audience.peer {
            Some(_) => self
                .exported_names_routed_to(service, audience)
                .next()
                .is_some(),
            None => self.is_exported_to(service, audience),
        }
    }

    /// Returns the names exported to `audience` that lead to `service`. The candidates are the
    /// service's own name, and the names of the services whose chains lead to `service`.
    pub(crate) fn exported_names_routed_to<'a>(
        &'a self,
        service: &'a ServiceKey,
        audience: &'a Scope,
    ) -> impl Iterator<Item = &'a ServiceKey> {
        self.routing
            .names_routed_to(service)
            .filter(move |name| self.is_exported_to(name, audience))
    }

    /// Returns whether the service `lowercased` is exported to `audience`, ignoring the case of the
    /// service's name. This method is for names taken from a TLS server name, which does not
    /// preserve case.
    pub(crate) fn is_exported_to_ignoring_case(
        &self,
        lowercased: &ServiceKey,
        audience: &Scope,
    ) -> bool {
        self.spellings_of(lowercased)
            .any(|service| self.is_exported_to(&service, audience))
    }

    /// Returns the service `lowercased`, and each other spelling of its name that is exported.
    pub(super) fn spellings_of<'a>(
        &'a self,
        lowercased: &'a ServiceKey,
    ) -> impl Iterator<Item = ServiceKey> {
        let others = self.mixed_case.get(&lowercased.name).into_iter().flatten();
        others
            .chain([&lowercased.name])
            .map(|name| lowercased.with_name(name.clone()))
    }

    /// Returns whether this set and `other` are clones that differ at most in their routing.
    pub(super) fn shares_patterns_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.anyone, &other.anyone)
    }

    /// Returns the trust configuration with which `service` verifies its callers. The configuration
    /// trusts the service's own partition, and only those peers and other partitions that may call
    /// the service.
    pub(crate) fn trust_for(
        &self,
        service: &ServiceKey,
        roots: &TrustBundle,
        bundles: &[PeerBundle],
    ) -> Trust {
        let local_partition = &service.partition;
        let is_admitted = |partition: &Partition, peer| {
            self.accepts_calls_from(service, &Scope::new(partition.clone(), peer))
        };
        let peers: Vec<_> = bundles
            .iter()
            .filter(|bundle| is_admitted(local_partition, Some(bundle.peer.clone())))
            .cloned()
            .collect();
        let other_partitions = self
            .partitions
            .keys()
            .filter(|partition| is_admitted(partition, None));
        Trust::new(roots, &peers)
            .restricted_to_partitions(local_partition, other_partitions.cloned().collect())
    }

    /// Builds the item of an `exported-services` entry that exports `service` to `consumer`.
    pub(crate) fn exported_service(
        service: &Target,
        consumer: &Consumer,
    ) -> Result<ExportedService> {
        ensure!(
            service.peer.is_none(),
            Invalid.at("Peer"),
            "an imported service cannot be exported again"
        );
        let namespace = service
            .namespace
            .as_deref()
            .map(str::parse)
            .transpose()
            .at("Namespace")?
            .unwrap_or_default();
        let name = service.name.parse().at("Name")?;
        check_wildcards(&namespace, &name)?;
        Ok(ExportedService {
            name,
            namespace,
            consumers: vec![consumer.parse()?],
        })
    }

    /// Builds the set from an `exported-services` entry. Consumers that are sameness groups are
    /// expanded to their members, using the entries in `groups`.
    pub(crate) fn from_entry(entry: &ConfigEntry, groups: &[ConfigEntry]) -> Self {
        let local_partition = &entry.key().partition;
        let mut set = Self::default();
        for item in entry
            .as_exports()
            .into_iter()
            .flat_map(|body| &body.services)
        {
            let audiences = item
                .consumers
                .iter()
                .flat_map(|consumer| consumer.expand(local_partition, groups));
            for audience in audiences.filter(|audience| {
                audience.peer.is_some() || audience.partition != *local_partition
            }) {
                set.insert(audience, item);
            }
        }
        set
    }

    /// Returns a copy of the set that takes the discovery chains in `routing` into account.
    pub(crate) fn with_routing(&self, routing: &Arc<ExportRouting>) -> Self {
        Self {
            routing: routing.clone(),
            ..self.clone()
        }
    }

    /// Returns the peers and other partitions to which `local_partition` exports anything.
    pub(crate) fn audiences(&self, local_partition: &Partition) -> impl Iterator<Item = Scope> {
        let peers = self
            .peers
            .keys()
            .map(|peer| Scope::new(local_partition.clone(), Some(peer.clone())));
        peers.chain(
            self.partitions
                .keys()
                .map(|partition| Scope::new(partition.clone(), None)),
        )
    }

    /// Returns what is exported to `audience`, or for `None` to at least one audience.
    pub(super) fn exported_names(&self, audience: Option<&Scope>) -> Option<&ExportedNames> {
        let Some(audience) = audience else {
            return Some(&self.anyone);
        };
        match &audience.peer {
            Some(peer) => self.peers.get(peer),
            None => self.partitions.get(&audience.partition),
        }
    }

    fn insert(&mut self, audience: Scope, item: &ExportedService) {
        let exported = match audience.peer {
            Some(peer) => Arc::make_mut(&mut self.peers).entry(peer).or_default(),
            None => Arc::make_mut(&mut self.partitions)
                .entry(audience.partition)
                .or_default(),
        };
        exported.insert(item);
        Arc::make_mut(&mut self.anyone).insert(item);
        if let Some(name) = item.name.exact().filter(|name| name.lowercased() != **name) {
            let spellings = Arc::make_mut(&mut self.mixed_case).entry(name.lowercased());
            spellings.or_default().insert(name.clone());
        }
    }
}

impl ExportedNames {
    fn insert(&mut self, item: &ExportedService) {
        let patterns = if item.name.is_any() {
            &mut self.wildcards
        } else {
            &mut self.exact
        };
        patterns.insert((item.namespace.clone(), item.name.clone()));
    }

    /// Returns whether a pattern matches `service`. Imported services, sidecar proxies and the
    /// `consul` service never match.
    pub(super) fn covers(&self, service: &ServiceKey) -> bool {
        let matches_wildcard = [Pattern::Exact(service.namespace.clone()), Pattern::Any]
            .into_iter()
            .any(|namespace| self.wildcards.contains(&(namespace, Pattern::Any)));
        service.peer.is_none()
            && (matches_wildcard || self.lists(service))
            && is_exportable(&service.name)
    }

    /// Returns whether `service` is exported by its name.
    pub(super) fn lists(&self, service: &ServiceKey) -> bool {
        self.exact.contains(&(
            Pattern::Exact(service.namespace.clone()),
            Pattern::Exact(service.name.clone()),
        ))
    }

    /// Returns the lowercased services that only one of `self` and `other` exports by name.
    pub(super) fn listed_in_only_one<'a>(
        &'a self,
        other: &'a Self,
        partition: &Partition,
    ) -> impl Iterator<Item = ServiceKey> + use<'a> {
        let scope = Scope::new(partition.clone(), None);
        let patterns = self.exact.symmetric_difference(&other.exact);
        patterns.filter_map(move |(namespace, name)| {
            Some(scope.service(namespace.exact()?.clone(), name.exact()?.lowercased()))
        })
    }

    pub(super) fn has_wildcard(&self) -> bool {
        !self.wildcards.is_empty()
    }

    pub(super) fn has_same_wildcards(&self, other: &Self) -> bool {
        self.wildcards == other.wildcards
    }
}
