//! Calling services from a host program.
//!
//! This file covers the mesh's own HTTP client, and its first call to a name. `targets` covers the
//! text forms of a target, `http_socket` covers reqwest, and `connector` covers a host's sockets.

mod connector;
#[cfg(unix)]
mod http_socket;
mod targets;

use std::time::{Duration, Instant};

use axum::{Extension, Router};
use http::{Request, Response};
use meshpact::{Body, Caller, Cluster, ErrorKind, Target, model::Action};
use tower::{ServiceBuilder, ServiceExt};

use crate::support::{
    assert_error, cluster, cluster_builder, export_and_allow, get, http_service, limits, peer,
    wait_for_imports, with_timeout, workload,
};

const LONG_CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

/// Returns a router that responds with `<name> for <caller>: <method> <path and query> <body>`.
fn named_router(name: &'static str) -> Router {
    Router::new().fallback(
        async move |Extension(caller): Extension<Caller>,
                    method: http::Method,
                    uri: http::Uri,
                    body: String| {
            format!(
                "{name} for {caller}: {method} {} {body}",
                uri.path_and_query().unwrap()
            )
        },
    )
}

/// Starts `west`, which allows every call, and whose first call to a name may wait for a minute.
async fn patient_cluster() -> Cluster {
    cluster_builder("west")
        .default_policy(Action::Allow)
        .limits(limits(|limits| {
            limits.connect_timeout = LONG_CONNECT_TIMEOUT
        }))
        .start()
        .await
        .unwrap()
}

/// Returns the peered clusters `east` and `west`. Each has a service `api`, and `east` exports its own.
async fn clusters_with_an_api_each() -> (Cluster, Cluster) {
    let east = cluster("east").await;
    let west = patient_cluster().await;
    http_service(&east, "api", named_router("east")).await;
    http_service(&west, "api", named_router("west")).await;
    export_and_allow(&east, "api", "west").await;
    peer(&east, &west).await;
    wait_for_imports(&west, "east", &["api"]).await;
    (east, west)
}

fn get_request(uri: &str) -> Request<Body> {
    Request::get(uri).body(Body::empty()).unwrap()
}

async fn text(response: Response<Body>) -> String {
    let bytes = with_timeout(response.into_body().bytes(1024))
        .await
        .unwrap();
    String::from_utf8(bytes.into()).unwrap()
}

#[tokio::test]
async fn execute_calls_the_service_that_the_host_names() {
    let (_east, west) = clusters_with_an_api_each().await;
    let client = workload(&west, "web").await.http_client();
    let execute = async |request: Request<Body>| {
        text(with_timeout(client.execute(request)).await.unwrap()).await
    };

    for uri in ["http://api/a?b=c", "https://API.service.consul:8443/a?b=c"] {
        assert_eq!(execute(get_request(uri)).await, "west for web: GET /a?b=c ");
    }
    let post = Request::post("http://api.east.peer")
        .body("hello".into())
        .unwrap();
    assert_eq!(execute(post).await, "east for web@west: POST / hello");

    let by_header = Request::get("/").header("host", "api.east.peer:80");
    assert_eq!(
        execute(by_header.body(Body::empty()).unwrap()).await,
        "east for web@west: GET / "
    );
    let by_both = Request::get("http://api/").header("host", "api.east.peer");
    assert_eq!(
        execute(by_both.body(Body::empty()).unwrap()).await,
        "west for web: GET / "
    );
}

#[tokio::test]
async fn execute_refuses_a_request_that_names_no_service() {
    let west = patient_cluster().await;
    let client = workload(&west, "web").await.http_client();
    for (uri, message) in [
        ("/users", "has no host"),
        ("api", "must start with /"),
        ("http://api@east/", "SERVICE.PEER.peer"),
        ("http://-api/", "-api"),
    ] {
        assert_error(
            client.execute(get_request(uri)).await,
            ErrorKind::Invalid,
            message,
        );
    }
    let with_password = client
        .execute(get_request("http://user:hunter2@api/"))
        .await;
    assert!(!with_password.unwrap_err().to_string().contains("hunter2"));
}

#[tokio::test]
async fn the_client_is_a_tower_service() {
    let (_east, west) = clusters_with_an_api_each().await;
    let client = workload(&west, "web").await.http_client();
    let service = ServiceBuilder::new()
        .concurrency_limit(1)
        .map_request(|uri: &str| Request::put(uri).body(String::from("hello")).unwrap())
        .service(client.clone());
    let call = async |uri: &'static str| with_timeout(service.clone().oneshot(uri)).await;
    assert_eq!(
        text(call("http://api/").await.unwrap()).await,
        "west for web: PUT / hello"
    );
    assert_eq!(
        text(call("http://api.east.peer/").await.unwrap()).await,
        "east for web@west: PUT / hello"
    );
    assert_error(call("http://nobody/").await, ErrorKind::NotFound, "nobody");

    // A channel keeps to its target, whatever the host is.
    let response = client
        .channel("api")
        .oneshot(get_request("http://api.east.peer/"));
    assert_eq!(
        text(with_timeout(response).await.unwrap()).await,
        "west for web: GET / "
    );
}

#[tokio::test]
async fn the_first_call_to_an_unknown_name_fails_long_before_the_connect_timeout() {
    let (east, west) = clusters_with_an_api_each().await;
    http_service(&east, "private", named_router("east")).await;
    let web = workload(&west, "web").await;
    let assert_fails_early = async |target: Target, reason: &str| {
        let started = Instant::now();
        let client = web.http_client();
        let (requested, connected) = tokio::join!(client.get(&target, "/"), web.connect(&target));
        assert!(started.elapsed() < LONG_CONNECT_TIMEOUT / 3, "{target}");
        assert_error(requested, ErrorKind::NotFound, reason);
        assert_error(connected, ErrorKind::NotFound, reason);
    };
    tokio::join!(
        assert_fails_early("nobody".into(), "nobody has no instance"),
        assert_fails_early(Target::peer("north", "api"), "no such peering"),
        assert_fails_early(Target::peer("east", "private"), "east does not export it"),
    );
}

#[tokio::test]
async fn a_call_right_after_peering_and_exporting_succeeds() {
    let east = cluster("east").await;
    let west = patient_cluster().await;
    http_service(&east, "api", named_router("east")).await;
    let web = workload(&west, "web").await;

    let token = east.peerings().generate_token("west").await.unwrap();
    west.peerings().establish("east", &token).await.unwrap();
    export_and_allow(&east, "api", "west").await;
    let response = get(&web, Target::peer("east", "api"), "/").await;
    assert_eq!(response, (200, "east for web@west: GET / ".into()));
}
