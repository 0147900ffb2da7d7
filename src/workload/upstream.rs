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
use tokio::time::Instant;

use super::{Workload, http::Pool};
use crate::{
    base::{
        error::{Error, Result, error},
        lifecycle::{Lifecycle, Phase},
        watch::Watch,
    },
    model::{ConfigKey, ConfigKind, ServiceKey, target::Target},
    routing::{self, Balancer, Endpoint},
};

const MAX_UPSTREAMS: usize = 4096;
const SWEEP_INTERVAL: Duration = Duration::from_secs(30);
/// An upstream is forgotten after ten minutes without a call.
const MAX_IDLE_SWEEPS: u8 = 20;

pub(super) struct Upstreams(ArcSwap<foldhash::HashMap<Target, Arc<Upstream>>>);

pub(super) struct Upstream {
    routes: Watch<Routes>,
    /// Until then, a call waits for an endpoint to appear.
    discovering_until: Instant,
    idle_sweeps: AtomicU8,
}

pub(super) struct Routes {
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
        watch.get()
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
        self.balancer.first_success(why_empty, attempt).await
    }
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
        let endpoints = Box::pin(self.endpoints_of(target.key(&self.0.service.partition)?)).await?;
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
                balancer: Balancer::new(routes, |route| route.endpoint.weight()),
                why_empty: Result::as_ref(&endpoints).err().cloned(),
            }
        });
        let discovering_until = Instant::now() + self.limits().connect_timeout;
        Ok(upstreams.insert(target, &Arc::new(Upstream { routes, discovering_until, idle_sweeps: 0.into() })))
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
