//! Streams a large request body through two sidecars and a peer's gateway.
//!
//! The test measures the process's peak memory, so it needs a test binary of its own.
#![cfg(target_os = "linux")]

mod support;

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::{Router, extract::Request};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use meshpact::Target;
use serde_json::json;
use support::*;
use tokio::sync::Notify;

const MIB: usize = 1 << 20;
const CHUNK_BYTES: usize = 64 << 10;

fn peak_resident_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status
        .lines()
        .find(|line| line.starts_with("VmHWM:"))
        .unwrap();
    line.split_whitespace()
        .nth(1)
        .unwrap()
        .parse::<usize>()
        .unwrap()
        << 10
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_gibibyte_streams_in_constant_memory_with_back_pressure() {
    let (east, west) = peered_clusters().await;
    let start_reading = Arc::new(Notify::new());
    let may_read = start_reading.clone();
    let count_bytes = async move |request: Request| {
        may_read.notified().await;
        let frames = request.into_body().into_data_stream();
        frames
            .fold(0, async |total, data| total + data.unwrap().len())
            .await
            .to_string()
    };
    let service = Router::new()
        .route("/count", axum::routing::post(count_bytes))
        .fallback(async || "quick");
    configure(&east, [default_protocol_entry("http")]).await;
    let _api = TestSidecar::inbound(&east, "api", serve_plain_http(service).await).await;
    export_and_allow(&east, "api", "west").await;
    assert_eq!(
        get(
            &workload(&west, "probe").await,
            Target::peer("east", "api"),
            "/"
        )
        .await
        .0,
        200
    );
    let web = TestSidecar::outbound(
        &west,
        "web",
        json!({"DestinationName": "api", "DestinationPeer": "east"}),
    )
    .await;

    let before = peak_resident_bytes();
    let sent = Arc::new(AtomicUsize::new(0));
    let chunk = Bytes::from(vec![7; CHUNK_BYTES]);
    let sent_counter = sent.clone();
    let frames = stream::iter(0..1024 * MIB / CHUNK_BYTES).map(move |_| {
        sent_counter.fetch_add(CHUNK_BYTES, SeqCst);
        Ok::<_, std::io::Error>(Frame::data(chunk.clone()))
    });
    let (mut sender, connection) = http1::handshake(TokioIo::new(web.dial().await))
        .await
        .unwrap();
    tokio::spawn(connection);
    let request = http::Request::post("/count")
        .header("host", "api")
        .body(StreamBody::new(frames));
    let response = sender.send_request(request.unwrap());

    // No event signals that the upload has stalled, so wait until 300 ms pass without progress.
    let mut stalled_at = 0;
    eventually(async || {
        tokio::time::sleep(Duration::from_millis(300)).await;
        std::mem::replace(&mut stalled_at, sent.load(SeqCst)) == stalled_at && stalled_at > 0
    })
    .await;
    assert!(
        stalled_at < 64 * MIB,
        "{} MiB went to a reader that took none",
        stalled_at / MIB
    );
    assert_eq!(
        raw_get(web.dial().await, "/", "").await.1,
        "quick",
        "others share the stalled connections"
    );

    start_reading.notify_one();
    let response = tokio::time::timeout(Duration::from_secs(600), response)
        .await
        .unwrap()
        .unwrap();
    assert_eq!(
        response.collect().await.unwrap().to_bytes(),
        (1024 * MIB).to_string()
    );
    let growth = peak_resident_bytes() - before;
    println!(
        "stalled after {} KiB; the peak grew by {} KiB",
        stalled_at >> 10,
        growth >> 10
    );
    assert!(
        growth < 32 * MIB,
        "the process grew by {} MiB",
        growth / MIB
    );
}
