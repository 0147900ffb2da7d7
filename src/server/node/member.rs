//! The [`Member`] record, which describes one server or agent of a cluster.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::model::Partition;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Member {
    pub(crate) name: String,
    pub(crate) partition: Partition,
    pub(crate) address: String,
    /// The port of the member's HTTP API, except that a server's stored record has its peering
    /// port, if there is one.
    pub(crate) port: u16,
    pub(crate) version: String,
    /// The ID that an agent keeps in its data directory. `None` for a server.
    #[serde(rename = "AgentID")]
    pub(crate) agent_id: Option<String>,
    /// When the member was marked as failed, or `None` while it is alive.
    #[serde(default)]
    pub(crate) failed_since: Option<SystemTime>,
}

impl Member {
    pub(crate) fn is_server(&self) -> bool {
        self.agent_id.is_none()
    }
}
