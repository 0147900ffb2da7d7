//! Tests of the spans that a `tracing-opentelemetry` layer exports.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
};

use axum::Router;
use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::StreamBody;
use meshpact::Body;
use opentelemetry::trace::{SpanId, SpanKind, Status, TracerProvider};
use opentelemetry_sdk::{
    error::OTelSdkResult,
    trace::{SdkTracerProvider, SpanData, SpanExporter},
};
use serde_json::json;
use tracing::{Instrument, info_span, level_filters::LevelFilter, subscriber::DefaultGuard};
use tracing_subscriber::{Layer, Registry, layer::SubscriberExt};

use super::{
    Captured, PARENT, STATE, TRACE_ID, call_db, echo_context, open_cluster, peers, remote_api,
    request, subscribe, wait_for_remote_api,
};
use crate::support::*;

/// Keeps the finished spans in memory.
#[derive(Clone, Debug, Default)]
struct Exporter(Arc<Mutex<Vec<SpanData>>>);

impl SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.0.lock().unwrap().extend(batch);
        Ok(())
    }
}

impl Exporter {
    /// Exports this thread's spans of level INFO and above.
    fn start() -> (Self, DefaultGuard) {
        let exporter = Self::default();
        let provider = SdkTracerProvider::builder()
            .with_simple_exporter(exporter.clone())
            .build();
        let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
        let guard = subscribe(Registry::default().with(layer.with_filter(LevelFilter::INFO)));
        (exporter, guard)
    }

    /// Waits for `N` spans and removes them. Asserts that each is the parent of the next, and
    /// returns them in that order.
    async fn take_chain<const N: usize>(&self) -> [SpanData; N] {
        eventually(async || self.0.lock().unwrap().len() >= N).await;
        let mut spans = std::mem::take(&mut *self.0.lock().unwrap());
        spans.sort_by_key(|span| span.start_time);
        for pair in spans.windows(2) {
            let parent = &pair[0].span_context;
            assert_eq!(pair[1].parent_span_id, parent.span_id(), "{spans:#?}");
            assert_eq!(pair[1].span_context.trace_id(), parent.trace_id());
        }
        spans.try_into().unwrap()
    }
}

fn attribute(span: &SpanData, key: &str) -> String {
    let found = span.attributes.iter().find(|pair| pair.key.as_str() == key);
    found.map(|pair| pair.value.to_string()).unwrap_or_default()
}

fn is_error(span: &SpanData) -> bool {
    matches!(span.status, Status::Error { .. })
}

#[tokio::test]
async fn a_call_across_a_gateway_is_one_trace_from_the_callers_span_to_the_handlers() {
    let (exporter, _guard) = Exporter::start();
    let (east, west) = peers().await;
    let handler = Router::new().fallback(async || info_span!("query").in_scope(|| "rows"));
    http_service(&east, "db", handler).await;
    http_service(&east, "api", call_db(workload(&east, "api").await, &[])).await;
    let web = workload(&west, "web").await;
    wait_for_remote_api(&web).await;

    let call = get(&web, remote_api(), "/users?secret=1").instrument(info_span!("checkout"));
    assert_eq!(call.await, (200, "rows".into()));
    let spans: [_; 7] = exporter.take_chain().await;
    let summaries = spans
        .each_ref()
        .map(|span| format!("{:?} {}", span.span_kind, span.name));
    assert_eq!(
        summaries,
        [
            "Internal checkout",
            "Client GET api",
            "Client GET api",
            "Server GET api",
            "Client GET db",
            "Server GET db",
            "Internal query",
        ]
    );
    assert!(spans.iter().all(|span| span.status == Status::Unset));
    assert!(spans[2].parent_span_is_remote && spans[3].parent_span_is_remote);
    let keys = [
        "meshpact.observer",
        "meshpact.source",
        "meshpact.destination",
        "http.request.method",
        "url.path",
        "http.response.status_code",
    ];
    assert_eq!(
        [1, 2, 3].map(|hop| keys.map(|key| attribute(&spans[hop], key)).join(" ")),
        [
            "source web api@east GET /users 200",
            "gateway web@west api GET /users 200",
            "destination web@west api GET /users 200",
        ]
    );
}

#[tokio::test]
async fn sidecars_continue_their_applications_trace_and_respect_its_sampling() {
    let (exporter, _guard) = Exporter::start();
    let east = open_cluster("east").await;
    let _api = TestSidecar::inbound(&east, "api", serve_plain_http(echo_context()).await).await;
    let web = TestSidecar::outbound(&east, "web", json!({"DestinationName": "api"})).await;

    let unsampled = format!("traceparent: {}\r\n", PARENT.replace("-01", "-00"));
    let (_, seen) = raw_get(web.dial().await, "/", &unsampled).await;
    assert!(seen.contains(TRACE_ID) && seen.ends_with("-00"), "{seen}");

    let sampled = format!("traceparent: {PARENT}\r\ntracestate: {STATE}\r\n");
    let (_, seen) = raw_get(web.dial().await, "/", &sampled).await;
    let [client, server] = exporter.take_chain().await;
    assert_eq!(client.parent_span_id.to_string(), "00f067aa0ba902b7");
    let server_id = server.span_context.span_id();
    assert_eq!(seen, format!("00-{TRACE_ID}-{server_id}-01 {STATE}"));
}

#[tokio::test]
async fn a_forwarded_request_nests_under_the_handlers_span() {
    let (exporter, _guard) = Exporter::start();
    let east = open_cluster("east").await;
    http_service(&east, "db", echo_context()).await;
    let client = workload(&east, "api").await.http_client();
    let proxy = Router::new().fallback(move |request: axum::extract::Request| {
        let client = client.clone();
        async move { client.request("db", request).await.unwrap() }.instrument(info_span!("proxy"))
    });
    http_service(&east, "api", proxy).await;
    get(&workload(&east, "web").await, "api", "/").await;
    let [_, _, proxy, _, _] = exporter.take_chain().await;
    assert_eq!(proxy.name, "proxy");
}

#[tokio::test]
async fn a_context_that_is_malformed_or_only_for_logs_leaves_sampling_to_this_process() {
    let log_only = format!("00-{TRACE_ID}-6d65736870616374-00");
    let (exporter, _guard) = Exporter::start();
    let east = open_cluster("east").await;
    http_service(&east, "api", echo_context()).await;
    let web = workload(&east, "web").await;
    for parent in ["nonsense", &log_only] {
        send(&web, "api", request(&[("traceparent", parent)])).await;
        let [client, _] = exporter.take_chain().await;
        assert_eq!(client.parent_span_id, SpanId::INVALID);
    }
}

#[tokio::test]
async fn a_layer_is_found_on_a_thread_that_had_a_subscriber_without_one() {
    let east = open_cluster("east").await;
    http_service(&east, "api", echo_context()).await;
    let web = workload(&east, "web").await;
    let guard = subscribe(
        Registry::default()
            .with(Captured::default())
            .with(LevelFilter::INFO),
    );
    get(&web, "api", "/").await;
    drop(guard);

    let (exporter, _guard) = Exporter::start();
    get(&web, "api", "/").await;
    let [client, server] = exporter.take_chain().await;
    assert_eq!(
        [client.span_kind, server.span_kind],
        [SpanKind::Client, SpanKind::Server]
    );
}

#[tokio::test]
async fn a_5xx_is_an_error_at_both_ends_and_a_4xx_or_a_failure_only_at_the_client() {
    let (exporter, _guard) = Exporter::start();
    let east = open_cluster("east").await;
    http_service(&east, "api", error_status_router()).await;
    let web = workload(&east, "web").await;
    for (path, expected) in [("/broken", [true, true]), ("/private", [true, false])] {
        let (status, _) = get(&web, "api", path).await;
        let spans = exporter.take_chain().await;
        assert_eq!(spans.each_ref().map(is_error), expected);
        assert_eq!(attribute(&spans[0], "error.type"), status.to_string());
    }

    let error = web.http_client().get("absent", "/").await.unwrap_err();
    let [client] = exporter.take_chain().await;
    assert_eq!(client.status, Status::error(error.to_string()));
}

#[tokio::test]
async fn a_cancelled_request_is_an_error() {
    let (exporter, _guard) = Exporter::start();
    let east = open_cluster("east").await;
    let (arrived, mut arrivals) = tokio::sync::mpsc::unbounded_channel();
    let hung = Router::new().fallback(move || {
        arrived.send(()).unwrap();
        std::future::pending::<()>()
    });
    http_service(&east, "api", hung).await;
    let web = workload(&east, "web").await;
    tokio::select! {
        _ = get(&web, "api", "/") => panic!("the call finished before it could be cancelled"),
        _ = arrivals.recv() => {}
    }
    for span in exporter.take_chain::<2>().await {
        assert!(
            is_error(&span) && attribute(&span, "error.type") == "Cancelled",
            "{span:?}"
        );
    }
}

#[tokio::test]
async fn a_grpc_span_is_named_for_its_method_and_has_the_status_from_the_trailers() {
    let (exporter, _guard) = Exporter::start();
    let east = open_cluster("east").await;
    let ends_with_requested_status = Router::new().fallback(async |headers: HeaderMap| {
        let mut trailers = HeaderMap::new();
        trailers.insert("grpc-status", headers["wanted"].clone());
        let frames = [
            Frame::data(Bytes::from_static(&[0; 5])),
            Frame::trailers(trailers),
        ];
        let frames = futures_util::stream::iter(frames.map(Ok::<_, Infallible>));
        Response::new(Body::wrap(StreamBody::new(frames)))
    });
    http_service(&east, "api", ends_with_requested_status).await;
    let web = workload(&east, "web").await;

    // The statuses are `OK`, `NOT_FOUND` and `INTERNAL`.
    for (code, expected) in [
        ("0", [false, false]),
        ("5", [true, false]),
        ("13", [true, true]),
    ] {
        let call = Request::post("/shop.Orders/List")
            .version(http::Version::HTTP_2)
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            .header("wanted", code);
        send(&web, "api", call.body(Body::empty()).unwrap()).await;
        let spans = exporter.take_chain().await;
        assert_eq!(spans.each_ref().map(is_error), expected);
        for span in &spans {
            assert_eq!(span.name, "shop.Orders/List");
            let keys = [
                "rpc.system",
                "rpc.service",
                "rpc.method",
                "rpc.grpc.status_code",
            ];
            assert_eq!(
                keys.map(|key| attribute(span, key)),
                ["grpc", "shop.Orders", "List", code]
            );
        }
    }
}
