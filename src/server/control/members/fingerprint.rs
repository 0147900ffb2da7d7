//! A hash of the catalog's copy of an agent's node. The agent compares the hashes in successive
//! responses to detect that another client has changed the node.
//!
//! The hash combines one digest for the node itself and one for each instance. Only the parts that
//! have changed are hashed again, so a heartbeat costs the same however many services a node has.

use std::{collections::HashMap, sync::Arc};

use aws_lc_rs::digest::{SHA256, digest};
use serde::Serialize;

use crate::cluster::catalog::{
    by_node::{NodeChanges, OwnerId},
    nodes::NodeHandle,
};

pub(super) struct NodeFingerprint {
    changes: Arc<NodeChanges>,
    digests: HashMap<OwnerId, u128>,
    /// The exclusive or of all the `digests`.
    combined: u128,
}

impl NodeFingerprint {
    pub(super) fn new(node: &NodeHandle<'_>) -> Self {
        Self {
            changes: node.changes(),
            digests: HashMap::new(),
            combined: 0,
        }
    }

    /// Takes in the latest changes to `node`, and returns its fingerprint.
    pub(super) fn update(&mut self, node: &NodeHandle<'_>) -> String {
        for owner in self.changes.take() {
            let new = match &owner {
                Some((namespace, id)) => node
                    .instance(namespace, id)
                    .map(|instance| digest_of(&instance)),
                None => Some(digest_of(&(node.get(), node.node_checks()))),
            };
            let old = match new {
                Some(new) => self.digests.insert(owner, new),
                None => self.digests.remove(&owner),
            };
            self.combined ^= old.unwrap_or(0) ^ new.unwrap_or(0);
        }
        format!("{:032x}", self.combined)
    }

    /// Returns the number of instances on the node at the last update.
    pub(super) fn instance_count(&self) -> usize {
        self.digests.len().saturating_sub(1)
    }
}

fn digest_of(value: &impl Serialize) -> u128 {
    let digest = digest(&SHA256, &serde_json::to_vec(value).unwrap_or_default());
    digest
        .as_ref()
        .first_chunk()
        .copied()
        .map_or(0, u128::from_be_bytes)
}
