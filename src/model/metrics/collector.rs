//! [`Metrics`] as a collector for the registry of the crate `prometheus-client`.

use std::fmt;

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet},
    metrics::MetricType,
};

use super::{
    Metrics,
    family::{Kind, Value},
};

/// Adds the metrics to a `prometheus-client` registry. A registry does not merge the metrics of its
/// collectors, so [merge](Metrics::merge) your handles and register the result once.
///
/// ```
/// # #[tokio::main] async fn main() -> meshpact::Result<()> {
/// # let cluster = meshpact::Cluster::builder("east").start().await?;
/// # let web = cluster.workload("web").await?;
/// let mut registry = prometheus_client::registry::Registry::default();
/// registry.register_collector(Box::new(web.metrics()));
/// # Ok(()) }
/// ```
impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for family in self.families() {
            let name = family.name();
            let (name, metric_type) = match family.kind() {
                // The encoder adds the suffix to a counter's name.
                Kind::Counter => (name.trim_end_matches("_total"), MetricType::Counter),
                Kind::Gauge => (name, MetricType::Gauge),
                Kind::Histogram => (name, MetricType::Histogram),
            };
            let mut encoder = encoder.encode_descriptor(name, family.help(), None, metric_type)?;
            for sample in family.samples() {
                let labels: Vec<_> = sample.labels().collect();
                if labels.is_empty() {
                    encode_value(&mut encoder, sample.value())?;
                } else {
                    encode_value(&mut encoder.encode_family(&labels)?, sample.value())?;
                }
            }
        }
        Ok(())
    }
}

fn encode_value(encoder: &mut MetricEncoder<'_>, value: &Value) -> fmt::Result {
    match value {
        Value::Counter(count) => encoder.encode_counter::<NoLabelSet, _, u64>(count, None),
        Value::Gauge(value) => encoder.encode_gauge(value),
        Value::Histogram(histogram) => {
            let buckets = histogram.buckets().iter();
            let buckets: Vec<_> = buckets
                .map(|bucket| (bucket.upper_bound, bucket.count))
                .collect();
            encoder.encode_histogram::<NoLabelSet>(
                histogram.sum(),
                histogram.count(),
                &buckets,
                None,
            )
        }
    }
}
