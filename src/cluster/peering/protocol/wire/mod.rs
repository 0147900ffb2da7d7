//! The protobuf messages, and their translation to and from the model.

pub(crate) mod decode;
pub(crate) mod encode;

use std::fmt;

use self::pb::replication_message::Payload as Message;

/// Made from `proto/` by the test `generated_code`.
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

/// What Consul receives when it dials; as an acceptor it takes more, but we cannot rely on the role.
pub(super) const MAX_SEND_BYTES: usize = 8 << 20;
/// What Consul receives when it accepts.
pub(crate) const MAX_RECEIVE_BYTES: usize = 50 << 20;

pub(crate) const LEADER_ADDRESS_URL: &str =
    "type.googleapis.com/hashicorp.consul.internal.peerstream.LeaderAddress";

/// The types of resource, in the order in which they are subscribed to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ResourceType {
    Service,
    List,
    Bundle,
    Addresses,
}

impl ResourceType {
    pub(super) const ALL: [Self; 4] = [Self::Service, Self::List, Self::Bundle, Self::Addresses];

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
        }
    }

    pub(super) fn from_url(url: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.url() == url)
    }
}

/// One resource on the stream.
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

    /// A resource of `kind`. Only a service takes its name from `service`; the others have fixed ones.
    pub(crate) fn new(kind: ResourceType, service_name: &str) -> Self {
        let name = match kind {
            ResourceType::Service => service_name,
            ResourceType::List => "exported-service-list",
            ResourceType::Bundle => "roots",
            ResourceType::Addresses => "server-addrs",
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
