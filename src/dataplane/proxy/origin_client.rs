//! The HTTP client with which an egress calls a server outside the mesh.

use std::{
    fmt,
    task::{Context, Poll},
};

use http::{Request, Response, Version, uri::Scheme};
use hyper::body::Incoming;
use hyper_rustls::HttpsConnector;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use rustls::RootCertStore;
use rustls_pki_types::CertificateDer;

use super::forward::Forward;
use crate::{
    dataplane::http::{MAX_HEADER_FIELDS, body::Body},
    runtime::{
        BoxFuture,
        error::{Error, ErrorKind, Result, ensure, error},
        limits::Limits,
    },
    tls::provider,
};

type PooledClient = Client<HttpsConnector<HttpConnector>, Body>;

/// The upstream of [`Forward::to_origin`]: a pooled HTTP and HTTPS client. It uses HTTP/2 for gRPC
/// calls, and HTTP/1.1, which can carry a WebSocket, for all other requests.
#[derive(Clone)]
pub struct OriginClient {
    http1: PooledClient,
    http2: PooledClient,
}

impl Forward<OriginClient> {
    /// Creates a proxy to a server outside the mesh, such as `https://api.example.com`.
    ///
    /// An `https` server must have a certificate from one of the system's roots, which the
    /// environment variables `SSL_CERT_FILE` and `SSL_CERT_DIR` can replace.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if `origin` is not [an origin](Self::origin), or if it uses `https` and
    /// the system has no roots.
    pub fn to_origin(origin: &str) -> Result<Self> {
        let roots = if uses_tls(origin) {
            provider::system_roots()
        } else {
            RootCertStore::empty()
        };
        Self::with_root_store(origin, roots)
    }

    /// Like [`to_origin`](Self::to_origin), and trusts only `roots`. This is for a server whose
    /// certificate comes from a private CA.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if `origin` is not an `https` [origin](Self::origin), or if `roots` is
    /// empty or has a malformed certificate.
    pub fn to_origin_trusting(
        origin: &str,
        roots: impl IntoIterator<Item = CertificateDer<'static>>,
    ) -> Result<Self> {
        ensure!(
            uses_tls(origin),
            Invalid.at("origin"),
            "must start with https:// to use roots"
        );
        let mut store = RootCertStore::empty();
        for root in roots {
            store
                .add(root)
                .map_err(|cause| error!(Invalid, "{cause}").at("roots"))?;
        }
        Self::with_root_store(origin, store)
    }

    fn with_root_store(origin: &str, roots: RootCertStore) -> Result<Self> {
        ensure!(
            !uses_tls(origin) || !roots.is_empty(),
            Invalid,
            "there are no root certificates with which to verify an https origin"
        );
        let tls = provider::client_builder(&Default::default())?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let client = |is_http2: bool| {
            let mut tcp = HttpConnector::new();
            tcp.enforce_http(false);
            tcp.set_nodelay(true);
            tcp.set_connect_timeout(Some(Limits::default().connect_timeout));
            let mut tls = tls.clone();
            tls.alpn_protocols = vec![if is_http2 { "h2" } else { "http/1.1" }.into()];
            Client::builder(TokioExecutor::new())
                .pool_timer(TokioTimer::new())
                .http1_max_headers(MAX_HEADER_FIELDS)
                .http2_only(is_http2)
                .build(HttpsConnector::from((tcp, tls)))
        };
        let upstream = OriginClient {
            http1: client(false),
            http2: client(true),
        };
        Self::new(upstream).origin(origin)
    }
}

fn uses_tls(origin: &str) -> bool {
    origin
        .split_once("://")
        .is_some_and(|(scheme, _)| Scheme::HTTPS == *scheme)
}

impl tower_service::Service<Request<Body>> for OriginClient {
    type Response = Response<Body>;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Response<Body>>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let client = match request.version() {
            Version::HTTP_2 => &self.http2,
            _ => &self.http1,
        };
        let responding = client.request(request);
        Box::pin(async {
            let response: Response<Incoming> = responding
                .await
                .map_err(|cause| Error::from_source(ErrorKind::Unavailable, cause))?;
            Ok(response.map(Body::wrap))
        })
    }
}

impl fmt::Debug for OriginClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OriginClient").finish_non_exhaustive()
    }
}
