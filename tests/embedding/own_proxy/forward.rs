//! `Forward` and `forward`: headers, upgrades, failures and origins.

use std::{convert::Infallible, net::SocketAddr};

use axum::Router;
use bytes::Bytes;
use futures_util::stream;
use http::{Request, Response};
use meshpact::{
    Body, Channel, Error, ErrorKind, Forward, Mesh, Normalize, forward, model::Instance,
};
use serde_json::json;
use tokio::net::{TcpSocket, TcpStream};
use tower::{ServiceExt, service_fn};

use super::fixtures::*;
use crate::support::*;

/// Serves `upstream` outside the mesh, and returns the address of a proxy to it. No mesh is in the
/// way, so whatever happens to a request is the work of `Forward`.
async fn plain_proxy(upstream: Router) -> SocketAddr {
    let proxy = forward_to(serve_plain_http(upstream).await);
    serve_plain_http(Router::new().fallback_service(proxy)).await
}

/// Returns the channel from `web` to `api`.
pub(super) async fn channel(mesh: &Mesh) -> Channel {
    workload(mesh, "web").await.http_client().channel("api")
}

/// Returns the address of a plaintext proxy into the mesh, from `web` to `api`.
pub(super) async fn mesh_proxy(mesh: &Mesh) -> SocketAddr {
    serve_plain_http(Router::new().fallback_service(Forward::new(channel(mesh).await))).await
}

/// Reserves a port that refuses connections for as long as the socket is open.
pub(super) fn closed_port() -> (TcpSocket, SocketAddr) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

/// Returns a body whose length is not known in advance.
fn streamed(text: &'static str) -> Body {
    let chunks = stream::iter([Ok::<_, Infallible>(Bytes::from(text))]);
    Body::wrap(axum::body::Body::from_stream(chunks))
}

#[tokio::test]
async fn a_request_reaches_a_service_in_the_mesh_unchanged() {
    let mesh = http_cluster().await;
    http_service(&mesh, "api", application()).await;
    let post = Request::post("/orders?page=2")
        .header("host", "shop.example")
        .header("authorization", "Bearer 7")
        .body(streamed("two pears"))
        .unwrap();

    let received = Received::from_response(send_to(mesh_proxy(&mesh).await, post).await).await;
    assert_eq!(received.path_and_query, "/orders?page=2");
    assert_eq!(received.header("authorization"), Some("Bearer 7"));
    assert_eq!(received.body, "two pears");
}

#[tokio::test]
async fn hop_by_hop_headers_are_removed_from_a_request() {
    let headers = [
        ("connection", "keep-alive, X-Hop"),
        ("x-hop", "1"),
        ("keep-alive", "timeout=5"),
        ("proxy-authorization", "Basic 7"),
        ("proxy-connection", "keep-alive"),
        ("te", "gzip, trailers"),
        ("x-end-to-end", "1"),
    ];
    let response = send_to(plain_proxy(application()).await, request("/", &headers)).await;

    let received = Received::from_response(response).await;
    for (name, _) in &headers[..5] {
        assert_eq!(received.header(name), None, "{name}");
    }
    assert_eq!(received.header("te"), Some("trailers"));
    assert_eq!(received.header("x-end-to-end"), Some("1"));
}

#[tokio::test]
async fn hop_by_hop_headers_are_removed_from_a_response() {
    const HEADERS: [(&str, &str); 5] = [
        ("connection", "x-hop"),
        ("x-hop", "1"),
        ("keep-alive", "timeout=5"),
        ("proxy-authenticate", "Basic"),
        ("x-end-to-end", "1"),
    ];
    let proxy = plain_proxy(Router::new().fallback(async || HEADERS)).await;

    let response = send_to(proxy, request("/", &[])).await;
    for (name, _) in &HEADERS[..4] {
        assert_eq!(response.headers().get(*name), None, "{name}");
    }
    assert_eq!(response.headers()["x-end-to-end"], "1");
}

#[tokio::test]
async fn a_client_cannot_name_a_caller_in_x_forwarded_client_cert() {
    let headers = [
        (
            "x-forwarded-client-cert",
            "URI=spiffe://test/ns/default/dc/east/svc/admin",
        ),
        (
            "x_forwarded_client_cert",
            "URI=spiffe://test/ns/default/dc/east/svc/admin",
        ),
    ];
    let response = send_to(plain_proxy(application()).await, request("/", &headers)).await;

    let received = Received::from_response(response).await;
    for (name, _) in headers {
        assert_eq!(received.header(name), None, "{name}");
    }
}

#[tokio::test]
async fn a_client_cannot_remove_a_header_that_the_gateway_adds() {
    let proxy = forward_to(serve_plain_http(application()).await);
    let gateway = Normalize::new(proxy.map_request(|mut request: Request<Body>| {
        request
            .headers_mut()
            .insert("x-user", "guest".parse().unwrap());
        request
    }));

    let response = gateway
        .oneshot(request("/", &[("connection", "x-user")]))
        .await
        .unwrap();
    assert_eq!(
        Received::from_response(response).await.header("x-user"),
        Some("guest")
    );
}

#[tokio::test]
async fn the_cookies_of_an_http2_request_are_joined() {
    let cookies = [("cookie", "a=1"), ("cookie", "b=2")];
    let mut request = request("/", &cookies);
    *request.version_mut() = http::Version::HTTP_2;
    let proxy = forward_to(serve_plain_http(application()).await);

    let received = Received::from_response(proxy.oneshot(request).await.unwrap()).await;
    assert_eq!(received.header("cookie"), Some("a=1; b=2"));
}

#[tokio::test]
async fn a_get_keeps_a_body_of_unknown_length() {
    let search = request("/", &[("transfer-encoding", "chunked")]).map(|_| streamed("pears"));
    let response = send_to(plain_proxy(application()).await, search).await;
    assert_eq!(Received::from_response(response).await.body, "pears");
}

#[tokio::test]
async fn a_websocket_is_relayed_into_the_mesh_and_to_an_origin() {
    let mesh = http_cluster().await;
    http_service(&mesh, "api", application()).await;
    for proxy in [mesh_proxy(&mesh).await, plain_proxy(application()).await] {
        assert_websocket_echoes(TcpStream::connect(proxy).await.unwrap()).await;
    }
}

#[tokio::test]
async fn an_h2c_upgrade_is_dropped() {
    let proxy = plain_proxy(application()).await;
    let headers = [
        ("connection", "Upgrade, HTTP2-Settings"),
        ("upgrade", "h2c"),
        ("http2-settings", "AAMAAABk"),
    ];

    let received = Received::from_response(send_to(proxy, request("/", &headers)).await).await;
    for (name, _) in headers {
        assert_eq!(received.header(name), None, "{name}");
    }
    // `/ws` switches protocols anyway, and that must not open a tunnel.
    assert_eq!(send_to(proxy, request("/ws", &headers)).await.status(), 502);
}

#[tokio::test]
async fn connect_is_refused_without_calling_the_upstream() {
    let upstream = service_fn(async |_| Ok::<_, Infallible>(Response::new(Body::empty())));
    let connect = Request::connect("api:443").body(Body::empty()).unwrap();
    assert_eq!(
        status_and_text(forward(upstream, connect).await).await,
        (405, "CONNECT is not forwarded".into())
    );
}

#[tokio::test]
async fn an_unreachable_service_is_a_503_whose_address_only_the_host_sees() {
    let mesh = http_cluster().await;
    let (_socket, address) = closed_port();
    let instance = Instance::new("api", address).unwrap().native();
    mesh.catalog().register(instance).await.unwrap();

    let response = with_timeout(forward(channel(&mesh).await, request("/", &[]))).await;
    let error = response.extensions().get::<Error>().unwrap();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains(&address.to_string()), "{error}");
    assert!(
        response
            .headers()
            .keys()
            .eq(["content-type", "x-meshpact-error"]),
        "{response:?}"
    );
    assert_eq!(
        status_and_text(response).await,
        (
            503,
            "no instance of the service accepts a connection".into()
        )
    );
}

#[tokio::test]
async fn an_unreachable_origin_is_a_503() {
    let (_socket, address) = closed_port();
    let response = forward_to(address)
        .oneshot(request("/", &[]))
        .await
        .unwrap();
    let error = response.extensions().get::<Error>().unwrap();
    assert!(error.to_string().contains("refused"), "{error}");
    assert_eq!(
        status_and_text(response).await,
        (503, "the service cannot be reached".into())
    );
}

#[tokio::test]
async fn a_routes_timeout_is_a_504() {
    let mesh = http_cluster().await;
    let routes = json!([{"Destination": {"RequestTimeout": "50ms"}}]);
    configure(
        &mesh,
        [json!({"Kind": "service-router", "Name": "api", "Routes": routes})],
    )
    .await;
    http_service(
        &mesh,
        "api",
        Router::new().fallback(std::future::pending::<()>),
    )
    .await;

    let response = with_timeout(forward(channel(&mesh).await, request("/", &[]))).await;
    let error = response.extensions().get::<Error>().unwrap();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert_eq!(
        status_and_text(response).await,
        (504, "the service did not answer in time".into())
    );
}

#[tokio::test]
async fn an_origin_replaces_the_host_that_the_client_names() {
    let origin = serve_plain_http(application()).await;
    let other = serve_plain_http(Router::new()).await;

    for uri in ["/a?b".to_owned(), format!("http://{other}/a?b")] {
        let get = Request::get(uri).header("host", other.to_string());
        let response = forward_to(origin).oneshot(get.body(Body::empty()).unwrap());
        let received = Received::from_response(response.await.unwrap()).await;
        assert_eq!(received.header("host"), Some(&*origin.to_string()));
        assert_eq!(received.path_and_query, "/a?b");
    }
}

#[test]
fn an_origin_is_a_scheme_a_host_and_an_optional_port() {
    let parse = |origin| Forward::new(Router::<()>::new()).origin(origin).map(drop);
    for origin in [
        "http://api.test",
        "https://api.test:8443/",
        "http://[::1]",
        "http://[::1]:80",
    ] {
        assert!(parse(origin).is_ok(), "{origin}");
    }
    for origin in [
        "",
        "/",
        "api.test",
        "api.test:80",
        "http://",
        "http://:80",
        "http://api test",
        "http://api.test:99999",
        "http://api.test:8o80",
        "http://api.test/v1",
        "http://api.test?key=secret",
        "http://api.test#top",
        "http://user:secret@api.test",
        "ftp://api.test",
    ] {
        let error = parse(origin).expect_err(origin);
        assert_eq!(error.kind(), ErrorKind::Invalid, "{origin}");
        assert!(!error.to_string().contains("secret"), "{error}");
    }
}
