//! The counters and the latency histogram of the traffic between two services.

use std::{array, time::Duration};

use serde::{Deserialize, Serialize};

use super::{histogram::Histogram, status_class::StatusClass};
use crate::model::is_default;

/// The upper bounds of the latency histogram's buckets, in microseconds. One additional bucket
/// counts the latencies above the last bound.
pub(crate) const LATENCY_BOUNDS_MICROS: [u64; 16] = [
    100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000, 2_500_000, 5_000_000, 10_000_000,
];

/// The traffic counters of one [`Edge`](crate::Edge).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct Figures {
    /// The number of connections, including those that failed or were denied.
    pub connections: u64,
    /// The number of HTTP requests, including those that failed or were denied.
    pub requests: u64,
    /// The number of connections and requests that failed: the destination could not be reached, no
    /// response arrived while the caller was waiting, or the response was a server error.
    pub errors: u64,
    /// The number of connections and requests that intentions denied.
    pub denials: u64,
    /// The number of bytes from the source to the destination, excluding TLS overhead.
    pub bytes_sent: u64,
    /// The number of bytes from the destination to the source, excluding TLS overhead.
    pub bytes_received: u64,
    /// The number of HTTP responses in each of `StatusClass::ALL`. A workload that reports its
    /// traffic may omit this field, so the sum can be less than the true number of responses.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) responses: [u64; StatusClass::ALL.len()],
    /// The sum of all the latencies in the histogram, in microseconds.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) latency_micros: u64,
    /// The number of latencies in each bucket of `LATENCY_BOUNDS_MICROS`. The counts are not
    /// cumulative.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) latency_buckets: [u64; LATENCY_BOUNDS_MICROS.len() + 1],
}

impl Figures {
    /// Estimates the latency at `quantile`, from 0 to 1. For example, 0.99 gives the 99th
    /// percentile. Returns `None` if no latency has been recorded.
    ///
    /// For HTTP, latency is the time until the response starts. For other traffic, it is the time
    /// until the connection is open. The estimate comes from a histogram, and is at most 10 s.
    pub fn latency(&self, quantile: f64) -> Option<Duration> {
        let total: f64 = self.latency_buckets.iter().map(|count| *count as f64).sum();
        let mut rank = quantile.clamp(0.0, 1.0) * total;
        let mut lower = 0.0;
        for (count, upper) in self.latency_buckets.into_iter().zip(LATENCY_BOUNDS_MICROS) {
            let count = count as f64;
            let upper = upper as f64;
            if count > 0.0 && rank <= count {
                return Some(Duration::from_micros(
                    (lower + (upper - lower) * rank / count) as u64,
                ));
            }
            rank -= count;
            lower = upper;
        }
        (total > 0.0).then(|| Duration::from_micros(lower as u64))
    }

    /// Returns the histogram from which [`latency`](Self::latency) is estimated, in seconds.
    pub fn latency_histogram(&self) -> Histogram {
        let to_seconds = |micros| micros as f64 / 1e6;
        Histogram::new(
            LATENCY_BOUNDS_MICROS.map(to_seconds),
            self.latency_buckets,
            to_seconds(self.latency_micros),
        )
    }

    /// Returns the number of HTTP responses whose status is in `class`. A request that failed or
    /// was cancelled before its response began is in no class.
    pub fn responses(&self, class: StatusClass) -> u64 {
        self.responses[class.index()]
    }

    /// Adds the counters of `other` to these counters.
    pub(crate) fn add(&mut self, other: &Self) {
        *self = self.combine(other, u64::saturating_add);
    }

    /// Returns how much each counter has increased since the snapshot `earlier`.
    pub(crate) fn since(&self, earlier: &Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }

    pub(crate) fn is_empty(&self) -> bool {
        is_default(self)
    }

    /// Merges two observers' counts of the same traffic. `nearer` is from the observer that is
    /// closer to the source.
    ///
    /// Either observer can miss some traffic, so each counter is the larger of the two values. The
    /// latency comes from `nearer`, or from `farther` if `nearer` has recorded none.
    pub(crate) fn merge_observations(nearer: &Self, farther: &Self) -> Self {
        let latency_source = if is_default(&nearer.latency_buckets) {
            farther
        } else {
            nearer
        };
        Self {
            latency_micros: latency_source.latency_micros,
            latency_buckets: latency_source.latency_buckets,
            ..nearer.combine(farther, u64::max)
        }
    }

    /// Raises each counter to its value in `other`, which counts some or all of the same traffic.
    pub(crate) fn raise_to(&mut self, other: &Self) {
        *self = self.combine(other, u64::max);
    }

    /// Applies `operation` to each pair of corresponding counters.
    fn combine(&self, other: &Self, operation: fn(u64, u64) -> u64) -> Self {
        Self {
            connections: operation(self.connections, other.connections),
            requests: operation(self.requests, other.requests),
            errors: operation(self.errors, other.errors),
            denials: operation(self.denials, other.denials),
            bytes_sent: operation(self.bytes_sent, other.bytes_sent),
            bytes_received: operation(self.bytes_received, other.bytes_received),
            responses: array::from_fn(|class| {
                operation(self.responses[class], other.responses[class])
            }),
            latency_micros: operation(self.latency_micros, other.latency_micros),
            latency_buckets: array::from_fn(|bucket| {
                operation(self.latency_buckets[bucket], other.latency_buckets[bucket])
            }),
        }
    }
}
