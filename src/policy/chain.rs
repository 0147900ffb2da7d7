//! Compiles a service's discovery chain.
//!
//! As in Consul, traffic passes through the service's `service-router`, then any `service-splitter`
//! entries, then `service-resolver` entries. The compiler flattens those stages into a list of
//! routes. Each route has weighted splits, and each split has its targets in failover order.

use std::{sync::Arc, time::Duration};

use super::config_snapshot::ConfigReader;
use crate::{
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Partition, Period, Protocol, ServiceKey,
        config::{
            hash_policy::{HashPolicy, RingHashConfig},
            headers::HeaderEdit,
            resolver::{Balancing, ServiceReference, ServiceResolver, Subset},
            router::Route,
            splitter::TOTAL_WEIGHT,
        },
        name::{Pattern, SubsetName},
    },
    runtime::error::{Result, ResultExt, ensure, error},
};

/// The maximum number of nested splitters, and of consecutive redirects.
const MAX_DEPTH: usize = 32;
/// The maximum number of splits in a chain, summed over all of its routes.
const MAX_SPLITS: usize = 1024;

/// The compiled routing rules for one service.
pub(crate) struct DiscoveryChain {
    pub(crate) protocol: Protocol,
    /// Each route with its splits. A request takes the first route that matches, and the last route
    /// matches every request.
    pub(crate) routes: Vec<(Arc<Route>, Vec<ChainSplit>)>,
}

/// A weighted share of a route's traffic, with the settings that apply to that share.
#[derive(Clone, Default)]
pub(crate) struct ChainSplit {
    /// The fraction of the route's traffic, from 0 to 1.
    pub(crate) share: f64,
    pub(crate) request_headers: Vec<HeaderEdit>,
    pub(crate) response_headers: Vec<HeaderEdit>,
    /// The targets in failover order. Traffic goes to the first target that has a working endpoint.
    pub(crate) targets: Vec<Destination>,
    pub(crate) connect_timeout: Option<Duration>,
    pub(crate) request_timeout: Option<Duration>,
    /// Whether all the targets take traffic at once, instead of in failover order.
    pub(crate) merges_targets: bool,
    /// Whether the endpoints of each target are ordered by their distance from the caller.
    pub(crate) prefers_nearby: bool,
    pub(crate) balancing: Balancing,
    /// What to hash. The list is empty unless `balancing` is by a hash.
    pub(crate) hash_policies: Vec<HashPolicy>,
    pub(crate) ring: RingHashConfig,
}

/// A resolved target: a service, optionally narrowed to a subset of its instances.
#[derive(Clone, PartialEq)]
pub(crate) struct Destination {
    pub(crate) service: ServiceKey,
    pub(crate) subset: Option<(SubsetName, Subset)>,
}

/// The origin of the traffic that a chain is compiled for.
#[derive(Clone, Copy)]
pub(crate) enum TrafficOrigin<'a> {
    /// Traffic from a local service in the given partition.
    Local(&'a Partition),
    /// Traffic from a peer. It must stay in the exporting partition, and never fails over.
    Peer,
}

/// A target as a config entry names it, before redirects and default subsets are applied.
#[derive(Clone)]
struct UnresolvedTarget {
    service: ServiceKey,
    subset: Option<SubsetName>,
    /// The entry that selected `subset`. It is named in the error if the subset does not exist.
    subset_chosen_by: Option<ConfigKey>,
}

/// The state for compiling one chain.
struct Compiler<'a> {
    config: &'a dyn ConfigReader,
    /// The service whose chain is being compiled.
    root_service: &'a ServiceKey,
    /// The protocol of `root_service`, which the chain's local targets must share.
    protocol: Protocol,
    origin: TrafficOrigin<'a>,
    /// The number of splits produced so far, which is limited to [`MAX_SPLITS`].
    split_count: usize,
}

impl DiscoveryChain {
    /// Compiles the chain of `service`. Fails if the entries are inconsistent, for example if
    /// redirects form a cycle or a subset is undefined.
    pub(crate) fn compile(
        config: &dyn ConfigReader,
        service: &ServiceKey,
        origin: TrafficOrigin<'_>,
    ) -> Result<Self> {
        let protocol = config.protocol(service);
        let mut compiler = Compiler {
            config,
            root_service: service,
            protocol,
            origin,
            split_count: 0,
        };
        let router = compiler.http_only_entry(ConfigKind::ServiceRouter, service)?;
        let configured_routes = router
            .iter()
            .filter_map(ConfigEntry::as_router)
            .flat_map(|router| router.routes.clone());
        let routes = configured_routes.chain([Route::default()]).map(|route| {
            let destination = &route.destination;
            let root_target = UnresolvedTarget {
                service: service.clone(),
                subset: None,
                subset_chosen_by: None,
            };
            let target =
                root_target.follow_reference(ConfigKind::ServiceRouter, &route.reference());
            let all_traffic = ChainSplit {
                share: 1.0,
                request_headers: destination.request_headers.parse()?,
                response_headers: destination.response_headers.parse()?,
                ..ChainSplit::default()
            };
            let splits = compiler.expand_splitters(target, all_traffic, &[])?;
            Ok((Arc::new(route), splits))
        });
        Ok(Self {
            protocol,
            routes: routes.collect::<Result<_>>()?,
        })
    }

    /// Returns a chain that sends all traffic to `destination`, without consulting any config
    /// entry.
    pub(crate) fn direct(destination: Destination) -> Self {
        let split = ChainSplit {
            share: 1.0,
            targets: vec![destination],
            ..ChainSplit::default()
        };
        Self {
            protocol: Protocol::Tcp,
            routes: vec![(Arc::default(), vec![split])],
        }
    }

    /// Returns every service that the chain can send traffic to, sorted and without duplicates.
    pub(crate) fn services(&self) -> Vec<ServiceKey> {
        let targets = self
            .routes
            .iter()
            .flat_map(|(_, splits)| splits)
            .flat_map(|split| &split.targets);
        let mut services: Vec<_> = targets.map(|target| target.service.clone()).collect();
        services.sort();
        services.dedup();
        services
    }
}

impl Compiler<'_> {
    /// Divides the share of `parent` according to the splitter of `target`, recursively, and
    /// resolves each resulting split.
    ///
    /// `splitter_path` lists the services whose splitters have been applied on the way here.
    fn expand_splitters(
        &mut self,
        target: UnresolvedTarget,
        parent: ChainSplit,
        splitter_path: &[ServiceKey],
    ) -> Result<Vec<ChainSplit>> {
        let service = target.service.lowercased();
        // A splitter is not applied to an explicit subset, or to a split that points back at the
        // splitter's own service.
        let entry = if target.subset.is_some() || splitter_path.last() == Some(&service) {
            None
        } else {
            self.http_only_entry(ConfigKind::ServiceSplitter, &service)?
        };
        let Some(splitter) = entry.as_ref().and_then(ConfigEntry::as_splitter) else {
            return Ok(vec![self.resolve(target, parent)?]);
        };
        let splitter_path = extend_path(splitter_path, service, "splits")?;
        let mut splits = Vec::new();
        for split in &splitter.splits {
            let next = target.follow_reference(ConfigKind::ServiceSplitter, &split.reference());
            // The header edits of the route and of enclosing splitters are applied last, so they
            // override this split's edits.
            let child = ChainSplit {
                share: parent.share * f64::from(split.scaled_weight()) / f64::from(TOTAL_WEIGHT),
                request_headers: [
                    split.request_headers.parse()?,
                    parent.request_headers.clone(),
                ]
                .concat(),
                response_headers: [
                    split.response_headers.parse()?,
                    parent.response_headers.clone(),
                ]
                .concat(),
                ..ChainSplit::default()
            };
            splits.extend(self.expand_splitters(next, child, &splitter_path)?);
        }
        Ok(splits)
    }

    /// Applies resolvers to `target`, and fills in the targets, timeouts and load balancing of
    /// `split`.
    fn resolve(&mut self, target: UnresolvedTarget, mut split: ChainSplit) -> Result<ChainSplit> {
        self.split_count += 1;
        ensure!(
            self.split_count <= MAX_SPLITS,
            TooLarge,
            "{} has over {MAX_SPLITS} routes and splits",
            self.root_service
        );
        let mut resolvers = Vec::new();
        let (target, group) = self.follow_redirects(target, &mut resolvers)?;
        // Along the redirects, the last resolver that sets a timeout decides that timeout. The last
        // resolver always decides the load balancing.
        for resolver in resolvers.iter().filter_map(ConfigEntry::as_resolver) {
            let non_zero = |period: Period| Some(period.0).filter(|period| !period.is_zero());
            split.connect_timeout = non_zero(resolver.connect_timeout).or(split.connect_timeout);
            split.request_timeout = non_zero(resolver.request_timeout).or(split.request_timeout);
            split.balancing = resolver.balancing();
            split.hash_policies = resolver.hash_policies().to_vec();
            split.ring = resolver.ring();
        }
        split.prefers_nearby = self.prefers_nearby(resolvers.last());
        let hashes_requests = split
            .hash_policies
            .iter()
            .any(|policy| policy.field.is_some());
        if let Some(entry) = resolvers.last().filter(|_| hashes_requests) {
            ensure!(
                self.protocol.is_http_like(),
                Invalid,
                "the HashPolicies of {} read HTTP requests, so the service-defaults of {} must set \
                 Protocol to http, http2 or grpc",
                entry.key(),
                self.root_service
            );
        }
        let TrafficOrigin::Local(caller_partition) = self.origin else {
            let stays_in_partition = target.service.scope() == self.root_service.scope();
            ensure!(
                stays_in_partition,
                Invalid,
                "{} leads to {}, outside its partition",
                self.root_service,
                target.service
            );
            return Ok(ChainSplit {
                targets: vec![self.destination_with_same_protocol(&target)?],
                ..split
            });
        };
        let resolver_entry = self.resolver_entry(&target.service)?;
        // A sameness group with `DefaultForFailover` applies only to services that are in the
        // caller's partition and have no resolver.
        let uses_default_group = resolver_entry.is_none()
            && target.service.peer.is_none()
            && target.service.partition == *caller_partition;
        let group = group.or_else(|| {
            uses_default_group
                .then(|| self.config.default_failover_group(caller_partition))
                .flatten()
        });
        split.targets = self.expand_group(&target, group)?;
        let subset = split
            .targets
            .first()
            .and_then(|primary| primary.subset.clone())
            .map(|(name, _)| name);
        let failover = resolver_entry
            .as_ref()
            .and_then(ConfigEntry::as_resolver)
            .and_then(|ServiceResolver { failover, .. }| {
                subset
                    .clone()
                    .and_then(|subset| failover.get(&Pattern::Exact(subset)))
                    .or(failover.get(&Pattern::Any))
            });
        if failover.is_some_and(|failover| failover.policy.balances_by_latency()) {
            split.merges_targets = true;
            split.balancing = Balancing::PeakEwma;
        }
        for reference in failover.into_iter().flat_map(|failover| failover.targets()) {
            let primary = UnresolvedTarget {
                subset: subset.clone(),
                ..target.clone()
            };
            let next = primary.follow_reference(ConfigKind::ServiceResolver, &reference);
            let (next, group) = match self.referenced_group(&reference, &target.service)? {
                Some(group) => (next, Some(group)),
                None => self.follow_redirects(next, &mut Vec::new())?,
            };
            for destination in self.expand_group(&next, group)? {
                if !split.targets.contains(&destination) {
                    split.targets.push(destination);
                }
            }
        }
        Ok(split)
    }

    /// Returns the `PrioritizeByLocality` setting of `resolver`, or else that of `proxy-defaults`.
    fn prefers_nearby(&self, resolver: Option<&ConfigEntry>) -> bool {
        let from_defaults = || {
            let partition = &self.root_service.partition;
            let entry = self
                .config
                .singleton(ConfigKind::ProxyDefaults, partition)?;
            entry.as_proxy_defaults()?.prioritize_by_locality.get()
        };
        resolver
            .and_then(|entry| entry.as_resolver()?.prioritize_by_locality.get())
            .or_else(from_defaults)
            .unwrap_or(false)
    }

    /// Follows resolver redirects from `target`, and appends each resolver that it visits to
    /// `resolvers`.
    ///
    /// Returns the final target, and the entry of the sameness group that the last redirect names,
    /// if it names one. With a group, traffic goes to the service that has the final target's name
    /// in each of the group's members.
    fn follow_redirects(
        &self,
        mut target: UnresolvedTarget,
        resolvers: &mut Vec<ConfigEntry>,
    ) -> Result<(UnresolvedTarget, Option<ConfigEntry>)> {
        let mut visited = Vec::new();
        while let Some(entry) = self.resolver_entry(&target.service)? {
            resolvers.push(entry.clone());
            let Some(redirect) = entry
                .as_resolver()
                .and_then(|resolver| resolver.redirect.as_ref())
            else {
                break;
            };
            let redirected_service = target.service.lowercased();
            let group = self.referenced_group(redirect, &target.service)?;
            target = target.follow_reference(ConfigKind::ServiceResolver, redirect);
            if group.is_some() || target.service.lowercased() == redirected_service {
                return Ok((target, group));
            }
            visited = extend_path(&visited, redirected_service, "redirects")?;
        }
        Ok((target, None))
    }

    /// Returns one destination for each member of the sameness group `group`, in the group's order.
    /// Without a group, returns `target` alone.
    fn expand_group(
        &self,
        target: &UnresolvedTarget,
        group: Option<ConfigEntry>,
    ) -> Result<Vec<Destination>> {
        let Some((key, group)) = group
            .as_ref()
            .and_then(|entry| Some((entry.key(), entry.as_group()?)))
        else {
            return Ok(vec![self.destination_with_same_protocol(target)?]);
        };
        let ServiceKey {
            namespace, name, ..
        } = &target.service;
        let members = group
            .members(&key.partition)
            .map(|scope| scope.service(namespace.clone(), name.clone()));
        let member_destination = |service: ServiceKey| {
            let subset = target.subset.clone().filter(|_| service == target.service);
            self.destination(&UnresolvedTarget {
                service,
                subset,
                subset_chosen_by: target.subset_chosen_by.clone(),
            })
        };
        members.map(member_destination).collect()
    }

    /// Converts `target` to a destination, and fails if its protocol differs from the chain's. A
    /// peer's service is not checked, because it has no local config entries.
    fn destination_with_same_protocol(&self, target: &UnresolvedTarget) -> Result<Destination> {
        let service = &target.service;
        if service.peer.is_none() {
            let target_protocol = self.config.protocol(service);
            ensure!(
                target_protocol == self.protocol,
                Invalid,
                "{} speaks {}, but leads to {service}, which speaks {target_protocol}",
                self.root_service,
                self.protocol
            );
        }
        self.destination(target)
    }

    /// Converts `target` to a destination by looking up the definition of its subset. A target
    /// without a subset gets its resolver's default subset, if there is one.
    fn destination(&self, target: &UnresolvedTarget) -> Result<Destination> {
        let UnresolvedTarget {
            service,
            subset,
            subset_chosen_by,
        } = target;
        service.name.check_mesh_name()?;
        let entry = self.resolver_entry(service)?;
        let resolver = entry.as_ref().and_then(ConfigEntry::as_resolver);
        let subset = subset
            .as_ref()
            .or(resolver.and_then(|resolver| resolver.default_subset.as_ref()));
        let look_up_subset = |name: &SubsetName| {
            let subset = resolver.and_then(|resolver| resolver.subsets.get(name));
            let missing_subset = || {
                let needed_by = subset_chosen_by
                    .as_ref()
                    .map(|key| format!(", which {key} needs"))
                    .unwrap_or_default();
                error!(
                    Invalid,
                    "{service} has no subset {name}{needed_by}; define it in the service-resolver \
                     of {service}"
                )
            };
            subset
                .map(|subset| (name.clone(), subset.clone()))
                .ok_or_else(missing_subset)
        };
        Ok(Destination {
            service: service.clone(),
            subset: subset.map(look_up_subset).transpose()?,
        })
    }

    /// Returns the sameness group that `reference` names, if any, from the partition of `referrer`.
    /// Fails if the group does not exist.
    fn referenced_group(
        &self,
        reference: &ServiceReference,
        referrer: &ServiceKey,
    ) -> Result<Option<ConfigEntry>> {
        let find = |name| {
            let key = ConfigKey::sameness_group(name, &referrer.partition);
            self.config
                .entry(&key)
                .ok_or_else(|| error!(Invalid, "{key} does not exist; write it first"))
        };
        reference
            .sameness_group
            .as_ref()
            .map(find)
            .transpose()
            .at("SamenessGroup")
    }

    /// Returns the `service-resolver` entry of `service`. A peer's service never has one.
    fn resolver_entry(&self, service: &ServiceKey) -> Result<Option<ConfigEntry>> {
        let key = service
            .peer
            .is_none()
            .then(|| ConfigKey::for_service(ConfigKind::ServiceResolver, service));
        key.and_then(|key| self.config.entry(&key))
            .map(ConfigEntry::require_supported)
            .transpose()
    }

    /// Returns the router or splitter entry of `service`, depending on `kind`. Routers and
    /// splitters act on individual requests, so the lookup fails if the entry exists for a service
    /// whose protocol is not HTTP-based.
    fn http_only_entry(
        &self,
        kind: ConfigKind,
        service: &ServiceKey,
    ) -> Result<Option<ConfigEntry>> {
        let entry = self.config.entry(&ConfigKey::for_service(kind, service));
        ensure!(
            entry.is_none() || self.config.protocol(service).is_http_like(),
            Invalid,
            "{service} has a {kind}, so its service-defaults must set Protocol to http, http2 or \
             grpc"
        );
        entry.map(ConfigEntry::require_supported).transpose()
    }
}

impl UnresolvedTarget {
    /// Returns the target that `reference` points to. The reference comes from this service's entry
    /// of `kind`.
    ///
    /// A subset belongs to one service, so the current subset is kept only if the reference stays
    /// on the same service.
    fn follow_reference(&self, kind: ConfigKind, reference: &ServiceReference) -> Self {
        let from = &self.service;
        let service = reference.resolve(from);
        let inherited_subset = self
            .subset
            .clone()
            .filter(|_| service.lowercased() == from.lowercased());
        let subset_chosen_by = reference
            .service_subset
            .as_ref()
            .map(|_| ConfigKey::for_service(kind, from));
        Self {
            subset: reference.service_subset.clone().or(inherited_subset),
            service,
            subset_chosen_by: subset_chosen_by.or_else(|| self.subset_chosen_by.clone()),
        }
    }
}

/// Returns `path` with `next` appended. Fails if that creates a cycle or exceeds [`MAX_DEPTH`].
///
/// `step_kind` is the word for the path's steps in error messages: "splits" or "redirects".
fn extend_path(path: &[ServiceKey], next: ServiceKey, step_kind: &str) -> Result<Vec<ServiceKey>> {
    let is_cycle = path.contains(&next);
    let path = [path, &[next]].concat();
    let format_path = || {
        path.iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>()
            .join(" -> ")
    };
    ensure!(
        !is_cycle,
        Invalid,
        "the {step_kind} go in a circle: {}",
        format_path()
    );
    ensure!(
        path.len() <= MAX_DEPTH,
        TooLarge,
        "there are more than {MAX_DEPTH} {step_kind} in a row"
    );
    Ok(path)
}
