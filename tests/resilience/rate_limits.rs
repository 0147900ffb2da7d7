//! The limits that a service sets on its callers: `RateLimits` and `MaxInboundConnections`.
//!
//! Rates here are one request a second, and no assertion depends on how fast the machine is. The
//! exact arithmetic has unit tests beside the limiter.

use std::{convert::Infallible, time::Instant};

use axum::{Router, routing};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use meshpact::{
    Body, Cluster, ErrorKind, Mesh, Target, Workload,
    model::{
        ConfigEntry, Protocol,
        policy::{CallerLimit, RateLimits, RouteRateLimit, ServiceDefaults},
    },
};
use serde_json::{Value, json};
use tokio::{io::AsyncReadExt, net::TcpListener};

use crate::support::*;

/// Returns the entry of `api`, an HTTP service whose `RateLimits.InstanceLevel` is `limits`.
fn defaults(limits: Value) -> Value {
    json!({
        "Kind": "service-defaults", "Name": "api", "Protocol": "http",
        "RateLimits": {"InstanceLevel": limits},
    })
}

/// Returns an application whose response to `/endless` begins and never ends.
fn application() -> Router {
    let endless = async || {
        let first = stream::iter([Ok::<_, Infallible>(Bytes::from("first"))]);
        axum::body::Body::from_stream(first.chain(stream::pending()))
    };
    Router::new()
        .route("/endless", routing::get(endless))
        .fallback(async || "fine")
}

/// Starts a cluster with the entry `defaults`, in which `web` and `jobs` may call `api`.
async fn cluster_with(defaults: Value) -> Cluster {
    let east = cluster("east").await;
    configure(&east, [defaults]).await;
    for caller in ["web", "jobs"] {
        east.intentions().allow(caller, "api").await.unwrap();
    }
    east
}

/// Serves `api`, and returns its workload.
async fn serve_api(mesh: &Mesh) -> Workload {
    let api = workload(mesh, "api").await;
    let listener = api.listen("127.0.0.1:0").await.unwrap();
    tokio::spawn(listener.serve_http(application()));
    api
}

async fn start_endless(caller: &Workload, target: impl Into<Target>) -> Response<Body> {
    let request = Request::get("/endless").body(Body::empty()).unwrap();
    let response = with_timeout(caller.http_client().request(target, request)).await;
    let response = response.unwrap();
    assert_eq!(response.status(), 200);
    response
}

/// Sends requests until one is limited. Returns how many succeeded, and the text of the 429.
async fn exhaust(caller: &Workload, target: impl Into<Target>, path: &str) -> (u64, String) {
    let target = target.into();
    for admitted in 0..1000 {
        match get(caller, &target, path).await {
            (429, text) => return (admitted, text),
            (status, text) => assert_eq!(status, 200, "{text}"),
        }
    }
    panic!("no request for {path} was limited");
}

/// Returns how often `api` has refused the local service `source` because of `limit`.
fn limited_total(api: &Workload, source: &str, limit: &str) -> u64 {
    let labels = [format!("source=\"{source}\""), format!("limit=\"{limit}\"")];
    let text = api.metrics().to_string();
    text.lines()
        .filter(|line| line.starts_with("meshpact_limited_total{"))
        .filter(|line| labels.iter().all(|label| line.contains(label)))
        .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
        .sum()
}

#[tokio::test]
async fn a_rate_limit_allows_its_burst_and_changes_at_once() {
    let east = cluster_with(defaults(
        json!({"RequestsPerSecond": 1, "RequestsMaxBurst": 5}),
    ))
    .await;
    let api = serve_api(&east).await;
    let web = workload(&east, "web").await;

    let started = Instant::now();
    let (admitted, text) = exhaust(&web, "api", "/").await;
    assert!((5..=5 + started.elapsed().as_secs()).contains(&admitted));
    assert_eq!(text, "the service's rate limit is reached");
    assert_eq!(limited_total(&api, "web", "service_rate"), 1);

    configure(&east, [defaults(json!({}))]).await;
    get_repeatedly(&web, "api", ("/", 200), 20).await;
}

#[tokio::test]
async fn a_route_has_its_own_rate_for_the_normalized_path() {
    let east = cluster_with(defaults(json!({"Routes": [
        {"PathExact": "/reports/cheap", "RequestsPerSecond": 1000},
        {"PathPrefix": "/reports/", "RequestsPerSecond": 1},
        {"PathRegex": "/users/[0-9]+", "RequestsPerSecond": 1},
    ]})))
    .await;
    serve_api(&east).await;
    let web = workload(&east, "web").await;
    for path in ["/%72eports/all", "/users/7?full"] {
        let (_, text) = exhaust(&web, "api", path).await;
        assert_eq!(text, "the rate limit for this path is reached");
    }
    for path in ["/reports/cheap", "/users/7/name"] {
        get_repeatedly(&web, "api", (path, 200), 10).await;
    }
}

#[tokio::test]
async fn limited_and_denied_callers_leave_the_shared_limit_to_others() {
    let east = cluster_with(defaults(json!({
        "RequestsPerSecond": 1, "RequestsMaxBurst": 4, "PerCaller": {"RequestsPerSecond": 1},
    })))
    .await;
    serve_api(&east).await;
    let unlisted = workload(&east, "unlisted").await;
    let web = workload(&east, "web").await;
    get_repeatedly(&unlisted, "api", ("/", 403), 1).await;
    for _ in 0..10 {
        let (_, text) = exhaust(&web, "api", "/").await;
        assert_eq!(text, "the rate limit for this caller is reached");
    }
    assert_eq!(get(&workload(&east, "jobs").await, "api", "/").await.0, 200);
}

#[tokio::test]
async fn a_sidecar_holds_a_slot_until_the_response_body_ends() {
    let east = cluster_with(defaults(json!({"MaxConcurrentRequests": 1}))).await;
    let _sidecar = TestSidecar::inbound(&east, "api", serve_plain_http(application()).await).await;
    let web = workload(&east, "web").await;
    get_repeatedly(&web, "api", ("/", 200), 20).await;

    let endless = start_endless(&web, "api").await;
    assert_eq!(
        get(&web, "api", "/").await,
        (429, "the service's concurrency limit is reached".into())
    );
    let call = Request::post("/pkg.Api/Call").header("content-type", "application/grpc");
    let client = web.http_client();
    let response = with_timeout(client.request("api", call.body(Body::empty()).unwrap())).await;
    assert_eq!(response.unwrap().headers()["grpc-status"], "8");

    drop(endless);
    eventually(async || get(&web, "api", "/").await.0 == 200).await;
}

#[tokio::test]
async fn callers_behind_a_gateway_are_limited_by_name_and_by_peer() {
    let (east, west) = peered_clusters().await;
    let limits = json!({
        "PerCaller": {"MaxConcurrentRequests": 1}, "PerPeer": {"MaxConcurrentRequests": 2},
    });
    configure(&east, [defaults(limits)]).await;
    serve_api(&east).await;
    east.intentions().allow("web", "api").await.unwrap();
    export_and_allow(&east, "api", "west").await;
    wait_for_imports(&west, "east", &["api"]).await;
    let api = Target::peer("east", "api");
    let web = workload(&west, "web").await;
    let jobs = workload(&west, "jobs").await;

    let _first = start_endless(&web, &api).await;
    assert_eq!(
        get(&web, &api, "/").await,
        (
            429,
            "the concurrency limit for this caller is reached".into()
        )
    );
    let _second = start_endless(&jobs, &api).await;
    assert_eq!(
        get(&workload(&west, "third").await, &api, "/").await,
        (429, "the concurrency limit for this peer is reached".into())
    );
    assert_eq!(get(&workload(&east, "web").await, "api", "/").await.0, 200);
}

#[tokio::test]
async fn limited_requests_do_not_eject_an_endpoint() {
    let east = cluster_with(defaults(json!({"MaxConcurrentRequests": 1}))).await;
    let busy = serve_api(&east).await;
    let web = workload(&east, "web").await;
    let _endless = start_endless(&workload(&east, "jobs").await, "api").await;
    serve_api(&east).await;
    // An ejected endpoint would get no more requests, and its count would stop at a few.
    for _ in 0..200 {
        get(&web, "api", "/").await;
    }
    assert!(limited_total(&busy, "web", "service_concurrency") > 40);
}

#[tokio::test]
async fn a_hosts_own_server_holds_a_slot_with_the_permit() {
    let east = cluster_with(defaults(json!({"MaxConcurrentRequests": 1}))).await;
    let api = workload(&east, "api").await;
    let web = workload(&east, "web").await;
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let instance = meshpact::model::Instance::new("api", socket.local_addr().unwrap().to_string());
    let _registration = api.register(instance.unwrap().native()).await.unwrap();
    let accept = async || socket.accept().await.unwrap().0;

    let accepting = async { api.accept_for_requests(accept().await).await };
    let (_client, stream) =
        with_timeout(async { tokio::join!(web.connect("api"), accepting) }).await;
    let stream = stream.unwrap();
    let authorize = || api.authorize_request(stream.caller(), &mut Request::new(()));
    let permit = authorize().unwrap();
    let refusal = authorize().unwrap_err();
    assert!(refusal.is_over_limit());
    let response = refusal.to_response::<Body>();
    assert_eq!(response.status(), 429);
    assert_eq!(response.headers()["retry-after"], "1");
    drop(permit);
    assert!(authorize().is_ok());

    // The limits cannot apply to a byte stream, and must not stop it.
    let accepting = async { api.accept(accept().await).await };
    let (_, stream) = with_timeout(async { tokio::join!(web.connect("api"), accepting) }).await;
    assert_eq!(stream.unwrap().caller().to_string(), "web");
}

#[tokio::test]
async fn a_new_connection_limit_counts_the_open_tcp_connections() {
    let entry =
        |max: u32| json!({"Kind": "service-defaults", "Name": "api", "MaxInboundConnections": max});
    let east = cluster_with(entry(0)).await;
    let api = workload(&east, "api").await;
    serve_echo(api.listen("127.0.0.1:0").await.unwrap());
    let web = workload(&east, "web").await;
    let mut first = web.connect("api").await.unwrap();
    assert!(echoes(&mut first).await);

    configure(&east, [entry(1)]).await;
    let mut second = web.connect("api").await.unwrap();
    let error = with_timeout(second.read(&mut [0])).await.unwrap_err();
    assert_eq!(error.to_string(), "api aborted the connection");
    assert_eq!(limited_total(&api, "web", "connections"), 1);
    assert!(echoes(&mut first).await);

    drop(first);
    eventually(async || can_call(&web, "api").await).await;
}

#[tokio::test]
async fn an_http_connection_over_the_limit_gets_a_429() {
    let mut entry = defaults(json!({}));
    entry["MaxInboundConnections"] = 1.into();
    let east = cluster_with(entry).await;
    let _sidecar = TestSidecar::inbound(&east, "api", serve_plain_http(application()).await).await;
    let web = workload(&east, "web").await;
    let _endless = start_endless(&web, "api").await;
    assert_eq!(
        get(&workload(&east, "jobs").await, "api", "/").await,
        (429, "the service's MaxInboundConnections is reached".into())
    );
    assert_eq!(
        get(&workload(&east, "unlisted").await, "api", "/").await.0,
        403
    );
}

#[tokio::test]
async fn request_limits_need_an_http_protocol() {
    let east = cluster("east").await;
    let mut entry = defaults(json!({"PerPeer": {"RequestsPerSecond": 1}}));
    entry["Protocol"] = Value::Null;
    let written = try_configure(&east, [entry.clone()]).await;
    assert_error(written, ErrorKind::Invalid, "RateLimits");
    configure(&east, [default_protocol_entry("http"), entry]).await;
    let written = try_configure(&east, [default_protocol_entry("tcp")]).await;
    assert_error(written, ErrorKind::Invalid, "RateLimits");
}

#[test]
fn invalid_limits_are_refused_by_field() {
    let route =
        |field: &str, path: &str| json!({"Routes": [{field: path, "RequestsPerSecond": 1}]});
    for (limits, field) in [
        (json!({"RequestsMaxBurst": 5}), "RequestsPerSecond"),
        (json!({"RequestsPerSecond": -1}), "RequestsPerSecond"),
        (
            json!({"PerPeer": {"RequestsMaxBurst": 5}}),
            "PerPeer.RequestsPerSecond",
        ),
        (json!({"PerCaller": {"Rate": 5}}), "PerCaller.Rate"),
        (json!({"Routes": [{"RequestsPerSecond": 1}]}), "Routes[0]"),
        (
            json!({"Routes": [{"PathExact": "/"}]}),
            "Routes[0].RequestsPerSecond",
        ),
        (route("PathPrefix", "v1"), "Routes[0].PathPrefix"),
        (route("PathExact", "/a?b"), "Routes[0].PathExact"),
        (route("PathRegex", "("), "Routes[0].PathRegex"),
    ] {
        let error = ConfigEntry::from_json(defaults(limits).to_string()).unwrap_err();
        let field = format!("RateLimits.InstanceLevel.{field}");
        assert_eq!(
            (error.kind(), error.field()),
            (ErrorKind::Invalid, Some(&*field))
        );
    }
}

#[test]
fn the_builder_and_consuls_json_give_the_same_entry() {
    // Consul's Go client writes every field, with zero values for those that are not set.
    let mut json = defaults(json!({
        "RequestsPerSecond": 10, "RequestsMaxBurst": 0,
        "Routes": [{
            "PathExact": "", "PathPrefix": "/v1", "PathRegex": "",
            "RequestsPerSecond": 2, "RequestsMaxBurst": 3,
        }],
        "per_peer": {"max_concurrent_requests": 4},
    }));
    json["MaxInboundConnections"] = 7.into();
    let entry = entry_from_json(json);
    assert!(entry.warnings().is_empty());
    assert_eq!(entry_from_json(json!(entry)), entry);

    let route = RouteRateLimit::new()
        .path_prefix("/v1")
        .requests_per_second(2)
        .requests_max_burst(3);
    let limits = RateLimits::new()
        .requests_per_second(10)
        .route(route)
        .per_peer(CallerLimit::new().max_concurrent_requests(4));
    let built = ServiceDefaults::new("api")
        .protocol(Protocol::Http)
        .max_inbound_connections(7)
        .rate_limits(limits);
    assert_eq!(built.build().unwrap(), entry);

    let view = ServiceDefaults::try_from(&entry)
        .unwrap()
        .get_rate_limits()
        .unwrap();
    assert_eq!(view.get_routes()[0].get_path_prefix(), Some("/v1"));
    assert_eq!(view.get_requests_max_burst(), None);
}
