//! A proxy's admin port.

use std::{convert::Infallible, net::SocketAddr};

use http::{Response, StatusCode};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpStream, ToSocketAddrs};

use crate::base::{
    admission::{self, Admission},
    clock,
    error::{Result, ResultExt},
    lifecycle::{Lifecycle, Owner},
    limits::Limits,
    watch::Watch,
};

/// Serves `/ready` and `/metrics` for a [`Sidecar`](crate::Sidecar) or a [`Gateway`](crate::Gateway),
/// until it is dropped. `/ready` is a 503 from the moment that the proxy begins to drain.
#[derive(Debug)]
pub struct Admin {
    address: SocketAddr,
    _owner: Owner,
}

impl Admin {
    /// Listens on `address`, and reports `readiness`.
    pub async fn bind(address: impl ToSocketAddrs, readiness: Watch<bool>) -> Result<Self> {
        let (listener, address) = admission::bind(address).await.context("the admin port")?;
        let ((lifecycle, owner), limits) = (Lifecycle::new(None), Limits::default());
        // One request each, so that a whole connection is bounded as a handshake is.
        let mut admission = Admission::new(listener, &limits);
        lifecycle.spawn(async move {
            loop {
                admission
                    .next(|socket| {
                        clock::within(limits.handshake_timeout, "a request", serve(socket, readiness.clone()))
                    })
                    .await;
            }
        });
        Ok(Self { address, _owner: owner })
    }

    /// The address that it is bound to.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }
}

async fn serve(socket: TcpStream, readiness: Watch<bool>) -> Result<()> {
    let service = service_fn(|request| {
        std::future::ready(Ok::<_, Infallible>(answer(request.uri().path(), &readiness)))
    });
    _ = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service).await;
    Ok(())
}

fn answer(path: &str, readiness: &Watch<bool>) -> Response<String> {
    let (status, text) = match (path, *readiness.get()) {
        ("/ready", true) => (StatusCode::OK, "ready\n".into()),
        ("/ready", false) => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n".into()),
        ("/metrics", ready) => {
            let age = readiness.stale_for().unwrap_or_default().as_secs_f64();
            let gauges = [
                ("meshpact_ready", "Whether the proxy is accepting connections.", f64::from(u8::from(ready))),
                (
                    "meshpact_view_age_seconds",
                    "How long the proxy has been out of touch with its server.",
                    age,
                ),
            ];
            let text = gauges.map(|(name, help, value)| {
                format!("# HELP {name} {help}\n# TYPE {name} gauge\n{name} {value}\n")
            });
            (StatusCode::OK, text.concat())
        }
        _ => (StatusCode::NOT_FOUND, "try /ready or /metrics\n".into()),
    };
    let mut response = Response::new(text);
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(http::header::CONTENT_TYPE, http::HeaderValue::from_static("text/plain; version=0.0.4"));
    response
}
