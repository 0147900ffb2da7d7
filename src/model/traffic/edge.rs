//! [`Edge`]: the traffic from one service to another, and its encoding as JSON.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::figures::Figures;
use crate::model::{
    is_default,
    key::{Scope, ServiceKey},
    name::{Namespace, Partition, PeerName, ServiceName},
};

/// The placeholder for a service that cannot be identified. The parentheses make this name and
/// `OTHER` invalid for a mesh service, so they cannot collide with a real name.
static UNKNOWN: LazyLock<ServiceName> = LazyLock::new(|| ServiceName::placeholder("(unknown)"));
/// The placeholder under which further services are counted together, once there are
/// `Limits::max_edges` edges.
static OTHER: LazyLock<ServiceName> = LazyLock::new(|| ServiceName::placeholder("(other)"));

/// The traffic from one service to another, as counted by one observer.
/// [`Metrics::edges`](crate::Metrics::edges) returns these values.
///
/// A gateway that relays TLS without terminating it cannot identify the caller, and names the
/// source `(unknown)`. Once there are [`max_edges`](crate::Limits::max_edges) edges, further
/// services are aggregated under the name `(other)`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Edge {
    /// Where the traffic was counted. Several observers can count the same connection or request,
    /// so add up only edges that have the same observer.
    pub observer: Observer,
    /// The calling service.
    #[serde(with = "ServiceKeyJson")]
    pub source: ServiceKey,
    /// The service that received the traffic, after routing and failover.
    #[serde(with = "ServiceKeyJson")]
    pub destination: ServiceKey,
    /// The traffic counters.
    #[serde(flatten)]
    pub figures: Figures,
}

/// The point on the path at which traffic is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Observer {
    /// The workload or sidecar that sends the connection or request.
    Source,
    /// A gateway between the source and the destination.
    Gateway,
    /// The workload or sidecar that receives the connection or request.
    Destination,
}

/// The key of an [`Edge`]: its observer, source and destination, without the counters.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Series {
    pub(crate) observer: Observer,
    pub(crate) source: ServiceKey,
    pub(crate) destination: ServiceKey,
}

/// The JSON representation of an edge's source or destination.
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

/// Returns the key of the `(unknown)` placeholder in `scope`.
pub(crate) fn unknown_placeholder(scope: &Scope) -> ServiceKey {
    scope.service(Namespace::default(), UNKNOWN.clone())
}

/// Returns the key of the `(other)` placeholder in `scope`.
pub(crate) fn other_placeholder(scope: &Scope) -> ServiceKey {
    scope.service(Namespace::default(), OTHER.clone())
}

/// Returns whether `service` is `(unknown)` or `(other)`.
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
    /// Builds the edge that has this key and the counters `figures`.
    pub(crate) fn to_edge(&self, figures: Figures) -> Edge {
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

    /// Returns the service that counts this traffic. For a gateway, returns the `(unknown)`
    /// placeholder in the source's partition.
    pub(crate) fn reporter(&self) -> ServiceKey {
        match self.observer {
            Observer::Source => self.source.clone(),
            Observer::Destination => self.destination.clone(),
            Observer::Gateway => {
                unknown_placeholder(&Scope::new(self.source.partition.clone(), None))
            }
        }
    }
}

impl Edge {
    /// Splits the edge into its key and its counters.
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
}
