//! Converts a [`Peering`] to and from the JSON of Consul's HTTP API. meshpact adds the fields
//! `PeerGatewayAddresses` and `Tunnels`, and adds `LastError` and `Problems` to `StreamStatus`.

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{
    remote::RemoteCluster,
    status::{Peering, PeeringState},
};
use crate::{
    model::{address::HostPort, is_default, name::PeerName, tunnel::Tunnel},
    runtime::clock,
};

/// The fields of a peering that Consul's API shows but that are not public fields of [`Peering`].
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct PeeringDetails {
    /// The peer's ID for the peering.
    pub(crate) peer_id: String,
    /// The TLS server name of the peer's peering port.
    pub(crate) server_name: String,
    /// The peer's root certificates, in PEM format.
    pub(crate) roots: Vec<String>,
    /// The addresses that the peer advertises, if this cluster dials manual addresses instead.
    pub(crate) unused_addresses: Vec<HostPort>,
    /// The partition at the peer's end of the peering.
    pub(crate) remote_partition: String,
    pub(crate) create_index: u64,
    pub(crate) modify_index: u64,
}

/// The JSON representation of a [`Peering`].
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct PeeringJson {
    #[serde(rename = "ID", default)]
    id: String,
    name: PeerName,
    state: PeeringState,
    /// Consul sets this once the peering is deleted, while `State` may still describe its stream.
    #[serde(default, skip_serializing)]
    deleted_at: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    meta: BTreeMap<String, String>,
    #[serde(rename = "PeerID", default, skip_serializing_if = "is_default")]
    peer_id: String,
    #[serde(rename = "PeerCAPems", default, skip_serializing_if = "is_default")]
    roots: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    peer_server_name: String,
    #[serde(default, skip_serializing_if = "is_default")]
    peer_server_addresses: Vec<HostPort>,
    #[serde(default, skip_serializing_if = "is_default")]
    manual_server_addresses: Vec<HostPort>,
    #[serde(default, skip_serializing_if = "is_default")]
    peer_gateway_addresses: Vec<HostPort>,
    #[serde(default, skip_serializing_if = "is_default")]
    tunnels: Vec<Tunnel>,
    #[serde(default)]
    stream_status: StreamStatus,
    #[serde(default)]
    remote: RemoteCluster,
    #[serde(default)]
    create_index: u64,
    #[serde(default)]
    modify_index: u64,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct StreamStatus {
    imported_services: Arc<[String]>,
    exported_services: Arc<[String]>,
    last_heartbeat: Option<String>,
    last_receive: Option<String>,
    last_send: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    last_error: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    problems: Arc<BTreeMap<String, String>>,
}

impl Serialize for Peering {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let peering = self.clone();
        let details = PeeringDetails::clone(&self.details);
        let format_time = |time: Option<SystemTime>| time.map(clock::to_rfc3339);
        let (advertised, manual) = if details.unused_addresses.is_empty() {
            (peering.addresses, Vec::new())
        } else {
            (details.unused_addresses, peering.addresses)
        };
        let json = PeeringJson {
            id: peering.id,
            name: peering.name,
            state: peering.state,
            deleted_at: None,
            meta: peering.meta,
            peer_id: details.peer_id,
            roots: details.roots,
            peer_server_name: details.server_name,
            peer_server_addresses: advertised,
            manual_server_addresses: manual,
            peer_gateway_addresses: peering.gateway_addresses,
            tunnels: peering.tunnels,
            stream_status: StreamStatus {
                imported_services: peering.imported_services,
                exported_services: peering.exported_services,
                last_heartbeat: format_time(peering.last_heartbeat),
                last_receive: format_time(peering.last_receive),
                last_send: format_time(peering.last_send),
                last_error: peering.last_error,
                problems: peering.problems,
            },
            remote: RemoteCluster {
                partition: details.remote_partition,
                datacenter: peering.remote_datacenter,
            },
            create_index: details.create_index,
            modify_index: details.modify_index,
        };
        json.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Peering {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = PeeringJson::deserialize(deserializer)?;
        let stream = json.stream_status;
        let parse_time = |text: Option<String>| clock::from_rfc3339(&text?);
        let (addresses, unused_addresses) = if json.manual_server_addresses.is_empty() {
            (json.peer_server_addresses, Vec::new())
        } else {
            (json.manual_server_addresses, json.peer_server_addresses)
        };
        let state = match json.deleted_at {
            Some(_) => PeeringState::Deleting,
            None => json.state,
        };
        Ok(Self {
            id: json.id,
            meta: json.meta,
            remote_datacenter: json.remote.datacenter,
            addresses,
            gateway_addresses: json.peer_gateway_addresses,
            tunnels: json.tunnels,
            imported_services: stream.imported_services,
            exported_services: stream.exported_services,
            problems: stream.problems,
            last_error: stream.last_error,
            last_receive: parse_time(stream.last_receive),
            last_heartbeat: parse_time(stream.last_heartbeat),
            last_send: parse_time(stream.last_send),
            details: Arc::new(PeeringDetails {
                peer_id: json.peer_id,
                server_name: json.peer_server_name,
                roots: json.roots,
                unused_addresses,
                remote_partition: json.remote.partition,
                create_index: json.create_index,
                modify_index: json.modify_index,
            }),
            ..Self::new(json.name, state)
        })
    }
}
