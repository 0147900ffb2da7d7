//! Tests that a client falls back on blocking queries if it cannot open the feed.

use std::net::SocketAddr;

use axum::{Router, extract::Request};
use http::{
    StatusCode,
    header::{CONNECTION, UPGRADE},
};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};

use crate::{
    api::{Api, connect_remote},
    harness::*,
    support::*,
};

/// Starts an HTTP proxy that drops the headers of an upgrade, as most do unless they are told not to.
async fn start_http_proxy(target: SocketAddr) -> SocketAddr {
    let client = Client::builder(TokioExecutor::new()).build_http();
    let forward = async move |mut request: Request| {
        request.headers_mut().remove(CONNECTION);
        request.headers_mut().remove(UPGRADE);
        let path = request.uri().path_and_query().unwrap();
        *request.uri_mut() = format!("http://{target}{path}").parse().unwrap();
        let response = client.request(request).await;
        response.map_err(|_| StatusCode::BAD_GATEWAY)
    };
    serve_plain_http(Router::new().fallback(forward)).await
}

#[tokio::test]
async fn workloads_work_behind_an_http_proxy_that_does_not_pass_upgrades() {
    let server = Api::start("east").await;
    let client = connect_remote(start_http_proxy(server.address()).await).await;
    let web = workload(&client, "web").await;
    assert!(!can_call(&web, "db").await);

    echo_service(&client, "db").await;
    let intentions = server.cluster.intentions();
    intentions.allow("web", "db").await.unwrap();
    eventually(async || can_call(&web, "db").await).await;
    intentions.deny("web", "db").await.unwrap();
    eventually(async || !can_call(&web, "db").await).await;
    assert_eq!(web.stale_for(), None);
    assert_eq!(gauge(&server, "meshpact_feed_clients"), 0);
}
