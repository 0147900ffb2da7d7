//! Figures in Prometheus' text format. They are read from where they live when someone asks.

use std::{
    collections::BTreeMap,
    fmt::{self, Write},
    sync::Arc,
    time::Duration,
};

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
pub struct Metrics(Arc<dyn Fn(&mut Exposition) + Send + Sync>);

/// Families by name, since the format wants the samples of each together.
#[derive(Default)]
pub(crate) struct Exposition(BTreeMap<&'static str, String>);

pub(crate) struct Family<'a> {
    name: &'static str,
    text: &'a mut String,
}

pub(crate) trait Figure {
    fn value(self) -> f64;
}

impl Metrics {
    pub(crate) fn new(measure: impl Fn(&mut Exposition) + Send + Sync + 'static) -> Self {
        Self(Arc::new(measure))
    }

    pub(crate) fn and(self, more: impl Fn(&mut Exposition) + Send + Sync + 'static) -> Self {
        Self::new(move |out| {
            self.0(out);
            more(out);
        })
    }
}

impl Exposition {
    pub(crate) fn view_age(&mut self, age: Option<Duration>) {
        self.gauge("view_age_seconds", "How long this process has been out of touch with the servers.")
            .is(age.unwrap_or_default());
    }

    pub(crate) fn gauge(&mut self, name: &'static str, help: &str) -> Family<'_> {
        let head = || format!("# HELP meshpact_{name} {help}\n# TYPE meshpact_{name} gauge\n");
        Family { name, text: self.0.entry(name).or_insert_with(head) }
    }
}

impl Family<'_> {
    pub(crate) fn is(&mut self, figure: impl Figure) {
        self.with(&[], figure);
    }

    pub(crate) fn with(&mut self, labels: &[(&str, &str)], figure: impl Figure) {
        _ = write!(self.text, "meshpact_{}", self.name);
        for (place, (name, value)) in labels.iter().enumerate() {
            let value = value.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
            _ = write!(self.text, "{}{name}=\"{value}\"", if place == 0 { '{' } else { ',' });
        }
        _ = writeln!(self.text, "{} {}", if labels.is_empty() { "" } else { "}" }, figure.value());
    }
}

macro_rules! figures {
    ($($kind:ty: $value:expr;)+) => {$(
        impl Figure for $kind {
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
        let mut out = Exposition::default();
        self.0(&mut out);
        out.0.values().try_for_each(|family| f.write_str(family))
    }
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Metrics").finish_non_exhaustive()
    }
}
