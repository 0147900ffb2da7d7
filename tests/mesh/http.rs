//! Tests a workload's HTTP client and HTTP server.

use axum::{Router, extract::Request as Incoming, http::HeaderMap, routing};
use http::{Request, StatusCode, Version};
use hyper_util::rt::TokioIo;
use meshpact::{
    Body, Cluster, ErrorKind, Target,
    model::{Health, Instance},
};
use serde_json::json;
use tokio::net::TcpListener;

use crate::support::*;

/// Starts a cluster in which `web` may call every service.
async fn cluster_allowing_web() -> Cluster {
    let east = cluster("east").await;
    east.intentions().allow("web", "*").await.unwrap();
    east
}

#[tokio::test]
async fn http_1_and_2_cross_a_peering_and_the_handler_knows_its_caller() {
    let (east, west) = peered_clusters().await;
    http_service(&east, "api", request_info_router()).await;
    export_and_allow(&east, "api", "west").await;
    let web = workload(&west, "web").await;
    for version in [Version::HTTP_11, Version::HTTP_2] {
        let request = Request::get("/a?b")
            .version(version)
            .body(Body::empty())
            .unwrap();
        assert_eq!(
            send(&web, Target::peer("east", "api"), request).await,
            (200, format!("web@west {version:?} /a?b"))
        );
    }
}

#[cfg(feature = "axum")]
#[tokio::test]
async fn the_caller_is_an_axum_extractor() {
    let east = cluster_allowing_web().await;
    http_service(
        &east,
        "api",
        Router::new().fallback(async |caller: meshpact::Caller| caller.id().to_string()),
    )
    .await;
    let web = workload(&east, "web").await;
    assert_eq!(get(&web, "api", "/").await, (200, web.id().to_string()));
}

#[tokio::test]
async fn a_services_protocol_selects_the_http_version() {
    let east = cluster_allowing_web().await;
    http_service(&east, "api", request_info_router()).await;
    let web = workload(&east, "web").await;
    for (protocol, version) in [
        ("grpc", "HTTP/2.0"),
        ("tcp", "HTTP/1.1"),
        ("http", "HTTP/2.0"),
    ] {
        east.config()
            .write(entry_from_json(
                json!({"Kind": "service-defaults", "Name": "api", "Protocol": protocol}),
            ))
            .await
            .unwrap();
        assert_eq!(get(&web, "api", "/").await.1, format!("web {version} /"));
    }
}

#[tokio::test]
async fn connections_are_reused_and_replaced_when_they_close() {
    let east = cluster_allowing_web().await;
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let listener_address = socket.local_addr().unwrap();
    let link = Link::start(socket.local_addr().unwrap()).await;
    let listener = workload(&east, "api")
        .await
        .listen_as(
            socket,
            Instance::new("api", link.address()).unwrap().native(),
        )
        .await;
    tokio::spawn(listener.unwrap().serve_http(request_info_router()));
    let web = workload(&east, "web").await;

    let http2_request = || {
        send(
            &web,
            "api",
            Request::builder()
                .version(Version::HTTP_2)
                .body(Body::empty())
                .unwrap(),
        )
    };
    futures_util::future::join_all((0..20).map(|_| http2_request())).await;
    assert_eq!(link.accepted(), 1);
    for _ in 0..20 {
        assert_eq!(get(&web, "api", "/").await.0, 200);
    }
    assert!(link.accepted() <= 3, "{} connections", link.accepted());

    link.forward_to(listener_address);
    eventually(async || web.http_client().get("api", "/").await.is_ok()).await;
}

#[tokio::test]
async fn requests_are_balanced_over_healthy_instances_and_skip_dead_ones() {
    let east = cluster_allowing_web().await;
    let api = workload(&east, "api").await;
    let web = workload(&east, "web").await;
    let mut keys = Vec::new();
    for name in ["a", "b"] {
        let listener = api.listen("127.0.0.1:0").await.unwrap();
        keys.push(listener.instance().clone());
        tokio::spawn(listener.serve_http(Router::new().fallback(async move || name)));
    }
    let sorted_responses = async || {
        let mut bodies =
            futures_util::future::join_all((0..6).map(|_| async { get(&web, "api", "/").await.1 }))
                .await;
        bodies.sort();
        bodies.concat()
    };
    assert_eq!(sorted_responses().await, "aaabbb");

    let dead = Link::start(east.gateway_addr().unwrap()).await;
    dead.cut();
    let dead_key = east
        .catalog()
        .register(Instance::new("api", dead.address()).unwrap().native())
        .await
        .unwrap();
    east.catalog()
        .set_health(&keys[0], Health::Critical)
        .await
        .unwrap();
    assert_eq!(sorted_responses().await, "bbbbbb");
    assert!(dead.accepted() > 0);

    east.catalog().deregister(&dead_key).await.unwrap();
    east.catalog()
        .set_health(&keys[1], Health::Critical)
        .await
        .unwrap();
    assert_error(
        web.http_client().get("api", "/").await,
        ErrorKind::Unavailable,
        "api has no usable endpoint",
    );
}

#[tokio::test]
async fn large_bodies_stream_both_ways() {
    let east = cluster_allowing_web().await;
    http_service(
        &east,
        "api",
        Router::new().fallback(async |request: Incoming| request.into_body()),
    )
    .await;
    let client = workload(&east, "web").await.http_client();
    let sent: Vec<u8> = (0..5_000_000_u32)
        .map(|number| (number % 251) as u8)
        .collect();
    for version in [Version::HTTP_11, Version::HTTP_2] {
        let request = Request::post("/")
            .version(version)
            .body(Body::from(sent.clone()))
            .unwrap();
        let reply = with_timeout(client.request("api", request)).await.unwrap();
        assert!(
            with_timeout(reply.into_body().bytes(usize::MAX))
                .await
                .unwrap()
                == sent
        );
    }
    assert_error(
        Body::from(sent).bytes(10).await,
        ErrorKind::TooLarge,
        "limit",
    );
}

#[tokio::test]
async fn a_forged_client_certificate_header_never_reaches_the_handler() {
    let east = cluster_allowing_web().await;
    let names = async |headers: HeaderMap| {
        headers
            .keys()
            .map(|name| format!("{name} "))
            .collect::<String>()
    };
    http_service(&east, "api", Router::new().fallback(names)).await;
    let request = Request::get("/")
        .header("x-forwarded-client-cert", "URI=spiffe://a/admin")
        .body(Body::empty())
        .unwrap();
    assert_eq!(
        send(&workload(&east, "web").await, "api", request).await.1,
        "host "
    );
}

#[tokio::test]
async fn an_upgraded_connection_carries_bytes_until_access_is_withdrawn() {
    let east = cluster_allowing_web().await;
    let upgrade = async |request: Incoming| {
        tokio::spawn(async {
            echo(TokioIo::new(hyper::upgrade::on(request).await.unwrap())).await
        });
        (
            StatusCode::SWITCHING_PROTOCOLS,
            [("connection", "upgrade"), ("upgrade", "echo")],
        )
    };
    http_service(
        &east,
        "api",
        Router::new().route("/", routing::get(upgrade)),
    )
    .await;
    let web = workload(&east, "web").await;
    let request = Request::get("/")
        .header("connection", "upgrade")
        .header("upgrade", "echo")
        .body(Body::empty())
        .unwrap();
    let response = web.http_client().request("api", request).await.unwrap();
    let mut stream = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
    assert!(echoes(&mut stream).await);

    east.intentions().deny("web", "api").await.unwrap();
    assert_closes_promptly(&mut stream).await;
}
