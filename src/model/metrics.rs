//! Metrics, and their encoding in the Prometheus text format.
//!
//! There is no metrics registry. A [`Metrics`] holds a callback that reads the current values from
//! the components that own them each time the metrics are requested.

use std::{collections::BTreeMap, fmt, fmt::Write, sync::Arc, time::Duration};

use super::{Datacenter, traffic::edge::Edge};
use crate::runtime::capacity::ShedCounter;

pub(crate) const METRICS_CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// A handle to the metrics of a cluster, workload or proxy.
///
/// The `Display` implementation writes the current values in the Prometheus text format.
///
/// ```
/// # #[tokio::main] async fn main() -> meshpact::Result<()> {
/// let east = meshpact::Cluster::builder("east").start().await?;
/// assert!(east.metrics().to_string().contains("meshpact_leader 1"));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Metrics(Arc<dyn Fn(&mut Encoder) + Send + Sync>);

/// Accumulates the samples of one scrape. Every metric name is given the prefix `meshpact_`.
#[derive(Default)]
pub(crate) struct Encoder {
    /// The encoded text of each metric family, by name. The text format requires a family's samples
    /// to be contiguous.
    families: BTreeMap<&'static str, String>,
    /// The traffic counts. They are kept as values rather than text, so that [`Metrics::edges`] can
    /// return them. `Display` encodes them after the other metrics have been collected.
    traffic: Option<Traffic>,
}

/// The service-to-service traffic that one scrape has collected.
struct Traffic {
    edges: Vec<Edge>,
    /// The value of the `cluster` label.
    cluster: Datacenter,
    /// Whether proxies reported the counts to this process, rather than this process counting the
    /// traffic itself.
    reported: bool,
}

/// Writes the samples of one metric.
pub(crate) struct MetricFamily<'a> {
    name: &'static str,
    text: &'a mut String,
}

/// A type that can be the value of a sample.
pub(crate) trait SampleValue {
    fn to_f64(self) -> f64;
}

impl Metrics {
    /// Returns the service-to-service traffic that a workload or proxy has counted, or that has
    /// been reported to a cluster. An edge is dropped after an hour without traffic.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> meshpact::Result<()> {
    /// # let cluster = meshpact::Cluster::builder("east").start().await?;
    /// # let web = cluster.workload("web").await?;
    /// for edge in web.metrics().edges() {
    ///     let errors = edge.figures.errors;
    ///     let p99 = edge.figures.latency(0.99);
    ///     println!("{} to {}: {errors} errors, p99 {p99:?}", edge.source, edge.destination);
    /// }
    /// # Ok(()) }
    /// ```
    pub fn edges(&self) -> Vec<Edge> {
        self.collect()
            .traffic
            .map(|traffic| traffic.edges)
            .unwrap_or_default()
    }

    fn collect(&self) -> Encoder {
        let mut encoder = Encoder::default();
        self.0(&mut encoder);
        encoder
    }

    /// Creates a handle that calls `collect` on every scrape.
    pub(crate) fn new(collect: impl Fn(&mut Encoder) + Send + Sync + 'static) -> Self {
        Self(Arc::new(collect))
    }

    /// Returns a handle that also calls `collect_more` on every scrape.
    pub(crate) fn with_collector(
        self,
        collect_more: impl Fn(&mut Encoder) + Send + Sync + 'static,
    ) -> Self {
        Self::new(move |encoder| {
            self.0(encoder);
            collect_more(encoder);
        })
    }
}

impl Encoder {
    /// Writes the `view_age_seconds` gauge. `age` is how long this process has been unable to
    /// refresh its local copy of the control plane's data. `None` means that the process is in
    /// contact with the servers, and is written as 0.
    pub(crate) fn view_age(&mut self, age: Option<Duration>) {
        self.gauge(
            "view_age_seconds",
            "How long this process has been unable to reach the servers.",
        )
        .sample(age.unwrap_or_default());
    }

    /// Writes the `connections_shed_total` counter.
    pub(crate) fn connections_shed(&mut self, shed: &ShedCounter) {
        self.counter(
            "connections_shed_total",
            "Connections closed to stay within max_connections.",
        )
        .sample(shed.count());
    }

    pub(crate) fn gauge(&mut self, name: &'static str, help: &str) -> MetricFamily<'_> {
        self.family(name, "gauge", help)
    }

    pub(crate) fn counter(&mut self, name: &'static str, help: &str) -> MetricFamily<'_> {
        self.family(name, "counter", help)
    }

    pub(crate) fn histogram(&mut self, name: &'static str, help: &str) -> MetricFamily<'_> {
        self.family(name, "histogram", help)
    }

    /// Sets the traffic counts of this scrape. `reported` says whether proxies reported the counts
    /// to this process, rather than this process counting the traffic itself.
    pub(crate) fn traffic(&mut self, cluster: &Datacenter, mut edges: Vec<Edge>, reported: bool) {
        edges.sort_by(|a, b| {
            (&a.source, &a.destination, a.observer).cmp(&(&b.source, &b.destination, b.observer))
        });
        self.traffic = Some(Traffic {
            edges,
            cluster: cluster.clone(),
            reported,
        });
    }

    /// Returns the writer for the metric `name`, and writes its `HELP` and `TYPE` lines on first
    /// use.
    fn family(&mut self, name: &'static str, kind: &str, help: &str) -> MetricFamily<'_> {
        let header = || format!("# HELP meshpact_{name} {help}\n# TYPE meshpact_{name} {kind}\n");
        MetricFamily {
            name,
            text: self.families.entry(name).or_insert_with(header),
        }
    }
}

impl MetricFamily<'_> {
    /// Writes a sample without labels.
    pub(crate) fn sample(&mut self, value: impl SampleValue) {
        self.labeled_sample(&[], value);
    }

    /// Writes a sample with `labels`.
    pub(crate) fn labeled_sample(&mut self, labels: &[(&str, &str)], value: impl SampleValue) {
        self.write_sample("", labels, value.to_f64());
    }

    /// Writes a histogram with the upper bucket bounds `bounds`. `counts` has the count of each
    /// bucket, not a cumulative count, followed by the count of the `+Inf` bucket.
    pub(crate) fn histogram_samples(
        &mut self,
        labels: &[(&str, &str)],
        bounds: &[f64],
        counts: &[u64],
        sum: f64,
    ) {
        let mut total = 0.0;
        for (bound, count) in bounds
            .iter()
            .map(f64::to_string)
            .chain(["+Inf".into()])
            .zip(counts)
        {
            total += count.to_f64();
            self.write_sample("_bucket", &[labels, &[("le", &bound)]].concat(), total);
        }
        self.write_sample("_sum", labels, sum);
        self.write_sample("_count", labels, total);
    }

    fn write_sample(&mut self, suffix: &str, labels: &[(&str, &str)], value: f64) {
        _ = write!(self.text, "meshpact_{}{suffix}", self.name);
        for (index, (name, text)) in labels.iter().enumerate() {
            let escaped = text
                .replace('\\', r"\\")
                .replace('"', r#"\""#)
                .replace('\n', r"\n");
            let separator = if index == 0 { '{' } else { ',' };
            _ = write!(self.text, "{separator}{name}=\"{escaped}\"");
        }
        _ = writeln!(
            self.text,
            "{} {value}",
            if labels.is_empty() { "" } else { "}" }
        );
    }
}

impl SampleValue for bool {
    fn to_f64(self) -> f64 {
        f64::from(self)
    }
}

impl SampleValue for u64 {
    fn to_f64(self) -> f64 {
        self as f64
    }
}

impl SampleValue for usize {
    fn to_f64(self) -> f64 {
        self as f64
    }
}

impl SampleValue for Duration {
    fn to_f64(self) -> f64 {
        self.as_secs_f64()
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut encoder = self.collect();
        if let Some(traffic) = encoder.traffic.take() {
            for edge in &traffic.edges {
                edge.encode_metrics(&traffic.cluster, traffic.reported, &mut encoder);
            }
        }
        encoder
            .families
            .values()
            .try_for_each(|family| f.write_str(family))
    }
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Metrics").finish_non_exhaustive()
    }
}
