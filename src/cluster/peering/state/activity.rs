//! What a peering's stream is doing. Only the leader knows, so where there are several servers it stores
//! that, and all of them show the stored copy.

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct Activity {
    pub(crate) connected: bool,
    /// Whether the last stream, or attempt at one, ended in an error.
    pub(crate) failed: bool,
    /// The bundle that was last sent.
    #[serde(skip)]
    pub(crate) roots_sent: Bytes,
    pub(crate) roots_acknowledged: bool,
    pub(crate) exported: Arc<[String]>,
    pub(crate) problems: Arc<BTreeMap<String, String>>,
    pub(crate) last_error: Option<String>,
    pub(crate) last_receive: Option<SystemTime>,
    pub(crate) last_heartbeat: Option<SystemTime>,
    pub(crate) last_send: Option<SystemTime>,
}

impl Activity {
    /// What is left when its stream has gone.
    pub(crate) fn disconnect(&mut self) {
        self.connected = false;
        self.roots_acknowledged = false;
        self.problems = Arc::default();
    }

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
