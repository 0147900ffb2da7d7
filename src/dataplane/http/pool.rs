//! The pool of HTTP/1.1 and HTTP/2 connections to one endpoint.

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
    CONNECTION_WINDOW, MAX_HEADER_BYTES, MAX_HEADER_FIELDS, MESHPACT_H2_ALPN, STREAM_WINDOW,
    body::Body,
    early_response::ReadAfterWriteError,
    expect::hold_body,
    keep_alive::reuse_period,
    retry::AttemptError,
    trailers::{TrailerSlot, TrailerWriter},
    transport::Transport,
};
use crate::{
    model::HostPort,
    runtime::{
        error::{Error, ErrorKind, Result},
        lifecycle::Lifecycle,
    },
};

/// How long an unused connection stays in the pool. This is shorter than a server's idle timeout,
/// so that the client is the side that closes.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// The most idle HTTP/1.1 connections that one pool keeps.
const MAX_IDLE_CONNECTIONS: usize = 256;
/// The number of concurrent streams that HTTP/2 recommends every server to allow. When every
/// connection has this many streams, the pool opens another connection, because a request could
/// otherwise wait for streams that never end.
const STREAMS_PER_CONNECTION: usize = 100;
/// How long an HTTP/2 connection with open streams may be silent before it is pinged, and also how
/// long the reply to the ping may take.
const PING_TIMEOUT: Duration = Duration::from_secs(20);
/// The ping interval for a server that is not meshpact. Such a server may be a gRPC server, which
/// by default closes a connection that sends pings more often than every five minutes.
const THIRD_PARTY_PING_INTERVAL: Duration = Duration::from_secs(300);

/// The connections to one endpoint. An HTTP/1.1 connection is in the pool only while it is idle,
/// and an HTTP/2 connection stays in the pool while requests share it.
#[derive(Default)]
pub(crate) struct Pool {
    idle: Arc<IdleConnections>,
    http2: ArcSwap<Vec<Http2Connection>>,
    /// The lock that a request holds while it dials, so that a burst of requests shares one new
    /// HTTP/2 connection.
    dial_lock: tokio::sync::Mutex<()>,
    /// Whether the endpoint declined HTTP/2 in the last negotiation.
    declined_http2: AtomicBool,
}

/// Idle HTTP/1.1 connections, each with the time of its last use. The most recently used is last.
type IdleConnections = Mutex<Vec<(Http1Connection, Instant)>>;

struct Http1Connection {
    sender: http1::SendRequest<Body>,
    opened_at: Instant,
    trailer_slot: Arc<TrailerSlot>,
    /// When the connection stops taking requests, if the server has announced an idle timeout. The
    /// time counts from the head of the last response, because the server's own timer may start
    /// long before a slow client has read the body.
    reusable_until: Option<Instant>,
}

/// A handle to an HTTP/2 connection. Each clone outside the pool represents one stream, so the
/// reference count gives the number of streams in use.
pub(super) type Http2Connection = Arc<Http2Shared>;

/// The state of an HTTP/2 connection, which all of its streams share.
pub(crate) struct Http2Shared {
    sender: http2::SendRequest<Body>,
    opened_at: Instant,
    /// Whether the server negotiated [`MESHPACT_H2_ALPN`].
    is_meshpact: bool,
    /// Whether the connection has been used since the last call to [`Pool::close_idle`].
    recently_used: AtomicBool,
}

/// The HTTP version that a request needs from its connection.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum HttpVersion {
    Http1,
    Http2,
    /// HTTP/2 if the server is meshpact, and HTTP/1.1 otherwise.
    Negotiated,
}

/// A connection that is ready to send one request.
pub(crate) struct PooledConnection {
    sender: RequestSender,
    /// Whether the connection was already in the pool, in which case the server may have closed it
    /// in the meantime.
    is_reused: bool,
}

enum RequestSender {
    /// An HTTP/1.1 connection, and the idle list to which it returns after the request.
    Http1(Http1Connection, Weak<IdleConnections>),
    Http2(Http2Connection),
}

impl HttpVersion {
    /// Returns the ALPN protocols to offer in the TLS handshake.
    pub(crate) fn alpn_protocols(self) -> &'static [&'static [u8]] {
        match self {
            Self::Http1 => &[],
            Self::Http2 => &[MESHPACT_H2_ALPN, b"h2", b"http/1.1"],
            Self::Negotiated => &[MESHPACT_H2_ALPN, b"http/1.1"],
        }
    }
}

impl Pool {
    /// Returns a pooled connection that can take a request now, if there is one.
    pub(crate) fn reuse(&self, version: HttpVersion) -> Option<PooledConnection> {
        let wants_http1 = version == HttpVersion::Http1
            || (version == HttpVersion::Negotiated && self.declined_http2.load(Relaxed));
        let sender = if wants_http1 {
            let mut idle = self.idle.lock();
            let (connection, _) = std::iter::from_fn(|| idle.pop()).find(|(connection, _)| {
                connection.sender.is_ready() && !connection.is_expiring()
            })?;
            RequestSender::Http1(connection, Arc::downgrade(&self.idle))
        } else {
            // The count includes the pool's own reference, so it is one more than the streams.
            let has_room = |shared: &&Http2Connection| {
                !shared.sender.is_closed() && Arc::strong_count(shared) <= STREAMS_PER_CONNECTION
            };
            let shared = self.http2.load().iter().find(has_room)?.clone();
            if !shared.recently_used.load(Relaxed) {
                shared.recently_used.store(true, Relaxed);
            }
            RequestSender::Http2(shared)
        };
        Some(PooledConnection {
            sender,
            is_reused: true,
        })
    }

    /// Opens a connection, unless a concurrent request has opened one that can be shared.
    ///
    /// `dial` returns the transport, and whether the server negotiated [`MESHPACT_H2_ALPN`].
    /// `timeout` limits only the wait for another request's dial.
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
        // The wait is limited, because with a dead endpoint each request would otherwise wait for
        // all the failing dials that are queued before it.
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
        // Release the lock if the endpoint has declined HTTP/2 meanwhile: HTTP/1.1 connections are
        // not shared.
        let _dial_guard = dial_guard.filter(|_| may_share());
        let (io, is_meshpact) = dial.await?;
        let opened_at = Instant::now();
        let to_error = |error: hyper::Error| Error::from_source(ErrorKind::Unavailable, error);
        if version == HttpVersion::Negotiated {
            self.declined_http2.store(!is_meshpact, Relaxed);
        }
        if version != HttpVersion::Http2 && !is_meshpact {
            let trailer_slot = Arc::new(TrailerSlot::default());
            let io = TrailerWriter::new(ReadAfterWriteError::new(io), trailer_slot.clone());
            let (sender, connection) = http1::Builder::new()
                .max_headers(MAX_HEADER_FIELDS)
                .handshake(TokioIo::new(io))
                .await
                .map_err(to_error)?;
            lifecycle.spawn(async move { _ = connection.with_upgrades().await });
            let sender = RequestSender::Http1(
                Http1Connection {
                    sender,
                    opened_at,
                    trailer_slot,
                    reusable_until: None,
                },
                Arc::downgrade(&self.idle),
            );
            return Ok(PooledConnection {
                sender,
                is_reused: false,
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
        let (sender, connection) = builder
            .handshake(TokioIo::new(io))
            .await
            .map_err(to_error)?;
        lifecycle.spawn(async move { _ = connection.await });
        let shared = Arc::new(Http2Shared {
            sender,
            opened_at,
            is_meshpact,
            recently_used: true.into(),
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
            is_reused: false,
        })
    }

    /// Removes the HTTP/1.1 connections that have been idle for `IDLE_TIMEOUT`, and the HTTP/2
    /// connections that have no streams and have had no new request since the last call.
    ///
    /// If the endpoint's `address` is a host name, also removes connections older than
    /// [`IDLE_TIMEOUT`] even if they are in use, so that a new connection resolves the name again.
    pub(crate) fn close_idle(&self, address: &HostPort) {
        let is_recent = |opened_at: Instant| opened_at.elapsed() < IDLE_TIMEOUT;
        let is_address_fresh = |opened_at| address.ip().is_some() || is_recent(opened_at);
        self.idle.lock().retain(|(connection, last_used)| {
            !connection.sender.is_closed()
                && is_recent(*last_used)
                && is_address_fresh(connection.opened_at)
        });
        let is_in_use = |shared: &Http2Connection| {
            shared.recently_used.swap(false, Relaxed) || Arc::strong_count(shared) > 1
        };
        let connections = self.http2.load_full();
        let expired: Vec<_> = connections
            .iter()
            .filter(|shared| !(is_in_use(shared) && is_address_fresh(shared.opened_at)))
            .collect();
        if !expired.is_empty() {
            let is_retained = |shared: &&Http2Connection| {
                expired.iter().all(|expired| !Arc::ptr_eq(expired, shared))
            };
            self.http2.rcu(|connections| {
                connections
                    .iter()
                    .filter(is_retained)
                    .cloned()
                    .collect::<Vec<_>>()
            });
        }
    }

    /// Removes every connection from the pool. Requests in progress are not interrupted.
    pub(crate) fn close_all(&self) {
        self.idle.lock().clear();
        self.http2.store(Arc::default());
    }
}

impl PooledConnection {
    pub(crate) fn is_http2(&self) -> bool {
        matches!(self.sender, RequestSender::Http2(_))
    }

    /// Returns whether the server is meshpact itself, and not an application behind a proxy that
    /// relays bytes.
    pub(crate) fn is_meshpact(&self) -> bool {
        matches!(&self.sender, RequestSender::Http2(shared) if shared.is_meshpact)
    }

    /// Returns the handle that reserves an HTTP/2 stream. Hold it until the response has ended.
    pub(crate) fn http2_stream(&self) -> Option<Http2Connection> {
        match &self.sender {
            RequestSender::Http2(shared) => Some(shared.clone()),
            RequestSender::Http1(..) => None,
        }
    }

    /// Sends `request`. After a successful response, an HTTP/1.1 connection returns to the pool as
    /// soon as it can take another request.
    pub(crate) fn send(
        self,
        mut request: Request<Body>,
    ) -> impl Future<Output = Result<Response<Incoming>, AttemptError>> {
        let to_error = move |error| AttemptError::new(&error, self.is_reused);
        match self.sender {
            RequestSender::Http2(shared) => shared
                .sender
                .clone()
                .try_send_request(request)
                .map_err(to_error)
                .left_future(),
            RequestSender::Http1(mut connection, idle) => {
                let continue_signal = hold_body(&mut request);
                connection.trailer_slot.divert(request.body_mut());
                let sending = connection
                    .sender
                    .try_send_request(request)
                    .map_err(to_error);
                sending
                    .inspect_ok(move |response| {
                        if let Some(signal) = continue_signal {
                            signal.on_response(response.status());
                        }
                        connection.reusable_until =
                            reuse_period(response.headers()).map(|period| Instant::now() + period);
                        connection.put_back_when_ready(idle);
                    })
                    .right_future()
            }
        }
    }
}

impl Http1Connection {
    /// Returns whether the server could close the connection before another request reaches it.
    fn is_expiring(&self) -> bool {
        self.reusable_until
            .is_some_and(|until| Instant::now() >= until)
    }

    /// Returns the connection to the pool as soon as it can take another request.
    fn put_back_when_ready(mut self, idle: Weak<IdleConnections>) {
        if self.sender.is_ready() {
            return self.put_back(&idle);
        }
        // The connection is ready again once the request and response bodies have both ended. This
        // task also ends if the connection closes.
        tokio::spawn(async move { _ = self.sender.ready().await.map(|()| self.put_back(&idle)) });
    }

    fn put_back(self, idle: &Weak<IdleConnections>) {
        let Some(idle) = idle.upgrade() else { return };
        let mut idle = idle.lock();
        let now = Instant::now();
        let expired_count = idle.partition_point(|(_, last_used)| now - *last_used >= IDLE_TIMEOUT);
        idle.drain(..expired_count);
        if idle.len() < MAX_IDLE_CONNECTIONS {
            idle.push((self, now));
        }
    }
}
