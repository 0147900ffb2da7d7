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
    traffic: Option<(Vec<Edge>, Datacenter, bool)>,
}

pub(crate) struct MetricFamily<'a> {
    name: &'static str,
    text: &'a mut String,
}

pub(crate) trait SampleValue {
    fn value(self) -> f64;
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
        self.read()
            .traffic
            .map(|(edges, ..)| edges)
            .unwrap_or_default()
    }

    fn read(&self) -> Encoder {
        let mut out = Encoder::default();
        self.0(&mut out);
        out
    }

    pub(crate) fn new(measure: impl Fn(&mut Encoder) + Send + Sync + 'static) -> Self {
        Self(Arc::new(measure))
    }

    pub(crate) fn and(self, more: impl Fn(&mut Encoder) + Send + Sync + 'static) -> Self {
        Self::new(move |out| {
            self.0(out);
            more(out);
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
        self.traffic = Some((edges, cluster.clone(), reported));
    }

    fn family(&mut self, name: &'static str, kind: &str, help: &str) -> MetricFamily<'_> {
        let head = || format!("# HELP meshpact_{name} {help}\n# TYPE meshpact_{name} {kind}\n");
        MetricFamily {
            name,
            text: self.families.entry(name).or_insert_with(head),
        }
    }
}

impl MetricFamily<'_> {
    pub(crate) fn is(&mut self, figure: impl SampleValue) {
        self.with(&[], figure);
    }

    pub(crate) fn with(&mut self, labels: &[(&str, &str)], figure: impl SampleValue) {
        self.sample("", labels, figure.value());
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
            total += count.value();
            self.sample("_bucket", &[labels, &[("le", &bound)]].concat(), total);
        }
        self.sample("_sum", labels, sum);
        self.sample("_count", labels, total);
    }

    fn sample(&mut self, suffix: &str, labels: &[(&str, &str)], figure: f64) {
        _ = write!(self.text, "meshpact_{}{suffix}", self.name);
        for (place, (name, value)) in labels.iter().enumerate() {
            let value = value
                .replace('\\', r"\\")
                .replace('"', r#"\""#)
                .replace('\n', r"\n");
            _ = write!(
                self.text,
                "{}{name}=\"{value}\"",
                if place == 0 { '{' } else { ',' }
            );
        }
        _ = writeln!(
            self.text,
            "{} {figure}",
            if labels.is_empty() { "" } else { "}" }
        );
    }
}

macro_rules! figures {
    ($($kind:ty: $value:expr;)+) => {$(
        impl SampleValue for $kind {
            fn value(self) -> f64 {
                let value: fn(Self) -> f64 = $value;
                value(self)
            }
        }
    )+};
}

figures! {
    bool: f64::from;
    u64: |count| count as f64;
    usize: |count| count as f64;
    Duration: |time| time.as_secs_f64();
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = self.read();
        if let Some((edges, cluster, reported)) = out.traffic.take() {
            edges
                .iter()
                .for_each(|edge| edge.measure(&cluster, reported, &mut out));
        }
        out.families
            .values()
            .try_for_each(|family| f.write_str(family))
    }
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Metrics").finish_non_exhaustive()
    }
}
