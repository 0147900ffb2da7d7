//! Figures in Prometheus' text format. They are read from where they live when someone asks.

use std::{collections::BTreeMap, fmt, fmt::Write, sync::Arc, time::Duration};

use super::{Datacenter, traffic::edge::Edge};
use crate::runtime::capacity::ShedCounter;

pub(crate) const METRICS_CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// The figures of a cluster, workload or proxy. It displays them, as they are at that moment, in Prometheus'
/// text format.
///
/// ```
/// # #[tokio::main] async fn main() -> meshpact::Result<()> {
/// let east = meshpact::Cluster::builder("east").start().await?;
/// assert!(east.metrics().to_string().contains("meshpact_leader 1"));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Metrics(Arc<dyn Fn(&mut Encoder) + Send + Sync>);

#[derive(Default)]
pub(crate) struct Encoder {
    /// By name, since the format wants the samples of each together.
    families: BTreeMap<&'static str, String>,
    /// With their cluster, and whether others have reported them.
    traffic: Option<Traffic>,
}

struct Traffic {
    edges: Vec<Edge>,
    cluster: Datacenter,
    reported: bool,
}

pub(crate) struct MetricFamily<'a> {
    name: &'static str,
    text: &'a mut String,
}

pub(crate) trait SampleValue {
    fn to_f64(self) -> f64;
}

impl Metrics {
    /// The traffic that a workload or proxy has counted, or that a cluster has had reported. An edge is
    /// forgotten after an hour without any.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> meshpact::Result<()> {
    /// # let cluster = meshpact::Cluster::builder("east").start().await?;
    /// # let web = cluster.workload("web").await?;
    /// for edge in web.metrics().edges() {
    ///     let (errors, slow) = (edge.figures.errors, edge.figures.latency(0.99));
    ///     println!("{} to {}: {errors} errors, p99 {slow:?}", edge.source, edge.destination);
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

    pub(crate) fn new(collect: impl Fn(&mut Encoder) + Send + Sync + 'static) -> Self {
        Self(Arc::new(collect))
    }

    pub(crate) fn and(self, collect_more: impl Fn(&mut Encoder) + Send + Sync + 'static) -> Self {
        Self::new(move |encoder| {
            self.0(encoder);
            collect_more(encoder);
        })
    }
}

impl Encoder {
    pub(crate) fn view_age(&mut self, age: Option<Duration>) {
        self.gauge(
            "view_age_seconds",
            "How long this process has been out of touch with the servers.",
        )
        .is(age.unwrap_or_default());
    }

    pub(crate) fn shed(&mut self, shed: &ShedCounter) {
        self.counter(
            "connections_shed_total",
            "Connections closed to stay within max_connections.",
        )
        .is(shed.count());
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

    fn family(&mut self, name: &'static str, kind: &str, help: &str) -> MetricFamily<'_> {
        let header = || format!("# HELP meshpact_{name} {help}\n# TYPE meshpact_{name} {kind}\n");
        MetricFamily {
            name,
            text: self.families.entry(name).or_insert_with(header),
        }
    }
}

impl MetricFamily<'_> {
    pub(crate) fn is(&mut self, value: impl SampleValue) {
        self.with(&[], value);
    }

    pub(crate) fn with(&mut self, labels: &[(&str, &str)], value: impl SampleValue) {
        self.write_sample("", labels, value.to_f64());
    }

    /// `counts` has one more than `bounds`, and is not cumulative.
    pub(crate) fn of(&mut self, labels: &[(&str, &str)], bounds: &[f64], counts: &[u64], sum: f64) {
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
                edge.measure(&traffic.cluster, traffic.reported, &mut encoder);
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
