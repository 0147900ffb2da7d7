//! The traffic between two services, as a value, as JSON and as metrics.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::figures::{BOUNDS, Figures};
use crate::model::{
    is_default,
    key::{Scope, ServiceKey},
    metrics::Encoder,
    name::{Datacenter, Namespace, Partition, PeerName, ServiceName},
};

/// No service in a mesh can have these names.
static UNKNOWN: LazyLock<ServiceName> = LazyLock::new(|| ServiceName::placeholder("(unknown)"));
static OTHER: LazyLock<ServiceName> = LazyLock::new(|| ServiceName::placeholder("(other)"));

/// The calls from one service to another, as one observer has counted them. From
/// [`Metrics::edges`](crate::Metrics::edges).
///
/// A caller whose TLS a gateway only passes on is named `(unknown)`. Beyond
/// [`max_edges`](crate::Limits::max_edges), services are counted together as `(other)`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Edge {
    /// Who has counted. Several can count one call, so add up those of one kind only.
    pub observer: Observer,
    /// The caller.
    #[serde(with = "ServiceKeyJson")]
    pub source: ServiceKey,
    /// The service that took the calls, after routing and failover.
    #[serde(with = "ServiceKeyJson")]
    pub destination: ServiceKey,
    /// The counts.
    #[serde(flatten)]
    pub figures: Figures,
}

/// Where on its way a call is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Observer {
    /// The workload or sidecar that makes it.
    Source,
    /// A gateway in between.
    Gateway,
    /// The workload or sidecar that takes it.
    Destination,
}

/// An [`Edge`] without its figures.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Series {
    pub(crate) observer: Observer,
    pub(crate) source: ServiceKey,
    pub(crate) destination: ServiceKey,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ServiceKey", rename_all = "PascalCase")]
struct ServiceKeyJson {
    #[serde(default, skip_serializing_if = "is_default")]
    partition: Partition,
    #[serde(default, skip_serializing_if = "is_default")]
    peer: Option<PeerName>,
    #[serde(default, skip_serializing_if = "is_default")]
    namespace: Namespace,
    name: ServiceName,
}

pub(crate) fn unknown_in(scope: &Scope) -> ServiceKey {
    scope.service(Namespace::default(), UNKNOWN.clone())
}

pub(crate) fn others_in(scope: &Scope) -> ServiceKey {
    scope.service(Namespace::default(), OTHER.clone())
}

pub(crate) fn is_placeholder(service: &ServiceKey) -> bool {
    [&*UNKNOWN, &*OTHER].contains(&&service.name)
}

impl Observer {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Source => "source",
            Self::Gateway => "gateway",
            Self::Destination => "destination",
        }
    }
}

impl Series {
    pub(crate) fn with(&self, figures: Figures) -> Edge {
        let Self {
            observer,
            source,
            destination,
        } = self.clone();
        Edge {
            observer,
            source,
            destination,
            figures,
        }
    }

    /// The service that counts it, or for a gateway a stand-in.
    pub(crate) fn reporter(&self) -> ServiceKey {
        match self.observer {
            Observer::Source => self.source.clone(),
            Observer::Destination => self.destination.clone(),
            Observer::Gateway => unknown_in(&Scope::new(self.source.partition.clone(), None)),
        }
    }
}

impl Edge {
    pub(crate) fn split(self) -> (Series, Figures) {
        let Self {
            observer,
            source,
            destination,
            figures,
        } = self;
        (
            Series {
                observer,
                source,
                destination,
            },
            figures,
        )
    }

    /// What others have `reported` goes by other names, so that scraping both does not count it twice.
    pub(crate) fn measure(&self, cluster: &Datacenter, reported: bool, encoder: &mut Encoder) {
        let Self {
            source,
            destination,
            figures,
            ..
        } = self;
        let labels = [
            ("cluster", cluster.as_str()),
            ("observer", self.observer.as_str()),
            ("source", source.name.as_str()),
            ("source_namespace", source.namespace.as_str()),
            ("source_partition", source.partition.as_str()),
            (
                "source_peer",
                source.peer.as_ref().map_or("", PeerName::as_str),
            ),
            ("destination", destination.name.as_str()),
            ("destination_namespace", destination.namespace.as_str()),
            ("destination_partition", destination.partition.as_str()),
            (
                "destination_peer",
                destination.peer.as_ref().map_or("", PeerName::as_str),
            ),
        ];
        let counters = [
            (
                "reported_connections_total",
                "Connections from one service to another.",
                figures.connections,
            ),
            (
                "reported_requests_total",
                "HTTP requests from one service to another.",
                figures.requests,
            ),
            (
                "reported_errors_total",
                "Connections and requests that failed.",
                figures.errors,
            ),
            (
                "reported_denials_total",
                "Connections and requests that were denied.",
                figures.denials,
            ),
            (
                "reported_sent_bytes_total",
                "Bytes from the source to the destination.",
                figures.bytes_sent,
            ),
            (
                "reported_received_bytes_total",
                "Bytes from the destination to the source.",
                figures.bytes_received,
            ),
        ];
        for (name, help, count) in counters {
            let name = if reported {
                name
            } else {
                name.trim_start_matches("reported_")
            };
            encoder.counter(name, help).with(&labels, count);
        }
        if !reported && !is_default(&figures.latency_buckets) {
            let bounds = BOUNDS.map(|micros| micros as f64 / 1e6);
            encoder
                .histogram(
                    "latency_seconds",
                    "The time until an answer begins, or a connection is open.",
                )
                .of(
                    &labels,
                    &bounds,
                    &figures.latency_buckets,
                    figures.latency_micros as f64 / 1e6,
                );
        }
    }
}
