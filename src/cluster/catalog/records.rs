//! The keys and records of the catalog. A node and its instances share one key prefix, so that a
//! single operation can delete them all:
//!
//! ```text
//! catalog/<partition>/<node>/node
//! catalog/<partition>/<node>/service/<namespace>/<id>
//! ```

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    cluster::store::record::key_segment,
    model::{Check, Instance, InstanceKey, Namespace, Node, Partition, Service},
};

pub(crate) const PREFIX: &str = "catalog/";

/// A node and its node checks.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct NodeRecord {
    pub(super) node: Arc<Node>,
    pub(crate) checks: Vec<Check>,
}

/// A service instance and its service checks, without its node.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct ServiceRecord {
    pub(crate) service: Service,
    pub(crate) checks: Vec<Check>,
}

impl NodeRecord {
    /// Combines this node with one of its services. The instance lists the node checks first.
    pub(super) fn join(&self, ServiceRecord { service, checks }: ServiceRecord) -> Instance {
        Instance {
            node: self.node.clone(),
            service,
            checks: [self.checks.as_slice(), &checks].concat(),
        }
    }
}

impl ServiceRecord {
    pub(super) fn from_instance(instance: &Instance) -> Self {
        Self {
            service: instance.service.clone(),
            checks: instance.service_checks().cloned().collect(),
        }
    }
}

/// Returns the prefix of all records of a node. Node names are case-insensitive.
pub(super) fn node_prefix(partition: &Partition, node: &str) -> String {
    format!("{PREFIX}{partition}/{}/", node_segment(node))
}

pub(super) fn node_key(partition: &Partition, node: &str) -> String {
    node_prefix(partition, node) + "node"
}

pub(super) fn service_key(instance: &InstanceKey) -> String {
    let InstanceKey {
        scope,
        node,
        namespace,
        id,
    } = instance;
    service_key_under(&node_prefix(&scope.partition, node), namespace, id)
}

pub(super) fn service_key_under(node_prefix: &str, namespace: &Namespace, id: &str) -> String {
    format!("{node_prefix}service/{namespace}/{}", key_segment(id))
}

/// Returns whether `key` is the key of a [`NodeRecord`], rather than of a [`ServiceRecord`].
pub(super) fn is_node_key(key: &str) -> bool {
    let (_, rest) = split_key(key);
    rest == "node"
}

/// Splits a record's key into its node's prefix, `catalog/<partition>/<node>/`, and the remainder.
pub(super) fn split_key(key: &str) -> (&str, &str) {
    key.split_at(
        key.match_indices('/')
            .nth(2)
            .map_or(key.len(), |(position, _)| position + 1),
    )
}

/// Returns the partition of the record or node prefix `key`.
pub(super) fn partition_of(key: &str) -> Option<Partition> {
    key.strip_prefix(PREFIX)?.split('/').next()?.parse().ok()
}

/// Returns the name of the node that the record `key` belongs to, as [`node_segment`] gives it.
pub(crate) fn node_segment_of(key: &str) -> Option<&str> {
    key.split('/').nth(2)
}

/// Returns a node's name as it stands in the keys of its records.
pub(crate) fn node_segment(node: &str) -> String {
    key_segment(&node.to_ascii_lowercase()).to_string()
}
