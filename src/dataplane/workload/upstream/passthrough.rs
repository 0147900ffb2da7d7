//! Finds the next hop for a TLS connection that a gateway passes through.

use std::{net::IpAddr, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::Instant,
};

use super::Upstreams;
use crate::{
    dataplane::{
        http::pool::Pool,
        routing::{backend::LoadGuard, call::Call, candidate::Candidate},
    },
    model::target::Target,
    parts::connector::Socket,
    runtime::error::{Result, error},
};

/// How long the next hop may take to answer or refuse a ClientHello. After that, the gateway commits
/// to that hop, and the caller's own timeout applies.
const REPLY_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_REPLY_BYTES: usize = 4 << 10;

/// A connection to the next hop, which has been sent the caller's ClientHello.
pub(crate) struct NextHopConnection {
    pub(crate) socket: Box<dyn Socket>,
    /// What the next hop has sent so far.
    pub(crate) reply: Vec<u8>,
    /// Counts the connection towards its endpoint's load, if the balancing policy needs that.
    pub(crate) load: Option<LoadGuard>,
}

impl Upstreams {
    /// Sends `hello` to one endpoint of `target` after another, until one does not close the
    /// connection in response. A sidecar closes it while its application is down. `client_ip` is for
    /// a `SourceIP` hash policy.
    pub(crate) async fn pass_through(
        &self,
        target: &Target,
        hello: &[u8],
        client_ip: Option<IpAddr>,
    ) -> Result<NextHopConnection> {
        let route_target = self.get(target)?.pick_target(None).await?;
        let call = Call {
            hash_key: self.hash_call(&route_target, None, client_ip).key,
            ..Call::default()
        };
        let timeout = route_target
            .split
            .connect_timeout
            .unwrap_or(self.connect_timeout);
        let offer = |candidate| offer_hello(candidate, hello, timeout);
        let (connection, _) = route_target.try_endpoints(&call, None, offer).await?;
        Ok(connection)
    }
}

async fn offer_hello(
    candidate: Candidate<'_, Pool>,
    hello: &[u8],
    connect_timeout: Duration,
) -> Result<NextHopConnection> {
    let backend = candidate.backend;
    let load = candidate.load_guard();
    let started = Instant::now();
    let socket = backend.endpoint.dial(connect_timeout).await;
    let mut socket = socket.inspect_err(|_| backend.mark_unreachable(candidate.call))?;
    backend.mark_reachable();
    // A refusal does not eject the endpoint. Anyone can send a ClientHello, and could choose one
    // that healthy endpoints refuse.
    let address = backend.endpoint.address();
    let refused = || error!(Unavailable, "{address} has refused the TLS handshake");
    // The ClientHello fits in a new socket's send buffer, so this write does not wait.
    socket.write_all(hello).await.map_err(|_| refused())?;
    let mut reply = Vec::with_capacity(MAX_REPLY_BYTES);
    let read = tokio::time::timeout(REPLY_TIMEOUT, socket.read_buf(&mut reply)).await;
    if matches!(read, Ok(Ok(0) | Err(_))) {
        return Err(refused());
    }
    candidate.record_connect_latency(started.elapsed());
    Ok(NextHopConnection {
        socket,
        reply,
        load,
    })
}
