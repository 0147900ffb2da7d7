//! The parts of a registration that concern the mesh.

use serde::{Deserialize, Serialize};

use super::{config::Protocol, is_default, name::ServiceName};

/// What a proxy stands in front of.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct Proxy {
    /// The service whose identity it holds.
    #[serde(skip_serializing_if = "is_default")]
    pub destination_service_name: Option<ServiceName>,
    /// The instance of that service on the same node.
    #[serde(rename = "DestinationServiceID", skip_serializing_if = "is_default")]
    pub destination_service_id: String,
}

/// How a service takes part in the mesh.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct Connect {
    /// Whether it speaks the mesh's mTLS itself.
    #[serde(skip_serializing_if = "is_default")]
    pub native: bool,
    /// How to reach an imported service through this gateway of its cluster.
    #[serde(skip_serializing_if = "is_default")]
    pub peer_meta: Option<Box<PeerMeta>>,
}

/// What an exporter says about reaching one of its services. It is a peer's word, and is checked
/// against the peering before use.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct PeerMeta {
    /// The TLS server names that its gateway routes by. The first is sent.
    #[serde(rename = "SNI")]
    pub sni: Vec<String>,
    /// The identities that may answer.
    #[serde(rename = "SpiffeID")]
    pub spiffe_ids: Vec<String>,
    /// What the service speaks.
    pub protocol: Protocol,
}

impl Proxy {
    /// A proxy for `service`.
    pub fn new(service: ServiceName) -> Self {
        Self { destination_service_name: Some(service), ..Self::default() }
    }
}
