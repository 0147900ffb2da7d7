//! An egress to an HTTPS server outside the mesh.

use std::sync::Arc;

use axum::Router;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use meshpact::{Error, ErrorKind, Forward};
use rustls::{ServerConfig, crypto::aws_lc_rs};
use rustls_pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;

use super::fixtures::*;
use crate::support::*;

fn certificate(pem: &str) -> CertificateDer<'static> {
    CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()
}

/// Starts an HTTPS server that responds with each request's HTTP version, and returns its origin.
async fn https_server(ca: &TestCa) -> String {
    let (leaf, key) = ca.loopback_certificate(2099);
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap();
    let mut config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate(&leaf)], key)
        .unwrap();
    config.alpn_protocols = vec!["h2".into(), "http/1.1".into()];
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let origin = format!("https://{}", listener.local_addr().unwrap());
    let router = Router::new().fallback(async |version: http::Version| format!("{version:?}"));
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let accepting = acceptor.accept(socket);
            let service = TowerToHyperService::new(router.clone());
            tokio::spawn(async move {
                let stream = TokioIo::new(accepting.await?);
                let server = auto::Builder::new(TokioExecutor::new());
                server.serve_connection(stream, service).await
            });
        }
    });
    origin
}

#[tokio::test]
async fn an_https_origin_gets_grpc_calls_over_http2_and_other_requests_over_http1() {
    let ca = TestCa::root();
    let origin = https_server(&ca).await;
    let egress = Forward::to_origin_trusting(&origin, [certificate(&ca.chain)]).unwrap();

    for (content_type, version) in [("text/plain", "HTTP/1.1"), ("application/grpc", "HTTP/2.0")] {
        let request = request("/", &[("content-type", content_type)]);
        let response = with_timeout(egress.clone().oneshot(request)).await.unwrap();
        assert_eq!(status_and_text(response).await, (200, version.into()));
    }
}

#[tokio::test]
async fn an_origin_with_an_untrusted_certificate_gets_no_request() {
    let origin = https_server(&TestCa::root()).await;
    let other_root = certificate(&TestCa::root().chain);
    let egress = Forward::to_origin_trusting(&origin, [other_root]).unwrap();

    let response = with_timeout(egress.oneshot(request("/", &[])))
        .await
        .unwrap();
    assert_eq!(response.status(), 503);
    let cause = response.extensions().get::<Error>().unwrap().to_string();
    assert!(cause.contains("certificate"), "{cause}");
}

#[test]
fn roots_that_would_protect_nothing_are_refused() {
    let root = certificate(&TestCa::root().chain);
    let plaintext = Forward::to_origin_trusting("http://127.0.0.1:1", [root]);
    assert_error(plaintext, ErrorKind::Invalid, "https://");
    let no_roots = Forward::to_origin_trusting("https://127.0.0.1:1", []);
    assert_error(no_roots, ErrorKind::Invalid, "no root certificates");
}
