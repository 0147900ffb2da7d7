//! The [`Member`] record, which describes one server or agent of a cluster.

use std::{net::IpAddr, time::SystemTime};

use serde::{Deserialize, Serialize};

use crate::{
    cluster::catalog::member_id::member_id,
    model::{Datacenter, Node, Partition},
};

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

/// Returns the catalog's node for the member called `name`.
pub(crate) fn member_node(datacenter: &Datacenter, name: &str, address: &str) -> Node {
    let tags: &[&str] = match address.parse() {
        Ok(IpAddr::V4(_)) => &["lan", "wan", "lan_ipv4", "wan_ipv4"],
        Ok(IpAddr::V6(_)) => &["lan", "wan", "lan_ipv6", "wan_ipv6"],
        Err(_) => &["lan", "wan"],
    };
    Node {
        tagged_addresses: tags
            .iter()
            .map(|&tag| (tag.into(), address.into()))
            .collect(),
        id: member_id(datacenter.as_str(), name),
        datacenter: datacenter.to_string(),
        ..Node::new(name, address)
    }
}
