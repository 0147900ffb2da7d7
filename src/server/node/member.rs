//! The [`Member`] record, which describes one server or agent of a cluster.

use std::{collections::BTreeMap, net::IpAddr, time::SystemTime};

use serde::{Deserialize, Serialize};

use crate::{
    cluster::catalog::member_id::member_id,
    model::{
        Datacenter, HostPort, Locality, Node, Partition,
        instance::{check_meta, check_meta_sizes},
    },
    runtime::error::{Result, ResultExt},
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

/// The optional settings of a member's node. An agent sends them to the servers.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct NodeDetails {
    #[serde(rename = "ID")]
    pub(super) id: Option<String>,
    pub(super) meta: BTreeMap<String, String>,
    pub(super) tagged_addresses: BTreeMap<String, String>,
    pub(super) locality: Option<Locality>,
}

/// Returns the catalog's node for the member called `name`.
pub(crate) fn member_node(
    datacenter: &Datacenter,
    name: &str,
    address: &str,
    details: &NodeDetails,
) -> Result<Node> {
    check_meta(&details.meta).at("node_meta")?;
    check_meta_sizes(&details.tagged_addresses).at("tagged_addresses")?;
    for host in details.tagged_addresses.values() {
        // Only the host is being validated, so any port will do.
        HostPort::new(host, 1).at("tagged_addresses")?;
    }
    let tags: &[&str] = match address.parse() {
        Ok(IpAddr::V4(_)) => &["lan", "wan", "lan_ipv4", "wan_ipv4"],
        Ok(IpAddr::V6(_)) => &["lan", "wan", "lan_ipv6", "wan_ipv6"],
        Err(_) => &["lan", "wan"],
    };
    let default_addresses = tags.iter().map(|&tag| (tag.into(), address.into()));
    let id = details.id.as_deref().map(str::to_ascii_lowercase);
    let node = Node {
        id: id.unwrap_or_else(|| member_id(datacenter.as_str(), name)),
        datacenter: datacenter.to_string(),
        tagged_addresses: default_addresses
            .chain(details.tagged_addresses.clone())
            .collect(),
        meta: details.meta.clone(),
        locality: details.locality.clone(),
        ..Node::new(name, address)
    };
    node.validate()?;
    Ok(node)
}
