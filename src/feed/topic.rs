//! What a client can subscribe to.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{
    mesh::monitored::ACCESS_CONTROL_KINDS,
    model::{
        ConfigKey, ConfigKind, Namespace, Partition, PeerName, Scope, ServiceKey, ServiceName,
        name::Pattern,
    },
    runtime::error::Quoted,
};

/// A set of items that changes over time. Each variant says what its items are.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Topic {
    /// The instances that are registered under a service's name.
    Instances(#[serde(with = "ServiceKeyJson")] ServiceKey),
    /// The instances that accept mTLS for a service.
    MeshInstances(#[serde(with = "ServiceKeyJson")] ServiceKey),
    /// A `ServiceListing` for each service, other than proxies and gateways.
    Services(#[serde(with = "ScopeJson")] Scope),
    /// Every node and instance of a partition, and every instance that it imports.
    Catalog(Partition),
    /// The service with this ID on the node that serves the feed, if there is one.
    NodeService(Partition, Namespace, String),
    /// The config entries of one kind.
    Entries(ConfigKind, Partition),
    /// One config entry, if it exists.
    Entry(#[serde(with = "ConfigKeyJson")] ConfigKey),
    /// A `ServiceListing` for each other service whose discovery chain leads a peer to this one.
    RoutedFrom(#[serde(with = "ServiceKeyJson")] ServiceKey),
    /// The partitions that have config entries, and the item [`LISTABLE`] if they can be listed.
    Partitions,
    /// Some of the intentions of a destination, and the default action as the item [`DEFAULT_ACTION`].
    /// The wildcards are topics of their own so that all destinations can share them.
    Intentions(#[serde(with = "ServiceKeyJson")] ServiceKey, IntentionReach),
    /// The cluster's trust bundle.
    Roots,
    /// The trust bundle of each peer.
    Bundles(Partition),
    /// Each peering without its lists of services, and each name on those lists.
    Peerings(Partition),
    /// The list of routes for relaying peering streams, as one item.
    StreamRoutes(Partition),
    /// The permissions of the subscriber's token.
    Permissions,
    /// The permissions that the cluster gives to DNS queries at an agent that has no token for them.
    DnsPermissions,
}

/// How an intention names its destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum IntentionReach {
    Service,
    Namespace,
    Partition,
}

/// The key of the item that holds a topic's whole value.
pub(crate) const WHOLE: &str = "";
pub(crate) const LISTABLE: &str = "\t";
pub(crate) const DEFAULT_ACTION: &str = "\t";

impl Topic {
    /// Returns the partition that the topic is about, or `None` if it is about the whole cluster.
    pub(crate) fn partition(&self) -> Option<&Partition> {
        match self {
            Self::Instances(service)
            | Self::MeshInstances(service)
            | Self::RoutedFrom(service)
            | Self::Intentions(service, _) => Some(&service.partition),
            Self::Services(scope) => Some(&scope.partition),
            Self::Entry(key) => Some(key.partition()),
            Self::Catalog(partition)
            | Self::NodeService(partition, ..)
            | Self::Entries(_, partition)
            | Self::Bundles(partition)
            | Self::Peerings(partition)
            | Self::StreamRoutes(partition) => Some(partition),
            Self::Partitions | Self::Roots | Self::Permissions | Self::DnsPermissions => None,
        }
    }

    /// Returns whether access decisions depend on the topic.
    pub(crate) fn controls_access(&self) -> bool {
        let kind = match self {
            Self::Entries(kind, _) => *kind,
            Self::Entry(key) => key.kind(),
            Self::Intentions(..) | Self::Roots | Self::Bundles(_) => return true,
            _ => return false,
        };
        kind == ConfigKind::ServiceIntentions || ACCESS_CONTROL_KINDS.contains(&kind)
    }

    /// Returns whether the topic can be read without a valid token.
    pub(crate) fn is_public(&self) -> bool {
        matches!(self, Self::Roots)
    }
}

impl fmt::Display for Topic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Instances(service) | Self::MeshInstances(service) => {
                write!(f, "the instances of {service}")
            }
            Self::Services(_) => f.write_str("the list of services"),
            Self::Catalog(partition) => write!(f, "the catalog of the partition {partition}"),
            Self::NodeService(.., id) => write!(f, "the registration {}", Quoted(id)),
            Self::Entries(kind, _) => write!(f, "the {kind} entries"),
            Self::Entry(key) => write!(f, "the entry {key}"),
            Self::RoutedFrom(service) => write!(f, "the routes to {service}"),
            Self::Partitions => f.write_str("the list of partitions"),
            Self::Intentions(service, _) => write!(f, "the intentions of {service}"),
            Self::Roots => f.write_str("the root certificates"),
            Self::Bundles(_) => f.write_str("the peers' trust bundles"),
            Self::Peerings(_) => f.write_str("the peerings"),
            Self::StreamRoutes(_) => f.write_str("the routes of peering streams"),
            Self::Permissions | Self::DnsPermissions => f.write_str("a token's permissions"),
        }
    }
}

impl IntentionReach {
    /// The narrowest comes first.
    pub(crate) const ALL: [Self; 3] = [Self::Service, Self::Namespace, Self::Partition];
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ServiceKey", rename_all = "PascalCase")]
struct ServiceKeyJson {
    partition: Partition,
    peer: Option<PeerName>,
    namespace: Namespace,
    name: ServiceName,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Scope", rename_all = "PascalCase")]
struct ScopeJson {
    partition: Partition,
    peer: Option<PeerName>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ConfigKey", rename_all = "PascalCase")]
struct ConfigKeyJson {
    kind: ConfigKind,
    partition: Partition,
    namespace: Pattern<Namespace>,
    name: Pattern<ServiceName>,
}
