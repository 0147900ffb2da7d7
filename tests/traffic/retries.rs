//! Tests of retry policies and of request, idle and connect timeouts.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::{Router, extract::Request as ServerRequest};
use bytes::Bytes;
use http::{Request, StatusCode};
use http_body::Frame;
use http_body_util::BodyExt;
use meshpact::{Body, ErrorKind, model::Action};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::Instant,
};

use crate::harness::*;

/// Returns a router and a count of the requests that it has received. The router reads each request
/// body and responds with its length. The first `failures` responses have the HTTP status and
/// `grpc-status` in `failure`, and later responses succeed.
fn failing_service(
    failures: usize,
    failure: (StatusCode, &'static str),
) -> (Router, Arc<AtomicUsize>) {
    let requests = Arc::new(AtomicUsize::new(0));
    let count = requests.clone();
    let router = Router::new().fallback(async move |request: ServerRequest| {
        let length = request
            .into_body()
            .collect()
            .await
            .unwrap()
            .to_bytes()
            .len();
        let (status, grpc) = if count.fetch_add(1, SeqCst) < failures {
            failure
        } else {
            (StatusCode::OK, "0")
        };
        (status, [("grpc-status", grpc)], length.to_string())
    });
    (router, requests)
}

/// Returns a `POST` request whose body is streamed as `chunks` chunks of 1000 bytes.
fn streamed_request(chunks: usize) -> Request<Body> {
    let (sender, body) = channel_body();
    tokio::spawn(async move {
        for _ in 0..chunks {
            _ = sender.send(Frame::data(vec![7; 1000].into())).await;
        }
    });
    Request::post("/").body(body).unwrap()
}

#[tokio::test]
async fn a_request_is_retried_only_as_the_route_says_and_with_its_whole_body() {
    const BUSY: (StatusCode, &str) = (StatusCode::SERVICE_UNAVAILABLE, "2");
    // Each case has the route's destination, the service's failure, the number of body chunks, and
    // the expected final status and number of attempts.
    let cases: [(Value, _, usize, (u16, usize)); 9] = [
        (json!({}), BUSY, 10, (503, 1)),
        (json!({"NumRetries": 3}), BUSY, 10, (503, 1)),
        (json!({"RetryOn": ["5xx"]}), BUSY, 10, (503, 2)),
        (
            json!({"RetryOn": ["gateway-error"], "NumRetries": 5}),
            BUSY,
            10,
            (200, 3),
        ),
        (
            json!({"RetryOn": ["gateway-error"], "NumRetries": 5}),
            (StatusCode::INTERNAL_SERVER_ERROR, "2"),
            10,
            (500, 1),
        ),
        (
            json!({"RetryOnStatusCodes": [429], "NumRetries": 2}),
            (StatusCode::TOO_MANY_REQUESTS, "2"),
            10,
            (200, 3),
        ),
        (
            json!({"RetryOn": ["retriable-4xx"], "NumRetries": 2}),
            (StatusCode::CONFLICT, "2"),
            10,
            (200, 3),
        ),
        (
            json!({"RetryOn": ["unavailable"], "NumRetries": 2}),
            (StatusCode::OK, "14"),
            10,
            (200, 3),
        ),
        // This body is too large to be buffered for a retry.
        (
            json!({"RetryOn": ["5xx"], "NumRetries": 5}),
            BUSY,
            100,
            (503, 1),
        ),
    ];
    for (destination, failure, chunks, expected) in cases {
        let east = permissive_http_cluster("east").await;
        let (service, requests) = failing_service(2, failure);
        http_service(&east, "api", service).await;
        configure(
            &east,
            [router("api", json!([{"Destination": destination}]))],
        )
        .await;
        let (status, length) = send(
            &workload(&east, "web").await,
            "api",
            streamed_request(chunks),
        )
        .await;
        assert_eq!(
            ((status, requests.load(SeqCst)), length),
            (expected, (chunks * 1000).to_string()),
            "{destination}"
        );
    }
}

#[tokio::test]
async fn only_a_safe_request_is_repeated_when_a_pooled_connection_breaks_under_it() {
    let east = cluster_builder("east")
        .default_policy(Action::Allow)
        .start()
        .await
        .unwrap();
    let mut listener = listener(&east, "api").await;
    let requests = Arc::new(AtomicUsize::new(0));
    let count = requests.clone();
    // The server responds to the first request on each connection, and closes the connection after
    // reading the second.
    tokio::spawn(async move {
        while let Ok(mut stream) = listener.accept().await {
            for response in ["HTTP/1.1 204 No Content\r\n\r\n", ""] {
                assert!(stream.read(&mut [0; 1024]).await.unwrap() > 0);
                count.fetch_add(1, SeqCst);
                stream.write_all(response.as_bytes()).await.unwrap();
            }
        }
    });
    let client = workload(&east, "web").await.http_client();
    let call = async |method| {
        let request = Request::builder()
            .method(method)
            .uri("/")
            .body(Body::empty())
            .unwrap();
        let outcome = with_timeout(client.request("api", request)).await;
        // Yield so that the connection returns to the pool.
        for _ in 0..10 {
            tokio::task::yield_now().await;
        }
        (
            outcome.map(|response| response.status().as_u16()),
            requests.load(SeqCst),
        )
    };
    assert_eq!(call("GET").await, (Ok(204), 1));
    assert_eq!(call("GET").await, (Ok(204), 3));
    let (outcome, requests) = call("POST").await;
    assert_error(outcome, ErrorKind::Unavailable, "the call to api failed");
    assert_eq!(requests, 4);
}

#[tokio::test]
async fn a_silent_service_times_out_as_the_most_specific_setting_says() {
    let clock = Clock::pause();
    let east = permissive_http_cluster("east").await;
    http_service(
        &east,
        "api",
        Router::new().fallback(std::future::pending::<()>),
    )
    .await;
    let client = workload(&east, "web").await.http_client();
    for (entries, seconds) in [
        (vec![], 15),
        (vec![resolver("api", json!({"RequestTimeout": "40s"}))], 40),
        (
            vec![router(
                "api",
                json!([{"Destination": {"RequestTimeout": "20s"}}]),
            )],
            20,
        ),
    ] {
        configure(&east, entries).await;
        let start = Instant::now();
        let outcome = clock
            .run(Duration::from_millis(100), client.get("api", "/"))
            .await;
        assert_error(
            outcome,
            ErrorKind::TimedOut,
            &format!("did not come within {seconds}s"),
        );
        assert!(start.elapsed().as_secs() >= seconds);
    }
}

#[tokio::test]
async fn a_streaming_response_outlasts_the_default_timeout_but_not_a_configured_one() {
    for (destination, message) in [
        (json!({}), None),
        (
            json!({"RequestTimeout": "30s"}),
            Some("did not come within 30s"),
        ),
        (json!({"IdleTimeout": "30s"}), Some("idle for 30s")),
    ] {
        let east = permissive_http_cluster("east").await;
        let (ticks, endless) = channel_body();
        let endless = Arc::new(std::sync::Mutex::new(Some(endless)));
        http_service(
            &east,
            "api",
            Router::new().fallback(async move || {
                axum::body::Body::new(endless.lock().unwrap().take().unwrap())
            }),
        )
        .await;
        configure(
            &east,
            [router("api", json!([{"Destination": destination}]))],
        )
        .await;
        let mut body = workload(&east, "web")
            .await
            .http_client()
            .get("api", "/")
            .await
            .unwrap()
            .into_body();
        let clock = Clock::pause();
        let mut tick_after = async |seconds| {
            clock.advance(Duration::from_secs(seconds)).await;
            _ = ticks.send(Frame::data(Bytes::from("tick"))).await;
            with_timeout(body.frame()).await.unwrap().map(drop)
        };
        tick_after(20).await.unwrap();
        assert_eq!(
            tick_after(20).await.is_ok(),
            destination.get("RequestTimeout").is_none(),
            "{destination}"
        );
        match message {
            Some(message) => _ = assert_error(tick_after(31).await, ErrorKind::TimedOut, message),
            None => tick_after(31).await.unwrap(),
        }
        tokio::time::resume();
    }
}

#[tokio::test]
async fn a_slow_upload_does_not_count_against_the_timeout() {
    let clock = Clock::pause();
    let east = permissive_http_cluster("east").await;
    let (service, _) = failing_service(0, (StatusCode::OK, "0"));
    http_service(&east, "api", service).await;
    let web = workload(&east, "web").await;
    let (sender, body) = channel_body();
    let uploading = async move {
        for _ in 0..5 {
            sender.send(Frame::data(Bytes::from("x"))).await.unwrap();
            drop(sender.reserve().await);
            clock.advance(Duration::from_secs(10)).await;
        }
        clock
    };
    let request = Request::post("/").body(body).unwrap();
    let (response, _clock) = tokio::join!(send(&web, "api", request), uploading);
    assert_eq!(response, (200, "5".into()));
}

#[tokio::test]
async fn the_connect_timeout_covers_the_tls_handshake_and_triggers_failover() {
    let clock = Clock::pause();
    let east = permissive_http_cluster("east").await;
    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let instance = meshpact::model::Instance::new("api", silent.local_addr().unwrap()).unwrap();
    east.catalog().register(instance.native()).await.unwrap();
    serve_label(&east, "spare", "spare").await;
    configure(
        &east,
        [resolver(
            "api",
            json!({"ConnectTimeout": "2s", "Failover": {"*": {"Service": "spare"}}}),
        )],
    )
    .await;
    let web = workload(&east, "web").await;
    let waiting = async {
        let accepted = silent.accept().await;
        clock.advance(Duration::from_secs(2)).await;
        clock.advance(Duration::from_millis(10)).await;
        accepted
    };
    let ((_, body), _accepted) = tokio::join!(get(&web, "api", "/"), waiting);
    assert_eq!(body, "spare");
}

#[tokio::test]
async fn an_upload_that_the_server_stops_reading_times_out() {
    let clock = Clock::pause();
    let east = permissive_http_cluster("east").await;
    let (arrived, mut arrivals) = tokio::sync::mpsc::unbounded_channel();
    let never_reads = async move |request: ServerRequest| {
        _ = arrived.send(request);
        std::future::pending::<()>().await;
    };
    http_service(&east, "api", Router::new().fallback(never_reads)).await;
    configure(&east, [resolver("api", json!({"RequestTimeout": "200ms"}))]).await;
    let client = workload(&east, "web").await.http_client();
    let call = tokio::spawn(async move { client.request("api", streamed_request(4000)).await });
    let _unread = with_timeout(arrivals.recv()).await;
    assert_error(
        clock.run(Duration::from_millis(50), call).await.unwrap(),
        ErrorKind::TimedOut,
        "within 200ms",
    );
}
