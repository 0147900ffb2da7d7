//! Tests long-lived inbound HTTP/2 connections: `CONNECT` tunnels and the idle timeout.

use std::time::Duration;

use axum::{Router, extract::Request};
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use meshpact::{Body, Cluster, parts::ConfigChange};
use serde_json::json;
use tokio::task::JoinHandle;

use crate::support::*;

/// Starts an `api` service that echoes bytes in every `CONNECT` tunnel, and opens an HTTP/2
/// connection to it from `web`.
async fn connect(east: &Cluster) -> (SendRequest<Body>, JoinHandle<hyper::Result<()>>) {
    let tunnel = async |request: Request| {
        tokio::spawn(async {
            if let Ok(upgraded) = hyper::upgrade::on(request).await {
                echo(TokioIo::new(upgraded)).await;
            }
        });
    };
    http_service(east, "api", Router::new().fallback(tunnel)).await;
    let stream = workload(east, "web").await.connect("api").await.unwrap();
    let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(stream))
        .await
        .unwrap();
    (sender, tokio::spawn(connection))
}

/// Lets `web` send `api` only the requests whose `room` header is one of `rooms`.
async fn allow_rooms(east: &Cluster, rooms: &[&str]) {
    let permission =
        |room| json!({"Action": "allow", "HTTP": {"Header": [{"Name": "room", "Exact": room}]}});
    let sources =
        json!([{"Name": "web", "Permissions": rooms.iter().map(permission).collect::<Vec<_>>()}]);
    let entries = [
        json!({"Kind": "service-defaults", "Name": "api", "Protocol": "http2"}),
        json!({"Kind": "service-intentions", "Name": "api", "Sources": sources}),
    ];
    east.config()
        .apply(entries.map(entry_from_json).map(ConfigChange::put))
        .await
        .unwrap();
}

#[tokio::test]
async fn an_earlier_tunnel_is_revoked_even_after_a_later_one_opened_on_its_connection() {
    let east = cluster("east").await;
    allow_rooms(&east, &["a", "b"]).await;
    let (mut sender, _connection) = connect(&east).await;
    let mut tunnels = Vec::new();
    for room in ["a", "b"] {
        let request = http::Request::connect("api:1")
            .header("room", room)
            .body(Body::empty())
            .unwrap();
        let response = with_timeout(sender.send_request(request)).await.unwrap();
        assert_eq!(response.status(), 200);
        tunnels.push(TokioIo::new(hyper::upgrade::on(response).await.unwrap()));
    }
    assert!(echoes(&mut tunnels[0]).await);
    allow_rooms(&east, &["b"]).await;
    assert!(!echoes(&mut tunnels[0]).await);
}

#[tokio::test]
async fn an_idle_connection_is_closed() {
    let clock = Clock::pause();
    let east = cluster("east").await;
    allow_rooms(&east, &["a"]).await;
    let (_sender, connection) = connect(&east).await;
    let start = tokio::time::Instant::now();
    _ = clock.run(Duration::from_secs(5), connection).await;
    assert!(
        (120..=300).contains(&start.elapsed().as_secs()),
        "{:?}",
        start.elapsed()
    );
}
