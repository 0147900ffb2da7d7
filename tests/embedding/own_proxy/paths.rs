//! The paths that a gateway lets through when it exposes only `/public/`, and `normalize`.

use std::net::SocketAddr;

use axum::Router;
use meshpact::{Body, Cluster, ErrorKind, Forward, Normalize, normalize};
use tokio::net::TcpListener;

use super::fixtures::*;
use crate::support::*;

/// Spellings of `/admin` that `normalize` resolves.
const RESOLVED: [&str; 11] = [
    "/public/../admin",
    "/public/./../admin",
    "/public/a/../../admin",
    "/public//../../admin",
    "/public/../../../admin",
    "/public/%2e%2e/admin",
    "/public/%2E./admin",
    "/public/.%2e/%61dmin",
    "/public/..;x=1/admin",
    "/public/..\\admin",
    "/public/a\\..\\..\\admin",
];

/// Paths that only some servers would read as `/admin`, and which `normalize` therefore refuses.
const AMBIGUOUS: [&str; 8] = [
    "/public/..%2fadmin",
    "/public/%2e%2e%2Fadmin",
    "/public/..%5Cadmin",
    "/public/a%2F..%2F..%2Fadmin",
    "/public/..%3Bx/admin",
    "/public/..%00/admin",
    "/public/%%32e%%32e/admin",
    "/public/%2%65%2%65/admin",
];

/// Paths that look unusual, but stay under `/public/` however they are read.
const INNOCENT: [&str; 10] = [
    "/public/prices",
    "/public/a/b/",
    "/public/a//b",
    "/public/.well-known/keys",
    "/public/a..b/...",
    "/public/v1.2;rev=3",
    "/public/two%20words",
    "/public/group%2Fproject",
    "/public/caf%C3%A9/100%25",
    "/public/login?next=/public/../admin&x=%zz",
];

/// Two gateways to `api` that expose only `/public/`.
struct Gateways {
    bare: SocketAddr,
    normalizing: SocketAddr,
    _mesh: Cluster,
}

async fn gateways() -> Gateways {
    let mesh = http_cluster().await;
    http_service(&mesh, "api", application()).await;
    let to_api = Forward::new(workload(&mesh, "web").await.http_client().channel("api"));
    let router = Router::new().route_service("/public/{*path}", to_api);
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let normalizing = socket.local_addr().unwrap();
    let service = Normalize::new(router.clone()).into_make_service();
    tokio::spawn(axum::serve(socket, service).into_future());
    Gateways {
        bare: serve_plain_http(router).await,
        normalizing,
        _mesh: mesh,
    }
}

async fn status(gateway: SocketAddr, path: &str) -> u16 {
    send_to(gateway, request(path, &[])).await.status().as_u16()
}

/// Returns the path and query with which a request for `path` reaches the service.
async fn forwarded_path(gateway: SocketAddr, path: &str) -> String {
    let response = send_to(gateway, request(path, &[])).await;
    assert_eq!(response.status(), 200, "{path}");
    Received::from_response(response).await.path_and_query
}

#[tokio::test]
async fn without_normalize_every_spelling_of_a_hidden_path_is_refused() {
    let gateways = gateways().await;
    for path in RESOLVED.into_iter().chain(AMBIGUOUS) {
        assert_eq!(status(gateways.bare, path).await, 400, "{path}");
    }
}

#[tokio::test]
async fn with_normalize_a_hidden_path_is_not_found_or_is_refused() {
    let gateways = gateways().await;
    for path in RESOLVED {
        assert_eq!(status(gateways.normalizing, path).await, 404, "{path}");
    }
    for path in AMBIGUOUS {
        assert_eq!(status(gateways.normalizing, path).await, 400, "{path}");
    }
}

#[tokio::test]
async fn innocent_paths_pass_unchanged() {
    let gateways = gateways().await;
    for path in INNOCENT {
        assert_eq!(forwarded_path(gateways.bare, path).await, path);
        assert_eq!(forwarded_path(gateways.normalizing, path).await, path);
    }
}

#[tokio::test]
async fn a_path_that_is_escaped_twice_is_not_decoded_twice() {
    let gateways = gateways().await;
    let path = "/public/%252e%252e/admin";
    assert_eq!(forwarded_path(gateways.normalizing, path).await, path);
}

#[tokio::test]
async fn normalize_admits_other_spellings_of_a_public_path() {
    let gateways = gateways().await;
    for path in [
        "/public/old/../~ann?a=b",
        "/public/%7Eann?a=b",
        "/admin/../%70ublic/~ann?a=b",
    ] {
        assert_eq!(
            forwarded_path(gateways.normalizing, path).await,
            "/public/~ann?a=b"
        );
    }
}

#[test]
fn normalize_rewrites_the_path_and_keeps_the_rest_of_the_uri() {
    for path in RESOLVED {
        let mut request = request(&format!("http://test{path}?up=../%2e"), &[]);
        normalize(&mut request).unwrap();
        assert_eq!(request.uri(), "http://test/admin?up=../%2e", "{path}");
    }
}

#[test]
fn normalize_removes_the_headers_that_connection_lists() {
    let mut request = request("/", &[("connection", "x-hop, host"), ("x-hop", "1")]);
    normalize(&mut request).unwrap();
    assert_eq!(request.headers().get("x-hop"), None);
    assert_eq!(request.headers()["host"], "test");
}

#[test]
fn normalize_refuses_an_ambiguous_request_in_the_clients_own_format() {
    for uri in AMBIGUOUS.into_iter().chain(["http://another-host/"]) {
        let refusal = normalize(&mut request(uri, &[])).expect_err(uri);
        assert_eq!(refusal.error().kind(), ErrorKind::Invalid, "{uri}");
        assert_eq!(refusal.to_response::<Body>().status(), 400, "{uri}");
    }
    let mut call = request(AMBIGUOUS[0], &[("content-type", "application/grpc")]);
    let response = normalize(&mut call).unwrap_err().to_response::<Body>();
    assert_eq!(response.headers()["grpc-status"], "13");
}
