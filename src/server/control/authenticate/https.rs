//! The HTTPS client with which an auth method reaches its key server or its Kubernetes API server.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use rustls::RootCertStore;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use crate::{
    dataplane::http::body::Body,
    runtime::{
        clock,
        error::{Error, ErrorKind, Result, ResultExt, ensure, error},
    },
    tls::{pem::certificates_from_pem, provider},
};

/// The time limit for one request, including the wait for its turn.
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_RESPONSE_BYTES: usize = 1 << 20;
/// Anyone can attempt a login, and must not be able to open more connections than this that way.
const MAX_CONCURRENT_REQUESTS: usize = 32;

pub(super) struct HttpsClient {
    client: Client<HttpsConnector<HttpConnector>, Body>,
    turns: Semaphore,
}

impl HttpsClient {
    /// Creates a client that trusts the PEM certificates in `ca`, or the system's if `ca` is empty.
    pub(super) fn new(ca: &str) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        if ca.is_empty() {
            roots = provider::system_roots();
        } else {
            for certificate in certificates_from_pem(ca)? {
                roots
                    .add(certificate)
                    .map_err(|cause| error!(Invalid, "{cause}"))?;
            }
        }
        let tls = provider::client_builder(&Default::default())?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls)
            .https_only();
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .build(connector.enable_http1().build());
        Ok(Self {
            client,
            turns: Semaphore::new(MAX_CONCURRENT_REQUESTS),
        })
    }

    pub(super) async fn get(&self, url: &Uri) -> Result<Bytes> {
        let mut request = Request::new(Body::empty());
        *request.uri_mut() = url.clone();
        self.send(request).await
    }

    /// Returns the body of a successful response. Every failure is `Unavailable`. An error never
    /// holds any of the response, because whoever attempts a login gets to read it.
    pub(super) async fn send(&self, request: Request<Body>) -> Result<Bytes> {
        let host = request.uri().authority().map(ToString::to_string);
        let exchange = async {
            let _turn = self.turns.acquire().await;
            let response = self.client.request(request).await;
            let response =
                response.map_err(|cause| Error::from_chain(ErrorKind::Unavailable, &cause))?;
            let status = response.status();
            ensure!(status.is_success(), Unavailable, "it answered {status}");
            Body::wrap(response.into_body())
                .bytes(MAX_RESPONSE_BYTES)
                .await
        };
        let outcome = clock::with_timeout(TIMEOUT, "the request", exchange).await;
        outcome
            .map_err(|error| error.with_kind(ErrorKind::Unavailable))
            .context(format_args!(
                "cannot check the JWT with {}",
                host.unwrap_or_default()
            ))
    }
}

/// Parses an `https` URL. Keys that arrive over plain HTTP could be anybody's.
pub(super) fn parse_url(text: &str) -> Result<Uri> {
    let url = text.parse::<Uri>().ok();
    url.filter(|url| url.scheme_str() == Some("https") && !text.contains('@'))
        .ok_or_else(|| error!(Invalid, "must be an https:// URL, without a user name"))
}

/// Parses the JSON of a response that should be `what`.
pub(super) fn parse_response<T: DeserializeOwned>(body: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(body).map_err(|_| {
        error!(
            Unavailable,
            "cannot check the JWT: the response is not {what}"
        )
    })
}
