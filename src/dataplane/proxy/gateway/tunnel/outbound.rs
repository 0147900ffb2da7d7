//! The connections of a dial-out gateway to one peer: opens each tunnel, and passes the calls that come back
//! through it to the dispatcher.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    task::JoinSet,
    time::sleep,
};

use super::{
    call::TunnelCall,
    heartbeat::Heartbeat,
    new_call_account,
    status::{Entry, TunnelStatus},
};
use crate::{
    dataplane::{
        http::http2::{
            byte_stream::ByteStream,
            carrier::{self, CarrierKind, IncomingCall},
        },
        proxy::gateway::{dispatcher::Dispatcher, routes::Origin},
        routing::endpoint::Endpoint,
        workload::{Workload, tunnel_handshake::TunnelConnection},
    },
    mesh::{Mesh, dialer::Dialer},
    model::PeerName,
    runtime::{
        accept::handshake_limit,
        clock,
        error::{Result, ResultExt, ensure, error},
        lifecycle::Lifecycle,
        log,
        task_limit::TaskLimit,
    },
};

/// The age at which a tunnel is replaced, so that both certificates are checked again.
const MAX_AGE: Duration = Duration::from_secs(3600);
/// The number of calls after which a tunnel is replaced. Each open call adds a little to the cost of the
/// others' data, and h2 closes a connection on which too many streams have ever had late frames.
const CALLS_PER_TUNNEL: usize = 4000;
/// The most connections to one peer. A retired tunnel stays open for as long as its last call, or as a
/// hostile peer likes, so the oldest connection is closed at this limit.
const MAX_CONNECTIONS: usize = 128;
/// While this many connections are open, a tunnel that still works is not replaced. So long-lived calls
/// alone never lead to [`MAX_CONNECTIONS`].
const SOFT_MAX_CONNECTIONS: usize = MAX_CONNECTIONS / 2;
/// How often such a postponed replacement is considered again.
const REPLACEMENT_RECHECK_INTERVAL: Duration = Duration::from_secs(10);

/// What all the tunnels of a dial-out gateway share.
pub(super) struct TunnelContext {
    pub(super) dispatcher: Arc<Dispatcher>,
    pub(super) workload: Workload,
    pub(super) status: Arc<TunnelStatus>,
    pub(super) mesh: Mesh,
    pub(super) lifecycle: Lifecycle,
}

/// The tunnels to one peer, with the limits that keep that peer from using up what other peers need.
pub(super) struct OutboundTunnels {
    pub(super) context: Arc<TunnelContext>,
    pub(super) peer: PeerName,
    dialer: Dialer,
    connections: Mutex<TaskLimit>,
    /// The calls whose TLS handshake is in progress.
    handshakes: Mutex<TaskLimit>,
}

/// A tunnel that takes calls. Dropping it retires the tunnel, which then closes with its last call.
pub(super) struct OpenTunnel {
    tunnels: Arc<OutboundTunnels>,
    heartbeat: JoinSet<()>,
    /// Notified once the tunnel has had [`CALLS_PER_TUNNEL`] calls.
    used_up: Arc<Notify>,
}

impl OutboundTunnels {
    pub(super) fn new(context: &Arc<TunnelContext>, peer: &PeerName) -> Arc<Self> {
        Arc::new(Self {
            context: context.clone(),
            peer: peer.clone(),
            dialer: context.mesh.dialer().for_one_peer(),
            connections: TaskLimit::new(MAX_CONNECTIONS).into(),
            handshakes: handshake_limit(context.mesh.limits()).into(),
        })
    }

    /// Opens a tunnel, and waits until the gateway at `endpoint` has started to offer it to calls.
    pub(super) async fn open(self: &Arc<Self>, endpoint: &Endpoint) -> Result<OpenTunnel> {
        let TunnelContext {
            workload, status, ..
        } = &*self.context;
        let address = endpoint.address();
        let connection = workload
            .dial_tunnel(&endpoint.with_dialer(&self.dialer))
            .await?;
        let (first_stream_sender, first_stream) = oneshot::channel();
        let (retire_on_drop, retired) = oneshot::channel::<()>();
        let used_up = Arc::new(Notify::new());
        let serving = self.clone().serve(
            connection,
            first_stream_sender,
            retired.map(drop),
            used_up.clone(),
        );
        // Until the task is detached below, a failure or a cancellation closes the connection. After that,
        // the connection's permit ends the task when the gateway stops.
        let mut task = JoinSet::new();
        self.connections.lock().add(task.spawn(serving));

        // The peer's gateway sends its first heartbeat once it has listed the tunnel.
        let first_heartbeat = async {
            const REFUSED: &str = "the peer's gateway has refused it; see that gateway's log";
            let stream = first_stream
                .await
                .map_err(|_| error!(Unavailable, "{REFUSED}"))??;
            let mut heartbeat = Heartbeat::new(stream);
            ensure!(heartbeat.next().await, Unavailable, "{REFUSED}");
            Ok(heartbeat)
        };
        let timeout = workload.limits().handshake_timeout;
        let heartbeat =
            clock::with_timeout(timeout, "waiting for the peer's gateway", first_heartbeat);
        let mut heartbeat = heartbeat.await.context(address)?;
        task.detach_all();
        log::limited!(info, peer = %self.peer, %address, "a tunnel is open");
        let entry = status.add(&self.peer, Entry::Dialed(address.clone()));
        let beating = async move {
            while heartbeat.next().await {}
            drop((entry, retire_on_drop));
        };
        Ok(OpenTunnel {
            tunnels: self.clone(),
            heartbeat: JoinSet::from_iter([beating]),
            used_up,
        })
    }

    /// Runs a tunnel's connection until it ends. `first_stream` is sent the heartbeat's stream, or the
    /// error that has come before it.
    async fn serve(
        self: Arc<Self>,
        TunnelConnection { io, permit }: TunnelConnection,
        first_stream: oneshot::Sender<Result<ByteStream>>,
        retired: impl Future<Output = ()>,
        used_up: Arc<Notify>,
    ) {
        let TunnelContext {
            mesh,
            status,
            lifecycle,
            ..
        } = &*self.context;
        let _drain_guard = lifecycle.drain_guard();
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
            let task = tokio::spawn(self.clone().admit(stream));
            self.handshakes.lock().add(task.abort_handle());
        };
        let new_account = || new_call_account(mesh, &self.peer);
        let kind = CarrierKind::Tunnel(&new_account);
        let serving = carrier::serve(io, kind, new_account(), mesh.limits(), retired, on_call);
        let outcome = tokio::select! {
            biased;
            reason = permit.revoked() => Err(reason),
            outcome = serving => outcome.inspect_err(|_| {
                // `keep_open` counts the tunnels that have never opened.
                if first_stream.is_none() {
                    status.count_failure();
                }
            }),
        };
        match (outcome, first_stream) {
            (Err(error), Some(first_stream)) => _ = first_stream.send(Err(error)),
            (Err(error), None) => {
                log::limited!(info, peer = %self.peer, %error, "a tunnel has ended")
            }
            (Ok(()), _) => {}
        }
    }

    /// Routes one call that has come through a tunnel, and starts serving it.
    async fn admit(self: Arc<Self>, stream: ByteStream) {
        let dispatcher = &self.context.dispatcher;
        let call = Box::new(TunnelCall::new(stream));
        match dispatcher
            .admit(call, Origin::Tunnel(self.peer.clone()))
            .await
        {
            Ok(connection) => dispatcher.start(connection),
            Err(error) => tracing::debug!(peer = %self.peer, %error, "closing a call in a tunnel"),
        }
    }
}

impl OpenTunnel {
    /// Waits until the tunnel has ended, is used up or is too old.
    pub(super) async fn needs_replacing(&mut self) {
        let is_due = async {
            _ = tokio::time::timeout(MAX_AGE, self.used_up.notified()).await;
            while self.tunnels.connections.lock().count_running() >= SOFT_MAX_CONNECTIONS {
                sleep(REPLACEMENT_RECHECK_INTERVAL).await;
            }
        };
        tokio::select! {
            _ = self.heartbeat.join_next() => {}
            () = is_due => {}
        }
    }
}
