//! The pool of connections to one endpoint.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use futures_util::FutureExt;
use http::{Request, Response};
use tokio::{sync::Notify, time::Instant};

use super::{
    alpn::{self, Alpn},
    body::Body,
    carrier_pool::CarrierPool,
    http1::client::{self as http1, IdleConnections},
    http2::client as http2,
    retry::AttemptError,
    transport::Transport,
};
use crate::{
    dataplane::routing::backend::LoadGuard,
    model::HostPort,
    runtime::{budget::Account, error::Result, lifecycle::Lifecycle},
};

/// How long an unused connection stays in the pool. This is shorter than a server's idle timeout,
/// so that the client is the side that closes.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// The connections to one endpoint. An HTTP/1.1 connection is in the pool only while it is idle,
/// and an HTTP/2 connection stays in the pool while requests share it.
pub(crate) struct Pool {
    http1: Arc<IdleConnections>,
    http2: ArcSwap<Vec<Arc<http2::Connection>>>,
    /// The lock that a request holds while it dials, so that a burst of requests shares one new
    /// HTTP/2 connection.
    dial_lock: tokio::sync::Mutex<()>,
    /// Whether the endpoint declined HTTP/2 in the last negotiation.
    declined_http2: AtomicBool,
    /// Notified whenever [`reuse`](Self::reuse) may have become possible.
    pub(crate) became_free: Arc<Notify>,
    /// The lock for which requests queue while `MaxConnections` is reached.
    pub(crate) queue: tokio::sync::Mutex<()>,
    /// Counts the connections that are open or being opened.
    pub(crate) connections: LoadGuard,
    /// The connections that TCP calls share. The other fields are for HTTP requests.
    pub(crate) carriers: CarrierPool,
}

/// The HTTP version that a request needs from its connection.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum HttpVersion {
    Http1,
    Http2,
    /// HTTP/2 if the server is meshpact, and HTTP/1.1 otherwise.
    Negotiated,
}

/// A new connection on which HTTP has not started yet.
pub(crate) struct Dialed {
    pub(crate) io: Box<dyn Transport>,
    pub(crate) alpn: Alpn,
    /// The account that pays for the connection's buffers.
    pub(crate) account: Arc<Account>,
}

/// A connection that is ready to send one request.
pub(crate) struct PooledConnection {
    sender: RequestSender,
    /// Whether the connection was already in the pool, in which case the server may have closed it
    /// in the meantime.
    is_reused: bool,
}

enum RequestSender {
    Http1(http1::Connection),
    Http2(http2::Stream),
}

impl HttpVersion {
    /// Returns the ALPN protocols to offer in the TLS handshake.
    pub(crate) fn alpn_protocols(self) -> &'static [&'static [u8]] {
        match self {
            Self::Http1 => &[],
            Self::Http2 => alpn::HTTP2_ONLY,
            Self::Negotiated => alpn::MESHPACT_OR_HTTP1,
        }
    }
}

impl Default for Pool {
    fn default() -> Self {
        let became_free = Arc::new(Notify::new());
        Self {
            http1: IdleConnections::new(IDLE_TIMEOUT, became_free.clone()),
            http2: ArcSwap::default(),
            dial_lock: tokio::sync::Mutex::default(),
            declined_http2: false.into(),
            became_free,
            queue: tokio::sync::Mutex::default(),
            connections: LoadGuard::default(),
            carriers: CarrierPool::default(),
        }
    }
}

impl Pool {
    /// Returns a pooled connection that can take a request now, if there is one.
    pub(crate) fn reuse(&self, version: HttpVersion) -> Option<PooledConnection> {
        let sender = if self.may_use_http2(version) {
            let connections = self.http2.load();
            RequestSender::Http2(
                connections
                    .iter()
                    .find_map(http2::Connection::try_reserve)?,
            )
        } else {
            RequestSender::Http1(self.http1.take()?)
        };
        Some(PooledConnection {
            sender,
            is_reused: true,
        })
    }

    /// Returns whether no connection, open or being opened, will ever take a request with `version`.
    /// An HTTP/2 connection that has left the pool may stay open for as long as its last stream.
    pub(crate) fn is_empty_for(&self, version: HttpVersion) -> bool {
        if !self.may_use_http2(version) {
            return self.connections.count() == 0;
        }
        self.dial_lock.try_lock().is_ok()
            && self
                .http2
                .load()
                .iter()
                .all(|connection| connection.is_closed())
    }

    fn may_use_http2(&self, version: HttpVersion) -> bool {
        match version {
            HttpVersion::Http1 => false,
            HttpVersion::Http2 => true,
            HttpVersion::Negotiated => !self.declined_http2.load(Relaxed),
        }
    }

    /// Opens a connection with `dial`, unless a concurrent request has opened one that can be
    /// shared. `timeout` limits only the wait for another request's dial.
    pub(crate) async fn open(
        &self,
        version: HttpVersion,
        dial: impl Future<Output = Result<Dialed>>,
        timeout: Duration,
        lifecycle: &Lifecycle,
    ) -> Result<PooledConnection> {
        // The wait is limited, because with a dead endpoint each request would otherwise wait for
        // all the failing dials that are queued before it.
        let dial_guard = if self.may_use_http2(version) {
            tokio::time::timeout(timeout, self.dial_lock.lock())
                .await
                .ok()
        } else {
            None
        };
        if let Some(pooled) = self.reuse(version) {
            return Ok(pooled);
        }
        // Release the lock if the endpoint has declined HTTP/2 meanwhile: HTTP/1.1 connections are
        // not shared.
        let _dial_guard = dial_guard.filter(|_| self.may_use_http2(version));
        let Dialed { io, alpn, account } = dial.await?;
        if version == HttpVersion::Negotiated {
            self.declined_http2.store(!alpn.is_meshpact(), Relaxed);
        }
        let sender = if version == HttpVersion::Http2 || alpn.is_meshpact() {
            let became_free = self.became_free.clone();
            let (connection, stream) =
                http2::Connection::open(io, alpn, account, became_free, lifecycle).await?;
            self.http2.rcu(|connections| {
                let usable = connections.iter().filter(|other| !other.is_closed());
                usable.chain([&connection]).cloned().collect::<Vec<_>>()
            });
            self.became_free.notify_waiters();
            RequestSender::Http2(stream)
        } else {
            RequestSender::Http1(http1::Connection::open(io, &self.http1, lifecycle).await?)
        };
        Ok(PooledConnection {
            sender,
            is_reused: false,
        })
    }

    /// Removes the HTTP/1.1 connections that have been idle for `IDLE_TIMEOUT`, and the HTTP/2
    /// connections that have no streams and have had no new request since the last call.
    ///
    /// If the endpoint's `address` is a host name, also removes connections older than
    /// [`IDLE_TIMEOUT`] even if they are in use, so that a new connection resolves the name again.
    pub(crate) fn close_idle(&self, address: &HostPort) {
        let is_fresh =
            |opened_at: Instant| address.ip().is_some() || opened_at.elapsed() < IDLE_TIMEOUT;
        self.http1.close_stale(is_fresh);
        self.carriers.sweep(is_fresh);
        self.retain_http2(|connection| {
            (connection.take_recent_use() || connection.has_streams())
                && is_fresh(connection.opened_at)
        });
    }

    /// Closes every connection that has no request in progress.
    pub(crate) fn close_unused(&self) {
        self.http1.close_all();
        self.retain_http2(http2::Connection::has_streams);
    }

    /// Removes every connection from the pool. Requests in progress are not interrupted.
    pub(crate) fn close_all(&self) {
        self.http1.close_all();
        self.http2.store(Arc::default());
        self.became_free.notify_waiters();
    }

    /// Removes the HTTP/2 connections that `keep` rejects. `keep` is called once for each.
    fn retain_http2(&self, keep: impl Fn(&http2::Connection) -> bool) {
        let connections = self.http2.load_full();
        let rejected: Vec<_> = connections
            .iter()
            .filter(|connection| !keep(connection))
            .collect();
        if !rejected.is_empty() {
            let is_kept = |connection: &&Arc<http2::Connection>| {
                rejected.iter().all(|other| !Arc::ptr_eq(other, connection))
            };
            self.http2.rcu(|connections| {
                connections
                    .iter()
                    .filter(is_kept)
                    .cloned()
                    .collect::<Vec<_>>()
            });
        }
    }
}

impl PooledConnection {
    pub(crate) fn is_http2(&self) -> bool {
        matches!(self.sender, RequestSender::Http2(_))
    }

    /// Returns whether the server is meshpact itself, and not an application behind a proxy that
    /// relays bytes.
    pub(crate) fn is_meshpact(&self) -> bool {
        matches!(&self.sender, RequestSender::Http2(stream) if stream.alpn().is_meshpact())
    }

    /// Sends `request`. The connection becomes free for another request by itself.
    pub(crate) fn send(
        self,
        request: Request<Body>,
    ) -> impl Future<Output = Result<Response<Body>, AttemptError>> {
        match self.sender {
            RequestSender::Http1(connection) => {
                connection.send(request, self.is_reused).left_future()
            }
            RequestSender::Http2(stream) => stream.send(request, self.is_reused).right_future(),
        }
    }
}
