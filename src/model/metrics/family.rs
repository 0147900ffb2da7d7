//! The values of one scrape, in the data model of Prometheus.

use smol_str::SmolStr;

use crate::model::traffic::histogram::Histogram;

/// One metric, with a sample for each combination of labels.
/// [`Metrics::families`](crate::Metrics::families) returns these values.
///
/// The `Display` implementation writes the metric in the Prometheus text format.
#[derive(Clone, Debug)]
pub struct Family {
    pub(super) name: String,
    pub(super) help: &'static str,
    pub(super) kind: Kind,
    pub(super) samples: Vec<Sample>,
}

/// The type of a metric. Every sample of a [`Family`] has the matching variant of [`Value`], such
/// as `Value::Counter` for `Kind::Counter`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A running total.
    Counter,
    /// A value that can go up and down.
    Gauge,
    /// A distribution.
    Histogram,
}

/// The current value of one series.
#[derive(Clone, Debug)]
pub struct Sample {
    pub(super) labels: Vec<(SmolStr, SmolStr)>,
    pub(super) value: Value,
}

/// The value of a [`Sample`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Value {
    /// The total since the series appeared, not the increase since the last scrape.
    Counter(u64),
    /// The current value. A boolean is reported as 1 or 0, and a time is in seconds.
    Gauge(f64),
    /// All the observations since the series appeared.
    Histogram(Histogram),
}

impl Family {
    /// Returns the full name, such as `meshpact_requests_total`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns a sentence that describes the metric.
    pub fn help(&self) -> &str {
        self.help
    }

    /// Returns the type of the metric.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Returns the samples. No two have the same labels.
    pub fn samples(&self) -> &[Sample] {
        &self.samples
    }
}

impl Sample {
    /// Returns the name and the value of each label.
    pub fn labels(&self) -> impl Iterator<Item = (&str, &str)> {
        self.labels
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// Returns the value of the label `name`, if the sample has that label.
    pub fn label(&self, name: &str) -> Option<&str> {
        self.labels()
            .find_map(|(key, value)| (key == name).then_some(value))
    }

    /// Returns the value.
    pub fn value(&self) -> &Value {
        &self.value
    }
}
