//! Tests of W3C trace context in a program that has no OpenTelemetry layer. `exported` has the tests
//! for a program that has one.

#[cfg(feature = "opentelemetry")]
mod exported;

use std::{
    collections::BTreeMap,
    fmt::Debug,
    sync::{Arc, LazyLock, Mutex},
};

use axum::Router;
use http::{HeaderMap, Request};
use meshpact::{Body, Cluster, Source, Target, Workload, model::Action};
use serde_json::json;
use tracing::{
    Dispatch, Event, Subscriber,
    field::Field,
    level_filters::LevelFilter,
    span::{Attributes, Id, Record},
    subscriber::{DefaultGuard, NoSubscriber},
};
use tracing_subscriber::{
    Layer, Registry,
    filter::Targets,
    layer::{Context, SubscriberExt},
};

use crate::support::*;

const TRACE_ID: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const PARENT: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
const STATE: &str = "rojo=00f067aa0ba902b7,congo=t61rcWkgMzE";

type Fields = BTreeMap<&'static str, String>;

/// A layer that keeps the access log's lines for requests, and what is recorded about `request`
/// spans.
#[derive(Clone, Default)]
struct Captured {
    lines: Arc<Mutex<Vec<Fields>>>,
    spans: Arc<Mutex<Vec<(Id, Fields)>>>,
}

impl Captured {
    /// Captures what `filter` lets through on this thread, which runs all of a test's tasks.
    fn start(filter: Targets) -> (Self, DefaultGuard) {
        let captured = Self::default();
        let guard = subscribe(Registry::default().with(captured.clone()).with(filter));
        (captured, guard)
    }

    fn access_log() -> (Self, DefaultGuard) {
        Self::start(Targets::new().with_target("meshpact::access", LevelFilter::DEBUG))
    }

    /// Removes the lines so far, and returns their trace IDs.
    fn take_trace_ids(&self) -> Vec<String> {
        let lines = std::mem::take(&mut *self.lines.lock().unwrap());
        lines.iter().map(|line| line["trace_id"].clone()).collect()
    }
}

impl<S: Subscriber> Layer<S> for Captured {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut fields = Fields::new();
        event.record(&mut insert_into(&mut fields));
        if event.metadata().target() == "meshpact::access" && fields["message"] == "request" {
            self.lines.lock().unwrap().push(fields);
        }
    }

    fn on_new_span(&self, span: &Attributes<'_>, id: &Id, _: Context<'_, S>) {
        if span.metadata().name() == "request" {
            self.spans.lock().unwrap().push((id.clone(), Fields::new()));
        }
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, _: Context<'_, S>) {
        let mut spans = self.spans.lock().unwrap();
        if let Some((_, fields)) = spans.iter_mut().rfind(|(span, _)| span == id) {
            values.record(&mut insert_into(fields));
        }
    }
}

fn insert_into(fields: &mut Fields) -> impl FnMut(&Field, &dyn Debug) {
    |field, value| _ = fields.insert(field.name(), format!("{value:?}"))
}

/// Makes `subscriber` the default on this thread.
fn subscribe(subscriber: impl Subscriber + Send + Sync) -> DefaultGuard {
    // While only one subscriber exists, `tracing` lets the first thread that reaches a callsite
    // disable it for all threads. That thread may be running a test that has no subscriber.
    static SECOND: LazyLock<Dispatch> = LazyLock::new(|| Dispatch::new(NoSubscriber::new()));
    LazyLock::force(&SECOND);
    tracing::subscriber::set_default(subscriber)
}

async fn open_cluster(name: &str) -> Cluster {
    let builder = cluster_builder(name).default_policy(Action::Allow);
    let cluster = builder.start().await.unwrap();
    configure(&cluster, [default_protocol_entry("http")]).await;
    cluster
}

/// Returns `east`, which exports `api`, and `west`, whose calls to it pass through east's gateway.
async fn peers() -> (Cluster, Cluster) {
    let east = open_cluster("east").await;
    let west = open_cluster("west").await;
    peer(&east, &west).await;
    export_and_allow(&east, "api", "west").await;
    (east, west)
}

fn remote_api() -> Target {
    Target::peer("east", "api")
}

async fn wait_for_remote_api(caller: &Workload) {
    eventually(async || {
        caller
            .resolve(remote_api())
            .await
            .is_ok_and(|endpoints| !endpoints.get().is_empty())
    })
    .await;
}

/// Returns a router that responds with the request's trace headers, separated by spaces.
fn echo_context() -> Router {
    Router::new().fallback(async |headers: HeaderMap| {
        let values = ["traceparent", "tracestate"]
            .into_iter()
            .flat_map(|name| headers.get_all(name));
        let values: Vec<_> = values.map(|value| value.to_str().unwrap()).collect();
        values.join(" ")
    })
}

/// Returns a router that calls `db` with `headers`, and passes on the response's body.
fn call_db(caller: Workload, headers: &'static [(&'static str, &'static str)]) -> Router {
    Router::new().fallback(move || {
        let client = caller.http_client();
        async move {
            let response = client.request("db", request(headers)).await.unwrap();
            response.into_body().bytes(4096).await.unwrap()
        }
    })
}

fn request(headers: &[(&str, &str)]) -> Request<Body> {
    let mut request = Request::get("/");
    for &(name, value) in headers {
        request = request.header(name, value.as_bytes());
    }
    request.body(Body::empty()).unwrap()
}

#[tokio::test]
async fn a_context_passes_unchanged_through_sidecars_and_a_gateway() {
    let (log, _guard) = Captured::access_log();
    let (east, west) = peers().await;
    let _api = TestSidecar::inbound(&east, "api", serve_plain_http(echo_context()).await).await;
    wait_for_remote_api(&workload(&west, "web").await).await;
    let upstream = json!({"DestinationName": "api", "DestinationPeer": "east"});
    let web = TestSidecar::outbound(&west, "web", upstream).await;

    let later_version = format!("cc-{TRACE_ID}-00f067aa0ba902b7-09-more");
    for parent in [PARENT, &later_version] {
        let headers = format!("traceparent: {parent}\r\ntracestate: {STATE}\r\n");
        let response = raw_get(web.dial().await, "/", &headers).await;
        assert_eq!(response, (200, format!("{parent} {STATE}")));
        assert_eq!(log.take_trace_ids(), [TRACE_ID; 3]);
    }
}

#[tokio::test]
async fn the_first_hop_gives_all_the_log_lines_one_id_that_the_application_does_not_see() {
    let (log, _guard) = Captured::access_log();
    let (east, west) = peers().await;
    http_service(&east, "db", echo_context()).await;
    http_service(&east, "api", call_db(workload(&east, "api").await, &[])).await;
    let web = workload(&west, "web").await;
    wait_for_remote_api(&web).await;

    let mut ids = Vec::new();
    for _ in 0..2 {
        assert_eq!(get(&web, remote_api(), "/").await, (200, String::new()));
        let lines = log.take_trace_ids();
        // The lines are those of web, the gateway, api as a server and as a client, and db.
        assert_eq!(lines, [lines[0].as_str(); 5]);
        ids.push(lines[0].clone());
    }
    assert!(ids[0].len() == 32 && ids[0] != ids[1], "{ids:?}");
}

#[tokio::test]
async fn a_denied_request_is_logged_with_its_trace_id() {
    let (log, _guard) = Captured::access_log();
    let east = open_cluster("east").await;
    east.intentions()
        .deny(Source::from("web"), "api")
        .await
        .unwrap();
    http_service(&east, "api", echo_context()).await;
    let web = workload(&east, "web").await;
    assert_eq!(
        send(&web, "api", request(&[("traceparent", PARENT)]))
            .await
            .0,
        403
    );
    assert_eq!(log.take_trace_ids(), [TRACE_ID; 2]);
}

#[tokio::test]
async fn debug_spans_carry_the_trace_id() {
    let filter = Targets::new()
        .with_target("meshpact", LevelFilter::DEBUG)
        .with_target("meshpact::access", LevelFilter::OFF);
    let (captured, _guard) = Captured::start(filter);
    let east = open_cluster("east").await;
    http_service(&east, "api", echo_context()).await;
    get(&workload(&east, "web").await, "api", "/").await;

    let spans = captured.spans.lock().unwrap();
    let ids: Vec<_> = spans
        .iter()
        .filter_map(|(_, fields)| fields.get("trace_id"))
        .collect();
    assert!(ids.len() == 2 && ids[0] == ids[1], "{spans:?}");
}

#[tokio::test]
async fn at_info_level_requests_get_no_span_and_no_header() {
    let (captured, _guard) = Captured::start(Targets::new().with_default(LevelFilter::INFO));
    let east = open_cluster("east").await;
    http_service(&east, "api", echo_context()).await;
    let web = workload(&east, "web").await;
    for _ in 0..3 {
        assert_eq!(get(&web, "api", "/").await, (200, String::new()));
    }
    // The feature creates one span, to find out whether there is an OpenTelemetry layer.
    let expected = usize::from(cfg!(feature = "opentelemetry"));
    assert_eq!(captured.spans.lock().unwrap().len(), expected);
}

#[tokio::test]
async fn a_handlers_call_inherits_the_context_unless_it_has_its_own() {
    const OWN: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-00";
    let east = open_cluster("east").await;
    let web = workload(&east, "web").await;
    let api = workload(&east, "api").await;
    http_service(&east, "db", echo_context()).await;
    http_service(&east, "inherits", call_db(api.clone(), &[])).await;
    http_service(&east, "overrides", call_db(api, &[("traceparent", OWN)])).await;

    let headers = [
        ("traceparent", PARENT),
        ("tracestate", "a=1"),
        ("tracestate", "b=2"),
    ];
    assert_eq!(
        send(&web, "inherits", request(&headers)).await.1,
        format!("{PARENT} a=1,b=2")
    );
    assert_eq!(send(&web, "overrides", request(&headers)).await.1, OWN);
    // Nothing is left over for the next request on the connection.
    assert_eq!(get(&web, "inherits", "/").await.1, "");

    let long_state = format!("a={}", "x".repeat(4000));
    let headers = [("traceparent", PARENT), ("tracestate", &long_state)];
    assert_eq!(send(&web, "inherits", request(&headers)).await.1, PARENT);
}

#[tokio::test]
async fn a_malformed_header_starts_a_new_trace_and_never_fails_a_request() {
    let (log, _guard) = Captured::access_log();
    let east = open_cluster("east").await;
    http_service(&east, "api", echo_context()).await;
    let web = workload(&east, "web").await;
    let malformed = [
        String::new(),
        "---".into(),
        "é".repeat(27),
        PARENT.to_uppercase(),
        PARENT[..54].into(),
        format!("{PARENT}-more"),
        PARENT.replacen("00", "ff", 1),
        PARENT.replace("-01", "-+1"),
        PARENT.replace(TRACE_ID, &"0".repeat(32)),
        PARENT.replace("00f067aa0ba902b7", &"0".repeat(16)),
    ];
    let single = malformed
        .iter()
        .map(|value| request(&[("traceparent", value)]));
    for request in single.chain([request(&[("traceparent", PARENT); 2])]) {
        let headers = request.headers().clone();
        assert_eq!(send(&web, "api", request).await.0, 200, "{headers:?}");
        let ids = log.take_trace_ids();
        let is_new = ids[0] != TRACE_ID && ids[0] != "0".repeat(32);
        assert!(is_new && ids[0] == ids[1], "{headers:?}: {ids:?}");
    }
}
