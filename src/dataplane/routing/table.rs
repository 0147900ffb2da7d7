//! The route table of one upstream: its discovery chain, compiled together with the endpoints of
//! every destination.
//!
//! A route has one `RouteTarget` for each of its weighted splits. A `RouteTarget` has *tiers*, in
//! failover order: normally one for each destination. A tier balances over *backends*, each of which
//! is an endpoint with its connection pool and its ejection state.

use std::{collections::HashSet, sync::Arc};

use super::{
    backend::Backend,
    backend_cache::{BackendCache, LocalBackends},
    balancer::Balancer,
    breaker::CircuitBreaker,
    discovery::LocalCluster,
    endpoint::{Endpoint, Uncompared},
    hash_table::HashTable,
    inputs::RoutingInputs,
    target::RouteTarget,
    tier::Tier,
    upstream_settings::UpstreamSettings,
};
use crate::{
    model::{
        ConfigKey, ConfigKind, Health, Protocol, ServiceKey,
        config::{http_match::RequestHead, router::Route},
        target::UpstreamOptions,
    },
    policy::{
        chain::{ChainSplit, Destination, DiscoveryChain, TrafficOrigin},
        config_snapshot::ConfigReader,
    },
    runtime::error::{Result, ensure, error},
};

/// An immutable snapshot of where the calls to one upstream go. `P` is the type of each backend's
/// connection pool.
pub(crate) struct RouteTable<P> {
    /// The upstream's protocol. It is `None` for an imported service while no imported instance
    /// states the protocol.
    pub(crate) protocol: Option<Protocol>,
    /// The protocol to assume when `protocol` is `None`: the last protocol seen for this upstream,
    /// or else the protocol that the caller's own settings give this upstream.
    pub(crate) presumed_protocol: Option<Protocol>,
    /// The most recent `protocol` that was not `None`, carried over from earlier tables.
    last_protocol: Option<Protocol>,
    /// The routes in matching order, each as a balancer over its splits. The last is the default
    /// route, which matches every request.
    routes: Vec<Balancer<Arc<RouteTarget<P>>>>,
    breaker: CircuitBreaker,
    local_destinations: Vec<LocalBackends<P>>,
}

/// Whose calls a route table is for. This decides how much of the discovery chain applies.
#[derive(Clone)]
pub(crate) enum CallerKind {
    /// A service in this cluster, which runs the whole discovery chain.
    Service(ServiceKey),
    /// A gateway that is handling a peer's call to an exported service.
    GatewayIngress,
    /// A gateway that is relaying a connection whose caller has already run the discovery chain.
    GatewayRelay,
}

/// The state of one compilation.
struct TableBuilder<'a, P> {
    inputs: &'a RoutingInputs<'a>,
    local: &'a LocalCluster,
    caller_kind: &'a CallerKind,
    settings: UpstreamSettings,
    breaker: CircuitBreaker,
    backends: BackendCache<'a, P>,
    /// The hash tables of the previous route table, and those built so far. They are reused, so that
    /// a hash table is built only when its endpoints change.
    hash_tables: Vec<Arc<HashTable>>,
}

impl<P: Default> RouteTable<P> {
    /// Compiles the table for `service`. Endpoints that were also in the `previous` table keep
    /// their connections and their ejection state.
    pub(crate) fn compile(
        inputs: &RoutingInputs<'_>,
        local: &LocalCluster,
        caller_kind: &CallerKind,
        service: &ServiceKey,
        options: &UpstreamOptions,
        previous: Option<&Self>,
    ) -> Self {
        let backends = BackendCache::new(
            previous.into_iter().flat_map(Self::backends),
            previous.map_or(&[], |previous| &previous.local_destinations),
        );
        let hash_tables = previous
            .into_iter()
            .flat_map(Self::targets)
            .flat_map(|route_target| &route_target.tiers)
            .filter_map(|tier| tier.hash_table.clone())
            .collect();
        let settings = match caller_kind {
            CallerKind::Service(caller) => {
                UpstreamSettings::lookup(inputs, caller, service, options)
            }
            CallerKind::GatewayIngress | CallerKind::GatewayRelay => UpstreamSettings::default(),
        };
        let previous_breaker = previous.map(|previous| previous.breaker.clone());
        let mut builder = TableBuilder {
            breaker: previous_breaker
                .unwrap_or_default()
                .with_limits(settings.limits),
            inputs,
            local,
            caller_kind,
            settings,
            backends,
            hash_tables,
        };
        let protocol = match service.peer {
            Some(_) => inputs
                .mesh_instances(service)
                .iter()
                .find_map(|instance| Some(instance.service.connect.peer_meta.as_ref()?.protocol)),
            None => Some(
                builder
                    .settings
                    .protocol
                    .unwrap_or_else(|| inputs.protocol(service)),
            ),
        };
        let routes = match builder.chain(service, options) {
            Ok(chain) => chain
                .routes
                .into_iter()
                .map(|(route, splits)| builder.build_splits(service, &route, splits))
                .collect(),
            Err(error) => {
                let route_target =
                    builder.build_target(service, &Arc::default(), ChainSplit::default());
                vec![Balancer::new(
                    vec![Arc::new(RouteTarget {
                        no_endpoint_error: Some(error),
                        ..route_target
                    })],
                    |_| 1,
                )]
            }
        };
        let last_protocol = protocol.or(previous.and_then(|previous| previous.last_protocol));
        let presumed_protocol = last_protocol.or(builder.settings.protocol);
        Self {
            protocol,
            presumed_protocol,
            last_protocol,
            routes,
            breaker: builder.breaker,
            local_destinations: builder.backends.destinations,
        }
    }
}

impl<P> RouteTable<P> {
    /// Picks the target for one call: the first route that matches `request`, and then one of its
    /// splits by weight. Without a request, only the default route applies.
    pub(crate) fn pick(&self, request: Option<RequestHead<'_>>) -> Option<&Arc<RouteTarget<P>>> {
        let (default_route, conditional_routes) = self.routes.split_last()?;
        let matches_request = |splits: &&Balancer<Arc<RouteTarget<P>>>| {
            let criteria = splits
                .items()
                .first()
                .map(|route_target| &route_target.route.criteria.http);
            criteria
                .zip(request)
                .is_some_and(|(criteria, request)| criteria.matches(request))
        };
        conditional_routes
            .iter()
            .find(matches_request)
            .unwrap_or(default_route)
            .next()
    }

    /// Returns the endpoints in the first failover tier of each split of the default route. If
    /// there are several splits, the weights are scaled so that each split's endpoints add up to
    /// that split's share of 10,000.
    pub(crate) fn endpoints(&self) -> Vec<Endpoint> {
        let targets = self.routes.last().map_or(&[][..], Balancer::items);
        let mut endpoints = Vec::new();
        for route_target in targets {
            let tier = route_target.tiers.first().map_or(&[][..], Tier::backends);
            let total: f64 = tier
                .iter()
                .map(|backend| f64::from(backend.endpoint.weight()))
                .sum();
            let scale = if targets.len() > 1 {
                route_target.split.share * 10_000.0 / total
            } else {
                1.0
            };
            let weighted = |endpoint: &Endpoint| {
                endpoint.with_weight((f64::from(endpoint.weight()) * scale).round().max(1.0) as u16)
            };
            endpoints.extend(tier.iter().map(|backend| Endpoint {
                labels: Uncompared(backend.labels.lock().clone()),
                ..weighted(&backend.endpoint)
            }));
        }
        endpoints
    }

    pub(crate) fn targets(&self) -> impl Iterator<Item = &Arc<RouteTarget<P>>> {
        self.routes.iter().flat_map(Balancer::items)
    }

    pub(crate) fn backends(&self) -> impl Iterator<Item = &Arc<Backend<P>>> {
        self.targets()
            .flat_map(|route_target| route_target.backends())
    }

    /// Drops the state of the callers that have gone, and calls `visit` once with each remaining
    /// pool and its endpoint.
    pub(crate) fn sweep(&self, visit: impl Fn(&P, &Endpoint)) {
        self.breaker.sweep();
        let mut seen = HashSet::new();
        for backend in self
            .backends()
            .filter(|backend| seen.insert(Arc::as_ptr(backend)))
        {
            backend.sweep(|pool| visit(pool, &backend.endpoint));
        }
    }
}

impl<P: Default> TableBuilder<'_, P> {
    /// Returns the discovery chain for `service`. An imported service and a relayed connection get
    /// a trivial chain that leads straight to the service or its subset.
    fn chain(&self, service: &ServiceKey, options: &UpstreamOptions) -> Result<DiscoveryChain> {
        let subset = match self.caller_kind {
            _ if service.peer.is_some() => None,
            CallerKind::Service(_) => {
                return DiscoveryChain::compile(
                    self.inputs,
                    service,
                    TrafficOrigin::Local(&self.local.partition),
                );
            }
            CallerKind::GatewayIngress => {
                return DiscoveryChain::compile(self.inputs, service, TrafficOrigin::Peer);
            }
            CallerKind::GatewayRelay => options.subset.clone(),
        };
        let subset = subset.map(|name| {
            let resolver = self.inputs.entry(&ConfigKey::for_service(
                ConfigKind::ServiceResolver,
                service,
            ));
            let subset =
                resolver.and_then(|entry| entry.as_resolver()?.subsets.get(&name).cloned());
            subset
                .map(|subset| (name.clone(), subset))
                .ok_or_else(|| error!(NotFound, "{service} has no subset {name}"))
        });
        Ok(DiscoveryChain::direct(Destination {
            service: service.clone(),
            subset: subset.transpose()?,
        }))
    }

    /// Builds the balancer over the splits of one route, leaving out the splits whose share is
    /// zero.
    fn build_splits(
        &mut self,
        service: &ServiceKey,
        route: &Arc<Route>,
        splits: Vec<ChainSplit>,
    ) -> Balancer<Arc<RouteTarget<P>>> {
        let splits_with_traffic = splits.into_iter().filter(|split| split.share > 0.0);
        let targets = splits_with_traffic
            .map(|split| Arc::new(self.build_target(service, route, split)))
            .collect();
        Balancer::new(targets, |route_target| {
            // A share is a fraction from 0 to 1, and the balancer needs integer weights.
            (route_target.split.share * 1e8).round() as u32
        })
    }

    /// Builds the target for one split, with a failover tier for each of its destinations that has
    /// endpoints. `split.targets` lists the split's destinations, in failover order.
    fn build_target(
        &mut self,
        service: &ServiceKey,
        route: &Arc<Route>,
        split: ChainSplit,
    ) -> RouteTarget<P> {
        let mut destinations = Vec::new();
        let mut last_resorts = Vec::new();
        let mut errors = Vec::new();
        for target in &split.targets {
            // An imported service's endpoints are the peer's gateways, which can be healthy while
            // the service behind them is not. So check the service's own instances if there is
            // another destination to fail over to.
            let is_import_with_failover = split.targets.len() > 1 && target.service.peer.is_some();
            let instances = is_import_with_failover.then(|| self.inputs.instances(&target.service));
            // `best_health` is `None` if the instances were not checked, and `Some(None)` if there
            // are no instances.
            let best_health = instances
                .as_ref()
                .map(|instances| instances.iter().map(|instance| instance.health()).min());
            match (self.find_backends(target), best_health) {
                (Err(error), _) => errors.push(error),
                (Ok(_), Some(Some(Health::Critical))) => {
                    errors.push(error!(
                        Unavailable,
                        "{} has no healthy instance", target.service
                    ));
                }
                // The peer reports no instances, but it may route this name to another service.
                // Keep the destination, and try it last.
                (Ok(backends), Some(None)) => last_resorts.push(backends),
                (Ok(backends), _) => destinations.push(backends),
            }
        }
        if split.merges_targets {
            destinations = vec![destinations.concat()];
        }
        let prefers_nearby = split.prefers_nearby && !split.merges_targets;
        let locality = if prefers_nearby {
            self.inputs.locality()
        } else {
            Arc::default()
        };
        let tiers: Vec<_> = destinations
            .into_iter()
            .chain(last_resorts)
            .flat_map(|backends| {
                Tier::by_distance(
                    backends,
                    Option::as_ref(&locality),
                    &split,
                    &mut self.hash_tables,
                )
            })
            .collect();
        let no_endpoint_error = errors
            .into_iter()
            .filter(|_| tiers.is_empty())
            .reduce(|all, next| error!(Unavailable, "{all}; and {next}"));
        RouteTarget {
            service: split
                .targets
                .first()
                .map_or(service, |target| &target.service)
                .clone(),
            route: route.clone(),
            split: ChainSplit {
                connect_timeout: self.settings.connect_timeout.or(split.connect_timeout),
                ..split
            },
            tiers,
            no_endpoint_error,
            breaker: self.breaker.clone(),
            outlier_rules: self.settings.outlier_rules,
        }
    }

    /// Returns a backend for each endpoint of one destination.
    fn find_backends(&mut self, target: &Destination) -> Result<Vec<Arc<Backend<P>>>> {
        let partition = &target.service.partition;
        if target.service.peer.is_none() && *partition == self.local.partition {
            let backends = self
                .backends
                .local_backends(self.inputs, self.local, target);
            // Without a backend, the general search below explains why there is none.
            if !backends.is_empty() {
                return Ok(backends);
            }
        }
        let mut endpoints = match self.caller_kind {
            CallerKind::GatewayRelay if *partition != self.local.partition => {
                self.local.gateways(self.inputs, partition)
            }
            _ => self
                .local
                .endpoints(self.inputs, target, self.settings.mode),
        }?;
        // A gateway that has no tunnel for a call must not pass the call on to another local gateway, or
        // to itself. The caller can try the others.
        if matches!(self.caller_kind, CallerKind::GatewayRelay) {
            endpoints.retain(|endpoint| !endpoint.via_tunnel);
            let service = &target.service;
            ensure!(
                !endpoints.is_empty(),
                Unavailable,
                "either this gateway has no tunnel to {service}, or the gateway at the other end has \
                 refused the call"
            );
        }
        let backend = |endpoint| self.backends.get_or_create(endpoint);
        Ok(endpoints.into_iter().map(backend).collect())
    }
}
