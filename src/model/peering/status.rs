//! What is known about a peering, for people and programs to read.

use std::{
    collections::BTreeMap,
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use super::json::PeeringDetails;
use crate::{
    model::{address::HostPort, name::PeerName},
    runtime::clock,
};

/// A peering and its health. It serializes as in Consul's HTTP API.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Peering {
    /// This cluster's name for the other one.
    pub name: PeerName,
    /// This cluster's UUID for the peering.
    pub id: String,
    /// Where it stands.
    pub state: PeeringState,
    /// The labels that it was made with.
    pub meta: BTreeMap<String, String>,
    /// The other cluster's name for itself, once known.
    pub remote_datacenter: String,
    /// The addresses that we dial. Empty if we issued the token.
    pub addresses: Vec<HostPort>,
    /// The names that the peer last said it exports to us.
    pub imported_services: Arc<[String]>,
    /// The names that we last said we export to it.
    pub exported_services: Arc<[String]>,
    /// What is not getting through although the stream is up, by name, with the reason: a service that
    /// is too large to send, say, or a resource that either side has refused.
    pub problems: Arc<BTreeMap<String, String>>,
    /// The latest thing to go wrong. It stays after a recovery; `state` and `problems` say how it is now.
    pub last_error: Option<String>,
    /// When we last heard anything from the peer. After a restart it can be up to a minute early.
    ///
    /// A watch follows this and `last_send` with each heartbeat, and not with each message.
    pub last_receive: Option<SystemTime>,
    /// When its last heartbeat came.
    pub last_heartbeat: Option<SystemTime>,
    /// When we last sent it a resource.
    pub last_send: Option<SystemTime>,
    /// Whether the peer has acknowledged our roots on the current stream, and we hold its own.
    pub(crate) roots_exchanged: bool,
    pub(crate) particulars: Arc<PeeringDetails>,
}

/// Where a peering stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[non_exhaustive]
pub enum PeeringState {
    /// A token has been issued, and nobody has connected with it.
    Pending,
    /// We have used a token, and have not yet connected.
    Establishing,
    /// The stream is up.
    Active,
    /// The stream is down. Imports stay as they were.
    Failing,
    /// It is being deleted here.
    Deleting,
    /// The other cluster has deleted it.
    Terminated,
}

impl Peering {
    /// A peering of which nothing more is known, for implementations of the trait.
    pub fn new(name: PeerName, state: PeeringState) -> Self {
        Self {
            name,
            id: String::new(),
            state,
            meta: BTreeMap::new(),
            remote_datacenter: String::new(),
            addresses: Vec::new(),
            imported_services: Arc::default(),
            exported_services: Arc::default(),
            problems: Arc::default(),
            last_error: None,
            last_receive: None,
            last_heartbeat: None,
            last_send: None,
            roots_exchanged: false,
            particulars: Arc::default(),
        }
    }

    /// How far behind the imports may be: the time since we last heard from the peer. On a healthy
    /// stream that is at most the 15 s between heartbeats.
    pub fn data_age(&self) -> Option<Duration> {
        self.last_receive.map(clock::since)
    }
}

impl fmt::Display for PeeringState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
