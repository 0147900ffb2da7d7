//! The peering protocol's protobuf messages and resource types.
//!
//! `generated.rs` holds the messages. `encode` builds the resources that we send from the model,
//! and `decode` validates the resources that we receive and converts them to the model. `elements`
//! lets `decode` skip the instances that have not changed. `patch` sends a resource as its
//! difference from the previous value.

mod codec;
pub(crate) mod decode;
mod elements;
pub(crate) mod encode;
pub(crate) mod patch;

use std::fmt;

use self::pb::replication_message::Payload as Message;

/// The code that the test `generated_code` generates from `proto/`.
#[allow(
    clippy::all,
    dead_code,
    missing_debug_implementations,
    unnameable_types,
    unreachable_pub
)]
pub(crate) mod pb {
    include!("generated.rs");
}

/// The largest message that Consul accepts as a dialer. Consul accepts larger messages as an
/// acceptor, but we apply the lower limit whichever role the peer has.
pub(crate) const MAX_SEND_BYTES: usize = 8 << 20;
/// The largest message that we accept, which is Consul's limit as an acceptor.
pub(crate) const MAX_RECEIVE_BYTES: usize = 50 << 20;

/// The type URL of the gRPC error detail in which a follower names the leader's address.
pub(crate) const LEADER_ADDRESS_URL: &str =
    "type.googleapis.com/hashicorp.consul.internal.peerstream.LeaderAddress";

/// The types of resource, in the order in which a session subscribes to them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ResourceType {
    /// The instances of one exported service, or of its sidecar proxy.
    Service,
    /// The names of all exported services.
    List,
    /// The sender's trust domain and CA roots.
    Bundle,
    /// The addresses at which the acceptor can be dialed.
    Addresses,
    /// The addresses of the sender's gateways that accept tunnels. Only meshpact has this type.
    Gateways,
}

impl ResourceType {
    pub(super) const ALL: [Self; 5] = [
        Self::Service,
        Self::List,
        Self::Bundle,
        Self::Addresses,
        Self::Gateways,
    ];

    pub(crate) fn url(self) -> &'static str {
        match self {
            Self::Service => {
                "type.googleapis.com/hashicorp.consul.internal.peerstream.ExportedService"
            }
            Self::List => {
                "type.googleapis.com/hashicorp.consul.internal.peerstream.ExportedServiceList"
            }
            Self::Bundle => {
                "type.googleapis.com/hashicorp.consul.internal.peering.PeeringTrustBundle"
            }
            Self::Addresses => {
                "type.googleapis.com/hashicorp.consul.internal.peering.PeeringServerAddresses"
            }
            Self::Gateways => "type.googleapis.com/meshpact.peering.GatewayAddresses",
        }
    }

    pub(crate) fn from_url(url: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.url() == url)
    }
}

/// Identifies one resource on a stream.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ResourceId {
    pub(crate) kind: ResourceType,
    pub(crate) name: String,
}

impl ResourceId {
    pub(crate) fn service(name: String) -> Self {
        Self {
            kind: ResourceType::Service,
            name,
        }
    }

    /// Returns the ID of a resource of type `kind`. `service_name` is used only if `kind` is
    /// `Service`. Each other type has a single resource with a fixed name.
    pub(crate) fn new(kind: ResourceType, service_name: &str) -> Self {
        let name = match kind {
            ResourceType::Service => service_name,
            ResourceType::List => "exported-service-list",
            ResourceType::Bundle => "roots",
            ResourceType::Addresses => "server-addrs",
            ResourceType::Gateways => "gateway-addrs",
        };
        Self {
            kind,
            name: name.into(),
        }
    }
}

impl From<ResourceType> for ResourceId {
    fn from(kind: ResourceType) -> Self {
        Self::new(kind, "")
    }
}

impl From<Message> for pb::ReplicationMessage {
    fn from(payload: Message) -> Self {
        Self {
            payload: Some(payload),
        }
    }
}

/// Implements `Debug` without printing any field, for messages that contain secrets.
macro_rules! redacted_debug {
    ($($message:ident),+) => {$(
        impl fmt::Debug for pb::$message {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($message)).finish_non_exhaustive()
            }
        }
    )+};
}

redacted_debug!(ExchangeSecretRequest, ExchangeSecretResponse, Open);
