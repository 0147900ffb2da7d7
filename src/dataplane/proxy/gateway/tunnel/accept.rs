//! The importer's end of the tunnels: accepts them from the peers' dial-out gateways, and sends calls
//! through them.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::{
    call::TunnelCall,
    heartbeat::{self, Heartbeat},
    new_call_account,
    status::{Entry, EntryGuard, TunnelStatus},
};
use crate::{
    dataplane::{
        http::{
            alpn::Alpn,
            http2::{byte_stream::ByteStream, client::Connection},
            transport::Transport,
        },
        workload::{
            Workload, caller::SocketEnds, tunnel_handshake::TunnelConnection,
            upstream::passthrough::NextHopConnection,
        },
    },
    mesh::Mesh,
    model::PeerName,
    runtime::{
        capacity::Capacity,
        clock,
        error::{Result, ensure, error},
        lifecycle::Lifecycle,
        log,
        watch::Permit,
        weak_cache::WeakCache,
    },
};

/// The most tunnels of one peer that take calls at one gateway. Each of its gateways needs one, and briefly
/// two while it replaces its tunnel.
const MAX_TUNNELS_PER_PEER: usize = 32;
/// The most connections of one peer, including the tunnels that are retired or have been refused.
const MAX_CONNECTIONS_PER_PEER: usize = 512;
/// How many tunnels are tried for one call.
const MAX_ATTEMPTS: usize = 4;
/// How long a call waits for a tunnel to answer, if there is another tunnel to try.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
/// A tunnel that has had no heartbeat for this long is probably dead, so calls prefer any other.
const SUSPECT_AFTER: Duration = heartbeat::INTERVAL.saturating_add(Duration::from_secs(1));

/// The tunnels that take calls, by the peer that has opened them.
pub(crate) struct InboundTunnels {
    by_peer: Mutex<HashMap<PeerName, Vec<Arc<InboundTunnel>>>>,
    /// Each of a peer's connections holds a reference to the peer's value, which counts them.
    connections: WeakCache<PeerName, ()>,
    /// Counts the attempts, so that a peer's tunnels take turns.
    attempts: AtomicUsize,
    status: Arc<TunnelStatus>,
    mesh: Mesh,
    lifecycle: Lifecycle,
}

struct InboundTunnel {
    connection: Arc<Connection>,
    last_heartbeat: Mutex<Instant>,
    /// When a call last had its turn on this tunnel, as a value of `InboundTunnels::attempts`.
    last_attempt: AtomicUsize,
}

/// The tunnel for one attempt at a call.
struct Choice {
    tunnel: Arc<InboundTunnel>,
    /// Whether another tunnel that seems alive remains to be tried.
    has_alternative: bool,
}

/// A tunnel whose peer has authenticated, and has answered on the heartbeat's stream.
pub(crate) struct AcceptedTunnel {
    tunnels: Arc<InboundTunnels>,
    peer: PeerName,
    ends: SocketEnds,
    connection: Arc<Connection>,
    heartbeat: ByteStream,
}

/// Keeps a tunnel among those that take calls, until it is dropped.
struct Listing {
    tunnels: Arc<InboundTunnels>,
    peer: PeerName,
    tunnel: Arc<InboundTunnel>,
    _status: EntryGuard,
}

impl InboundTunnels {
    pub(crate) fn new(mesh: &Mesh, status: &Arc<TunnelStatus>, lifecycle: &Lifecycle) -> Arc<Self> {
        Arc::new(Self {
            by_peer: Mutex::default(),
            connections: WeakCache::default(),
            attempts: AtomicUsize::new(1),
            status: status.clone(),
            mesh: mesh.clone(),
            lifecycle: lifecycle.clone(),
        })
    }

    /// Runs the handshakes of a tunnel on `io`. The tunnel is closed, with all its calls, once its peer is
    /// no longer trusted or `route_permit` is revoked.
    pub(crate) async fn accept(
        self: &Arc<Self>,
        workload: &Workload,
        io: Box<dyn Transport>,
        ends: SocketEnds,
        route_permit: Permit,
        capacity: &Capacity,
    ) -> Result<AcceptedTunnel> {
        let (peer, TunnelConnection { io, permit }) = workload.accept_tunnel(io).await?;
        let counted = self.connections.get_or_create(peer.clone(), Arc::default);
        ensure!(
            Arc::strong_count(&counted) <= MAX_CONNECTIONS_PER_PEER,
            Unavailable,
            "{peer} has {MAX_CONNECTIONS_PER_PEER} connections for tunnels already"
        );
        let slot = capacity.try_acquire_for(Some(&peer), "tunnel")?;
        // This account pays only for the heartbeats. Each call has its own.
        let account = self.mesh.own_budget().account("tunnel", &peer);
        let opening = async {
            let (connection, first_stream, driver) =
                Connection::handshake(io, Alpn::Tunnel, account.clone(), Arc::default()).await?;
            let status = self.status.clone();
            let name = peer.clone();
            let drain_guard = self.lifecycle.drain_guard();
            self.lifecycle.spawn(async move {
                let outcome = tokio::select! {
                    biased;
                    reason = permit.revoked() => Err(reason),
                    reason = route_permit.revoked() => Err(reason),
                    outcome = driver => outcome.inspect_err(|_| status.count_failure()),
                };
                if let Err(error) = outcome {
                    log::limited!(info, peer = %name, %error, "a peer's tunnel has ended");
                }
                drop((slot, counted, drain_guard));
            });
            let heartbeat = first_stream.connect_for(account).await;
            let heartbeat =
                heartbeat.ok_or_else(|| error!(Unavailable, "{peer} has closed its tunnel"))?;
            Ok((connection, heartbeat))
        };
        let handshake_timeout = self.mesh.limits().handshake_timeout;
        let (connection, heartbeat) =
            clock::with_timeout(handshake_timeout, "opening a tunnel", opening).await?;
        Ok(AcceptedTunnel {
            tunnels: self.clone(),
            peer,
            ends,
            connection,
            heartbeat,
        })
    }

    /// Sends a caller's `hello` through one tunnel of `peer` after another, until the gateway at the other
    /// end does not refuse it. Returns `None` if the peer has no tunnel, or if none takes the call.
    pub(crate) async fn call(&self, peer: &PeerName, hello: &[u8]) -> Option<NextHopConnection> {
        let mut tried = Vec::new();
        while tried.len() < MAX_ATTEMPTS {
            let Choice {
                tunnel,
                has_alternative,
            } = self.choose(peer, &tried)?;
            let answer_timeout = if has_alternative && tried.len() + 1 < MAX_ATTEMPTS {
                ANSWER_TIMEOUT
            } else {
                self.mesh.limits().connect_timeout
            };
            let account = new_call_account(&self.mesh, peer);
            if let Some(stream) = tunnel.connection.try_reserve()
                && let Ok(Some(stream)) = timeout(answer_timeout, stream.connect_for(account)).await
                && let Some(connection) =
                    NextHopConnection::offer(Box::new(TunnelCall::new(stream)), hello).await
            {
                return Some(connection);
            }
            tried.push(tunnel);
        }
        None
    }

    /// Returns the tunnel of `peer` whose turn it is, leaving out those that have been `tried`.
    fn choose(&self, peer: &PeerName, tried: &[Arc<InboundTunnel>]) -> Option<Choice> {
        let by_peer = self.by_peer.lock();
        let untried = by_peer.get(peer)?.iter();
        let untried = untried.filter(|tunnel| !tried.iter().any(|it| Arc::ptr_eq(it, tunnel)));
        let alive = untried
            .clone()
            .filter(|tunnel| !tunnel.is_suspect())
            .count();
        let tunnel = untried.min_by_key(|it| (it.is_suspect(), it.last_attempt.load(Relaxed)))?;
        tunnel
            .last_attempt
            .store(self.attempts.fetch_add(1, Relaxed), Relaxed);
        Some(Choice {
            tunnel: tunnel.clone(),
            has_alternative: alive > 1,
        })
    }

    /// Adds a tunnel to those that take calls, unless `peer` has too many.
    fn list(
        self: &Arc<Self>,
        peer: &PeerName,
        ends: SocketEnds,
        connection: Arc<Connection>,
    ) -> Option<Listing> {
        let tunnel = Arc::new(InboundTunnel {
            connection,
            last_heartbeat: Instant::now().into(),
            last_attempt: 0.into(),
        });
        let mut by_peer = self.by_peer.lock();
        let listed = by_peer.entry(peer.clone()).or_default();
        if listed.len() >= MAX_TUNNELS_PER_PEER {
            return None;
        }
        listed.push(tunnel.clone());
        Some(Listing {
            tunnels: self.clone(),
            peer: peer.clone(),
            tunnel,
            _status: self.status.add(peer, Entry::Accepted(ends)),
        })
    }
}

impl InboundTunnel {
    fn is_suspect(&self) -> bool {
        self.last_heartbeat.lock().elapsed() > SUSPECT_AFTER
    }
}

impl AcceptedTunnel {
    /// Offers the tunnel to calls until either gateway retires it, which this one does once `draining`
    /// resolves. The connection then closes with its last call.
    pub(crate) async fn offer_until(self, draining: impl Future<Output = ()>) {
        let peer = &self.peer;
        let Some(listing) = self.tunnels.list(peer, self.ends, self.connection) else {
            log::limited!(warn, %peer, "refusing a tunnel, because the peer has {MAX_TUNNELS_PER_PEER} already");
            return;
        };
        log::limited!(info, %peer, source = %self.ends.remote, "a peer has opened a tunnel");
        let tunnel = &listing.tunnel;
        let mut heartbeat = Heartbeat::new(self.heartbeat);
        let beating = async {
            // The connection is closed to new calls once the other gateway has sent `GOAWAY`.
            while heartbeat.next().await && !tunnel.connection.is_closed() {
                *tunnel.last_heartbeat.lock() = Instant::now();
            }
        };
        tokio::select! {
            () = draining => {}
            () = beating => {}
        }
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let mut by_peer = self.tunnels.by_peer.lock();
        if let Some(listed) = by_peer.get_mut(&self.peer) {
            listed.retain(|tunnel| !Arc::ptr_eq(tunnel, &self.tunnel));
            if listed.is_empty() {
                by_peer.remove(&self.peer);
            }
        }
    }
}
