//! Tests of merging metrics, and of reading them as values.

use std::{collections::BTreeSet, time::Duration};

use meshpact::{
    Admin, Cluster, Edge, ErrorKind, Limits, Metrics, Observer, Watch, Workload,
    metrics::{Histogram, Kind, StatusClass, Value},
    model::Action,
};
use serde_json::json;
use tokio::net::TcpStream;

use crate::support::*;

/// A cluster in which `web` has made six calls to `api`: three got 200, one 403, and two 500.
struct Calls {
    cluster: Cluster,
    web: Workload,
    api: Workload,
}

impl Calls {
    async fn make(name: &str) -> Self {
        let builder = Cluster::builder(name).default_policy(Action::Allow);
        let cluster = builder.start().await.unwrap();
        configure(&cluster, [default_protocol_entry("http")]).await;
        let web = workload(&cluster, "web").await;
        let api = workload(&cluster, "api").await;
        tokio::spawn(
            api.listen("127.0.0.1:0")
                .await
                .unwrap()
                .serve_http(error_status_router()),
        );
        get_repeatedly(&web, "api", ("/", 200), 3).await;
        get_repeatedly(&web, "api", ("/private", 403), 1).await;
        get_repeatedly(&web, "api", ("/broken", 500), 2).await;
        Self { cluster, web, api }
    }

    fn merged(&self) -> Metrics {
        Metrics::from_iter([
            self.cluster.metrics(),
            self.web.metrics(),
            self.api.metrics(),
        ])
    }
}

/// Returns the values of the metric `name` in the samples that have all of `labels`.
fn values(metrics: &Metrics, name: &str, labels: &[(&str, &str)]) -> Vec<Value> {
    let families = metrics.families();
    families
        .iter()
        .filter(|family| family.name().strip_prefix("meshpact_") == Some(name))
        .flat_map(|family| family.samples())
        .filter(|sample| {
            labels
                .iter()
                .all(|(name, value)| sample.label(name) == Some(*value))
        })
        .map(|sample| sample.value().clone())
        .collect()
}

fn latencies(metrics: &Metrics) -> Histogram {
    match &values(metrics, "latency_seconds", &[])[..] {
        [Value::Histogram(histogram)] => histogram.clone(),
        other => panic!("wanted one histogram, got {other:?}"),
    }
}

/// Returns the lines of a Prometheus text without their values, and asserts that none is repeated.
#[track_caller]
fn unique_lines(text: &str) -> BTreeSet<&str> {
    let mut seen = BTreeSet::new();
    for line in text.lines() {
        let key = line.rsplit_once(' ').map_or(line, |(key, _)| key);
        assert!(seen.insert(key), "{key} is repeated in:\n{text}");
    }
    seen
}

#[tokio::test]
async fn an_admin_port_serves_a_cluster_and_its_workloads_together() {
    let calls = Calls::make("east").await;
    let limits = Limits::default();
    let admin = Admin::bind("127.0.0.1:0", Watch::fixed(true), calls.merged(), &limits)
        .await
        .unwrap();
    let parts = [
        calls.cluster.metrics(),
        calls.web.metrics(),
        calls.api.metrics(),
    ]
    .map(|part| part.to_string());

    let socket = TcpStream::connect(admin.local_addr()).await.unwrap();
    let (status, text) = raw_get(socket, "/metrics", "").await;
    assert_eq!(status, 200);
    for part in &parts {
        assert!(
            unique_lines(part).is_subset(&unique_lines(&text)),
            "{part}\n{text}"
        );
    }
}

#[tokio::test]
async fn two_workloads_of_one_service_are_added_unless_they_are_labelled() {
    let calls = Calls::make("east").await;
    let second = workload(&calls.cluster, "web").await;
    get_repeatedly(&second, "api", ("/", 200), 1).await;

    // The first workload is given twice, and counts once.
    let sum = Metrics::from_iter([calls.web.metrics(), second.metrics(), calls.web.metrics()]);
    unique_lines(&sum.to_string());
    assert_eq!(values(&sum, "requests_total", &[]), [Value::Counter(7)]);
    assert_eq!(latencies(&sum).count(), 7);
    let requests: Vec<_> = sum
        .edges()
        .iter()
        .map(|edge| edge.figures.requests)
        .collect();
    assert_eq!(requests, [7]);

    let first = calls.web.metrics().with_label("shard", "a\"\\\n").unwrap();
    let apart = first.merge(second.metrics().with_label("shard", "b").unwrap());
    assert_eq!(
        values(&apart, "requests_total", &[]),
        [6, 1].map(Value::Counter)
    );
    assert_eq!(
        metric_value(
            &apart,
            r#"meshpact_connections_shed_total{shard="a\"\\\n"}"#
        ),
        0.0
    );
}

#[tokio::test]
async fn a_merged_gauge_shows_the_worse_value() {
    let east = cluster("east").await;
    let first = TestSidecar::outbound(&east, "web", json!({"DestinationName": "db"}))
        .await
        .sidecar;
    let second = TestSidecar::outbound(&east, "api", json!({"DestinationName": "db"}))
        .await
        .sidecar;
    let merged = first.metrics().merge(second.metrics());
    eventually(async || metric_value(&merged, "meshpact_ready") == 1.0).await;
    second.shutdown(Duration::ZERO).await;
    eventually(async || metric_value(&merged, "meshpact_ready") == 0.0).await;
    assert_eq!(metric_value(first.metrics(), "meshpact_ready"), 1.0);
}

#[tokio::test]
async fn the_series_of_different_clusters_are_labelled() {
    let east = Calls::make("east").await;
    let west = Calls::make("west").await;
    let merged = east.merged().merge(west.merged());
    unique_lines(&merged.to_string());
    for cluster in ["east", "west"] {
        assert_eq!(
            values(&merged, "leader", &[("cluster", cluster)]),
            [Value::Gauge(1.0)]
        );
        let labels = [("cluster", cluster), ("observer", "source")];
        assert_eq!(
            values(&merged, "requests_total", &labels),
            [Value::Counter(6)]
        );
    }
    assert!(
        merged
            .to_string()
            .lines()
            .all(|line| line.matches("cluster=").count() <= 1)
    );
}

#[tokio::test]
async fn a_label_that_prometheus_would_reject_is_refused() {
    let metrics = cluster("east").await.metrics();
    let cases = [
        ("", "x", "must be letters"),
        ("1st", "x", "must be letters"),
        ("a-b", "x", "must be letters"),
        ("le", "x", "reserves"),
        ("__name__", "x", "reserves"),
        ("shard", "", "needs a value"),
    ];
    for (name, value, message) in cases {
        assert_error(
            metrics.clone().with_label(name, value),
            ErrorKind::Invalid,
            message,
        );
    }
}

#[tokio::test]
async fn responses_are_counted_by_status_class_and_reported_to_the_cluster() {
    let calls = Calls::make("east").await;
    let merged = calls.merged();
    for name in ["responses_total", "reported_responses_total"] {
        for (class, count) in [("2xx", 3), ("4xx", 1), ("5xx", 2)] {
            let expected = [count; 2].map(Value::Counter);
            eventually(async || values(&merged, name, &[("status_class", class)]) == expected)
                .await;
        }
    }
    // The cluster and the workloads have the same two edges.
    let summary = |edge: &Edge| {
        (
            edge.observer,
            StatusClass::ALL.map(|class| edge.figures.responses(class)),
        )
    };
    assert_eq!(
        merged.edges().iter().map(summary).collect::<Vec<_>>(),
        [Observer::Source, Observer::Destination].map(|observer| (observer, [0, 3, 0, 1, 2]))
    );

    let manual = include_str!("../../docs/telemetry.md");
    for family in merged.families() {
        let name = family
            .name()
            .trim_start_matches("meshpact_")
            .trim_start_matches("reported_");
        assert!(manual.contains(name), "the manual does not mention {name}");
        assert_eq!(family.kind() == Kind::Counter, name.ends_with("_total"));
    }
}

#[tokio::test]
async fn a_denial_is_a_4xx_at_both_ends() {
    let calls = Calls::make("east").await;
    calls.cluster.intentions().deny("bot", "db").await.unwrap();
    let db = workload(&calls.cluster, "db").await;
    let listener = db.listen("127.0.0.1:0").await.unwrap();
    tokio::spawn(listener.serve_http(error_status_router()));
    let bot = workload(&calls.cluster, "bot").await;
    get_repeatedly(&bot, "db", ("/", 403), 1).await;
    let labels = [("source", "bot"), ("status_class", "4xx")];
    let merged = bot.metrics().merge(db.metrics());
    assert_eq!(
        values(&merged, "responses_total", &labels),
        [1, 1].map(Value::Counter)
    );
}

#[tokio::test]
async fn the_histogram_is_the_same_in_the_figures_the_families_and_the_text() {
    let calls = Calls::make("east").await;
    let metrics = calls.web.metrics();
    let histogram = metrics.edges()[0].figures.latency_histogram();
    assert_eq!(latencies(&metrics), histogram);
    assert!(histogram.count() == 6 && histogram.sum() > 0.0);
    let buckets = histogram.buckets();
    assert_eq!(buckets.iter().map(|bucket| bucket.count).sum::<u64>(), 6);
    assert_eq!(buckets[0].upper_bound, 0.0001);
    assert_eq!(buckets.last().unwrap().upper_bound, f64::INFINITY);

    let text = metrics.to_string();
    let lines = text.lines().filter(|line| line.contains("_bucket{"));
    let counts = lines.map(|line| line.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap());
    assert!(
        counts.eq(buckets.iter().map(|bucket| bucket.cumulative_count)),
        "{text}"
    );
}

#[test]
fn a_report_may_lack_the_status_classes_or_have_unknown_fields() {
    let report = json!({
        "Observer": "source",
        "Source": {"Name": "web"},
        "Destination": {"Name": "api"},
        "Requests": 4,
        "FromALaterRelease": [1, 2],
    });
    let edge: Edge = serde_json::from_value(report).unwrap();
    assert_eq!(edge.figures.requests, 4);
    assert_eq!(edge.figures.responses(StatusClass::Success), 0);
}

#[cfg(feature = "prometheus-client")]
#[tokio::test]
async fn a_prometheus_client_registry_has_the_same_series_as_the_text() {
    use prometheus_client::{encoding::text::encode, registry::Registry};

    let calls = Calls::make("east").await;
    let metrics = calls.web.metrics().merge(calls.api.metrics());
    let mut registry = Registry::default();
    registry.register_collector(Box::new(metrics.clone()));
    let mut encoded = String::new();
    encode(&mut encoded, &registry).unwrap();

    let text = metrics.to_string();
    let series = text.lines().filter(|line| !line.starts_with('#'));
    // The two encoders write `le` differently, and a connection's bytes can change between scrapes.
    for line in series.filter(|line| !line.contains("le=") && !line.contains("_bytes_total")) {
        let (series, value) = line.rsplit_once(' ').unwrap();
        assert_eq!(Ok(metric_value(&encoded, series)), value.parse());
    }
    let last_buckets: Vec<_> = encoded
        .lines()
        .filter(|line| line.contains("+Inf"))
        .collect();
    assert!(last_buckets.len() == 2 && last_buckets.iter().all(|line| line.ends_with(" 6")));
    assert!(encoded.contains("# TYPE meshpact_requests counter\n"));
    assert!(encoded.contains("# TYPE meshpact_latency_seconds histogram\n"));
}
