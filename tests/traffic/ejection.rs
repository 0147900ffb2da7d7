//! Tests of outlier ejection: which failures eject an endpoint, and that a caller's own behaviour
//! cannot eject a healthy endpoint.

use std::time::Duration;

use axum::{Router, extract::Request as ServerRequest, routing::any};
use http::{Request, StatusCode};
use http_body::Frame;
use http_body_util::BodyExt;
use meshpact::{Body, Cluster, Consumer, ErrorKind, Target, model::Instance};
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::mpsc,
    time::Instant,
};

use crate::harness::*;

/// The response header by which a sidecar tells its caller that the request never reached the
/// application, and so can safely be sent to another endpoint.
const UNREACHED_HEADER: &str = "x-meshpact-unreached";

/// Starts a cluster in which `api` has a resolver with `resolver_fields`, and fails over to a
/// service that responds with "spare".
async fn cluster_with_failover(mut resolver_fields: Value) -> Cluster {
    let east = permissive_http_cluster("east").await;
    serve_label(&east, "spare", "spare").await;
    resolver_fields["Failover"] = json!({"*": {"Service": "spare"}});
    configure(&east, [resolver("api", resolver_fields)]).await;
    east
}

/// Registers a bare TCP listener as an instance of `api`. Handshakes with it hang unless the test
/// serves the connection.
async fn silent_instance(cluster: &Cluster) -> TcpListener {
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let instance = Instance::new("api", socket.local_addr().unwrap()).unwrap();
    cluster.catalog().register(instance.native()).await.unwrap();
    socket
}

/// Cancels `call` as soon as it has connected to `socket`, and returns the accepted connection.
async fn abandon<T>(call: impl Future<Output = T>, socket: &TcpListener) -> TcpStream {
    tokio::select! {
        _ = call => panic!("the call has ended"),
        accepted = with_timeout(socket.accept()) => accepted.unwrap().0,
    }
}

/// Starts a sidecar for `api` whose application port is closed.
async fn sidecar_without_app(cluster: &Cluster) -> TestSidecar {
    TestSidecar::inbound(cluster, "api", ([127, 0, 0, 1], free_port()).into()).await
}

#[tokio::test]
async fn a_silent_endpoint_is_ejected_although_no_call_waits_for_its_handshake() {
    let clock = Clock::pause();
    for cancellation in ["RequestTimeout", "request", "connection"] {
        let east = cluster_with_failover(json!({"RequestTimeout": "200ms"})).await;
        let socket = silent_instance(&east).await;
        let web = workload(&east, "web").await;
        let client = web.http_client();
        let _accepted = match cancellation {
            "request" => abandon(client.get("api", "/"), &socket).await,
            "connection" => abandon(web.connect("api"), &socket).await,
            _ => {
                let (outcome, accepted) =
                    tokio::join!(with_timeout(client.get("api", "/")), async {
                        let (accepted, _) = socket.accept().await.unwrap();
                        clock.advance(Duration::from_millis(210)).await;
                        accepted
                    });
                assert_error(outcome, ErrorKind::TimedOut, "within 200ms");
                accepted
            }
        };
        // The endpoint is avoided both while its handshake is overdue (after 2 s) and once the
        // handshake has timed out (9 s later).
        for seconds in [2, 9] {
            clock.advance(Duration::from_secs(seconds)).await;
            assert_eq!(
                count_responses(&web, "api", 3).await,
                counts([("spare", 3)]),
                "{cancellation}"
            );
        }
    }
}

#[tokio::test]
async fn a_caller_that_cancels_its_requests_ejects_nothing() {
    let _clock = Clock::pause();
    let east = cluster_with_failover(json!({})).await;
    let socket = silent_instance(&east).await;
    let web = workload(&east, "web").await;
    let api = workload(&east, "api").await;
    let serve = move |stream| {
        let api = api.clone();
        tokio::spawn(async move { api.serve_http(stream, responding_with("home")).await });
    };
    for _ in 0..10 {
        serve(abandon(web.http_client().get("api", "/"), &socket).await);
    }
    tokio::spawn(async move {
        while let Ok((stream, _)) = socket.accept().await {
            serve(stream);
        }
    });
    assert_eq!(count_responses(&web, "api", 3).await, counts([("home", 3)]));
}

#[tokio::test]
async fn a_caller_that_stalls_its_upload_ejects_nothing() {
    let clock = Clock::pause();
    let east = cluster_with_failover(json!({})).await;
    configure(
        &east,
        [router(
            "api",
            json!([{"Destination": {"IdleTimeout": "1s"}}]),
        )],
    )
    .await;
    let (arrived, mut arrivals) = mpsc::unbounded_channel();
    let reads_body = async move |request: ServerRequest| {
        arrived.send(()).unwrap();
        _ = request.into_body().collect().await;
    };
    let fails_early = async || StatusCode::INTERNAL_SERVER_ERROR;
    http_service(
        &east,
        "api",
        responding_with("home")
            .route("/waits", any(reads_body))
            .route("/gives-up", any(fails_early)),
    )
    .await;
    let web = workload(&east, "web").await;
    let client = web.http_client();
    for path in ["/waits", "/gives-up"] {
        for _ in 0..5 {
            let (_sender, body) = channel_body();
            let call = with_timeout(client.request("api", Request::post(path).body(body).unwrap()));
            if path == "/gives-up" {
                assert_eq!(call.await.unwrap().status(), 500);
                continue;
            }
            let waiting = async {
                with_timeout(arrivals.recv()).await;
                clock.advance(Duration::from_secs(2)).await;
            };
            let (outcome, ()) = tokio::join!(call, waiting);
            assert_error(outcome, ErrorKind::TimedOut, "idle for 1s");
        }
        assert_eq!(get_body(&web, "api", "/").await, "home", "{path}");
    }
}

#[tokio::test]
async fn a_connection_that_has_died_silently_is_detected_within_a_minute() {
    let east = permissive_http_cluster("east").await;
    configure(&east, [default_protocol_entry("grpc")]).await;
    let backend = serve_label(&east, "api", "ok").await;
    east.catalog().deregister(&backend.key).await.unwrap();
    let link = Link::start(backend.address).await;
    east.catalog()
        .register(Instance::new("api", link.address()).unwrap().native())
        .await
        .unwrap();
    let web = workload(&east, "web").await;
    let clock = Clock::pause();
    assert_eq!(get_body(&web, "api", "/").await, "ok");

    link.stall();
    let client = web.http_client();
    let start = Instant::now();
    let call = client.request("api", Request::post("/").body(Body::empty()).unwrap());
    assert_error(
        clock.run(Duration::from_secs(1), call).await,
        ErrorKind::Unavailable,
        "the call to api failed",
    );
    assert!(start.elapsed() < Duration::from_secs(60));
}

#[tokio::test]
async fn requests_fail_over_when_the_application_behind_a_sidecar_is_down() {
    for protocol in ["http", "grpc"] {
        let east = permissive_http_cluster("east").await;
        let failover = resolver("api", json!({"Failover": {"*": {"Service": "spare"}}}));
        configure(&east, [default_protocol_entry(protocol), failover]).await;
        http_service(&east, "spare", echo_body()).await;
        let _sidecar = sidecar_without_app(&east).await;
        let web = workload(&east, "web").await;
        for _ in 0..10 {
            let (sender, body) = channel_body();
            sender.send(Frame::data("order".into())).await.unwrap();
            drop(sender);
            assert_eq!(
                send(&web, "api", Request::post("/").body(body).unwrap()).await,
                (200, "order".into())
            );
        }
    }
}

#[tokio::test]
async fn an_application_cannot_forge_the_unreached_header() {
    let forging_app = Router::new().fallback(async || {
        (
            StatusCode::SERVICE_UNAVAILABLE,
            [(UNREACHED_HEADER, "1")],
            "acted",
        )
    });
    for deployment in ["embedded", "behind a sidecar", "behind a relay"] {
        let east = cluster_with_failover(json!({})).await;
        let app_address = serve_plain_http(forging_app.clone()).await;
        configure(&east, [default_protocol_entry("http2")]).await;
        let mut _sidecar = None;
        match deployment {
            "embedded" => _ = http_service(&east, "api", forging_app.clone()).await,
            "behind a sidecar" => {
                _sidecar = Some(TestSidecar::inbound(&east, "api", app_address).await)
            }
            _ => {
                let mut listener = listener(&east, "api").await;
                tokio::spawn(async move {
                    let stream = listener.accept().await.unwrap();
                    meshpact::relay(
                        stream,
                        TcpStream::connect(app_address).await?,
                        &Default::default(),
                    )
                    .await
                });
            }
        }
        let response = with_timeout(workload(&east, "web").await.http_client().get("api", "/"))
            .await
            .unwrap();
        assert!(
            !response.headers().contains_key(UNREACHED_HEADER),
            "{deployment}"
        );
        assert_eq!(
            response.into_body().bytes(99).await.unwrap(),
            "acted",
            "{deployment}"
        );
    }
}

#[tokio::test]
async fn a_gateway_does_not_forward_the_unreached_header_to_a_peer() {
    let east = permissive_http_cluster("east").await;
    let west = permissive_http_cluster("west").await;
    peer(&east, &west).await;
    let _sidecar = sidecar_without_app(&east).await;
    east.exports()
        .add("api", Consumer::peer("west"))
        .await
        .unwrap();
    let web = workload(&west, "web").await;
    let api = Target::peer("east", "api");
    wait_for_value(web.resolve(&api).await, |endpoints| !endpoints.is_empty()).await;
    assert_eq!(
        get(&web, &api, "/").await,
        (
            503,
            "the service's sidecar cannot reach its application".into()
        )
    );
}
