//! What agents and servers send each other.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    model::{Check, Node, Service, instance::Instances},
    runtime::secret::Secret,
};

pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Consul's name for the check that a node is up.
pub(crate) const LIVENESS_CHECK: &str = "serfHealth";

pub(crate) const HEARTBEAT: Duration = Duration::from_secs(1);

/// All that is on an agent's node.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct NodeState {
    #[serde(rename = "AgentID")]
    pub(crate) agent_id: String,
    pub(crate) address: String,
    pub(crate) port: u16,
    pub(crate) version: String,
    pub(crate) checks: Vec<Check>,
    pub(crate) services: Vec<RegisteredService>,
    /// How many servers the agent sends this to if the store refuses it.
    #[serde(default)]
    pub(crate) known_servers: usize,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct RegisteredService {
    pub(crate) service: Service,
    pub(crate) checks: Vec<Check>,
    /// The one that it was registered with.
    pub(crate) token: Option<Secret>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct SyncResponse {
    /// Of what the catalog shows. When it changes, somebody else has been at the node.
    pub(crate) fingerprint: String,
    /// Why, by the service's ID.
    pub(crate) refused: BTreeMap<String, String>,
}

/// A partition's nodes and instances, imports included.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct CatalogSnapshot {
    pub(crate) index: u64,
    pub(crate) nodes: Vec<Arc<Node>>,
    pub(crate) instances: Instances,
}

impl CatalogSnapshot {
    /// A check's definition can hold credentials, and the API shows it to nobody.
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
