//! The public types that describe a peering and its health.

use std::{
    collections::BTreeMap,
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use super::json::PeeringDetails;
use crate::{
    model::{address::HostPort, key::ServiceKey, name::PeerName, tunnel::Tunnel},
    runtime::clock,
};

/// Returns the key in [`Peering::problems`] under which a service's gateway and routing problems are
/// reported. It differs from the service's name, because a stream clears the problem under that name
/// whenever it sends the service.
pub(crate) fn gateway_problem_subject(service: &ServiceKey) -> String {
    format!("gateway for {}", service.qualified_name())
}

/// A peering and its health. It serializes in the format of Consul's HTTP API.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Peering {
    /// This cluster's name for the peer.
    pub name: PeerName,
    /// This cluster's UUID for the peering.
    pub id: String,
    /// The peering's current state.
    pub state: PeeringState,
    /// The metadata that the peering was created with.
    pub meta: BTreeMap<String, String>,
    /// The peer's own datacenter name, or empty if it is not known yet.
    pub remote_datacenter: String,
    /// The peer's addresses, which this cluster dials. The list is empty if this cluster issued the
    /// peering token, because the peer dials in that case.
    pub addresses: Vec<HostPort>,
    /// The addresses of the peer's gateways, to which this cluster's
    /// [dial-out](crate::GatewayBuilder::dial_out) gateways open tunnels. The peer is asked for them
    /// only once this cluster has such a gateway.
    pub gateway_addresses: Vec<HostPort>,
    /// The open tunnels between this cluster's gateways and the peer, in either direction. A gateway
    /// to which the peer has opened several tunnels is listed once.
    pub tunnels: Vec<Tunnel>,
    /// The names of the services that the peer exports to this cluster, from the peer's latest
    /// list.
    pub imported_services: Arc<[String]>,
    /// The names of the services that this cluster exports to the peer, from the latest list that
    /// it sent.
    pub exported_services: Arc<[String]>,
    /// The resources that fail to replicate although the stream is up, as a map from resource name
    /// to reason. A *resource* is one item on the stream, such as a service's instances or a trust
    /// bundle. It fails to replicate if, for example, it is too large to send or either side has
    /// rejected it. A tunnel that is missing or cannot be opened is listed as `tunnel`.
    pub problems: Arc<BTreeMap<String, String>>,
    /// The most recent error. It is not cleared when the peering recovers, so use `state` and
    /// `problems` to judge the current health.
    pub last_error: Option<String>,
    /// When the last message was received from the peer. This time is stored only once a minute, so
    /// after a restart it can be up to a minute earlier than the true time.
    ///
    /// In a watch of the peering, this field and `last_send` are updated on each heartbeat, not on
    /// each message. With 100 peerings or more, several peers' heartbeats are shown in one update.
    pub last_receive: Option<SystemTime>,
    /// When the last heartbeat was received from the peer.
    pub last_heartbeat: Option<SystemTime>,
    /// When this cluster last sent a resource to the peer.
    pub last_send: Option<SystemTime>,
    /// Whether the peer has acknowledged this cluster's root certificates on the current stream,
    /// and this cluster has the peer's root certificates.
    pub(crate) roots_exchanged: bool,
    /// The fields that appear only in the JSON representation.
    pub(crate) details: Arc<PeeringDetails>,
}

/// The lifecycle state of a peering.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[non_exhaustive]
pub enum PeeringState {
    /// This cluster has issued a peering token, and no peer has connected with it yet.
    Pending,
    /// This cluster has been given the peer's token, and has not connected yet.
    Establishing,
    /// The peering stream is connected.
    Active,
    /// The peering stream is disconnected. Imported services keep their last known state.
    Failing,
    /// This cluster is deleting the peering.
    Deleting,
    /// The peer has deleted the peering.
    Terminated,
}

impl Peering {
    /// Creates a peering with the given name and state, and with every other field empty. This is
    /// for implementations of the [`Peerings`](crate::parts::Peerings) trait.
    pub fn new(name: PeerName, state: PeeringState) -> Self {
        Self {
            name,
            id: String::new(),
            state,
            meta: BTreeMap::new(),
            remote_datacenter: String::new(),
            addresses: Vec::new(),
            gateway_addresses: Vec::new(),
            tunnels: Vec::new(),
            imported_services: Arc::default(),
            exported_services: Arc::default(),
            problems: Arc::default(),
            last_error: None,
            last_receive: None,
            last_heartbeat: None,
            last_send: None,
            roots_exchanged: false,
            details: Arc::default(),
        }
    }

    /// Returns the time since the last message from the peer, which bounds how stale the imported
    /// services can be. Returns `None` if no message has been received.
    ///
    /// On a healthy stream, the age is at most the heartbeat interval of 15 s.
    pub fn data_age(&self) -> Option<Duration> {
        self.last_receive.map(clock::since)
    }
}

impl fmt::Display for PeeringState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
