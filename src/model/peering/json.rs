//! A peering as Consul's HTTP API writes it, with `LastError` and `Problems` added to its stream status.

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{
    remote::RemoteCluster,
    status::{Peering, PeeringState},
};
use crate::{
    model::{address::HostPort, is_default, name::PeerName},
    runtime::clock,
};

/// What Consul's API shows of a peering beyond the public fields of [`Peering`].
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct PeeringDetails {
    pub(crate) peer_id: String,
    pub(crate) server_name: String,
    pub(crate) roots: Vec<String>,
    pub(crate) remote_partition: String,
    pub(crate) create_index: u64,
    pub(crate) modify_index: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct PeeringJson {
    #[serde(rename = "ID", default)]
    id: String,
    name: PeerName,
    state: PeeringState,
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
        let (this, particulars) = (self.clone(), PeeringDetails::clone(&self.particulars));
        let time = |time: Option<SystemTime>| time.map(clock::to_rfc3339);
        let whole = PeeringJson {
            id: this.id,
            name: this.name,
            state: this.state,
            meta: this.meta,
            peer_id: particulars.peer_id,
            roots: particulars.roots,
            peer_server_name: particulars.server_name,
            peer_server_addresses: this.addresses,
            stream_status: StreamStatus {
                imported_services: this.imported_services,
                exported_services: this.exported_services,
                last_heartbeat: time(this.last_heartbeat),
                last_receive: time(this.last_receive),
                last_send: time(this.last_send),
                last_error: this.last_error,
                problems: this.problems,
            },
            remote: RemoteCluster {
                partition: particulars.remote_partition,
                datacenter: this.remote_datacenter,
            },
            create_index: particulars.create_index,
            modify_index: particulars.modify_index,
        };
        whole.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Peering {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let whole = PeeringJson::deserialize(deserializer)?;
        let (stream, time) = (whole.stream_status, |text: Option<String>| {
            clock::from_rfc3339(&text?)
        });
        Ok(Self {
            id: whole.id,
            meta: whole.meta,
            remote_datacenter: whole.remote.datacenter,
            addresses: whole.peer_server_addresses,
            imported_services: stream.imported_services,
            exported_services: stream.exported_services,
            problems: stream.problems,
            last_error: stream.last_error,
            last_receive: time(stream.last_receive),
            last_heartbeat: time(stream.last_heartbeat),
            last_send: time(stream.last_send),
            particulars: Arc::new(PeeringDetails {
                peer_id: whole.peer_id,
                server_name: whole.peer_server_name,
                roots: whole.roots,
                remote_partition: whole.remote.partition,
                create_index: whole.create_index,
                modify_index: whole.modify_index,
            }),
            ..Self::new(whole.name, whole.state)
        })
    }
}
