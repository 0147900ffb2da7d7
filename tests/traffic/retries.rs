//! Retries and time-outs.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::{Router, extract::Request as Incoming};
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

/// Reads each body, fails the first `failures` requests with `failure`, and then answers with the body's length.
fn failing(failures: usize, failure: (StatusCode, &'static str)) -> (Router, Arc<AtomicUsize>) {
    let asked = Arc::new(AtomicUsize::new(0));
    let count = asked.clone();
    let router = Router::new().fallback(async move |request: Incoming| {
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
    (router, asked)
}

fn streamed(chunks: usize) -> Request<Body> {
    let (sender, body) = piped();
    tokio::spawn(async move {
        for _ in 0..chunks {
            _ = sender.send(Frame::data(vec![7; 1000].into())).await;
        }
    });
    Request::post("/").body(body).unwrap()
}

#[tokio::test]
async fn an_answer_is_retried_only_as_the_route_says_and_with_its_whole_body() {
    const BUSY: (StatusCode, &str) = (StatusCode::SERVICE_UNAVAILABLE, "2");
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
        // Too much of it has gone by to be sent again.
        (
            json!({"RetryOn": ["5xx"], "NumRetries": 5}),
            BUSY,
            100,
            (503, 1),
        ),
    ];
    for (destination, failure, chunks, wanted) in cases {
        let (east, (service, asked)) = (open("east").await, failing(2, failure));
        http_service(&east, "api", service).await;
        configure(
            &east,
            [router("api", json!([{"Destination": destination}]))],
        )
        .await;
        let (status, length) = send(&workload(&east, "web").await, "api", streamed(chunks)).await;
        assert_eq!(
            ((status, asked.load(SeqCst)), length),
            (wanted, (chunks * 1000).to_string()),
            "{destination}"
        );
    }
}

#[tokio::test]
async fn only_a_safe_request_is_repeated_when_a_pooled_connection_breaks_under_it() {
    let east = builder("east")
        .default_policy(Action::Allow)
        .start()
        .await
        .unwrap();
    let (mut listener, asked) = (listener(&east, "api").await, Arc::new(AtomicUsize::new(0)));
    let count = asked.clone();
    // Each connection answers one request, and hangs up on reading the next.
    tokio::spawn(async move {
        while let Ok(mut stream) = listener.accept().await {
            for answer in ["HTTP/1.1 204 No Content\r\n\r\n", ""] {
                assert!(stream.read(&mut [0; 1024]).await.unwrap() > 0);
                count.fetch_add(1, SeqCst);
                stream.write_all(answer.as_bytes()).await.unwrap();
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
        let outcome = soon(client.request("api", request)).await;
        // Lets the connection return to the pool.
        for _ in 0..10 {
            tokio::task::yield_now().await;
        }
        (
            outcome.map(|response| response.status().as_u16()),
            asked.load(SeqCst),
        )
    };
    assert_eq!(call("GET").await, (Ok(204), 1));
    assert_eq!(call("GET").await, (Ok(204), 3));
    let (outcome, asked) = call("POST").await;
    refused(outcome, ErrorKind::Unavailable, "the call to api failed");
    assert_eq!(asked, 4);
}

#[tokio::test]
async fn a_silent_service_times_out_as_the_strongest_setting_says() {
    let (clock, east) = (Clock::stop(), open("east").await);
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
        refused(
            outcome,
            ErrorKind::TimedOut,
            &format!("did not come within {seconds}s"),
        );
        assert!(start.elapsed().as_secs() >= seconds);
    }
}

#[tokio::test]
async fn a_stream_outlasts_the_default_time_out_but_not_one_that_is_set() {
    for (destination, words) in [
        (json!({}), None),
        (
            json!({"RequestTimeout": "30s"}),
            Some("did not come within 30s"),
        ),
        (json!({"IdleTimeout": "30s"}), Some("idle for 30s")),
    ] {
        let east = open("east").await;
        let (ticks, endless) = piped();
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
        let clock = Clock::stop();
        let mut after = async |seconds| {
            clock.advance(Duration::from_secs(seconds)).await;
            _ = ticks.send(Frame::data(Bytes::from("tick"))).await;
            soon(body.frame()).await.unwrap().map(drop)
        };
        after(20).await.unwrap();
        assert_eq!(
            after(20).await.is_ok(),
            destination.get("RequestTimeout").is_none(),
            "{destination}"
        );
        match words {
            Some(words) => _ = refused(after(31).await, ErrorKind::TimedOut, words),
            None => after(31).await.unwrap(),
        }
        tokio::time::resume();
    }
}

#[tokio::test]
async fn a_slow_upload_does_not_count_against_the_time_out() {
    let (clock, east) = (Clock::stop(), open("east").await);
    http_service(&east, "api", failing(0, (StatusCode::OK, "0")).0).await;
    let (web, (sender, body)) = (workload(&east, "web").await, piped());
    let uploading = async move {
        for _ in 0..5 {
            sender.send(Frame::data(Bytes::from("x"))).await.unwrap();
            drop(sender.reserve().await);
            clock.advance(Duration::from_secs(10)).await;
        }
        clock
    };
    assert_eq!(
        tokio::join!(
            send(&web, "api", Request::post("/").body(body).unwrap()),
            uploading
        )
        .0,
        (200, "5".into())
    );
}

#[tokio::test]
async fn a_connect_timeout_covers_the_handshake_and_moves_on() {
    let (clock, east) = (Clock::stop(), open("east").await);
    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let instance = meshpact::model::Instance::new("api", silent.local_addr().unwrap()).unwrap();
    east.catalog().register(instance.native()).await.unwrap();
    labelled(&east, "spare", "spare").await;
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
    assert_eq!(tokio::join!(get(&web, "api", "/"), waiting).0.1, "spare");
}

#[tokio::test]
async fn an_upload_that_the_server_stops_reading_times_out() {
    let (clock, east) = (Clock::stop(), open("east").await);
    let (arrived, mut arrivals) = tokio::sync::mpsc::unbounded_channel();
    let holding = async move |request: Incoming| {
        _ = arrived.send(request);
        std::future::pending::<()>().await;
    };
    http_service(&east, "api", Router::new().fallback(holding)).await;
    configure(&east, [resolver("api", json!({"RequestTimeout": "200ms"}))]).await;
    let client = workload(&east, "web").await.http_client();
    let call = tokio::spawn(async move { client.request("api", streamed(4000)).await });
    let _unread = soon(arrivals.recv()).await;
    refused(
        clock.run(Duration::from_millis(50), call).await.unwrap(),
        ErrorKind::TimedOut,
        "within 200ms",
    );
}
