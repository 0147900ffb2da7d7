//! The status of a peering's stream.
//!
//! Only the leader runs streams. In a cluster with several servers the leader therefore writes the
//! status to the store, and every server reports the stored copy.

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::model::is_default;

/// The status of a peering's current or most recent stream.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct Activity {
    pub(crate) connected: bool,
    /// Whether the last stream, or the last attempt to open a stream, ended in an error.
    pub(crate) failed: bool,
    /// The encoded trust bundle that was last sent to the peer.
    #[serde(skip)]
    pub(crate) roots_sent: Bytes,
    /// Whether the peer has acknowledged `roots_sent` on the current stream.
    pub(crate) roots_acknowledged: bool,
    /// The names in the service list that was last sent to the peer.
    pub(crate) exported: Arc<[String]>,
    /// Whether the peer has been told to call this cluster's exports through tunnels.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) exports_use_tunnels: bool,
    /// Whether the peer has said that its exports are called through tunnels.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) imports_use_tunnels: bool,
    /// The current stream's problems, such as rejected resources. Each key is the subject of a
    /// problem, which is usually a resource's name, and each value is the description.
    pub(crate) problems: Arc<BTreeMap<String, String>>,
    /// The most recent failure or problem. It stays set after the stream has recovered.
    pub(crate) last_error: Option<String>,
    /// When any message was last received from the peer.
    pub(crate) last_receive: Option<SystemTime>,
    /// When a heartbeat was last received from the peer.
    pub(crate) last_heartbeat: Option<SystemTime>,
    /// When a resource was last sent to the peer.
    pub(crate) last_send: Option<SystemTime>,
}

impl Activity {
    /// Clears the fields that apply only while a stream is connected.
    pub(crate) fn disconnect(&mut self) {
        self.connected = false;
        self.roots_acknowledged = false;
        self.problems = Arc::default();
    }

    /// Returns a copy with every timestamp that is set replaced by a constant, for comparisons that
    /// should ignore the exact times.
    pub(crate) fn without_timestamps(&self) -> Self {
        let erase = |time: Option<SystemTime>| time.map(|_| SystemTime::UNIX_EPOCH);
        Self {
            last_receive: erase(self.last_receive),
            last_heartbeat: erase(self.last_heartbeat),
            last_send: erase(self.last_send),
            ..self.clone()
        }
    }
}
