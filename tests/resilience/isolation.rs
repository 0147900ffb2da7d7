//! One caller's cancellations, unread data, streams and connections do not hurt another caller.

use std::{
    convert::Infallible,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use axum::{Extension, Router, extract::Request, routing};
use bytes::Bytes;
use futures_util::{
    StreamExt,
    future::{join_all, select_all},
    stream,
};
use http::Response;
use http_body_util::BodyExt;
use hyper_util::rt::{TokioExecutor, TokioIo};
use meshpact::{Body, Caller, Cluster, Limits, Target, Workload, model::Action};
use serde_json::json;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
    sync::Notify,
};

use crate::{fleet::*, harness::*};

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const GOAWAY: u8 = 7;
/// The flag that ends a stream, and also the flag that acknowledges settings.
const END_OR_ACK: u8 = 1;
const END_HEADERS: u8 = 4;
/// The HPACK encoding of `POST http://api/`.
const POST: &[u8] = b"\x83\x86\x84\x01\x03api";
const CANCEL: &[u8] = &[0, 0, 0, 8];

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// Returns the bytes with which a client starts an HTTP/2 connection and a `POST` on stream 1.
fn start_of_post() -> Vec<u8> {
    [
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(),
        frame(SETTINGS, 0, 0, &[]),
        frame(SETTINGS, END_OR_ACK, 0, &[]),
        frame(HEADERS, END_HEADERS, 1, POST),
    ]
    .concat()
}

/// Returns the first data on stream 1. Panics if the server ends that stream or the connection first.
async fn response_data(connection: &mut (impl AsyncRead + Unpin)) -> String {
    loop {
        let mut header = [0; 9];
        with_timeout(connection.read_exact(&mut header))
            .await
            .unwrap();
        let mut payload =
            vec![0; u32::from_be_bytes([0, header[0], header[1], header[2]]) as usize];
        connection.read_exact(&mut payload).await.unwrap();
        match (header[3], &header[5..]) {
            (DATA, [0, 0, 0, 1]) => return String::from_utf8(payload).unwrap(),
            (GOAWAY, _) | (RST_STREAM, [0, 0, 0, 1]) => {
                panic!("the request was ended: {payload:?}")
            }
            _ => {}
        }
    }
}

async fn body_length(request: Request) -> String {
    let body = request.into_body().collect().await;
    body.map_or(0, |body| body.to_bytes().len()).to_string()
}

async fn cluster_with_limits(protocol: &str, change: impl FnOnce(&mut Limits)) -> Cluster {
    let builder = cluster_builder("east").default_policy(Action::Allow);
    let east = builder.limits(limits(change)).start().await.unwrap();
    configure(&east, [default_protocol_entry(protocol)]).await;
    east
}

/// Serves `api`, whose responses never end. Returns the number of bytes that it has produced for the
/// path `/counted`.
async fn endless_service(east: &Cluster) -> Arc<AtomicUsize> {
    static CHUNK: [u8; 16 << 10] = [0; 16 << 10];
    let produced = Arc::new(AtomicUsize::new(0));
    let counter = produced.clone();
    let handler = async move |request: Request| {
        let counter = (request.uri().path() == "/counted").then_some(counter);
        axum::body::Body::from_stream(stream::repeat_with(move || {
            if let Some(counter) = &counter {
                counter.fetch_add(CHUNK.len(), Relaxed);
            }
            Ok::<_, Infallible>(Bytes::from_static(&CHUNK))
        }))
    };
    http_service(east, "api", Router::new().fallback(handler)).await;
    produced
}

/// Starts `count` requests, and returns the responses without reading them.
async fn stalled_responses(
    caller: &Workload,
    target: impl Into<Target>,
    count: usize,
) -> Vec<Response<Body>> {
    let client = caller.http_client();
    let target = target.into();
    let responses = with_timeout(join_all((0..count).map(|_| client.get(&target, "/")))).await;
    responses.into_iter().flatten().collect()
}

/// Returns whether `length` bytes can be read from `response`.
async fn delivers(response: Response<Body>, length: usize) -> bool {
    let outcome = with_timeout(response.into_body().bytes(length)).await;
    outcome.is_err_and(|error| error.kind() == meshpact::ErrorKind::TooLarge)
}

#[tokio::test]
async fn a_backlog_of_cancelled_requests_does_not_end_their_connection() {
    let east = open_cluster("east", "http").await;
    http_service(&east, "api", Router::new().fallback(body_length)).await;
    let mut bytes = start_of_post();
    for stream in (3..).step_by(2).take(4000) {
        bytes.extend(frame(HEADERS, END_HEADERS, stream, POST));
        bytes.extend(frame(RST_STREAM, 0, stream, CANCEL));
    }
    bytes.extend(frame(DATA, END_OR_ACK, 1, b"order"));
    let mut connection = workload(&east, "web").await.connect("api").await.unwrap();
    connection.write_all(&bytes).await.unwrap();
    connection.flush().await.unwrap();
    assert_eq!(response_data(&mut connection).await, "5");
}

#[tokio::test]
async fn a_backlog_of_tiny_frames_does_not_end_their_connection() {
    const FRAMES: usize = 300_000;
    let east = open_cluster("east", "http").await;
    // The first request's body is not read until a second request arrives, behind all the frames.
    let second_request = Arc::new(Notify::new());
    let handler = async move |request: Request| {
        if http_body::Body::is_end_stream(request.body()) {
            second_request.notify_one();
        } else {
            second_request.notified().await;
        }
        body_length(request).await
    };
    http_service(&east, "api", Router::new().fallback(handler)).await;
    let bytes = [
        start_of_post(),
        frame(DATA, 0, 1, b"e").repeat(FRAMES),
        frame(DATA, END_OR_ACK, 1, &[]),
        frame(HEADERS, END_HEADERS | END_OR_ACK, 3, POST),
    ];
    let mut connection = workload(&east, "web").await.connect("api").await.unwrap();
    connection.write_all(&bytes.concat()).await.unwrap();
    connection.flush().await.unwrap();
    assert_eq!(response_data(&mut connection).await, FRAMES.to_string());
}

#[tokio::test]
async fn one_channel_carries_hundreds_of_long_lived_streams() {
    let east = open_cluster("east", "grpc").await;
    let watch = async || {
        let events = stream::iter([Ok::<_, Infallible>("hello")]).chain(stream::pending());
        axum::body::Body::from_stream(events)
    };
    let _api = TestSidecar::inbound(
        &east,
        "api",
        serve_plain_http(Router::new().fallback(watch)).await,
    )
    .await;
    let web = TestSidecar::outbound(&east, "web", json!({"DestinationName": "api"})).await;
    let handshake =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(web.dial().await));
    let (channel, connection) = handshake.await.unwrap();
    tokio::spawn(connection);
    let streams = (0..500).map(async |_| {
        let request = http::Request::post("http://api/")
            .body(Body::empty())
            .unwrap();
        let mut body = channel
            .clone()
            .send_request(request)
            .await
            .unwrap()
            .into_body();
        assert_eq!(
            body.frame().await.unwrap().unwrap().into_data().unwrap(),
            "hello"
        );
        body
    });
    with_timeout(join_all(streams)).await;
}

#[tokio::test]
async fn peers_do_not_share_a_connection_behind_a_gateway() {
    let east = open_cluster("east", "http").await;
    let source =
        async |Extension(caller): Extension<Caller>| caller.remote_addr().unwrap().to_string();
    http_service(&east, "api", Router::new().route("/", routing::get(source))).await;
    let api = Target::peer("east", "api");
    let west = answered_by(&caller_in_peer(&east, "west", "api").await, &api, "/", 5).await;
    let north = answered_by(&caller_in_peer(&east, "north", "api").await, &api, "/", 5).await;
    assert_eq!((west.len(), north.len()), (1, 1));
    assert_ne!(west, north);
}

/// A large window is what makes a stream fast on a long link. It shows in how much a server can send
/// without hearing from the reader.
#[tokio::test]
async fn stalled_readers_do_not_shrink_the_window_of_another_caller() {
    let east = open_cluster("east", "http").await;
    let produced = endless_service(&east).await;
    let mut stalled = stalled_responses(&workload(&east, "greedy").await, "api", 100).await;
    assert!(delivers(stalled.pop().unwrap(), 8 << 20).await);

    let web = workload(&east, "web").await;
    let _response = web.http_client().get("api", "/counted").await.unwrap();
    eventually(async || produced.load(Relaxed) >= 1 << 20).await;
    // A reader that resumes gets its data, although its window has shrunk meanwhile.
    for response in stalled.into_iter().step_by(10) {
        assert!(delivers(response, 2 << 20).await);
    }
}

#[tokio::test]
async fn a_peer_that_exceeds_its_share_of_the_buffers_loses_only_its_own_streams() {
    let east = cluster_with_limits("http", |limits| limits.max_buffered_bytes = 16 << 20).await;
    endless_service(&east).await;
    let api = Target::peer("east", "api");
    let west = caller_in_peer(&east, "west", "api").await;
    let north = caller_in_peer(&east, "north", "api").await;
    let bystander = stalled_responses(&north, &api, 1).await.remove(0);
    let stalled = stalled_responses(&west, &api, 200).await;
    assert!(delivers(bystander, 16 << 20).await);
    let mut survivors = 0;
    for response in stalled {
        survivors += usize::from(delivers(response, 3 << 19).await);
    }
    assert!(survivors < 150, "{survivors}");
}

#[tokio::test]
async fn a_caller_cannot_take_all_the_streams() {
    let east = cluster_with_limits("http", |limits| limits.max_streams = 90).await;
    let api = Member::start(&east, "api", "api").await;
    api.set(Behaviour::Hung);
    let greedy = workload(&east, "greedy").await;
    let mut calls = Vec::new();
    for _ in 0..90 {
        calls.push(begin_request(&greedy, &[&api]).await);
    }
    assert_eq!(api.requests(), 81);
    api.set(Behaviour::Healthy);
    let refusal = greedy.http_client().get("api", "/").await.unwrap();
    assert_eq!(
        (
            refusal.status().as_u16(),
            &refusal.headers()["x-meshpact-error"]
        ),
        (429, &"over_budget".parse().unwrap())
    );
    assert_eq!(get(&workload(&east, "web").await, "api", "/").await.0, 200);
}

#[tokio::test]
async fn large_headers_count_against_their_callers_share_of_the_buffers() {
    let east = cluster_with_limits("http", |limits| limits.max_buffered_bytes = 600_000).await;
    let api = Member::start(&east, "api", "api").await;
    api.set(Behaviour::Hung);
    let client = workload(&east, "greedy").await.http_client();
    let request = || {
        let request = http::Request::get("/").header("x-large", "a".repeat(20_000));
        request.body(Body::empty()).unwrap()
    };
    let calls = (0..10).map(|_| Box::pin(client.request("api", request())));
    let (first_outcome, ..) = with_timeout(select_all(calls)).await;
    assert_eq!(first_outcome.unwrap().status(), 429);
    api.set(Behaviour::Healthy);
    assert_eq!(get(&workload(&east, "web").await, "api", "/").await.0, 200);
}

#[tokio::test]
async fn a_caller_cannot_make_a_proxy_keep_copies_of_many_bodies() {
    // One caller's share for copies is then 10,000 bytes, and the frame that exceeds it.
    let east = cluster_with_limits("http", |limits| limits.max_buffered_bytes = 120_000).await;
    let attempts = Arc::new(AtomicUsize::new(0));
    let counter = attempts.clone();
    let handler = async move |request: Request| {
        body_length(request).await;
        counter.fetch_add(1, Relaxed);
        http::StatusCode::SERVICE_UNAVAILABLE
    };
    http_service(&east, "api", Router::new().fallback(handler)).await;
    let route = json!({"Destination": {"RetryOnStatusCodes": [503]}});
    configure(
        &east,
        [json!({"Kind": "service-router", "Name": "api", "Routes": [route]})],
    )
    .await;
    let client = caller_in_peer(&east, "west", "api").await.http_client();
    for (length, expected_attempts) in [(5000, 2), (35_000, 1)] {
        let request = http::Request::post("/")
            .body(Body::from(vec![0; length]))
            .unwrap();
        client
            .request(Target::peer("east", "api"), request)
            .await
            .unwrap();
        assert_eq!(attempts.swap(0, Relaxed), expected_attempts, "{length}");
    }
}

#[tokio::test]
async fn a_request_does_not_wait_behind_another_callers_burst() {
    let east = open_cluster("east", "http").await;
    let order = Arc::new(Mutex::new(Vec::new()));
    let started = order.clone();
    let handler = async move |request: Request| {
        started.lock().unwrap().push(request.uri().to_string());
    };
    http_service(&east, "api", Router::new().fallback(handler)).await;
    let greedy = workload(&east, "greedy").await;
    let web = workload(&east, "web").await;
    for caller in [&greedy, &web] {
        get(caller, "api", "/").await;
    }
    order.lock().unwrap().clear();

    let burst = join_all((0..100).map(|_| get(&greedy, "api", "/burst")));
    let latecomer = async {
        while order.lock().unwrap().is_empty() {
            tokio::task::yield_now().await;
        }
        get(&web, "api", "/late").await
    };
    with_timeout(async { tokio::join!(burst, latecomer) }).await;
    let order = order.lock().unwrap();
    let position = order.iter().position(|uri| uri.ends_with("/late")).unwrap();
    assert!(position < 50, "{position}");
}

#[tokio::test]
async fn a_caller_or_a_peer_cannot_take_all_the_connections() {
    // A carrier takes a slot at the service, as each of its calls does. At a gateway, only it takes one.
    for (is_peer, dedicated, expected_calls) in [
        (false, usize::MAX, 41..=41),
        (true, usize::MAX, 41..=41),
        (false, 0, 39..=39),
        (true, 0, 41..=2 * 41),
    ] {
        let change = |limits: &mut Limits| {
            limits.max_connections = 45;
            limits.dedicated_connections = dedicated;
        };
        let east = cluster_with_limits("tcp", change).await;
        // Two instances have more room than the gateway, so that a peer reaches the gateway's limit.
        for _ in 0..=u8::from(is_peer) {
            echo_service(&east, "db").await;
        }
        let (greedy, other, db) = if is_peer {
            let own_limits = limits(|limits| limits.dedicated_connections = dedicated);
            let west = cluster_builder("west").limits(own_limits).start().await;
            (
                caller_in(&east, &west.unwrap(), "db").await,
                caller_in_peer(&east, "north", "db").await,
                Target::peer("east", "db"),
            )
        } else {
            (
                workload(&east, "greedy").await,
                workload(&east, "web").await,
                "db".into(),
            )
        };
        let mut held = Vec::new();
        while let Ok(mut stream) = greedy.connect(&db).await
            && echoes(&mut stream).await
        {
            held.push(stream);
        }
        assert!(expected_calls.contains(&held.len()), "{} calls", held.len());
        assert!(can_call(&other, &db).await);
    }
}

#[tokio::test]
async fn a_burst_of_connections_is_paced() {
    rlimit::increase_nofile_limit(8000).unwrap();
    let change = |limits: &mut Limits| {
        limits.max_handshakes = 400;
        limits.dedicated_connections = usize::MAX;
    };
    let east = cluster_with_limits("tcp", change).await;
    echo_service(&east, "db").await;
    let web = workload(&east, "web").await;
    let served = join_all((0..1000).map(|_| {
        let web = web.clone();
        tokio::spawn(async move { can_call(&web, "db").await })
    }));
    assert!(served.await.into_iter().all(Result::unwrap));
}

const BURST: usize = 30;

#[tokio::test]
async fn handshakes_that_a_listener_sheds_in_a_burst_are_tried_again() {
    assert_burst_outlasts_shedding(usize::MAX, BURST).await;
}

#[tokio::test]
async fn a_shed_handshake_fails_none_of_the_calls_that_would_have_shared_it() {
    assert_burst_outlasts_shedding(0, 2).await;
}

/// Makes a burst of calls to a listener that drops the first `shed` connections.
async fn assert_burst_outlasts_shedding(dedicated: usize, shed: usize) {
    let east = cluster_with_limits("tcp", |limits| limits.dedicated_connections = dedicated).await;
    let db = workload(&east, "db").await;
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    register_port(&east, "db", socket.local_addr().unwrap().port()).await;
    tokio::spawn(async move {
        drop(join_all((0..shed).map(|_| socket.accept())).await);
        while let Ok((stream, _)) = socket.accept().await {
            let db = db.clone();
            tokio::spawn(async move { echo(db.accept(stream).await.unwrap()).await });
        }
    });
    let web = workload(&east, "web").await;
    let served = join_all((0..BURST).map(|_| can_call(&web, "db"))).await;
    assert_eq!(served, [true; BURST]);
}

#[tokio::test]
async fn idle_connections_on_an_upstream_port_give_way_and_busy_ones_do_not() {
    for protocol in ["http", "tcp"] {
        let east = cluster_with_limits(protocol, |limits| limits.max_connections = 4).await;
        let other_cluster = open_cluster("west", protocol).await;
        let app = WaitingApplication::start().await;
        let _api = TestSidecar::inbound(&other_cluster, "api", app.address).await;
        peer(&other_cluster, &east).await;
        export_and_allow(&other_cluster, "api", "east").await;
        let imported = workload(&east, "probe")
            .await
            .resolve(Target::peer("west", "api"))
            .await;
        wait_for_value(imported, |endpoints| !endpoints.is_empty()).await;
        let upstream = json!({"DestinationName": "api", "DestinationPeer": "west"});
        let web = TestSidecar::outbound(&east, "web", upstream).await;

        let mut busy = send_text(web.dial().await, "GET /wait HTTP/1.1\r\nhost: api\r\n\r\n").await;
        with_timeout(app.arrived.notified()).await;
        let mut crowd = Vec::new();
        for _ in 0..3 {
            crowd.push(web.dial().await);
        }
        // A member of the crowd is busy while the sidecar is still connecting for it.
        eventually(async || {
            let Ok(mut newcomer) = web.try_dial().await.map(tokio::io::BufReader::new) else {
                return false;
            };
            _ = newcomer.write_all(GET.as_bytes()).await;
            read_section(&mut newcomer)
                .await
                .starts_with("HTTP/1.1 204")
        })
        .await;
        app.release.notify_one();
        assert_status(&read_section(&mut busy).await, 204);
    }
}
