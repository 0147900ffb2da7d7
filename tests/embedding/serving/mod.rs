//! Serving HTTP as a production service does.
//!
//! This file covers what a handler sees, and handlers that panic. `registration` covers what a
//! listener puts in the catalog, and `shutdown` covers draining.

mod registration;
mod shutdown;

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use axum::{Extension, Router, routing};
use meshpact::{Body, Caller, Cluster, Workload, model::Action};
use tokio::net::{TcpListener, TcpStream};

use crate::support::{
    Link, TestSidecar, configure, default_protocol_entry, get, http_service, raw_get,
    serve_plain_http, wait_for_value, with_timeout, workload,
};

/// Starts a cluster that allows every call, and whose services all speak `protocol`. The mesh's
/// client uses HTTP/1.1 for `tcp`, and HTTP/2 for `http2`.
async fn open_cluster(protocol: &str) -> Cluster {
    let builder = Cluster::builder("east").default_policy(Action::Allow);
    let cluster = builder.start().await.unwrap();
    configure(&cluster, [default_protocol_entry(protocol)]).await;
    cluster
}

async fn api_endpoint(caller: &Workload) -> meshpact::Endpoint {
    let endpoints = wait_for_value(caller.resolve("api").await, |all| !all.is_empty());
    endpoints.await.remove(0)
}

/// Sends a `GET` to `api` at `server`. Returns the address of the client's socket, and the body.
async fn get_from_own_socket(caller: &Workload, server: SocketAddr) -> (SocketAddr, String) {
    let socket = TcpStream::connect(server).await.unwrap();
    let client = socket.local_addr().unwrap();
    let stream = caller
        .connect_over(socket, &api_endpoint(caller).await)
        .await
        .unwrap();
    (client, raw_get(stream, "/", "").await.1)
}

fn address_router() -> Router {
    Router::new().fallback(async |Extension(caller): Extension<Caller>| {
        format!("{:?} to {:?}", caller.remote_addr(), caller.local_addr())
    })
}

/// Returns a router that panics for `/panic`, and the number of times that it has done so. For any
/// other path it responds with the request's HTTP version.
fn panicking_router() -> (Router, Arc<AtomicUsize>) {
    let panics = Arc::new(AtomicUsize::new(0));
    let counter = panics.clone();
    let panic = async move || -> String {
        counter.fetch_add(1, SeqCst);
        panic!("the test asked for a panic")
    };
    let router = Router::new()
        .route("/panic", routing::get(panic))
        .fallback(async |version: http::Version| format!("{version:?}"));
    (router, panics)
}

#[tokio::test]
async fn a_caller_has_the_addresses_of_its_connection() {
    let east = open_cluster("tcp").await;
    let server = http_service(&east, "api", address_router()).await;
    let (client, body) = get_from_own_socket(&workload(&east, "web").await, server).await;
    assert_eq!(body, format!("Some({client}) to Some({server})"));
}

#[tokio::test]
async fn a_caller_on_the_hosts_own_stream_has_addresses_only_if_it_is_tcp() {
    let east = open_cluster("tcp").await;
    let api = workload(&east, "api").await;
    let web = workload(&east, "web").await;
    let _registered = api.listen("127.0.0.1:0").await.unwrap();

    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = socket.local_addr().unwrap();
    let serving = async {
        let (stream, _) = socket.accept().await.unwrap();
        api.serve_http(stream, address_router()).await
    };
    let (_, (client, body)) =
        tokio::join!(with_timeout(serving), get_from_own_socket(&web, server));
    assert_eq!(body, format!("Some({client}) to Some({server})"));

    let (near, far) = tokio::io::duplex(16 << 10);
    let calling = async {
        let stream = web
            .connect_over(near, &api_endpoint(&web).await)
            .await
            .unwrap();
        raw_get(stream, "/", "").await.1
    };
    let (_, body) = tokio::join!(with_timeout(api.serve_http(far, address_router())), calling);
    assert_eq!(body, "None to None");
}

#[cfg(feature = "axum")]
#[tokio::test]
async fn axum_extracts_the_callers_address_as_connect_info() {
    use axum::extract::ConnectInfo;

    let east = open_cluster("tcp").await;
    let handler = async |ConnectInfo(address): ConnectInfo<SocketAddr>| address.to_string();
    let server = http_service(&east, "api", Router::new().fallback(handler)).await;
    let (client, body) = get_from_own_socket(&workload(&east, "web").await, server).await;
    assert_eq!(body, client.to_string());
}

#[tokio::test]
async fn a_handler_that_panics_runs_once_and_keeps_its_connection() {
    for (protocol, version) in [("tcp", "HTTP/1.1"), ("http2", "HTTP/2.0")] {
        let east = open_cluster(protocol).await;
        let (router, panics) = panicking_router();
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let link = Link::start(socket.local_addr().unwrap()).await;
        let builder = workload(&east, "api")
            .await
            .listener()
            .advertise(link.address());
        tokio::spawn(builder.listen_on(socket).await.unwrap().serve_http(router));

        let web = workload(&east, "web").await;
        assert_eq!(get(&web, "api", "/").await, (200, version.into()));
        assert_eq!(get(&web, "api", "/panic").await, (500, String::new()));
        assert_eq!(get(&web, "api", "/").await, (200, version.into()));
        assert_eq!(panics.load(SeqCst), 1, "{version}");
        assert_eq!(link.accepted(), 1, "{version}");
    }
}

#[tokio::test]
async fn a_sidecar_does_not_repeat_a_request_whose_stream_the_application_has_reset() {
    let east = open_cluster("http2").await;
    // axum's own server does not catch a panic, so it resets the request's stream.
    let (router, panics) = panicking_router();
    let _sidecar = TestSidecar::inbound(&east, "api", serve_plain_http(router).await).await;
    let web = workload(&east, "web").await;
    assert_eq!(get(&web, "api", "/").await, (200, "HTTP/2.0".into()));
    assert_eq!(get(&web, "api", "/panic").await.0, 503);
    assert_eq!(panics.load(SeqCst), 1);
}

#[tokio::test]
async fn a_body_is_sync_even_if_it_wraps_one_that_is_not() {
    let request = http::Request::new(Body::wrap(axum::body::Body::from("hello")));
    let method = std::thread::scope(|scope| scope.spawn(|| request.method().clone()).join());
    assert_eq!(method.unwrap(), http::Method::GET);
    assert_eq!(request.into_body().bytes(16).await.unwrap(), "hello");
}
