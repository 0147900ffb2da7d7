//! The upstreams of a workload or gateway, which are the services that it calls. The route table of
//! each upstream is compiled when it is declared or first used, and is then kept current. An upstream
//! that has not been declared is dropped when it has been idle for a while.

mod discovery;
pub(crate) mod passthrough;
mod source_ip;

use std::{
    borrow::Borrow,
    net::IpAddr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU8, Ordering},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use tokio::{sync::OnceCell, time::Instant};

use self::{discovery::Discovery, source_ip::SourceIps};
use crate::{
    dataplane::{
        http::pool::Pool,
        routing::{
            discovery::LocalCluster,
            dynamic_watch::DynamicWatch,
            endpoint::Endpoint,
            hash_key::CallHash,
            inputs::RoutingSources,
            table::{CallerKind, RouteTable},
            target::RouteTarget,
        },
    },
    mesh::Mesh,
    model::{
        Locality, Partition, Protocol, ServiceKey, config::http_match::RequestHead,
        peering::status::Peering, target::Target,
    },
    parts::peerings::Peerings,
    runtime::{
        cause::Cause,
        clock,
        error::{ErrorKind, Result, error},
        lifecycle::{Lifecycle, Phase},
        watch::{Publisher, Watch},
    },
    tls::bundle::{PeerBundle, TrustBundle},
};

/// How often idle connections and idle upstreams are cleaned up.
pub(crate) const SWEEP_INTERVAL: Duration = Duration::from_secs(30);
/// The number of sweeps without a call after which an upstream is dropped: ten minutes.
const MAX_IDLE_SWEEPS: u8 = 20;

/// A cache of compiled upstreams, keyed by target.
pub(crate) struct Upstreams {
    cache: ArcSwap<foldhash::HashMap<Target, Arc<CompiledUpstream>>>,
    sources: RoutingSources,
    local: LocalCluster,
    caller_kind: CallerKind,
    peerings: Arc<dyn Peerings>,
    connect_timeout: Duration,
    max_upstreams: usize,
    source_ips: SourceIps,
    /// Where the caller runs, if that is known.
    pub(super) locality: Publisher<Option<Locality>>,
}

/// One upstream and its live route table.
pub(crate) struct CompiledUpstream {
    /// The route table. Its type is hidden behind `dyn`, because rustc would otherwise come close
    /// to its recursion limit when it proves that a future which holds a workload is `Send`.
    table: Box<dyn Borrow<DynamicWatch<RouteTable<Pool>>> + Send + Sync>,
    pub(crate) service: ServiceKey,
    local_partition: Partition,
    /// When the first call was made.
    first_used: OnceLock<Instant>,
    /// For how long after `first_used` a call waits for an endpoint to appear instead of failing.
    discovery_timeout: Duration,
    /// The number of sweeps since the upstream was last used.
    idle_sweeps: AtomicU8,
    /// Whether the upstream has been declared, and so is kept even when it is idle.
    is_declared: AtomicBool,
    peerings: Arc<dyn Peerings>,
    /// The status of the peerings, which is fetched once, by the first call that finds no instance.
    peering_status: OnceCell<Result<Watch<Vec<Peering>>>>,
}

impl Upstreams {
    pub(crate) fn new(
        mesh: &Mesh,
        roots: &TrustBundle,
        bundles: &Watch<Vec<PeerBundle>>,
        caller_kind: CallerKind,
        lifecycle: &Lifecycle,
    ) -> Arc<Self> {
        let locality = Publisher::new(None);
        let upstreams = Arc::new(Self {
            cache: ArcSwap::default(),
            sources: RoutingSources {
                locality: locality.watch(),
                ..RoutingSources::new(mesh, bundles, lifecycle)
            },
            locality,
            local: LocalCluster::new(mesh, roots),
            caller_kind,
            peerings: mesh.peerings_part().clone(),
            connect_timeout: mesh.limits().connect_timeout,
            max_upstreams: mesh.limits().max_upstreams,
            source_ips: SourceIps::default(),
        });
        let sweeper = upstreams.clone();
        lifecycle.spawn(async move {
            loop {
                tokio::time::sleep(SWEEP_INTERVAL).await;
                sweeper.sweep();
            }
        });
        upstreams
    }

    /// Applies the hash policies of `route_target` to one call. `request` is `None` for a TCP
    /// connection, and `client_ip` is `None` unless a proxy makes the call for a client.
    pub(super) fn hash_call(
        &self,
        route_target: &RouteTarget<Pool>,
        request: Option<RequestHead<'_>>,
        client_ip: Option<IpAddr>,
    ) -> CallHash {
        CallHash::new(&route_target.split.hash_policies, request, || {
            self.source_ips.of_call(client_ip)
        })
    }

    /// Drops the route tables and idle connections of every service for which `keep` returns false.
    pub(crate) fn retain(&self, keep: impl Fn(&ServiceKey) -> bool) {
        self.retain_entries(|target, _| {
            target
                .key(&self.local.partition)
                .is_ok_and(|service| keep(&service))
        });
    }

    /// Returns the upstream for `target`, and starts compiling it if it is not in the cache.
    pub(crate) fn get(&self, target: &Target) -> Result<Arc<CompiledUpstream>> {
        self.sources
            .lifecycle
            .phase()
            .peek()
            .ensure_before(Phase::Stopped)?;
        if let Some(upstream) = self.cache.load().get(target) {
            // Read before writing, so that the common case does not write to a cache line that
            // every thread shares.
            if upstream.idle_sweeps.load(Ordering::Relaxed) > 0 {
                upstream.idle_sweeps.store(0, Ordering::Relaxed);
            }
            return Ok(upstream.clone());
        }
        target.check_mesh_name()?;
        let service = target.key(&self.local.partition)?;
        let options = target.options.clone();
        let local = self.local.clone();
        let caller_kind = self.caller_kind.clone();
        // A gateway does not wait for discovery: its caller has already discovered the service, and
        // can try other gateways.
        let discovery_timeout = if matches!(caller_kind, CallerKind::Service(_)) {
            self.connect_timeout
        } else {
            Duration::ZERO
        };
        let upstream = CompiledUpstream {
            service: service.clone(),
            table: Box::new(DynamicWatch::new(&self.sources, move |inputs, previous| {
                RouteTable::compile(inputs, &local, &caller_kind, &service, &options, previous)
            })),
            first_used: OnceLock::new(),
            discovery_timeout: discovery_timeout.min(clock::EFFECTIVELY_FOREVER),
            local_partition: self.local.partition.clone(),
            idle_sweeps: 0.into(),
            is_declared: false.into(),
            peerings: self.peerings.clone(),
            peering_status: OnceCell::new(),
        };
        Ok(self.insert(target, &Arc::new(upstream)))
    }

    /// Adds `upstream` to the cache, and evicts the longest-idle entry if the cache is full. If
    /// another thread has added the same target first, returns that thread's upstream.
    fn insert(&self, target: &Target, upstream: &Arc<CompiledUpstream>) -> Arc<CompiledUpstream> {
        let mut cached = upstream.clone();
        self.cache.rcu(|cache| {
            let mut cache = foldhash::HashMap::clone(cache);
            if cache.len() >= self.max_upstreams {
                let longest_idle = cache.iter().max_by_key(|(_, upstream)| {
                    (
                        !upstream.is_declared.load(Ordering::Relaxed),
                        upstream.idle_sweeps.load(Ordering::Relaxed),
                    )
                });
                if let Some(target) = longest_idle.map(|(target, _)| target.clone()) {
                    cache.remove(&target);
                }
            }
            cached = cache
                .entry(target.clone())
                .or_insert_with(|| upstream.clone())
                .clone();
            cache
        });
        cached
    }

    /// Closes idle connections, and drops the upstreams that have been idle for too long.
    fn sweep(&self) {
        for upstream in self.cache.load().values() {
            if !upstream.is_declared.load(Ordering::Relaxed) {
                upstream.idle_sweeps.fetch_add(1, Ordering::Relaxed);
            }
            if let Some(table) = &upstream.table().progress.get().value {
                table.sweep(|pool, endpoint| pool.close_idle(endpoint.address()));
            }
        }
        self.retain_entries(|_, upstream| {
            upstream.idle_sweeps.load(Ordering::Relaxed) < MAX_IDLE_SWEEPS
        });
    }

    fn retain_entries(&self, keep: impl Fn(&Target, &CompiledUpstream) -> bool) {
        self.cache.rcu(|cache| {
            let mut cache = foldhash::HashMap::clone(cache);
            cache.retain(|target, upstream| keep(target, upstream));
            cache.shrink_to_fit();
            cache
        });
    }
}

impl CompiledUpstream {
    /// Picks the route target for one call. `request` is `None` for a TCP connection. Fails, with
    /// the reason, if that target has no endpoints.
    pub(super) async fn pick_target(
        &self,
        request: Option<RequestHead<'_>>,
    ) -> Result<Arc<RouteTarget<Pool>>> {
        let pick = |table: &RouteTable<Pool>| table.pick(request).cloned();
        let progress = |route_target: &Option<Arc<RouteTarget<Pool>>>| {
            let Some(route_target) = route_target else {
                return Discovery::Incomplete;
            };
            match &route_target.no_endpoint_error {
                None => Discovery::Complete,
                Some(error) if error.kind() == ErrorKind::NotFound => {
                    Discovery::UnknownName(route_target.service.clone())
                }
                Some(_) => Discovery::Incomplete,
            }
        };
        let route_target = self.read_when_discovered(pick, progress).await?;
        let route_target =
            route_target.ok_or_else(|| error!(Internal, "the discovery chain is empty"))?;
        match &route_target.no_endpoint_error {
            Some(error) => Err(Box::pin(self.diagnose(&route_target.service, error))
                .await
                .unwrap_or_else(|| error.clone())
                .caused_by(Cause::NoEndpoint)),
            None => Ok(route_target),
        }
    }

    /// Keeps the upstream from now on even when it is idle, and waits for its route table to load.
    /// After a failure, loading goes on in the background.
    pub(super) async fn declare(&self) -> Result<()> {
        self.is_declared.store(true, Ordering::Relaxed);
        self.table().read(|_| ()).await
    }

    pub(super) async fn protocol(&self) -> Result<Protocol> {
        let read = |table: &RouteTable<Pool>| (table.protocol, table.presumed_protocol);
        let progress = |(protocol, _): &(Option<Protocol>, _)| match protocol {
            Some(_) => Discovery::Complete,
            None => Discovery::UnknownName(self.service.clone()),
        };
        let (protocol, presumed) = self.read_when_discovered(read, progress).await?;
        Ok(protocol.or(presumed).unwrap_or_default())
    }

    /// Waits for the route table to load, and returns a watch of its default route's endpoints.
    pub(super) async fn endpoints(self: Arc<Self>) -> Result<Watch<Vec<Endpoint>>> {
        self.table().read(|_| ()).await?;
        // Comparing two endpoints ignores their labels. Pair each endpoint with its labels, so that
        // the watch also reports a change that affects only the labels.
        let labelled = self.table().progress.clone().map(move |progress| {
            // Capture `self`, so that the route table stays current for as long as the watch is
            // held.
            let _keep_alive = &self;
            let endpoints = progress.value.iter().flat_map(|table| table.endpoints());
            endpoints
                .map(|endpoint| (endpoint.labels.0.clone(), endpoint))
                .collect::<Vec<_>>()
        });
        Ok(Watch::derive_always(labelled, |labelled| {
            labelled
                .iter()
                .map(|(_, endpoint)| endpoint.clone())
                .collect()
        }))
    }

    fn table(&self) -> &DynamicWatch<RouteTable<Pool>> {
        (*self.table).borrow()
    }
}
