//! What gets an endpoint ejected, and what a caller cannot bring about.

use std::time::Duration;

use axum::{Router, extract::Request as Incoming, routing::any};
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

const MARK: &str = "x-meshpact-unreached";

/// A cluster whose `api` has the resolver `fields`, and fails over to a service that answers "spare".
async fn with_a_spare(mut fields: Value) -> Cluster {
    let east = open("east").await;
    labelled(&east, "spare", "spare").await;
    fields["Failover"] = json!({"*": {"Service": "spare"}});
    configure(&east, [resolver("api", fields)]).await;
    east
}

/// An instance of `api` that says nothing unless the test makes it.
async fn silent(cluster: &Cluster) -> TcpListener {
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let instance = Instance::new("api", socket.local_addr().unwrap()).unwrap();
    cluster.catalog().register(instance.native()).await.unwrap();
    socket
}

/// Drops `call` as soon as it has reached `socket`.
async fn abandon<T>(call: impl Future<Output = T>, socket: &TcpListener) -> TcpStream {
    tokio::select! {
        _ = call => panic!("the call has ended"),
        accepted = soon(socket.accept()) => accepted.unwrap().0,
    }
}

/// The sidecar of an `api` whose application is not running.
async fn orphaned(cluster: &Cluster) -> Proxied {
    Proxied::inbound(cluster, "api", ([127, 0, 0, 1], free_port()).into()).await
}

#[tokio::test]
async fn a_silent_endpoint_is_ejected_although_no_call_waits_for_its_handshake() {
    let clock = Clock::stop();
    for impatience in ["RequestTimeout", "request", "connection"] {
        let east = with_a_spare(json!({"RequestTimeout": "200ms"})).await;
        let (socket, web) = (silent(&east).await, workload(&east, "web").await);
        let client = web.http_client();
        let _held = match impatience {
            "request" => abandon(client.get("api", "/"), &socket).await,
            "connection" => abandon(web.connect("api"), &socket).await,
            _ => {
                let (outcome, held) = tokio::join!(soon(client.get("api", "/")), async {
                    let (held, _) = socket.accept().await.unwrap();
                    clock.advance(Duration::from_millis(210)).await;
                    held
                });
                refused(outcome, ErrorKind::TimedOut, "within 200ms");
                held
            }
        };
        // While the handshake is overdue, and then once it has failed.
        for seconds in [2, 9] {
            clock.advance(Duration::from_secs(seconds)).await;
            assert_eq!(
                tally(&web, "api", 3).await,
                counts([("spare", 3)]),
                "{impatience}"
            );
        }
    }
}

#[tokio::test]
async fn an_impatient_caller_ejects_nothing() {
    let (_clock, east) = (Clock::stop(), with_a_spare(json!({})).await);
    let (socket, web, api) = (
        silent(&east).await,
        workload(&east, "web").await,
        workload(&east, "api").await,
    );
    let serve = move |stream| {
        let api = api.clone();
        tokio::spawn(async move { api.serve_http(stream, saying("home")).await });
    };
    for _ in 0..10 {
        serve(abandon(web.http_client().get("api", "/"), &socket).await);
    }
    tokio::spawn(async move {
        while let Ok((stream, _)) = socket.accept().await {
            serve(stream);
        }
    });
    assert_eq!(tally(&web, "api", 3).await, counts([("home", 3)]));
}

#[tokio::test]
async fn a_caller_that_stalls_its_upload_ejects_nothing() {
    let (clock, east) = (Clock::stop(), with_a_spare(json!({})).await);
    configure(
        &east,
        [router(
            "api",
            json!([{"Destination": {"IdleTimeout": "1s"}}]),
        )],
    )
    .await;
    let (arrived, mut arrivals) = mpsc::unbounded_channel();
    let waits = async move |request: Incoming| {
        arrived.send(()).unwrap();
        _ = request.into_body().collect().await;
    };
    let gives_up = async || StatusCode::INTERNAL_SERVER_ERROR;
    http_service(
        &east,
        "api",
        saying("home")
            .route("/waits", any(waits))
            .route("/gives-up", any(gives_up)),
    )
    .await;
    let web = workload(&east, "web").await;
    let client = web.http_client();
    for path in ["/waits", "/gives-up"] {
        for _ in 0..5 {
            let (_sender, body) = piped();
            let call = soon(client.request("api", Request::post(path).body(body).unwrap()));
            if path == "/gives-up" {
                assert_eq!(call.await.unwrap().status(), 500);
                continue;
            }
            let waiting = async {
                soon(arrivals.recv()).await;
                clock.advance(Duration::from_secs(2)).await;
            };
            refused(
                tokio::join!(call, waiting).0,
                ErrorKind::TimedOut,
                "idle for 1s",
            );
        }
        assert_eq!(get(&web, "api", "/").await.1, "home", "{path}");
    }
}

#[tokio::test]
async fn a_connection_that_has_died_silently_is_given_up() {
    let east = open("east").await;
    configure(&east, [speaking("grpc")]).await;
    let hidden = labelled(&east, "api", "ok").await;
    east.catalog().deregister(&hidden.key).await.unwrap();
    let link = Link::to(hidden.address).await;
    east.catalog()
        .register(Instance::new("api", link.address()).unwrap().native())
        .await
        .unwrap();
    let (web, clock) = (workload(&east, "web").await, Clock::stop());
    assert_eq!(get(&web, "api", "/").await.1, "ok");

    link.stall();
    let (client, start) = (web.http_client(), Instant::now());
    let call = client.request("api", Request::post("/").body(Body::empty()).unwrap());
    refused(
        clock.run(Duration::from_secs(1), call).await,
        ErrorKind::Unavailable,
        "the call to api failed",
    );
    assert!(start.elapsed() < Duration::from_secs(60));
}

#[tokio::test]
async fn a_dead_application_behind_a_sidecar_costs_no_request() {
    for protocol in ["http", "grpc"] {
        let east = open("east").await;
        let failover = resolver("api", json!({"Failover": {"*": {"Service": "spare"}}}));
        configure(&east, [speaking(protocol), failover]).await;
        http_service(&east, "spare", echoing()).await;
        let (_sidecar, web) = (orphaned(&east).await, workload(&east, "web").await);
        for _ in 0..10 {
            let (sender, body) = piped();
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
async fn no_application_can_say_that_it_was_not_reached() {
    let claiming =
        Router::new().fallback(async || (StatusCode::SERVICE_UNAVAILABLE, [(MARK, "1")], "acted"));
    for place in ["embedded", "behind a sidecar", "behind a relay"] {
        let (east, behind) = (
            with_a_spare(json!({})).await,
            application(claiming.clone()).await,
        );
        configure(&east, [speaking("http2")]).await;
        let mut _sidecar = None;
        match place {
            "embedded" => _ = http_service(&east, "api", claiming.clone()).await,
            "behind a sidecar" => _sidecar = Some(Proxied::inbound(&east, "api", behind).await),
            _ => {
                let mut listener = listener(&east, "api").await;
                tokio::spawn(async move {
                    let stream = listener.accept().await.unwrap();
                    meshpact::relay(
                        stream,
                        TcpStream::connect(behind).await?,
                        &Default::default(),
                    )
                    .await
                });
            }
        }
        let answer = soon(workload(&east, "web").await.http_client().get("api", "/"))
            .await
            .unwrap();
        assert!(!answer.headers().contains_key(MARK), "{place}");
        assert_eq!(
            answer.into_body().bytes(99).await.unwrap(),
            "acted",
            "{place}"
        );
    }
}

#[tokio::test]
async fn a_gateway_does_not_pass_on_that_an_application_was_not_reached() {
    let (east, west) = (open("east").await, open("west").await);
    peer(&east, &west).await;
    let _sidecar = orphaned(&east).await;
    east.exports()
        .add("api", Consumer::peer("west"))
        .await
        .unwrap();
    let (web, api) = (workload(&west, "web").await, Target::peer("east", "api"));
    until(web.resolve(&api).await, |all| !all.is_empty()).await;
    assert_eq!(
        get(&web, &api, "/").await,
        (503, "the service cannot be reached".into())
    );
}
