//! The HTTP connections to one endpoint.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use futures_util::{FutureExt, TryFutureExt};
use http::{Request, Response};
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    CONNECTION_WINDOW, MAX_HEADER_BYTES, MESHPACT_H2_ALPN, STREAM_WINDOW, body::Body,
    retry::AttemptError, transport::Transport,
};
use crate::{
    model::HostPort,
    runtime::{
        error::{Error, ErrorKind, Result},
        lifecycle::Lifecycle,
    },
};

/// Shorter than a server's own, so that it is we who close.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_IDLE_CONNECTIONS: usize = 256;
/// What HTTP/2 asks every server to allow. Beyond it a request would wait for streams that may never end.
const STREAMS_PER_CONNECTION: usize = 100;
/// How long an HTTP/2 connection with open streams may be silent before it is pinged, and again after.
const PING_TIMEOUT: Duration = Duration::from_secs(20);
/// For an end that is not ours. It may be a gRPC server, and those hang up on more frequent pings.
const THIRD_PARTY_PING_INTERVAL: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(crate) struct Pool {
    idle: Arc<IdleConnections>,
    http2: ArcSwap<Vec<Http2Connection>>,
    /// So that a burst of requests opens one HTTP/2 connection between them.
    dial_lock: tokio::sync::Mutex<()>,
    /// Whether the endpoint last declined HTTP/2.
    declined_http2: AtomicBool,
}

/// The most recently used last, each with when that was.
type IdleConnections = Mutex<Vec<(Http1Connection, Instant)>>;

struct Http1Connection {
    sender: http1::SendRequest<Body>,
    opened: Instant,
}

/// An HTTP/2 connection. Each clone outside the pool stands for one stream.
pub(super) type Http2Connection = Arc<Http2Shared>;

pub(crate) struct Http2Shared {
    sender: http2::SendRequest<Body>,
    opened: Instant,
    is_meshpact: bool,
    /// Since the last sweep.
    used: AtomicBool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum HttpVersion {
    Http1,
    Http2,
    /// HTTP/2 if the other end is one of ours.
    Negotiated,
}

/// A connection that is ready for one request.
pub(crate) struct PooledConnection {
    sender: RequestSender,
    /// A connection from the pool may turn out to have been closed meanwhile.
    reused: bool,
}

enum RequestSender {
    Http1(Http1Connection, Weak<IdleConnections>),
    Http2(Http2Connection),
}

impl HttpVersion {
    pub(crate) fn alpn_protocols(self) -> &'static [&'static [u8]] {
        match self {
            Self::Http1 => &[],
            Self::Http2 => &[MESHPACT_H2_ALPN, b"h2", b"http/1.1"],
            Self::Negotiated => &[MESHPACT_H2_ALPN, b"http/1.1"],
        }
    }
}

impl Pool {
    pub(crate) fn reuse(&self, version: HttpVersion) -> Option<PooledConnection> {
        let wants_http1 = version == HttpVersion::Http1
            || (version == HttpVersion::Negotiated && self.declined_http2.load(Relaxed));
        let sender = if wants_http1 {
            let mut idle = self.idle.lock();
            let (connection, _) = std::iter::from_fn(|| idle.pop())
                .find(|(connection, _)| connection.sender.is_ready())?;
            RequestSender::Http1(connection, Arc::downgrade(&self.idle))
        } else {
            let has_room = |shared: &&Http2Connection| {
                !shared.sender.is_closed() && Arc::strong_count(shared) <= STREAMS_PER_CONNECTION
            };
            let shared = self.http2.load().iter().find(has_room)?.clone();
            if !shared.used.load(Relaxed) {
                shared.used.store(true, Relaxed);
            }
            RequestSender::Http2(shared)
        };
        Some(PooledConnection {
            sender,
            reused: true,
        })
    }

    /// `dial` also says whether the other end is one of ours, and so takes HTTP/2.
    pub(crate) async fn open(
        &self,
        version: HttpVersion,
        dial: impl Future<Output = Result<(Box<dyn Transport>, bool)>>,
        timeout: Duration,
        lifecycle: &Lifecycle,
    ) -> Result<PooledConnection> {
        let may_share = || {
            version == HttpVersion::Http2
                || (version == HttpVersion::Negotiated && !self.declined_http2.load(Relaxed))
        };
        // Bounded, or a dead endpoint would make every waiter sit out all the attempts before it.
        let dial_guard = if may_share() {
            tokio::time::timeout(timeout, self.dial_lock.lock())
                .await
                .ok()
        } else {
            None
        };
        if let Some(pooled) = self.reuse(version) {
            return Ok(pooled);
        }
        let _dial_guard = dial_guard.filter(|_| may_share());
        let (io, is_meshpact) = dial.await?;
        let opened = Instant::now();
        let io = TokioIo::new(io);
        let to_error = |error: hyper::Error| Error::from_source(ErrorKind::Unavailable, error);
        if version == HttpVersion::Negotiated {
            self.declined_http2.store(!is_meshpact, Relaxed);
        }
        if version != HttpVersion::Http2 && !is_meshpact {
            let (sender, connection) = http1::handshake(io).await.map_err(to_error)?;
            lifecycle.spawn(async move { _ = connection.with_upgrades().await });
            let sender = RequestSender::Http1(
                Http1Connection { sender, opened },
                Arc::downgrade(&self.idle),
            );
            return Ok(PooledConnection {
                sender,
                reused: false,
            });
        }
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .max_header_list_size(MAX_HEADER_BYTES);
        builder
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW);
        builder.keep_alive_interval(if is_meshpact {
            PING_TIMEOUT
        } else {
            THIRD_PARTY_PING_INTERVAL
        });
        builder.keep_alive_timeout(PING_TIMEOUT);
        let (sender, connection) = builder.handshake(io).await.map_err(to_error)?;
        lifecycle.spawn(async move { _ = connection.await });
        let shared = Arc::new(Http2Shared {
            sender,
            opened,
            is_meshpact,
            used: true.into(),
        });
        self.http2.rcu(|connections| {
            connections
                .iter()
                .chain([&shared])
                .filter(|shared| !shared.sender.is_closed())
                .cloned()
                .collect::<Vec<_>>()
        });
        Ok(PooledConnection {
            sender: RequestSender::Http2(shared),
            reused: false,
        })
    }

    /// Lets go of what has been idle. Those to a host name go in any case, so that it is looked up again.
    pub(crate) fn close_idle(&self, address: &HostPort) {
        let is_recent = |opened: Instant| opened.elapsed() < IDLE_TIMEOUT;
        let is_address_fresh = |opened| address.ip().is_some() || is_recent(opened);
        self.idle.lock().retain(|(connection, used)| {
            !connection.sender.is_closed()
                && is_recent(*used)
                && is_address_fresh(connection.opened)
        });
        let is_in_use = |shared: &Http2Connection| {
            shared.used.swap(false, Relaxed) || Arc::strong_count(shared) > 1
        };
        let connections = self.http2.load_full();
        let expired: Vec<_> = connections
            .iter()
            .filter(|shared| !(is_in_use(shared) && is_address_fresh(shared.opened)))
            .collect();
        if !expired.is_empty() {
            let stays = |shared: &&Http2Connection| {
                expired.iter().all(|expired| !Arc::ptr_eq(expired, shared))
            };
            self.http2.rcu(|connections| {
                connections
                    .iter()
                    .filter(stays)
                    .cloned()
                    .collect::<Vec<_>>()
            });
        }
    }

    /// Requests that are under way go on.
    pub(crate) fn close_all(&self) {
        self.idle.lock().clear();
        self.http2.store(Arc::default());
    }
}

impl PooledConnection {
    pub(crate) fn is_http2(&self) -> bool {
        matches!(self.sender, RequestSender::Http2(_))
    }

    /// Whether meshpact itself answers on it, and not whatever lies behind a relay.
    pub(crate) fn is_meshpact(&self) -> bool {
        matches!(&self.sender, RequestSender::Http2(shared) if shared.is_meshpact)
    }

    /// What to hold until the answer has ended.
    pub(crate) fn http2_stream(&self) -> Option<Http2Connection> {
        match &self.sender {
            RequestSender::Http2(shared) => Some(shared.clone()),
            RequestSender::Http1(..) => None,
        }
    }

    pub(crate) fn send(
        self,
        request: Request<Body>,
    ) -> impl Future<Output = Result<Response<Incoming>, AttemptError>> {
        let to_error = move |error| AttemptError::new(&error, self.reused);
        match self.sender {
            RequestSender::Http2(shared) => shared
                .sender
                .clone()
                .try_send_request(request)
                .map_err(to_error)
                .left_future(),
            RequestSender::Http1(mut connection, idle) => {
                let sending = connection
                    .sender
                    .try_send_request(request)
                    .map_err(to_error);
                sending
                    .inspect_ok(|_| connection.put_back_when_ready(idle))
                    .right_future()
            }
        }
    }
}

impl Http1Connection {
    fn put_back_when_ready(mut self, idle: Weak<IdleConnections>) {
        if self.sender.is_ready() {
            return self.put_back(&idle);
        }
        // It is ready again when both bodies have passed, and ends with the connection's task.
        tokio::spawn(async move { _ = self.sender.ready().await.map(|()| self.put_back(&idle)) });
    }

    fn put_back(self, idle: &Weak<IdleConnections>) {
        let Some(idle) = idle.upgrade() else { return };
        let mut idle = idle.lock();
        let now = Instant::now();
        let expired = idle.partition_point(|(_, used)| now - *used >= IDLE_TIMEOUT);
        idle.drain(..expired);
        if idle.len() < MAX_IDLE_CONNECTIONS {
            idle.push((self, now));
        }
    }
}
