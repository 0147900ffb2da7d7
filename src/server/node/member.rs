//! The [`Member`] record, which describes one server or agent of a cluster.

use std::{net::IpAddr, time::SystemTime};

use aws_lc_rs::digest;
use serde::{Deserialize, Serialize};

use crate::model::{Datacenter, Node, Partition};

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

/// Returns the catalog's node for the member called `name`. Its ID is derived from the datacenter and
/// the name, so that it is the same on every server and after every restart.
pub(crate) fn member_node(datacenter: &Datacenter, name: &str, address: &str) -> Node {
    let qualified_name = format!("{datacenter}/{name}").to_ascii_lowercase();
    let hash = digest::digest(&digest::SHA256, qualified_name.as_bytes());
    let bytes = std::array::from_fn(|index| hash.as_ref()[index]);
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
        id: uuid::Builder::from_custom_bytes(bytes)
            .into_uuid()
            .to_string(),
        datacenter: datacenter.to_string(),
        ..Node::new(name, address)
    }
}
