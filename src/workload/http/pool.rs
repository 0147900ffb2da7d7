//! The HTTP connections to one endpoint.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use http::{Request, Response};
use hyper::{
    body::Incoming,
    client::conn::{TrySendError, http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Body;
use crate::{
    base::error::{Error, ErrorKind, Result},
    routing::Endpoint,
    workload::Workload,
};

/// Shorter than a server's own, so that it is we who close.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_IDLE: usize = 256;

#[derive(Default)]
pub(in crate::workload) struct Pool {
    /// The most recently used last.
    idle: Mutex<Vec<(http1::SendRequest<Body>, Instant)>>,
    multiplexed: Mutex<Option<(http2::SendRequest<Body>, Instant)>>,
    /// So that a burst of first requests opens one HTTP/2 connection between them.
    dialing: tokio::sync::Mutex<()>,
}

/// A connection that is ready for one request.
pub(super) struct Lease {
    sender: Sender,
    /// A connection from the pool may turn out to have been closed meanwhile.
    pub(super) reused: bool,
}

enum Sender {
    Http1(http1::SendRequest<Body>, Weak<Pool>),
    Http2(http2::SendRequest<Body>),
}

impl Pool {
    pub(super) async fn lease(
        self: &Arc<Self>,
        workload: &Workload,
        endpoint: &Endpoint,
        http2: bool,
    ) -> Result<Lease> {
        match self.reuse(http2) {
            Some(lease) => Ok(lease),
            None => Box::pin(self.open(workload, endpoint, http2)).await,
        }
    }

    pub(in crate::workload) fn close_idle(&self) {
        self.idle.lock().retain(|(sender, used)| !sender.is_closed() && used.elapsed() < IDLE_TIMEOUT);
        self.multiplexed.lock().take_if(|(_, used)| used.elapsed() >= IDLE_TIMEOUT);
    }

    fn reuse(self: &Arc<Self>, http2: bool) -> Option<Lease> {
        let sender = if http2 {
            let mut multiplexed = self.multiplexed.lock();
            let (sender, used) = multiplexed.as_mut().filter(|(sender, _)| !sender.is_closed())?;
            *used = Instant::now();
            Sender::Http2(sender.clone())
        } else {
            let mut idle = self.idle.lock();
            let (sender, _) = std::iter::from_fn(|| idle.pop()).find(|(sender, _)| sender.is_ready())?;
            Sender::Http1(sender, Arc::downgrade(self))
        };
        Some(Lease { sender, reused: true })
    }

    async fn open(self: &Arc<Self>, workload: &Workload, endpoint: &Endpoint, http2: bool) -> Result<Lease> {
        let failed = |error: hyper::Error| Error::from_chain(ErrorKind::Unavailable, &error);
        let tasks = &workload.0.lifecycle;
        if !http2 {
            let (sender, connection) =
                http1::handshake(TokioIo::new(workload.dial(endpoint).await?)).await.map_err(failed)?;
            tasks.spawn(async move { _ = connection.with_upgrades().await });
            return Ok(Lease { sender: Sender::Http1(sender, Arc::downgrade(self)), reused: false });
        }
        // Bounded, or a dead endpoint would make every waiter sit out all the attempts before it.
        let _turn = tokio::time::timeout(workload.limits().connect_timeout, self.dialing.lock()).await;
        if let Some(lease) = self.reuse(true) {
            return Ok(lease);
        }
        let io = TokioIo::new(workload.dial(endpoint).await?);
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .handshake(io)
            .await
            .map_err(failed)?;
        tasks.spawn(async move { _ = connection.await });
        *self.multiplexed.lock() = Some((sender.clone(), Instant::now()));
        Ok(Lease { sender: Sender::Http2(sender), reused: false })
    }

    fn put_back(pool: &Weak<Self>, sender: http1::SendRequest<Body>) {
        if let Some(pool) = pool.upgrade() {
            let mut idle = pool.idle.lock();
            if idle.len() < MAX_IDLE {
                idle.push((sender, Instant::now()));
            }
        }
    }
}

impl Lease {
    pub(super) fn is_http2(&self) -> bool {
        matches!(self.sender, Sender::Http2(_))
    }

    /// An error hands the request back if none of it was sent.
    pub(super) async fn send(
        self,
        request: Request<Body>,
    ) -> Result<Response<Incoming>, TrySendError<Request<Body>>> {
        let (mut sender, pool) = match self.sender {
            Sender::Http2(mut sender) => return sender.try_send_request(request).await,
            Sender::Http1(sender, pool) => (sender, pool),
        };
        let response = sender.try_send_request(request).await?;
        if sender.is_ready() {
            Pool::put_back(&pool, sender);
        } else {
            // It is ready again when both bodies have passed, and ends with the connection's task.
            tokio::spawn(async move { _ = sender.ready().await.map(|()| Pool::put_back(&pool, sender)) });
        }
        Ok(response)
    }
}
