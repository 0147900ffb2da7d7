//! [`Encoder`], to which a component writes its samples during a scrape.

use std::{collections::BTreeMap, time::Duration};

use smol_str::SmolStr;

use super::{
    family::{Family, Kind, Sample, Value},
    traffic::Traffic,
};
use crate::{
    model::{
        Datacenter,
        traffic::{edge::Edge, histogram::Histogram},
    },
    runtime::capacity::ShedCounter,
};

/// The prefix of every metric's name.
const PREFIX: &str = "meshpact_";

/// Accumulates the samples of one component in one scrape.
#[derive(Default)]
pub(crate) struct Encoder {
    /// The metrics, by their names without the prefix.
    pub(super) families: BTreeMap<&'static str, Family>,
    /// The traffic counts. They are kept as edges, so that `Metrics::edges` can return them.
    pub(super) traffic: Option<Traffic>,
    /// The labels to add to every sample.
    pub(super) extra_labels: BTreeMap<SmolStr, SmolStr>,
    /// See [`identify_counters`](Self::identify_counters).
    pub(super) counters_id: Option<usize>,
}

/// Writes the samples of one metric, whose values have the type `T`.
pub(crate) struct FamilyWriter<'a, T> {
    samples: &'a mut Vec<Sample>,
    to_value: fn(T) -> Value,
}

/// A type that can be the value of a sample in a metric of `T`s.
pub(crate) trait SampleValue<T> {
    fn convert(self) -> T;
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

    /// Writes the `build_info` gauge, whose label gives the library's version.
    pub(crate) fn build_info(&mut self) {
        self.gauge(
            "build_info",
            "Always 1. The label gives meshpact's version.",
        )
        .labeled_sample(&[("version", env!("CARGO_PKG_VERSION"))], true);
    }

    /// Writes the `connections_shed_total` counter.
    pub(crate) fn connections_shed(&mut self, shed: &ShedCounter) {
        self.counter(
            "connections_shed_total",
            "Connections closed to stay within max_connections.",
        )
        .sample(shed.count());
    }

    /// Returns the writer of a gauge. A merged gauge shows the highest of its values. To show the
    /// lowest instead, add the gauge to `LOWER_IS_WORSE` in `merge.rs`.
    pub(crate) fn gauge(
        &mut self,
        name: &'static str,
        help: &'static str,
    ) -> FamilyWriter<'_, f64> {
        self.family(name, help, Kind::Gauge, Value::Gauge)
    }

    pub(crate) fn counter(
        &mut self,
        name: &'static str,
        help: &'static str,
    ) -> FamilyWriter<'_, u64> {
        self.family(name, help, Kind::Counter, Value::Counter)
    }

    pub(super) fn histogram(
        &mut self,
        name: &'static str,
        help: &'static str,
    ) -> FamilyWriter<'_, Histogram> {
        self.family(name, help, Kind::Histogram, Value::Histogram)
    }

    /// Sets the traffic counts of this scrape. `reported` says whether proxies reported the counts
    /// to this process, rather than this process counting the traffic itself.
    pub(crate) fn traffic(&mut self, cluster: &Datacenter, edges: Vec<Edge>, reported: bool) {
        self.traffic = Some(Traffic {
            edges,
            cluster: cluster.clone(),
            reported,
        });
    }

    /// Says whose counters this scrape reads, so that a workload is counted once even if two
    /// `Metrics` values that both include it are merged. `id` must be unique in the process.
    pub(crate) fn identify_counters(&mut self, id: usize) {
        self.counters_id = Some(id);
    }

    fn family<T>(
        &mut self,
        name: &'static str,
        help: &'static str,
        kind: Kind,
        to_value: fn(T) -> Value,
    ) -> FamilyWriter<'_, T> {
        let family = self.families.entry(name).or_insert_with(|| Family {
            name: format!("{PREFIX}{name}"),
            help,
            kind,
            samples: Vec::new(),
        });
        FamilyWriter {
            samples: &mut family.samples,
            to_value,
        }
    }
}

impl<T> FamilyWriter<'_, T> {
    /// Writes a sample without labels.
    pub(crate) fn sample(&mut self, value: impl SampleValue<T>) {
        self.labeled_sample(&[], value);
    }

    /// Writes a sample with `labels`. All the samples of a metric list their labels in one order.
    pub(crate) fn labeled_sample(&mut self, labels: &[(&str, &str)], value: impl SampleValue<T>) {
        let labels = labels
            .iter()
            .map(|&(name, value)| (name.into(), value.into()));
        self.samples.push(Sample {
            labels: labels.collect(),
            value: (self.to_value)(value.convert()),
        });
    }
}

impl<T> SampleValue<T> for T {
    fn convert(self) -> T {
        self
    }
}

impl SampleValue<f64> for bool {
    fn convert(self) -> f64 {
        f64::from(self)
    }
}

impl SampleValue<f64> for u64 {
    fn convert(self) -> f64 {
        self as f64
    }
}

impl SampleValue<f64> for usize {
    fn convert(self) -> f64 {
        self as f64
    }
}

impl SampleValue<f64> for Duration {
    fn convert(self) -> f64 {
        self.as_secs_f64()
    }
}
