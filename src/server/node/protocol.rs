//! The messages that agents and servers exchange.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::member::NodeDetails;
use crate::{
    model::{Check, Namespace, Node, Service, instance::Instances},
    runtime::secret::Secret,
};

/// The meshpact version that this node reports.
pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Consul's ID for the check that shows whether a node is up.
pub(crate) const LIVENESS_CHECK: &str = "serfHealth";

/// The most checks that may belong to a node itself rather than to a service. This limit is low
/// because every node check is copied into every instance on the node.
pub(crate) const MAX_NODE_CHECKS: usize = 64;

/// How often an agent sends a heartbeat to the servers.
pub(crate) const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// Everything that is registered on an agent's node. The agent sends this to a server, which copies
/// it into the catalog.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct NodeState {
    #[serde(rename = "AgentID")]
    pub(crate) agent_id: String,
    pub(crate) address: String,
    #[serde(default)]
    pub(crate) details: NodeDetails,
    pub(crate) port: u16,
    pub(crate) version: String,
    pub(crate) checks: Vec<Check>,
    pub(crate) services: Vec<RegisteredService>,
    /// How many server addresses the agent has. If the cluster's store refuses to write this
    /// state, the agent sends the state to each of those servers. A server uses the count to tell
    /// whether every server of the cluster will then receive the state.
    #[serde(default)]
    pub(crate) known_servers: usize,
}

/// The changes to an agent's services since a server last confirmed the node's state.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct NodeDelta {
    #[serde(rename = "AgentID")]
    pub(crate) agent_id: String,
    /// The fingerprint in that confirmation.
    pub(crate) base: String,
    pub(crate) changed: Vec<RegisteredService>,
    /// The namespace and ID of each service that has been deregistered.
    pub(crate) removed: Vec<(Namespace, String)>,
}

/// One service in a [`NodeState`], with its checks.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct RegisteredService {
    pub(crate) service: Service,
    pub(crate) checks: Vec<Check>,
    /// The ACL token that the service was registered with.
    pub(crate) token: Option<Secret>,
}

/// A server's response to a [`NodeState`] or a [`NodeDelta`].
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct SyncResponse {
    /// A fingerprint of what the catalog shows for the node. If it changes later, someone other
    /// than the agent has modified the node.
    pub(crate) fingerprint: String,
    /// The services that the server did not add to the catalog: the reason for each, by service ID.
    pub(crate) refused: BTreeMap<String, String>,
}

/// A partition's nodes and service instances, including the instances imported from peers.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct CatalogSnapshot {
    /// The index of the servers' catalog at which the snapshot was taken.
    pub(crate) index: u64,
    pub(crate) nodes: Vec<Arc<Node>>,
    pub(crate) instances: Instances,
}

impl CatalogSnapshot {
    /// Removes the definitions of all checks. A definition can contain credentials, so the API
    /// never returns one.
    pub(crate) fn without_definitions(mut self) -> Self {
        for instance in self.instances.iter_mut() {
            if instance
                .checks
                .iter()
                .any(|check| check.definition.is_some())
            {
                for check in &mut Arc::make_mut(instance).checks {
                    check.definition = None;
                }
            }
        }
        self
    }
}
