//! The services that a workload calls, each compiled into routes on first use and kept current.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use tokio::{sync::OnceCell, time::Instant};

use super::{Workload, http::Pool};
use crate::{
    base::{
        clock,
        error::{Error, ErrorKind, Result, error},
        lifecycle::{Lifecycle, Phase},
        watch::Watch,
    },
    model::{ConfigKey, ConfigKind, ServiceKey, target::Target},
    peering::{Peering, PeeringState, Peerings},
    routing::{self, Balancer, Endpoint, Link, PeerFacts},
};

const MAX_UPSTREAMS: usize = 4096;
const SWEEP_INTERVAL: Duration = Duration::from_secs(30);
/// An upstream is forgotten after ten minutes without a call.
const MAX_IDLE_SWEEPS: u8 = 20;
/// As good as for ever, and still safe to add to an `Instant`.
const MAX_DISCOVERY: Duration = Duration::from_secs(365 * 24 * 3600);
/// How long a call that has already failed may wait to learn why.
const MAX_DIAGNOSIS: Duration = Duration::from_secs(1);

pub(super) struct Upstreams(ArcSwap<foldhash::HashMap<Target, Arc<Upstream>>>);

pub(super) struct Upstream {
    routes: Watch<Routes>,
    /// Until then, a call waits for an endpoint to appear.
    discovering_until: Instant,
    idle_sweeps: AtomicU8,
    peerings: Arc<dyn Peerings>,
    /// Asked for once, by the first call that finds no instance.
    peering_status: OnceCell<Option<Watch<Vec<Peering>>>>,
}

pub(super) struct Routes {
    service: ServiceKey,
    balancer: Balancer<Route>,
    why_empty: Option<Error>,
}

/// An endpoint, with the HTTP connections to it. They are thus pooled by identity, not by address.
#[derive(Clone)]
pub(super) struct Route {
    pub(super) endpoint: Endpoint,
    pub(super) pool: Arc<Pool>,
}

impl Upstreams {
    pub(super) fn new(lifecycle: &Lifecycle) -> Arc<Self> {
        let upstreams = Arc::new(Self(ArcSwap::default()));
        let swept = upstreams.clone();
        lifecycle.spawn(async move {
            loop {
                tokio::time::sleep(SWEEP_INTERVAL).await;
                swept.sweep();
            }
        });
        upstreams
    }

    fn insert(&self, target: &Target, upstream: &Arc<Upstream>) -> Arc<Upstream> {
        let mut winner = upstream.clone();
        self.0.rcu(|known| {
            let mut known = foldhash::HashMap::clone(known);
            if known.len() >= MAX_UPSTREAMS {
                let idlest =
                    known.iter().max_by_key(|(_, upstream)| upstream.idle_sweeps.load(Ordering::Relaxed));
                idlest.map(|(target, _)| target.clone()).and_then(|target| known.remove(&target));
            }
            winner = known.entry(target.clone()).or_insert_with(|| upstream.clone()).clone();
            known
        });
        winner
    }

    fn sweep(&self) {
        for upstream in self.0.load().values() {
            upstream.idle_sweeps.fetch_add(1, Ordering::Relaxed);
            upstream.routes.get().balancer.items().iter().for_each(|route| route.pool.close_idle());
        }
        self.0.rcu(|known| {
            let mut known = foldhash::HashMap::clone(known);
            known.retain(|_, upstream| upstream.idle_sweeps.load(Ordering::Relaxed) < MAX_IDLE_SWEEPS);
            known
        });
    }
}

impl Upstream {
    pub(super) async fn routes(&self) -> Arc<Routes> {
        let routes = self.routes.get();
        if routes.why_empty.is_none() {
            return routes;
        }
        let mut watch = self.routes.clone();
        _ = tokio::time::timeout_at(
            self.discovering_until,
            watch.wait_for(|routes| routes.why_empty.is_none()),
        )
        .await;
        let routes = watch.get();
        match Box::pin(self.diagnose(&routes)).await {
            None => routes,
            why_empty => Arc::new(Routes {
                service: routes.service.clone(),
                balancer: Balancer::new(Vec::new(), |_| 0),
                why_empty,
            }),
        }
    }

    /// A closer cause than the routes have. They do not follow peering status, which changes with every heartbeat.
    async fn diagnose(&self, Routes { service, why_empty, .. }: &Routes) -> Option<Error> {
        why_empty.as_ref().filter(|error| error.kind() == ErrorKind::NotFound)?;
        let list = || async {
            clock::within(MAX_DIAGNOSIS, "listing peerings", self.peerings.list(service.partition.clone()))
                .await
                .ok()
        };
        let peerings = self.peering_status.get_or_init(list).await.as_ref()?.get();
        routing::why_absent(service, &peerings.iter().map(facts).collect::<Vec<_>>())
    }

    pub(super) fn endpoints(&self) -> Watch<Vec<Endpoint>> {
        self.routes.map(|routes| routes.balancer.items().iter().map(|route| route.endpoint.clone()).collect())
    }
}

impl Routes {
    pub(super) async fn first_success<'a, F: Future<Output = Result<T>>, T>(
        &'a self,
        attempt: impl Fn(&'a Route) -> F,
    ) -> Result<T> {
        let why_empty =
            || self.why_empty.clone().unwrap_or_else(|| error!(Unavailable, "there is no endpoint"));
        let outcome = self.balancer.first_success(why_empty, attempt).await;
        outcome.map_err(|error| match self.why_empty {
            Some(_) => error,
            None => error.context(format_args!("cannot connect to {}", self.service)),
        })
    }
}

fn facts(peering: &Peering) -> PeerFacts<'_> {
    let link = match peering.state {
        PeeringState::Pending | PeeringState::Establishing => Link::NotYet,
        PeeringState::Active => Link::Up,
        PeeringState::Failing => Link::Down,
        PeeringState::Deleting | PeeringState::Terminated => Link::Ended,
    };
    PeerFacts { name: peering.name.as_str(), link, exports: &peering.imported_services }
}

impl Workload {
    pub(super) async fn upstream(&self, target: &Target) -> Result<Arc<Upstream>> {
        self.0.lifecycle.phase().peek().before(Phase::Stopped)?;
        let upstreams = &self.0.outbound.upstreams;
        if let Some(known) = upstreams.0.load().get(target) {
            // Read first, so that the usual call does not write to memory that every thread shares.
            if known.idle_sweeps.load(Ordering::Relaxed) > 0 {
                known.idle_sweeps.store(0, Ordering::Relaxed);
            }
            return Ok(known.clone());
        }
        target.check_mesh()?;
        let service = target.key(&self.0.service.partition)?;
        let endpoints = Box::pin(self.endpoints_of(service.clone())).await?;
        let mut pools = HashMap::<Endpoint, Arc<Pool>>::new();
        let routes = Watch::compile(&[&endpoints.clone()], move || {
            let endpoints = endpoints.get();
            let route = |endpoint: &Endpoint| Route {
                endpoint: endpoint.clone(),
                pool: pools.get(endpoint).cloned().unwrap_or_default(),
            };
            let routes: Vec<Route> = endpoints.iter().flatten().map(route).collect();
            pools = routes.iter().cloned().map(|route| (route.endpoint, route.pool)).collect();
            Routes {
                service: service.clone(),
                balancer: Balancer::new(routes, |route| route.endpoint.weight()),
                why_empty: Result::as_ref(&endpoints).err().cloned(),
            }
        });
        let upstream = Upstream {
            routes,
            discovering_until: Instant::now() + self.limits().connect_timeout.min(MAX_DISCOVERY),
            idle_sweeps: 0.into(),
            peerings: self.0.mesh.parts.peerings.clone(),
            peering_status: OnceCell::new(),
        };
        Ok(upstreams.insert(target, &Arc::new(upstream)))
    }

    async fn endpoints_of(&self, service: ServiceKey) -> Result<Watch<Result<Vec<Endpoint>>>> {
        let parts = &self.0.mesh.parts;
        let instances = parts.catalog.mesh_instances(service.clone()).await?;
        if let Some(peer) = service.peer.clone() {
            let bundle = self
                .0
                .outbound
                .bundles
                .map(move |all| all.iter().find(|bundle| bundle.peer == peer).cloned());
            return Ok(instances.combine(&bundle, move |instances, bundle| {
                routing::imported_endpoints(&service, instances, bundle.as_ref())
            }));
        }
        let defaults =
            parts.config.entry(ConfigKey::for_service(ConfigKind::ServiceDefaults, &service)).await?;
        let id = self.id().clone();
        Ok(instances.combine(&defaults, move |instances, defaults| {
            let protocol =
                defaults.as_ref().and_then(|entry| entry.as_defaults()?.protocol).unwrap_or_default();
            routing::local_endpoints(&service, instances, protocol, (id.trust_domain(), id.datacenter()))
        }))
    }
}
