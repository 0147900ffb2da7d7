//! A proxy's admin port, which serves its readiness and its metrics.

use std::{convert::Infallible, net::SocketAddr};

use http::{Response, StatusCode};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpStream, ToSocketAddrs};

use crate::{
    model::metrics::{METRICS_CONTENT_TYPE, Metrics},
    runtime::{
        accept,
        accept::HandshakeAcceptor,
        clock,
        error::{Result, ResultExt},
        lifecycle::{Lifecycle, StopOnDrop},
        limits::Limits,
        watch::Watch,
    },
};

/// The size limit of an admin request's request line and headers.
const MAX_HEAD_BYTES: usize = 16 << 10;

/// Serves `/ready` and `/metrics` for a [`Sidecar`](crate::Sidecar) or a
/// [`Gateway`](crate::Gateway), until it is dropped. `/ready` returns 503 as soon as the proxy
/// begins to drain.
#[derive(Debug)]
pub struct Admin {
    address: SocketAddr,
    _stop_on_drop: StopOnDrop,
}

impl Admin {
    /// Listens on `address`, and serves `readiness` and `metrics`. The handshake limits in `limits`
    /// also bound the number and the duration of admin requests.
    ///
    /// # Errors
    ///
    /// Fails with `Conflict` if the address is in use, and with `Invalid` if it cannot be bound for
    /// another reason.
    pub async fn bind(
        address: impl ToSocketAddrs,
        readiness: Watch<bool>,
        metrics: Metrics,
        limits: &Limits,
    ) -> Result<Self> {
        let (listener, address) = accept::bind(address).await.context("the admin port")?;
        let (lifecycle, stop_on_drop) = Lifecycle::new(None);
        let limits = limits.clone();
        // Each connection serves one request, and all of it runs as the acceptor's "handshake", so
        // the handshake limits bound the whole connection.
        let mut acceptor = HandshakeAcceptor::new(listener, &limits);
        lifecycle.spawn(async move {
            loop {
                acceptor
                    .next(|socket| {
                        clock::with_timeout(
                            limits.handshake_timeout,
                            "a request",
                            serve(socket, readiness.clone(), metrics.clone()),
                        )
                    })
                    .await;
            }
        });
        Ok(Self {
            address,
            _stop_on_drop: stop_on_drop,
        })
    }

    /// Returns the address that the admin port is bound to.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }
}

/// Adds two gauges to `metrics`: the proxy's readiness, and how stale its copy of the control
/// plane's data is.
pub(super) fn with_readiness(metrics: Metrics, readiness: Watch<bool>) -> Metrics {
    metrics.with_collector(move |out| {
        out.gauge("ready", "Whether the proxy is accepting connections.")
            .sample(*readiness.get());
        out.view_age(readiness.stale_for());
        out.build_info();
    })
}

async fn serve(socket: TcpStream, readiness: Watch<bool>, metrics: Metrics) -> Result<()> {
    let service = service_fn(|request| {
        std::future::ready(Ok::<_, Infallible>(respond(
            request.uri().path(),
            &readiness,
            &metrics,
        )))
    });
    _ = http1::Builder::new()
        .keep_alive(false)
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(socket), service)
        .await;
    Ok(())
}

fn respond(path: &str, readiness: &Watch<bool>, metrics: &Metrics) -> Response<String> {
    let (status, text) = match (path, *readiness.get()) {
        ("/ready", true) => (StatusCode::OK, "ready\n".into()),
        ("/ready", false) => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n".into()),
        ("/metrics", _) => (StatusCode::OK, metrics.to_string()),
        _ => (StatusCode::NOT_FOUND, "try /ready or /metrics\n".into()),
    };
    let mut response = Response::new(text);
    *response.status_mut() = status;
    response.headers_mut().insert(
        http::header::CONTENT_TYPE,
        http::HeaderValue::from_static(METRICS_CONTENT_TYPE),
    );
    response
}
