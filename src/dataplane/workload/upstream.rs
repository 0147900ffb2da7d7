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
            diagnose::{PeerFacts, PeeringCondition, why_absent},
            endpoint::{Endpoint, LocalCluster},
            follow::{Followed, RoutingSources},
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
const MAX_DIAGNOSIS: Duration = Duration::from_secs(1);

pub(crate) struct Upstreams {
    known: ArcSwap<foldhash::HashMap<Target, Arc<CompiledUpstream>>>,
    origins: RoutingSources,
    home: LocalCluster,
    vantage: CallerKind,
    peerings: Arc<dyn Peerings>,
    connect_timeout: Duration,
    max_known: usize,
}

pub(crate) struct CompiledUpstream {
    /// Behind `dyn`, or proving a future that holds a workload `Send` would near the recursion limit.
    table: Box<dyn Borrow<Followed<RouteTable<Pool>>> + Send + Sync>,
    pub(crate) service: ServiceKey,
    home: Partition,
    /// Until then, a call waits for an endpoint to appear.
    discovering_until: Instant,
    idle_sweeps: AtomicU8,
    /// A sidecar's is not forgotten when idle, since only its table may remember what it speaks.
    is_kept: AtomicBool,
    peerings: Arc<dyn Peerings>,
    /// Asked for once, by the first call that finds no instance.
    peering_status: OnceCell<Option<Watch<Vec<Peering>>>>,
}

impl Upstreams {
    pub(crate) fn new(
        mesh: &Mesh,
        (trust_domain, bundles): (&TrustDomain, &Watch<Vec<PeerBundle>>),
        vantage: CallerKind,
        lifecycle: &Lifecycle,
    ) -> Arc<Self> {
        let upstreams = Arc::new(Self {
            known: ArcSwap::default(),
            origins: RoutingSources::new(mesh, bundles, lifecycle),
            home: LocalCluster::new(mesh, trust_domain),
            vantage,
            peerings: mesh.peerings_part().clone(),
            connect_timeout: mesh.limits().connect_timeout,
            max_known: mesh.limits().max_upstreams,
        });
        let swept = upstreams.clone();
        lifecycle.spawn(async move {
            loop {
                tokio::time::sleep(SWEEP_INTERVAL).await;
                swept.sweep();
            }
        });
        upstreams
    }

    /// A bare socket to an endpoint of `target`, for a gateway that passes TLS through.
    pub(crate) async fn dial(&self, target: &Target) -> Result<(TcpStream, Option<LoadGuard>)> {
        let branch = self.get(target)?.branch(None).await?;
        let timeout = branch.leg.connect_timeout.unwrap_or(self.connect_timeout);
        let (socket, backend) = branch
            .first_success(None, |backend| backend.endpoint.dial(timeout))
            .await?;
        backend.succeeded();
        Ok((socket, branch.load_on(backend)))
    }

    /// Forgets the instances of, and the idle connections to, every service but those that are `wanted`.
    pub(crate) fn retain(&self, wanted: impl Fn(&ServiceKey) -> bool) {
        self.keep_if(|target, _| {
            target
                .key(&self.home.partition)
                .is_ok_and(|service| wanted(&service))
        });
    }

    pub(crate) fn get(&self, target: &Target) -> Result<Arc<CompiledUpstream>> {
        self.origins
            .lifecycle
            .phase()
            .peek()
            .before(Phase::Stopped)?;
        if let Some(known) = self.known.load().get(target) {
            // Read first, so that the usual call does not write to memory that every thread shares.
            if known.idle_sweeps.load(Ordering::Relaxed) > 0 {
                known.idle_sweeps.store(0, Ordering::Relaxed);
            }
            return Ok(known.clone());
        }
        target.check_mesh()?;
        let (service, hints) = (target.key(&self.home.partition)?, target.hints.clone());
        let (home, vantage) = (self.home.clone(), self.vantage.clone());
        // A gateway's caller has done the discovering, and has other gateways to try.
        let discovery = if matches!(vantage, CallerKind::Service(_)) {
            self.connect_timeout
        } else {
            Duration::ZERO
        };
        let upstream = CompiledUpstream {
            service: service.clone(),
            table: Box::new(Followed::new(&self.origins, move |reads, earlier| {
                RouteTable::compile(reads, (&home, &vantage), (&service, &hints), earlier)
            })),
            discovering_until: Instant::now() + discovery.min(clock::FOR_EVER),
            home: self.home.partition.clone(),
            idle_sweeps: 0.into(),
            is_kept: false.into(),
            peerings: self.peerings.clone(),
            peering_status: OnceCell::new(),
        };
        Ok(self.insert(target, &Arc::new(upstream)))
    }

    fn insert(&self, target: &Target, upstream: &Arc<CompiledUpstream>) -> Arc<CompiledUpstream> {
        let mut winner = upstream.clone();
        self.known.rcu(|known| {
            let mut known = foldhash::HashMap::clone(known);
            if known.len() >= self.max_known {
                let idlest = known
                    .iter()
                    .max_by_key(|(_, upstream)| upstream.idle_sweeps.load(Ordering::Relaxed));
                idlest
                    .map(|(target, _)| target.clone())
                    .and_then(|target| known.remove(&target));
            }
            winner = known
                .entry(target.clone())
                .or_insert_with(|| upstream.clone())
                .clone();
            known
        });
        winner
    }

    fn sweep(&self) {
        for upstream in self.known.load().values() {
            if !upstream.is_kept.load(Ordering::Relaxed) {
                upstream.idle_sweeps.fetch_add(1, Ordering::Relaxed);
            }
            for backend in upstream
                .table()
                .progress
                .get()
                .value
                .iter()
                .flat_map(|table| table.backends())
            {
                backend.pool.close_old(backend.endpoint.address());
            }
        }
        self.keep_if(|_, upstream| upstream.idle_sweeps.load(Ordering::Relaxed) < MAX_IDLE_SWEEPS);
    }

    fn keep_if(&self, wanted: impl Fn(&Target, &CompiledUpstream) -> bool) {
        self.known.rcu(|known| {
            let mut known = foldhash::HashMap::clone(known);
            known.retain(|target, upstream| wanted(target, upstream));
            known.shrink_to_fit();
            known
        });
    }
}

impl CompiledUpstream {
    /// Where one call goes. Fails if there is no endpoint there.
    pub(super) async fn branch(
        &self,
        request: Option<RequestHead<'_>>,
    ) -> Result<Arc<RouteTarget<Pool>>> {
        let pick = |table: &RouteTable<Pool>| table.pick(request).cloned();
        let branch = self
            .discover(pick, |branch| {
                branch.as_ref().is_some_and(|it| it.why_empty.is_none())
            })
            .await?;
        let branch = branch.ok_or_else(|| error!(Internal, "the discovery chain is empty"))?;
        match &branch.why_empty {
            Some(error) => Err(Box::pin(self.diagnose(&branch.service, error))
                .await
                .unwrap_or_else(|| error.clone())),
            None => Ok(branch),
        }
    }

    pub(super) async fn protocol(&self) -> Result<Protocol> {
        if !self.is_kept.load(Ordering::Relaxed) {
            self.is_kept.store(true, Ordering::Relaxed);
        }
        let read = |table: &RouteTable<Pool>| (table.protocol, table.presumed_protocol);
        let (known, presumed) = self.discover(read, |(known, _)| known.is_some()).await?;
        Ok(known.or(presumed).unwrap_or_default())
    }

    pub(super) async fn endpoints(self: Arc<Self>) -> Result<Watch<Vec<Endpoint>>> {
        self.table().read(|_| ()).await?;
        Ok(self.table().progress.clone().map(move |progress| {
            let _followed_while_watched = &self;
            progress
                .value
                .as_deref()
                .map(RouteTable::endpoints)
                .unwrap_or_default()
        }))
    }

    fn table(&self) -> &Followed<RouteTable<Pool>> {
        (*self.table).borrow()
    }

    /// Reads the table until that gives what is `wanted`, or the time for discovery is up.
    async fn discover<T>(
        &self,
        read: impl Fn(&RouteTable<Pool>) -> T,
        wanted: impl Fn(&T) -> bool,
    ) -> Result<T> {
        let mut value = self.table().read(&read).await?;
        if wanted(&value) {
            return Ok(value);
        }
        // A clone starts with every earlier change unseen, so none can be missed.
        let mut changes = self.table().progress.clone();
        while !wanted(&value) && Instant::now() < self.discovering_until {
            _ = Box::pin(tokio::time::timeout_at(
                self.discovering_until,
                changes.changed(),
            ))
            .await;
            value = self.table().read(&read).await?;
        }
        Ok(value)
    }

    /// A closer cause than the table has. That does not follow peering status, which changes with every heartbeat.
    async fn diagnose(&self, service: &ServiceKey, error: &Error) -> Option<Error> {
        (error.kind() == ErrorKind::NotFound && service.partition == self.home).then_some(())?;
        let list = || async {
            clock::within(
                MAX_DIAGNOSIS,
                "listing peerings",
                self.peerings.list(service.partition.clone()),
            )
            .await
            .ok()
        };
        let peerings = self.peering_status.get_or_init(list).await.as_ref()?.get();
        why_absent(service, &peerings.iter().map(facts).collect::<Vec<_>>())
    }
}

fn facts(peering: &Peering) -> PeerFacts<'_> {
    let link = match peering.state {
        PeeringState::Pending | PeeringState::Establishing => PeeringCondition::NotYet,
        PeeringState::Active => PeeringCondition::Up,
        PeeringState::Failing => PeeringCondition::Down,
        PeeringState::Deleting | PeeringState::Terminated => PeeringCondition::Ended,
    };
    PeerFacts {
        name: peering.name.as_str(),
        link,
        exports: &peering.imported_services,
    }
}
