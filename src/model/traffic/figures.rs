//! What is counted about traffic.

use std::{array, time::Duration};

use serde::{Deserialize, Serialize};

use crate::model::is_default;

/// The upper bounds of the latency histogram, in microseconds. One more bucket takes the rest.
pub(crate) const BOUNDS: [u64; 16] = [
    100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000, 2_500_000, 5_000_000, 10_000_000,
];

/// The counts of one [`Edge`](crate::Edge).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct Figures {
    /// Connections, also those that failed or were denied.
    pub connections: u64,
    /// HTTP requests, likewise.
    pub requests: u64,
    /// Those of either that could not be made, got no answer while their caller waited, or got a server error.
    pub errors: u64,
    /// Those of either that the intentions denied.
    pub denials: u64,
    /// From the source to the destination, inside TLS.
    pub bytes_sent: u64,
    /// The other way.
    pub bytes_received: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) latency_micros: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) latency_buckets: [u64; BOUNDS.len() + 1],
}

impl Figures {
    /// The time within which this `share`, from 0 to 1, of the answers began, or of the connections opened if
    /// they carry no HTTP. It is estimated from a histogram that ends at 10 s.
    pub fn latency(&self, quantile: f64) -> Option<Duration> {
        let total: f64 = self.latency_buckets.iter().map(|count| *count as f64).sum();
        let mut rank = quantile.clamp(0.0, 1.0) * total;
        let mut lower = 0.0;
        for (count, upper) in self.latency_buckets.into_iter().zip(BOUNDS) {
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

    pub(crate) fn add(&mut self, other: &Self) {
        *self = self.combine(other, u64::saturating_add);
    }

    pub(crate) fn since(&self, earlier: &Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }

    pub(crate) fn is_empty(&self) -> bool {
        is_default(self)
    }

    /// Two observers' counts of the same traffic. Each can miss some, and latency is the `nearer`'s to the source.
    pub(crate) fn reconciled(nearer: &Self, farther: &Self) -> Self {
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

    fn combine(&self, other: &Self, operation: fn(u64, u64) -> u64) -> Self {
        Self {
            connections: operation(self.connections, other.connections),
            requests: operation(self.requests, other.requests),
            errors: operation(self.errors, other.errors),
            denials: operation(self.denials, other.denials),
            bytes_sent: operation(self.bytes_sent, other.bytes_sent),
            bytes_received: operation(self.bytes_received, other.bytes_received),
            latency_micros: operation(self.latency_micros, other.latency_micros),
            latency_buckets: array::from_fn(|bucket| {
                operation(self.latency_buckets[bucket], other.latency_buckets[bucket])
            }),
        }
    }
}
