//! Per-node indexes of the catalog. They let callers find a check by its ID and subscribe to a
//! node's changes, at a cost that does not grow with the number of services on the node.
//!
//! A node is identified here by its *prefix*: the key prefix that all of its records share.

use std::{
    collections::{BTreeSet, HashMap},
    hash::BuildHasher,
    sync::{Arc, Weak},
};

use foldhash::quality::RandomState;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::records;
use crate::model::{Check, Instance, Namespace};

/// Identifies the owner of checks on a node: a service instance by its namespace and ID, or the
/// node itself if `None`.
pub(crate) type OwnerId = Option<(Namespace, String)>;

/// A subscription to one node. It collects the owners that have changed since the subscriber last
/// called [`take`](Self::take).
#[derive(Default)]
pub(crate) struct NodeChanges {
    owners: Mutex<BTreeSet<OwnerId>>,
    notify: Notify,
}

/// The index of check IDs, and the subscribers of each node.
#[derive(Default)]
pub(super) struct NodeIndex {
    /// One pair for each service check. The first element is a hash of the node's prefix together
    /// with the check's ID. The second is the key of the record that holds the check.
    checks: BTreeSet<(u64, Arc<str>)>,
    hasher: RandomState,
    /// The subscribers by node prefix.
    subscribers: HashMap<String, Vec<Weak<NodeChanges>>>,
}

impl NodeChanges {
    /// Returns the owners that have changed, and clears the set.
    pub(crate) fn take(&self) -> BTreeSet<OwnerId> {
        std::mem::take(&mut self.owners.lock())
    }

    /// Waits until there may be changes to take. This is cancel safe.
    pub(crate) async fn changed(&self) {
        self.notify.notified().await;
    }
}

impl NodeIndex {
    /// Subscribes to the node at `prefix`. Initially, the node and all of its `instances` count as
    /// changed.
    pub(super) fn subscribe(
        &mut self,
        prefix: &str,
        instances: &[Arc<Instance>],
    ) -> Arc<NodeChanges> {
        let owners = instances
            .iter()
            .map(|instance| owner_of(instance))
            .chain([None])
            .collect();
        let changes = Arc::new(NodeChanges {
            owners: Mutex::new(owners),
            notify: Notify::new(),
        });
        let subscribers = self.subscribers.entry(prefix.into()).or_default();
        subscribers.retain(|subscriber| subscriber.strong_count() > 0);
        subscribers.push(Arc::downgrade(&changes));
        changes
    }

    /// Notifies the subscribers of the node at `prefix` that the node's own record has changed.
    pub(super) fn node_changed(&self, prefix: &str) {
        self.notify_subscribers(prefix, || None);
    }

    /// Updates the index of checks for the instance at `key`, and notifies the node's subscribers.
    pub(super) fn instance_changed(
        &mut self,
        key: &Arc<str>,
        old: Option<&Instance>,
        new: Option<&Instance>,
    ) {
        let (prefix, _) = records::split_key(key);
        let entry = |check: &Check| (self.hasher.hash_one((prefix, &*check.id)), key.clone());
        for check in old.into_iter().flat_map(Instance::service_checks) {
            self.checks.remove(&entry(check));
        }
        for check in new.into_iter().flat_map(Instance::service_checks) {
            self.checks.insert(entry(check));
        }
        self.notify_subscribers(prefix, || new.or(old).and_then(owner_of));
    }

    /// Returns the keys of the records that may hold the check `id` on the node at `prefix`. A hash
    /// collision can add other keys, so the caller must verify each one.
    pub(super) fn check_candidates(
        &self,
        prefix: &str,
        id: &str,
    ) -> impl Iterator<Item = &Arc<str>> {
        let hash = self.hasher.hash_one((prefix, id));
        self.checks
            .range((hash, Arc::default())..)
            .take_while(move |(entry_hash, _)| *entry_hash == hash)
            .map(|(_, key)| key)
    }

    fn notify_subscribers(&self, prefix: &str, owner: impl Fn() -> OwnerId) {
        for subscriber in self
            .subscribers
            .get(prefix)
            .into_iter()
            .flatten()
            .filter_map(Weak::upgrade)
        {
            subscriber.owners.lock().insert(owner());
            subscriber.notify.notify_one();
        }
    }
}

fn owner_of(instance: &Instance) -> OwnerId {
    Some((
        instance.service.namespace.clone(),
        instance.service.id.clone(),
    ))
}
