//! Everything that decides where the calls to one name go, compiled.

use std::{collections::HashMap, sync::Arc, time::Duration};

use super::{
    backend::Backend,
    balancer::Balancer,
    endpoint::{Endpoint, LocalCluster},
    follow::Reads,
    target::RouteTarget,
};
use crate::{
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Health, Protocol, ServiceKey,
        config::{defaults::GatewayMode, http_match::RequestHead, router::Route},
        target::Hints,
    },
    policy::{
        chain::{ChainSplit, Destination, DiscoveryChain, TrafficOrigin},
        config_snapshot::ConfigReader,
    },
    runtime::error::{Result, error},
};

pub(crate) struct RouteTable<P> {
    /// `None` for an import that has no entry to say.
    pub(crate) protocol: Option<Protocol>,
    /// For want of that: what it spoke last, or else what the caller has set.
    pub(crate) presumed_protocol: Option<Protocol>,
    last_protocol: Option<Protocol>,
    /// The last matches every request.
    routes: Vec<Balancer<Arc<RouteTarget<P>>>>,
}

/// Who is calling.
#[derive(Clone)]
pub(crate) enum CallerKind {
    /// One of our services.
    Service(ServiceKey),
    /// A gateway, with a peer's call to an exported name.
    Arrival,
    /// A gateway, with a connection whose caller has already run the chain.
    Relay,
}

/// What the caller's side has set for one upstream.
#[derive(Default)]
struct Preferences {
    mode: Option<GatewayMode>,
    protocol: Option<Protocol>,
    connect_timeout: Option<Duration>,
}

struct Builder<'a, P> {
    reads: &'a Reads<'a>,
    home: &'a LocalCluster,
    vantage: &'a CallerKind,
    preferences: Preferences,
    backends: HashMap<Endpoint, Arc<Backend<P>>>,
}

impl<P: Default> RouteTable<P> {
    /// The endpoints that `earlier` had keep their connections and their record.
    pub(crate) fn compile(
        reads: &Reads<'_>,
        (home, vantage): (&LocalCluster, &CallerKind),
        (service, hints): (&ServiceKey, &Hints),
        earlier: Option<&Self>,
    ) -> Self {
        let kept = earlier.into_iter().flat_map(Self::backends);
        let backends = kept
            .map(|backend| (backend.endpoint.clone(), backend.clone()))
            .collect();
        let preferences = match vantage {
            CallerKind::Service(caller) => Preferences::of(reads, caller, service, hints),
            CallerKind::Arrival | CallerKind::Relay => Preferences::default(),
        };
        let mut builder = Builder {
            reads,
            home,
            vantage,
            preferences,
            backends,
        };
        let own = match service.peer {
            Some(_) => reads
                .mesh_instances(service)
                .iter()
                .find_map(|it| Some(it.service.connect.peer_meta.as_ref()?.protocol)),
            None => Some(
                builder
                    .preferences
                    .protocol
                    .unwrap_or_else(|| reads.protocol(service)),
            ),
        };
        let routes = match builder.chain(service, hints) {
            Ok(chain) => chain
                .routes
                .into_iter()
                .map(|(route, legs)| builder.splits(service, &route, legs))
                .collect(),
            Err(error) => {
                let branch = builder.branch(service, &Arc::default(), ChainSplit::default());
                vec![Balancer::new(
                    vec![Arc::new(RouteTarget {
                        why_empty: Some(error),
                        ..branch
                    })],
                    |_| 1,
                )]
            }
        };
        let last_protocol = own.or(earlier.and_then(|earlier| earlier.last_protocol));
        let presumed_protocol = last_protocol.or(builder.preferences.protocol);
        Self {
            protocol: own,
            presumed_protocol,
            last_protocol,
            routes,
        }
    }
}

impl<P> RouteTable<P> {
    /// Where one call goes. Without a request, no route but the last applies.
    pub(crate) fn pick(&self, request: Option<RequestHead<'_>>) -> Option<&Arc<RouteTarget<P>>> {
        let (rest, conditional) = self.routes.split_last()?;
        let takes = |splits: &&Balancer<Arc<RouteTarget<P>>>| {
            let criteria = splits
                .items()
                .first()
                .map(|branch| &branch.route.criteria.http);
            criteria
                .zip(request)
                .is_some_and(|(criteria, request)| criteria.matches(request))
        };
        conditional.iter().find(takes).unwrap_or(rest).next()
    }

    /// The endpoints that the last route prefers now, weighted by their splits.
    pub(crate) fn endpoints(&self) -> Vec<Endpoint> {
        let branches = self.routes.last().map_or(&[][..], Balancer::items);
        let mut endpoints = Vec::new();
        for branch in branches {
            let tier = branch.tiers.first().map_or(&[][..], Balancer::items);
            let total: f64 = tier
                .iter()
                .map(|backend| f64::from(backend.endpoint.weight()))
                .sum();
            let scale = if branches.len() > 1 {
                branch.leg.share * 10_000.0 / total
            } else {
                1.0
            };
            let weighted = |it: &Endpoint| {
                it.with_weight((f64::from(it.weight()) * scale).round().max(1.0) as u16)
            };
            endpoints.extend(tier.iter().map(|backend| weighted(&backend.endpoint)));
        }
        endpoints
    }

    pub(crate) fn branches(&self) -> impl Iterator<Item = &Arc<RouteTarget<P>>> {
        self.routes.iter().flat_map(Balancer::items)
    }

    pub(crate) fn backends(&self) -> impl Iterator<Item = &Arc<Backend<P>>> {
        self.branches().flat_map(|branch| branch.backends())
    }
}

impl<P: Default> Builder<'_, P> {
    fn chain(&self, service: &ServiceKey, hints: &Hints) -> Result<DiscoveryChain> {
        let subset = match self.vantage {
            _ if service.peer.is_some() => None,
            CallerKind::Service(_) => {
                return DiscoveryChain::compile(
                    self.reads,
                    service,
                    TrafficOrigin::From(&self.home.partition),
                );
            }
            CallerKind::Arrival => {
                return DiscoveryChain::compile(self.reads, service, TrafficOrigin::Arriving);
            }
            CallerKind::Relay => hints.subset.clone(),
        };
        let subset = subset.map(|name| {
            let resolver = self.reads.entry(&ConfigKey::for_service(
                ConfigKind::ServiceResolver,
                service,
            ));
            let subset =
                resolver.and_then(|entry| entry.as_resolver()?.subsets.get(&name).cloned());
            subset
                .map(|subset| (name.clone(), subset))
                .ok_or_else(|| error!(NotFound, "{service} has no subset {name}"))
        });
        Ok(DiscoveryChain::straight_to(Destination {
            service: service.clone(),
            subset: subset.transpose()?,
        }))
    }

    fn splits(
        &mut self,
        service: &ServiceKey,
        route: &Arc<Route>,
        legs: Vec<ChainSplit>,
    ) -> Balancer<Arc<RouteTarget<P>>> {
        let used = legs.into_iter().filter(|leg| leg.share > 0.0);
        let branches = used
            .map(|leg| Arc::new(self.branch(service, route, leg)))
            .collect();
        Balancer::new(branches, |branch| (branch.leg.share * 1e8).round() as u32)
    }

    fn branch(
        &mut self,
        service: &ServiceKey,
        route: &Arc<Route>,
        leg: ChainSplit,
    ) -> RouteTarget<P> {
        let (mut tiers, mut doubtful, mut reasons) = (Vec::new(), Vec::new(), Vec::new());
        for target in &leg.targets {
            // A peer's gateway can be well while the service behind it is not.
            let has_a_choice = leg.targets.len() > 1 && target.service.peer.is_some();
            let behind = has_a_choice.then(|| self.reads.instances(&target.service));
            let best = behind
                .as_ref()
                .map(|behind| behind.iter().map(|instance| instance.health()).min());
            match (self.tier(target), best) {
                (Err(error), _) => reasons.push(error),
                (Ok(_), Some(Some(Health::Critical))) => {
                    reasons.push(error!(
                        Unavailable,
                        "{} has no healthy instance", target.service
                    ));
                }
                // It may be a name that the peer routes elsewhere.
                (Ok(tier), Some(None)) => doubtful.push(tier),
                (Ok(tier), _) => tiers.push(tier),
            }
        }
        tiers.extend(doubtful);
        let why_empty = reasons
            .into_iter()
            .filter(|_| tiers.is_empty())
            .reduce(|earlier, later| error!(Unavailable, "{earlier}; and {later}"));
        RouteTarget {
            service: leg
                .targets
                .first()
                .map_or(service, |target| &target.service)
                .clone(),
            route: route.clone(),
            leg: ChainSplit {
                connect_timeout: self.preferences.connect_timeout.or(leg.connect_timeout),
                ..leg
            },
            tiers,
            why_empty,
        }
    }

    fn tier(&mut self, target: &Destination) -> Result<Balancer<Arc<Backend<P>>>> {
        let partition = &target.service.partition;
        let endpoints = match self.vantage {
            CallerKind::Relay if *partition != self.home.partition => {
                self.home.gateways(self.reads, partition)
            }
            _ => self
                .home
                .endpoints(self.reads, target, self.preferences.mode),
        }?;
        let backend = |endpoint: Endpoint| {
            let new = |endpoint: &Endpoint| Arc::new(Backend::new(endpoint.clone(), P::default()));
            self.backends
                .entry(endpoint)
                .or_insert_with_key(new)
                .clone()
        };
        Ok(Balancer::new(
            endpoints.into_iter().map(backend).collect(),
            |backend| backend.endpoint.weight().into(),
        ))
    }
}

impl Preferences {
    /// Each list has the strongest source first.
    fn of(reads: &Reads<'_>, caller: &ServiceKey, service: &ServiceKey, hints: &Hints) -> Self {
        let own = reads.entry(&ConfigKey::for_service(ConfigKind::ServiceDefaults, caller));
        let shared = reads.only(ConfigKind::ProxyDefaults, &caller.partition);
        let own = own.as_ref().and_then(ConfigEntry::as_defaults);
        let specific = own.and_then(|own| own.upstream_config.override_for(caller, service));
        let general = own.map(|own| &own.upstream_config.defaults);
        let modes = [
            hints.upstream_mode,
            specific.and_then(|it| it.mesh_gateway.mode),
            hints.proxy_mode,
            general.and_then(|it| it.mesh_gateway.mode),
            own.and_then(|it| it.mesh_gateway.mode),
            shared.and_then(|entry| entry.as_proxy_defaults()?.mesh_gateway.mode),
        ];
        let settings = || specific.into_iter().chain(general);
        let milliseconds = settings()
            .map(|it| it.connect_timeout_ms)
            .find(|milliseconds| *milliseconds > 0);
        Self {
            mode: modes.into_iter().flatten().next(),
            protocol: hints
                .protocol
                .or_else(|| settings().find_map(|it| it.protocol)),
            connect_timeout: milliseconds
                .map(|milliseconds| Duration::from_millis(milliseconds.into())),
        }
    }
}
