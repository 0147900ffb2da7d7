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
    CONNECTION_WINDOW, MAX_HEADER_BYTES, MULTIPLEXED, STREAM_WINDOW, body::Body,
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
const MAX_IDLE: usize = 256;
/// What HTTP/2 asks every server to allow. Beyond it a request would wait for streams that may never end.
const STREAMS_PER_CONNECTION: usize = 100;
/// How long an HTTP/2 connection with open streams may be silent before it is pinged, and again after.
const PING_TIMEOUT: Duration = Duration::from_secs(20);
/// For an end that is not ours. It may be a gRPC server, and those hang up on more frequent pings.
const FOREIGN_PING_INTERVAL: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(crate) struct Pool {
    idle: Arc<Idle>,
    multiplexed: ArcSwap<Vec<Http2Connection>>,
    /// So that a burst of requests opens one HTTP/2 connection between them.
    dialing: tokio::sync::Mutex<()>,
    /// Whether the endpoint last declined HTTP/2.
    declined: AtomicBool,
}

/// The most recently used last, each with when that was.
type Idle = Mutex<Vec<(Http1Connection, Instant)>>;

struct Http1Connection {
    sender: http1::SendRequest<Body>,
    opened: Instant,
}

/// An HTTP/2 connection. Each clone outside the pool stands for one stream.
pub(super) type Http2Connection = Arc<Http2Shared>;

pub(crate) struct Http2Shared {
    sender: http2::SendRequest<Body>,
    opened: Instant,
    is_ours: bool,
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
    Http1(Http1Connection, Weak<Idle>),
    Http2(Http2Connection),
}

impl HttpVersion {
    pub(crate) fn offered(self) -> &'static [&'static [u8]] {
        match self {
            Self::Http1 => &[],
            Self::Http2 => &[MULTIPLEXED, b"h2", b"http/1.1"],
            Self::Negotiated => &[MULTIPLEXED, b"http/1.1"],
        }
    }
}

impl Pool {
    pub(crate) fn reuse(&self, wire: HttpVersion) -> Option<PooledConnection> {
        let http1 = wire == HttpVersion::Http1
            || (wire == HttpVersion::Negotiated && self.declined.load(Relaxed));
        let sender = if http1 {
            let mut idle = self.idle.lock();
            let (connection, _) =
                std::iter::from_fn(|| idle.pop()).find(|(it, _)| it.sender.is_ready())?;
            RequestSender::Http1(connection, Arc::downgrade(&self.idle))
        } else {
            let has_room = |slot: &&Http2Connection| {
                !slot.sender.is_closed() && Arc::strong_count(slot) <= STREAMS_PER_CONNECTION
            };
            let slot = self.multiplexed.load().iter().find(has_room)?.clone();
            if !slot.used.load(Relaxed) {
                slot.used.store(true, Relaxed);
            }
            RequestSender::Http2(slot)
        };
        Some(PooledConnection {
            sender,
            reused: true,
        })
    }

    /// `dial` also says whether the other end is one of ours, and so takes HTTP/2.
    pub(crate) async fn open(
        &self,
        wire: HttpVersion,
        dial: impl Future<Output = Result<(Box<dyn Transport>, bool)>>,
        timeout: Duration,
        tasks: &Lifecycle,
    ) -> Result<PooledConnection> {
        let may_share = || {
            wire == HttpVersion::Http2
                || (wire == HttpVersion::Negotiated && !self.declined.load(Relaxed))
        };
        // Bounded, or a dead endpoint would make every waiter sit out all the attempts before it.
        let turn = if may_share() {
            tokio::time::timeout(timeout, self.dialing.lock())
                .await
                .ok()
        } else {
            None
        };
        if let Some(lease) = self.reuse(wire) {
            return Ok(lease);
        }
        let _turn = turn.filter(|_| may_share());
        let ((io, agreed), opened) = (dial.await?, Instant::now());
        let (io, failed) = (TokioIo::new(io), |error: hyper::Error| {
            Error::from_source(ErrorKind::Unavailable, error)
        });
        if wire == HttpVersion::Negotiated {
            self.declined.store(!agreed, Relaxed);
        }
        if wire != HttpVersion::Http2 && !agreed {
            let (sender, connection) = http1::handshake(io).await.map_err(failed)?;
            tasks.spawn(async move { _ = connection.with_upgrades().await });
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
        builder.keep_alive_interval(if agreed {
            PING_TIMEOUT
        } else {
            FOREIGN_PING_INTERVAL
        });
        builder.keep_alive_timeout(PING_TIMEOUT);
        let (sender, connection) = builder.handshake(io).await.map_err(failed)?;
        tasks.spawn(async move { _ = connection.await });
        let slot = Arc::new(Http2Shared {
            sender,
            opened,
            is_ours: agreed,
            used: true.into(),
        });
        self.multiplexed.rcu(|slots| {
            Vec::from_iter(
                slots
                    .iter()
                    .chain([&slot])
                    .filter(|it| !it.sender.is_closed())
                    .cloned(),
            )
        });
        Ok(PooledConnection {
            sender: RequestSender::Http2(slot),
            reused: false,
        })
    }

    /// Lets go of what has been idle. Those to a host name go in any case, so that it is looked up again.
    pub(crate) fn close_old(&self, address: &HostPort) {
        let is_young = |opened: Instant| opened.elapsed() < IDLE_TIMEOUT;
        let is_current = |opened| address.ip().is_some() || is_young(opened);
        self.idle.lock().retain(|(it, used)| {
            !it.sender.is_closed() && is_young(*used) && is_current(it.opened)
        });
        let is_wanted =
            |slot: &Http2Connection| slot.used.swap(false, Relaxed) || Arc::strong_count(slot) > 1;
        let slots = self.multiplexed.load_full();
        let old: Vec<_> = slots
            .iter()
            .filter(|slot| !(is_wanted(slot) && is_current(slot.opened)))
            .collect();
        if !old.is_empty() {
            let stays = |slot: &&Http2Connection| old.iter().all(|old| !Arc::ptr_eq(old, slot));
            self.multiplexed
                .rcu(|slots| Vec::from_iter(slots.iter().filter(stays).cloned()));
        }
    }

    /// Requests that are under way go on.
    pub(crate) fn close_all(&self) {
        self.idle.lock().clear();
        self.multiplexed.store(Arc::default());
    }
}

impl PooledConnection {
    pub(crate) fn is_http2(&self) -> bool {
        matches!(self.sender, RequestSender::Http2(_))
    }

    /// Whether meshpact itself answers on it, and not whatever lies behind a relay.
    pub(crate) fn is_ours(&self) -> bool {
        matches!(&self.sender, RequestSender::Http2(slot) if slot.is_ours)
    }

    /// What to hold until the answer has ended.
    pub(crate) fn slot(&self) -> Option<Http2Connection> {
        match &self.sender {
            RequestSender::Http2(slot) => Some(slot.clone()),
            RequestSender::Http1(..) => None,
        }
    }

    pub(crate) fn send(
        self,
        request: Request<Body>,
    ) -> impl Future<Output = Result<Response<Incoming>, AttemptError>> {
        let failed = move |error| AttemptError::new(&error, self.reused);
        match self.sender {
            RequestSender::Http2(slot) => slot
                .sender
                .clone()
                .try_send_request(request)
                .map_err(failed)
                .left_future(),
            RequestSender::Http1(mut connection, idle) => {
                let sending = connection.sender.try_send_request(request).map_err(failed);
                sending
                    .inspect_ok(|_| connection.put_back_when_ready(idle))
                    .right_future()
            }
        }
    }
}

impl Http1Connection {
    fn put_back_when_ready(mut self, idle: Weak<Idle>) {
        if self.sender.is_ready() {
            return self.put_back(&idle);
        }
        // It is ready again when both bodies have passed, and ends with the connection's task.
        tokio::spawn(async move { _ = self.sender.ready().await.map(|()| self.put_back(&idle)) });
    }

    fn put_back(self, idle: &Weak<Idle>) {
        let Some(idle) = idle.upgrade() else { return };
        let (mut idle, now) = (idle.lock(), Instant::now());
        let unused = idle.partition_point(|(_, used)| now - *used >= IDLE_TIMEOUT);
        idle.drain(..unused);
        if idle.len() < MAX_IDLE {
            idle.push((self, now));
        }
    }
}
