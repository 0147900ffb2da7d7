//! A machine that runs a server or an agent.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::model::Partition;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Member {
    pub(crate) name: String,
    pub(crate) partition: Partition,
    pub(crate) address: String,
    pub(crate) port: u16,
    pub(crate) version: String,
    /// That of an agent's data directory. A server has none.
    #[serde(rename = "AgentID")]
    pub(crate) agent_id: Option<String>,
    #[serde(default)]
    pub(crate) failed_since: Option<SystemTime>,
}

impl Member {
    pub(crate) fn is_server(&self) -> bool {
        self.agent_id.is_none()
    }
}
