//! The exporter's end of the tunnels: keeps one open to each gateway of each peer, and passes the calls
//! that come back through them to the dispatcher.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{
    io::AsyncReadExt,
    sync::{Notify, oneshot},
    task::JoinSet,
    time::Instant,
};

use super::{
    call::TunnelCall,
    heartbeat,
    status::{Entry, TunnelStatus},
};
use crate::{
    dataplane::{
        http::{
            alpn::Alpn,
            http2::{
                byte_stream::ByteStream,
                carrier::{self, IncomingCall},
            },
        },
        proxy::gateway::{dispatcher::Dispatcher, routes::Origin},
        routing::{discovery::LocalCluster, endpoint::Endpoint},
        workload::{Workload, tunnel_handshake::TunnelConnection},
    },
    mesh::Mesh,
    model::{PeerName, peering::status::Peering, tunnel::MAX_TUNNEL_GATEWAYS},
    runtime::{
        accept::HandshakeLimit,
        backoff::Backoff,
        clock,
        error::{Result, ResultExt, error},
        lifecycle::{Lifecycle, Phase},
        log,
        watch::Watch,
        weak_cache::WeakCache,
    },
    tls::bundle::PeerBundle,
};

const REDIAL_BACKOFF: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(4));
/// A tunnel that has lasted this long is dialed again without a delay.
const STABLE_AGE: Duration = Duration::from_secs(5);
/// The age at which a tunnel is replaced, so that both certificates are checked again.
const MAX_AGE: Duration = Duration::from_secs(3600);
/// The number of calls after which a tunnel is replaced. h2 closes a connection on which too many streams
/// have had late frames, however long that has taken.
const CALLS_PER_TUNNEL: usize = 10_000;

/// Opens the tunnels of one dial-out gateway.
struct TunnelDialer {
    dispatcher: Arc<Dispatcher>,
    workload: Workload,
    status: Arc<TunnelStatus>,
    /// The limit on the calls of each peer whose TLS handshake is in progress.
    handshakes: WeakCache<PeerName, Mutex<HandshakeLimit>>,
    mesh: Mesh,
    lifecycle: Lifecycle,
}

/// One gateway of a peer.
#[derive(Clone, PartialEq, Eq, Hash)]
struct PeerGateway {
    peer: PeerName,
    endpoint: Endpoint,
}

/// A tunnel that takes calls. Dropping it retires the tunnel, which then closes with its last call.
struct OpenTunnel {
    heartbeat: JoinSet<()>,
    /// Notified once the tunnel has had [`CALLS_PER_TUNNEL`] calls.
    used_up: Arc<Notify>,
}

/// Keeps tunnels open to the gateways of all peers, until `lifecycle` drains.
pub(in crate::dataplane::proxy::gateway) async fn start(
    mesh: &Mesh,
    dispatcher: &Arc<Dispatcher>,
    status: &Arc<TunnelStatus>,
    lifecycle: &Lifecycle,
) -> Result<()> {
    let workload = dispatcher.workload.clone();
    let dialer = Arc::new(TunnelDialer {
        dispatcher: dispatcher.clone(),
        workload: workload.context("a gateway needs a certificate of its own to dial out")?,
        status: status.clone(),
        handshakes: WeakCache::default(),
        mesh: mesh.clone(),
        lifecycle: lifecycle.clone(),
    });
    let local = LocalCluster::new(mesh, &mesh.identity().roots().await?.get());
    let peerings = mesh.peerings().list().await?;
    let bundles = mesh.peerings().bundles().await?;
    let gateways = peerings.combine(&bundles, move |peerings, bundles| {
        peer_gateways(&local, peerings, bundles)
    });
    let draining = lifecycle.reached(Phase::Draining);
    lifecycle.spawn(async move {
        tokio::select! {
            () = draining => {}
            () = dialer.follow(gateways) => {}
        }
    });
    Ok(())
}

/// Returns the gateways of the peers whose roots are known.
fn peer_gateways(
    local: &LocalCluster,
    peerings: &[Peering],
    bundles: &[PeerBundle],
) -> HashSet<PeerGateway> {
    let mut gateways = HashSet::new();
    for peering in peerings
        .iter()
        .filter(|it| !it.gateway_addresses.is_empty())
    {
        let bundle = bundles.iter().find(|bundle| bundle.peer == peering.name);
        let Some((bundle, datacenter)) = bundle.zip(peering.remote_datacenter.parse().ok()) else {
            continue;
        };
        let addresses = peering.gateway_addresses.iter().take(MAX_TUNNEL_GATEWAYS);
        gateways.extend(addresses.map(|address| PeerGateway {
            peer: peering.name.clone(),
            endpoint: local.tunnel_endpoint(bundle, &datacenter, address.clone()),
        }));
    }
    gateways
}

impl TunnelDialer {
    /// Runs one task for each of `gateways`. Never returns.
    async fn follow(self: Arc<Self>, mut gateways: Watch<HashSet<PeerGateway>>) {
        let mut tasks = HashMap::new();
        let mut wanted = gateways.get();
        loop {
            tasks.retain(|gateway, _| wanted.contains(gateway));
            for gateway in wanted.iter() {
                let spawn = || JoinSet::from_iter([self.clone().keep_open(gateway.clone())]);
                tasks.entry(gateway.clone()).or_insert_with(spawn);
            }
            wanted = gateways.changed().await;
        }
    }

    /// Keeps a tunnel open to `gateway`. An old tunnel is retired only once its replacement is open, so
    /// that no call finds the gateway without one. Never returns.
    async fn keep_open(self: Arc<Self>, gateway: PeerGateway) {
        let peer = &gateway.peer;
        let mut backoff = REDIAL_BACKOFF;
        let mut current = None;
        let mut failure = None;
        loop {
            match self.open(&gateway).await {
                Ok(tunnel) => {
                    drop(failure.take());
                    let opened_at = Instant::now();
                    current.insert(tunnel).needs_replacing().await;
                    if opened_at.elapsed() >= STABLE_AGE {
                        backoff.reset();
                        continue;
                    }
                }
                Err(error) => {
                    log::limited!(warn, %peer, %error, "cannot open a tunnel");
                    self.status.count_failure();
                    let entry = Entry::Failing(format!("cannot open a tunnel: {error}"));
                    failure = Some(self.status.add(peer, entry));
                }
            }
            backoff.wait().await;
        }
    }

    /// Opens a tunnel, and waits until the peer's gateway has started to offer it to calls.
    async fn open(self: &Arc<Self>, gateway: &PeerGateway) -> Result<OpenTunnel> {
        let PeerGateway { peer, endpoint } = gateway;
        let address = endpoint.address();
        let connection = self.workload.dial_tunnel(endpoint).await?;
        let (first_stream_sender, first_stream) = oneshot::channel();
        let (retire_on_drop, retired) = oneshot::channel::<()>();
        let used_up = Arc::new(Notify::new());
        self.lifecycle.spawn(self.clone().serve(
            peer.clone(),
            connection,
            first_stream_sender,
            retired.map(drop),
            used_up.clone(),
        ));
        // The peer's gateway sends its first heartbeat once it has listed the tunnel.
        let first_heartbeat = async {
            let refused = || {
                error!(
                    Unavailable,
                    "the peer's gateway has refused it; see that gateway's log"
                )
            };
            let mut stream = first_stream.await.map_err(|_| refused())??;
            stream.read_u8().await.map_err(|_| refused())?;
            Ok(stream)
        };
        let timeout = self.mesh.limits().handshake_timeout;
        let stream =
            clock::with_timeout(timeout, "waiting for the peer's gateway", first_heartbeat);
        let stream = stream.await.context(address)?;
        log::limited!(info, %peer, %address, "a tunnel is open");
        let entry = self.status.add(peer, Entry::Open(address.into()));
        let heartbeat = JoinSet::from_iter([async move {
            heartbeat::exchange(stream, || true, || {}).await;
            drop((entry, retire_on_drop));
        }]);
        Ok(OpenTunnel { heartbeat, used_up })
    }

    /// Runs a tunnel's connection until it ends. `first_stream` is sent the heartbeat's stream, or the
    /// error that has come before it.
    async fn serve(
        self: Arc<Self>,
        peer: PeerName,
        TunnelConnection { io, permit }: TunnelConnection,
        first_stream: oneshot::Sender<Result<ByteStream>>,
        retired: impl Future<Output = ()>,
        used_up: Arc<Notify>,
    ) {
        let _drain_guard = self.lifecycle.drain_guard();
        let limits = self.mesh.limits();
        let new_limit = || Arc::new(HandshakeLimit::new(limits).into());
        let handshakes = self.handshakes.get_or_create(peer.clone(), new_limit);
        let mut first_stream = Some(first_stream);
        let mut calls = 0;
        let on_call = |call: IncomingCall| {
            let Some(stream) = call.accept() else { return };
            if let Some(first_stream) = first_stream.take() {
                _ = first_stream.send(Ok(stream));
                return;
            }
            calls += 1;
            if calls == CALLS_PER_TUNNEL {
                used_up.notify_one();
            }
            let task = tokio::spawn(admit(self.dispatcher.clone(), stream, peer.clone()));
            handshakes.lock().add(task.abort_handle());
        };
        let account = self.mesh.caller_budget().account("tunnel", &peer);
        let serving = carrier::serve(io, Alpn::Tunnel, account, limits, retired, on_call);
        let outcome = tokio::select! {
            biased;
            reason = permit.revoked() => Err(reason),
            outcome = serving => outcome,
        };
        match (outcome, first_stream) {
            (Err(error), Some(first_stream)) => _ = first_stream.send(Err(error)),
            (Err(error), None) => {
                self.status.count_failure();
                log::limited!(warn, %peer, %error, "a tunnel has ended");
            }
            (Ok(()), _) => {}
        }
    }
}

/// Routes one call that has come through a tunnel to `peer`, and starts serving it.
async fn admit(dispatcher: Arc<Dispatcher>, stream: ByteStream, peer: PeerName) {
    let call = Box::new(TunnelCall::new(stream));
    match dispatcher
        .admit(call, Origin::Tunnel(peer.clone()), None)
        .await
    {
        Ok(connection) => dispatcher.start(connection),
        Err(error) => tracing::debug!(%peer, %error, "closing a call in a tunnel"),
    }
}

impl OpenTunnel {
    /// Waits until the tunnel has ended, is used up or is too old.
    async fn needs_replacing(&mut self) {
        tokio::select! {
            _ = self.heartbeat.join_next() => {}
            () = self.used_up.notified() => {}
            () = tokio::time::sleep(MAX_AGE) => {}
        }
    }
}
