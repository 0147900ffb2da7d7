//! Serves HTTP on a listener, and shuts down gracefully.

use std::{
    fmt,
    pin::{Pin, pin},
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::OptionFuture;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::Listener;
use crate::{
    dataplane::{http::service::HttpService, workload::inbound::Serves},
    mesh::registration::Registration,
    runtime::{BoxFuture, clock, lifecycle::Phase, ready},
};

/// How long a shutdown waits for the handshakes that are in progress. A TLS 1.3 client may have sent
/// its first request before the server's side of the handshake has finished.
const HANDSHAKE_GRACE_PERIOD: Duration = Duration::from_secs(1);

/// A future that serves HTTP on a listener. Created by [`Listener::serve_http`].
///
/// It completes after a shutdown, once the requests in progress have finished and the instance has
/// been deregistered, so `main` can return when it does. A shutdown begins with the signal given to
/// [`with_graceful_shutdown`](Self::with_graceful_shutdown), or with
/// [`Workload::shutdown`](crate::Workload::shutdown).
///
/// As with axum's server, a connection that has been upgraded, such as a WebSocket, belongs to its
/// handler: this future neither waits for it nor closes it. `Workload::shutdown` does both.
///
/// ```no_run
/// # async fn run(api: meshpact::Workload, router: axum::Router) -> meshpact::Result<()> {
/// api.listen("10.0.0.7:8443")
///     .await?
///     .serve_http(router)
///     .with_graceful_shutdown(meshpact::shutdown_signal()?)
///     .await;
/// # Ok(()) }
/// ```
#[must_use = "nothing is served until the future is awaited or spawned"]
pub struct Serve {
    /// Starts the server with the final settings. It is taken when the future is first polled.
    start: Option<Box<dyn FnOnce(Shutdown) -> BoxFuture<'static, ()> + Send>>,
    shutdown: Shutdown,
    running: BoxFuture<'static, ()>,
}

/// When a server shuts down, and how long it may take.
#[derive(Default)]
struct Shutdown {
    signal: Option<BoxFuture<'static, ()>>,
    drain_timeout: Option<Duration>,
}

impl Listener {
    /// Serves HTTP/1.1 and HTTP/2 with a tower service, such as an axum router or a tonic server.
    ///
    /// Each request is authorized on its normalized path, and carries its [`Caller`](crate::Caller)
    /// as an extension. A denied request gets a 403 and never reaches the service, and one over the
    /// service's [limits](crate::model::policy::RateLimits) gets a 429. If the service fails or
    /// panics, the request gets a 500.
    pub fn serve_http(self, service: impl HttpService) -> Serve {
        Serve {
            start: Some(Box::new(move |shutdown| {
                Box::pin(self.serve(service, shutdown))
            })),
            shutdown: Shutdown::default(),
            running: ready(()),
        }
    }

    async fn serve(mut self, service: impl HttpService, shutdown: Shutdown) {
        let workload = self.workload.clone();
        // This is the listener's own lifecycle. It drains when the workload's lifecycle does, and
        // also when the listener is dropped.
        let lifecycle = self.lifecycle.clone();
        let connections = TaskTracker::new();
        let abort = CancellationToken::new();
        let spawn = {
            let workload = workload.clone();
            let connections = connections.clone();
            let abort = abort.clone();
            move |connection| {
                let closing = lifecycle.reached(Phase::Draining);
                let serving = workload
                    .clone()
                    .serve_and_log(connection, service.clone(), closing);
                let serving = abort.clone().run_until_cancelled_owned(Box::pin(serving));
                let serving = connections.track_future(async { _ = serving.await });
                workload.lifecycle().spawn(serving);
            }
        };
        let handshake = |socket| workload.clone().authenticate_socket(socket, Serves::Http);
        let Some(mut acceptor) = self.acceptor.take() else {
            return;
        };
        // A shutdown of the workload must wait for the handshakes that are in progress.
        let drain_guard = workload.lifecycle().drain_guard();
        let mut signal = OptionFuture::from(shutdown.signal);
        let mut workload_draining = pin!(workload.lifecycle().reached(Phase::Draining));
        loop {
            tokio::select! {
                biased;
                Some(()) = &mut signal => break,
                () = &mut workload_draining => break,
                connection = acceptor.next(handshake) => spawn(connection),
            }
        }

        let deregistering =
            OptionFuture::from(self.registration.take().map(Registration::deregister));
        // Dropping the listener tells its connections to accept no more requests.
        drop(self);
        let draining = async {
            let finishing_handshakes = acceptor.close(handshake, spawn);
            _ = tokio::time::timeout(HANDSHAKE_GRACE_PERIOD, finishing_handshakes).await;
            connections.close();
            connections.wait().await;
            drop(drain_guard);
        };
        let drain_timeout = shutdown.drain_timeout.unwrap_or(clock::EFFECTIVELY_FOREVER);
        let closing = async {
            _ = tokio::time::timeout(drain_timeout, draining).await;
            abort.cancel();
        };
        tokio::join!(deregistering, closing);
        workload.0.meters.flush().await;
    }
}

impl Serve {
    /// Shuts down when `signal` completes. The listener is then deregistered and closed, its
    /// connections accept no more requests, and the requests in progress finish. The workload
    /// itself keeps running, so those requests can still call other services.
    pub fn with_graceful_shutdown(
        mut self,
        signal: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        self.shutdown.signal = Some(Box::pin(signal));
        self
    }

    /// Closes the connections that are still open `timeout` after the shutdown began. By default a
    /// shutdown waits for them without limit, as axum's does.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.shutdown.drain_timeout = Some(timeout);
        self
    }
}

impl Future for Serve {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(start) = self.start.take() {
            self.running = start(std::mem::take(&mut self.shutdown));
        }
        self.running.as_mut().poll(cx)
    }
}

impl fmt::Debug for Serve {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Serve").finish_non_exhaustive()
    }
}
