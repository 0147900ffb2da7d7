//! The services that a workload or gateway calls, each compiled on first use and kept current.

use std::{
    borrow::Borrow,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU8, Ordering},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use tokio::{net::TcpStream, sync::OnceCell, time::Instant};

use crate::{
    dataplane::{
        http::pool::Pool,
        routing::{
            backend::LoadGuard,
            diagnose::{PeeringCondition, PeeringSummary, explain_missing_service},
            discovery::LocalCluster,
            dynamic_watch::DynamicWatch,
            endpoint::Endpoint,
            inputs::RoutingSources,
            table::{CallerKind, RouteTable},
            target::RouteTarget,
        },
    },
    mesh::Mesh,
    model::{
        Partition, Protocol, ServiceKey, TrustDomain,
        config::http_match::RequestHead,
        peering::status::{Peering, PeeringState},
        target::Target,
    },
    parts::peerings::Peerings,
    runtime::{
        clock,
        error::{Error, ErrorKind, Result, error},
        lifecycle::{Lifecycle, Phase},
        watch::Watch,
    },
    tls::bundle::PeerBundle,
};

pub(crate) const SWEEP_INTERVAL: Duration = Duration::from_secs(30);
/// An upstream is forgotten after ten minutes without a call.
const MAX_IDLE_SWEEPS: u8 = 20;
/// How long a call that has already failed may wait to learn why.
const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Upstreams {
    cache: ArcSwap<foldhash::HashMap<Target, Arc<CompiledUpstream>>>,
    sources: RoutingSources,
    local: LocalCluster,
    caller_kind: CallerKind,
    peerings: Arc<dyn Peerings>,
    connect_timeout: Duration,
    max_upstreams: usize,
}

pub(crate) struct CompiledUpstream {
    /// Behind `dyn`, or proving a future that holds a workload `Send` would near the recursion limit.
    table: Box<dyn Borrow<DynamicWatch<RouteTable<Pool>>> + Send + Sync>,
    pub(crate) service: ServiceKey,
    local_partition: Partition,
    /// Until then, a call waits for an endpoint to appear.
    discovery_deadline: Instant,
    idle_sweeps: AtomicU8,
    /// A sidecar's is not forgotten when idle, since only its table may remember what it speaks.
    is_pinned: AtomicBool,
    peerings: Arc<dyn Peerings>,
    /// Asked for once, by the first call that finds no instance.
    peering_status: OnceCell<Option<Watch<Vec<Peering>>>>,
}

impl Upstreams {
    pub(crate) fn new(
        mesh: &Mesh,
        trust_domain: &TrustDomain,
        bundles: &Watch<Vec<PeerBundle>>,
        caller_kind: CallerKind,
        lifecycle: &Lifecycle,
    ) -> Arc<Self> {
        let upstreams = Arc::new(Self {
            cache: ArcSwap::default(),
            sources: RoutingSources::new(mesh, bundles, lifecycle),
            local: LocalCluster::new(mesh, trust_domain),
            caller_kind,
            peerings: mesh.peerings_part().clone(),
            connect_timeout: mesh.limits().connect_timeout,
            max_upstreams: mesh.limits().max_upstreams,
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

    /// A bare socket to an endpoint of `target`, for a gateway that passes TLS through.
    pub(crate) async fn dial(&self, target: &Target) -> Result<(TcpStream, Option<LoadGuard>)> {
        let route_target = self.get(target)?.pick_target(None).await?;
        let timeout = route_target
            .split
            .connect_timeout
            .unwrap_or(self.connect_timeout);
        let (socket, backend) = route_target
            .try_endpoints(None, |backend| backend.endpoint.dial(timeout))
            .await?;
        backend.record_success();
        Ok((socket, route_target.load_guard(backend)))
    }

    /// Forgets the instances of, and the idle connections to, every service but those that are `wanted`.
    pub(crate) fn retain(&self, keep: impl Fn(&ServiceKey) -> bool) {
        self.retain_entries(|target, _| {
            target
                .key(&self.local.partition)
                .is_ok_and(|service| keep(&service))
        });
    }

    pub(crate) fn get(&self, target: &Target) -> Result<Arc<CompiledUpstream>> {
        self.sources
            .lifecycle
            .phase()
            .peek()
            .before(Phase::Stopped)?;
        if let Some(upstream) = self.cache.load().get(target) {
            // Read first, so that the usual call does not write to memory that every thread shares.
            if upstream.idle_sweeps.load(Ordering::Relaxed) > 0 {
                upstream.idle_sweeps.store(0, Ordering::Relaxed);
            }
            return Ok(upstream.clone());
        }
        target.check_mesh()?;
        let service = target.key(&self.local.partition)?;
        let hints = target.hints.clone();
        let local = self.local.clone();
        let caller_kind = self.caller_kind.clone();
        // A gateway's caller has done the discovering, and has other gateways to try.
        let discovery_timeout = if matches!(caller_kind, CallerKind::Service(_)) {
            self.connect_timeout
        } else {
            Duration::ZERO
        };
        let upstream = CompiledUpstream {
            service: service.clone(),
            table: Box::new(DynamicWatch::new(&self.sources, move |inputs, previous| {
                RouteTable::compile(inputs, &local, &caller_kind, &service, &hints, previous)
            })),
            discovery_deadline: Instant::now() + discovery_timeout.min(clock::FOR_EVER),
            local_partition: self.local.partition.clone(),
            idle_sweeps: 0.into(),
            is_pinned: false.into(),
            peerings: self.peerings.clone(),
            peering_status: OnceCell::new(),
        };
        Ok(self.insert(target, &Arc::new(upstream)))
    }

    fn insert(&self, target: &Target, upstream: &Arc<CompiledUpstream>) -> Arc<CompiledUpstream> {
        let mut cached = upstream.clone();
        self.cache.rcu(|cache| {
            let mut cache = foldhash::HashMap::clone(cache);
            if cache.len() >= self.max_upstreams {
                let longest_idle = cache
                    .iter()
                    .max_by_key(|(_, upstream)| upstream.idle_sweeps.load(Ordering::Relaxed));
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

    fn sweep(&self) {
        for upstream in self.cache.load().values() {
            if !upstream.is_pinned.load(Ordering::Relaxed) {
                upstream.idle_sweeps.fetch_add(1, Ordering::Relaxed);
            }
            if let Some(table) = &upstream.table().progress.get().value {
                for backend in table.backends() {
                    backend.pool.close_idle(backend.endpoint.address());
                }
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
    /// Where one call goes. Fails if there is no endpoint there.
    pub(super) async fn pick_target(
        &self,
        request: Option<RequestHead<'_>>,
    ) -> Result<Arc<RouteTarget<Pool>>> {
        let pick = |table: &RouteTable<Pool>| table.pick(request).cloned();
        let route_target = self
            .read_when_ready(pick, |route_target| {
                route_target
                    .as_ref()
                    .is_some_and(|target| target.no_endpoint_error.is_none())
            })
            .await?;
        let route_target =
            route_target.ok_or_else(|| error!(Internal, "the discovery chain is empty"))?;
        match &route_target.no_endpoint_error {
            Some(error) => Err(Box::pin(self.diagnose(&route_target.service, error))
                .await
                .unwrap_or_else(|| error.clone())),
            None => Ok(route_target),
        }
    }

    pub(super) async fn protocol(&self) -> Result<Protocol> {
        if !self.is_pinned.load(Ordering::Relaxed) {
            self.is_pinned.store(true, Ordering::Relaxed);
        }
        let read = |table: &RouteTable<Pool>| (table.protocol, table.presumed_protocol);
        let (protocol, presumed) = self
            .read_when_ready(read, |(protocol, _)| protocol.is_some())
            .await?;
        Ok(protocol.or(presumed).unwrap_or_default())
    }

    pub(super) async fn endpoints(self: Arc<Self>) -> Result<Watch<Vec<Endpoint>>> {
        self.table().read(|_| ()).await?;
        Ok(self.table().progress.clone().map(move |progress| {
            let _keep_alive = &self;
            progress
                .value
                .as_deref()
                .map(RouteTable::endpoints)
                .unwrap_or_default()
        }))
    }

    fn table(&self) -> &DynamicWatch<RouteTable<Pool>> {
        (*self.table).borrow()
    }

    /// Reads the table until that gives what is `wanted`, or the time for discovery is up.
    async fn read_when_ready<T>(
        &self,
        read: impl Fn(&RouteTable<Pool>) -> T,
        is_ready: impl Fn(&T) -> bool,
    ) -> Result<T> {
        let mut value = self.table().read(&read).await?;
        if is_ready(&value) {
            return Ok(value);
        }
        // A clone starts with every earlier change unseen, so none can be missed.
        let mut changes = self.table().progress.clone();
        while !is_ready(&value) && Instant::now() < self.discovery_deadline {
            _ = Box::pin(tokio::time::timeout_at(
                self.discovery_deadline,
                changes.changed(),
            ))
            .await;
            value = self.table().read(&read).await?;
        }
        Ok(value)
    }

    /// A closer cause than the table has. That does not follow peering status, which changes with every heartbeat.
    async fn diagnose(&self, service: &ServiceKey, error: &Error) -> Option<Error> {
        if error.kind() != ErrorKind::NotFound || service.partition != self.local_partition {
            return None;
        }
        let list = || async {
            clock::within(
                DIAGNOSIS_TIMEOUT,
                "listing peerings",
                self.peerings.list(service.partition.clone()),
            )
            .await
            .ok()
        };
        let peerings = self.peering_status.get_or_init(list).await.as_ref()?.get();
        explain_missing_service(service, &peerings.iter().map(summarize).collect::<Vec<_>>())
    }
}

fn summarize(peering: &Peering) -> PeeringSummary<'_> {
    let state = match peering.state {
        PeeringState::Pending | PeeringState::Establishing => PeeringCondition::NeverConnected,
        PeeringState::Active => PeeringCondition::Up,
        PeeringState::Failing => PeeringCondition::Down,
        PeeringState::Deleting | PeeringState::Terminated => PeeringCondition::Deleted,
    };
    PeeringSummary {
        name: peering.name.as_str(),
        state,
        exports: &peering.imported_services,
    }
}
