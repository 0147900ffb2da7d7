//! Combines the scrapes of several components, so that each metric and each series appears once.

use std::collections::{BTreeMap, BTreeSet};

use smol_str::SmolStr;

use super::{
    Encoder,
    family::{Family, Kind, Sample, Value},
};
use crate::model::{
    Datacenter,
    traffic::{edge::Edge, figures::Figures},
};

/// The gauges whose merged value is the lowest of the components' values, because a low value is
/// what an operator alerts on. Every other gauge shows the highest value.
const LOWER_IS_WORSE: [&str; 9] = [
    "certificate_expiry_timestamp_seconds",
    "node_mirrored",
    "peering_active",
    "ready",
    "servers_reachable",
    "store_format",
    "store_index",
    "store_reachable",
    "store_writable",
];

/// The owner of the counters in a scrape. Two scrapes can have the same owner, as the scrapes of a
/// sidecar and of its workload do.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    /// A workload or gateway, by the ID that it gave to `Encoder::identify_counters`.
    Workload(usize),
    /// A cluster, all of whose servers receive the same reports.
    Cluster(Datacenter),
}

/// The figures of one edge in one cluster.
#[derive(Default)]
struct EdgeFigures {
    /// The traffic that the workloads and gateways in this process counted themselves.
    counted: Figures,
    /// The traffic that proxies reported to the cluster.
    reported: Figures,
}

/// Returns the metrics of all the `scrapes`.
pub(super) fn families(scrapes: Vec<Encoder>) -> Vec<Family> {
    let clusters = scrapes
        .iter()
        .filter_map(|scrape| Some(&scrape.traffic.as_ref()?.cluster));
    let has_several_clusters = clusters.collect::<BTreeSet<_>>().len() > 1;

    let mut counted = BTreeSet::new();
    let mut merged = BTreeMap::<&str, Family>::new();
    for mut scrape in scrapes {
        let owner = owner(&scrape);
        if let Some(traffic) = scrape.traffic.take() {
            traffic.encode(&mut scrape);
            if has_several_clusters {
                let cluster = traffic.cluster.as_str().into();
                scrape
                    .extra_labels
                    .entry("cluster".into())
                    .or_insert(cluster);
            }
        }
        for (name, mut family) in scrape.families {
            // Skip counters and histograms that an earlier scrape of the same owner has supplied,
            // because `combine` would add them up twice.
            if family.kind != Kind::Gauge
                && let Some(owner) = &owner
                && !counted.insert((name, owner.clone(), scrape.extra_labels.clone()))
            {
                continue;
            }
            for sample in &mut family.samples {
                add_labels(sample, &scrape.extra_labels);
            }
            match merged.get_mut(name) {
                Some(existing) => existing.samples.append(&mut family.samples),
                None => _ = merged.insert(name, family),
            }
        }
    }

    for (name, family) in &mut merged {
        family.samples.sort_by(|a, b| a.labels.cmp(&b.labels));
        family.samples.dedup_by(|sample, kept| {
            let is_same_series = sample.labels == kept.labels;
            if is_same_series {
                combine(name, &mut kept.value, &sample.value);
            }
            is_same_series
        });
    }
    merged.into_values().collect()
}

/// Returns the edges of all the `scrapes`, sorted by source, destination and observer.
pub(super) fn edges(scrapes: Vec<Encoder>) -> Vec<Edge> {
    let mut counted = BTreeSet::new();
    let mut merged = BTreeMap::<_, EdgeFigures>::new();
    for scrape in scrapes {
        let is_new = owner(&scrape).is_none_or(|owner| counted.insert(owner));
        let Some(traffic) = scrape.traffic.filter(|_| is_new) else {
            continue;
        };
        for edge in traffic.edges {
            let key = (
                edge.source,
                edge.destination,
                edge.observer,
                traffic.cluster.clone(),
            );
            let figures = merged.entry(key).or_default();
            if traffic.reported {
                figures.reported.add(&edge.figures);
            } else {
                figures.counted.add(&edge.figures);
            }
        }
    }
    merged
        .into_iter()
        .map(|((source, destination, observer, _), mut figures)| {
            // The reported figures include the traffic that this process counted, but lag behind.
            // So take the higher of each pair of counters, and not their sum.
            figures.counted.raise_to(&figures.reported);
            Edge {
                observer,
                source,
                destination,
                figures: figures.counted,
            }
        })
        .collect()
}

fn owner(scrape: &Encoder) -> Option<Owner> {
    match &scrape.traffic {
        Some(traffic) if traffic.reported => Some(Owner::Cluster(traffic.cluster.clone())),
        _ => scrape.counters_id.map(Owner::Workload),
    }
}

fn add_labels(sample: &mut Sample, labels: &BTreeMap<SmolStr, SmolStr>) {
    for (name, value) in labels {
        if sample.label(name).is_none() {
            sample.labels.push((name.clone(), value.clone()));
        }
    }
}

/// Merges `other` into `value`. Both belong to the same series of the metric `name`.
fn combine(name: &str, value: &mut Value, other: &Value) {
    match (value, other) {
        (Value::Counter(count), Value::Counter(other)) => *count = count.saturating_add(*other),
        (Value::Histogram(histogram), Value::Histogram(other)) => histogram.add(other),
        (Value::Gauge(gauge), Value::Gauge(other)) if LOWER_IS_WORSE.contains(&name) => {
            *gauge = gauge.min(*other);
        }
        (Value::Gauge(gauge), Value::Gauge(other)) => *gauge = gauge.max(*other),
        // All the samples of a metric have the same kind.
        _ => {}
    }
}
