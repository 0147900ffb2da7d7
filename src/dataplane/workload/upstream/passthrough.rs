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
/// How long the next hop may take to make room for a ClientHello.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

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
    let socket = socket.inspect_err(|_| backend.mark_unreachable(candidate.call))?;
    backend.mark_reachable();
    // A refusal does not eject the endpoint. Anyone can send a ClientHello, and could choose one
    // that healthy endpoints refuse.
    let address = backend.endpoint.address();
    let connection = NextHopConnection::offer(socket, hello).await;
    let connection =
        connection.ok_or_else(|| error!(Unavailable, "{address} has refused the TLS handshake"))?;
    candidate.record_connect_latency(started.elapsed());
    Ok(NextHopConnection { load, ..connection })
}

impl NextHopConnection {
    /// Sends `hello` on the new `socket`, and waits briefly for the reply. Returns `None` if the next
    /// hop closes the connection instead.
    pub(crate) async fn offer(mut socket: Box<dyn Socket>, hello: &[u8]) -> Option<Self> {
        let mut reply = Vec::with_capacity(MAX_REPLY_BYTES);
        // The ClientHello fits in a new socket's send buffer, so only a tunnel could hold up the write.
        let writing = tokio::time::timeout(WRITE_TIMEOUT, socket.write_all(hello));
        writing.await.ok()?.ok()?;
        let read = tokio::time::timeout(REPLY_TIMEOUT, socket.read_buf(&mut reply)).await;
        let is_refused = matches!(read, Ok(Ok(0) | Err(_)));
        (!is_refused).then_some(Self {
            socket,
            reply,
            load: None,
        })
    }
}
