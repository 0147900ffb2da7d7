//! [`Histogram`]: a snapshot of a distribution.

/// The distribution of a set of observations, such as latencies.
#[derive(Clone, Debug, PartialEq)]
pub struct Histogram {
    buckets: Vec<Bucket>,
    sum: f64,
}

/// One bucket of a [`Histogram`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Bucket {
    /// The largest value that falls in this bucket. It is infinite for the last bucket.
    pub upper_bound: f64,
    /// The number of observations in this bucket alone, as OpenTelemetry counts them.
    pub count: u64,
    /// The number of observations in this bucket and all lower ones, as Prometheus counts them.
    pub cumulative_count: u64,
}

impl Histogram {
    /// Returns the buckets in ascending order. A later release may have other bounds.
    pub fn buckets(&self) -> &[Bucket] {
        &self.buckets
    }

    /// Returns the number of observations.
    pub fn count(&self) -> u64 {
        self.buckets.last().map_or(0, |last| last.cumulative_count)
    }

    /// Returns the sum of the observed values.
    pub fn sum(&self) -> f64 {
        self.sum
    }

    /// Creates a histogram. `counts` has the count of the bucket that ends at each of `bounds`,
    /// followed by the count of the values above the last bound.
    pub(super) fn new(
        bounds: impl IntoIterator<Item = f64>,
        counts: impl IntoIterator<Item = u64>,
        sum: f64,
    ) -> Self {
        let mut cumulative_count = 0_u64;
        let bounds = bounds.into_iter().chain([f64::INFINITY]);
        let buckets = bounds.zip(counts).map(|(upper_bound, count)| {
            cumulative_count = cumulative_count.saturating_add(count);
            Bucket {
                upper_bound,
                count,
                cumulative_count,
            }
        });
        Self {
            buckets: buckets.collect(),
            sum,
        }
    }

    /// Adds the observations of `other`, which must have the same bounds.
    pub(crate) fn add(&mut self, other: &Self) {
        for (bucket, other) in self.buckets.iter_mut().zip(&other.buckets) {
            bucket.count = bucket.count.saturating_add(other.count);
            bucket.cumulative_count = bucket
                .cumulative_count
                .saturating_add(other.cumulative_count);
        }
        self.sum += other.sum;
    }
}
