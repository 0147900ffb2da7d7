//! The parts of the table that let one thing on a node be found, or followed, whatever else is there.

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

/// What has checks on a node: a service by its namespace and ID, or with `None` the node itself.
pub(crate) type OwnerId = Option<(Namespace, String)>;

/// What has changed on one node since its follower last looked.
#[derive(Default)]
pub(crate) struct NodeChanges {
    owners: Mutex<BTreeSet<OwnerId>>,
    notify: Notify,
}

#[derive(Default)]
pub(super) struct NodeIndex {
    /// The hash of a node's prefix and a check's ID, with the record that has the check.
    checks: BTreeSet<(u64, Arc<str>)>,
    hasher: RandomState,
    /// By node prefix.
    subscribers: HashMap<String, Vec<Weak<NodeChanges>>>,
}

impl NodeChanges {
    pub(crate) fn take(&self) -> BTreeSet<OwnerId> {
        std::mem::take(&mut self.owners.lock())
    }

    /// Waits until there may be something to take. Cancel safe.
    pub(crate) async fn arrived(&self) {
        self.notify.notified().await;
    }
}

impl NodeIndex {
    /// To begin with, the node and all that is `instances` count as changed.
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

    pub(super) fn node_changed(&self, prefix: &str) {
        self.notify_subscribers(prefix, || None);
    }

    pub(super) fn instance_changed(
        &mut self,
        key: &Arc<str>,
        old: Option<&Instance>,
        new: Option<&Instance>,
    ) {
        let (prefix, _) = records::split_key(key);
        let entry = |check: &Check| (self.hasher.hash_one((prefix, &*check.id)), key.clone());
        for check in old.into_iter().flat_map(Instance::own_checks) {
            self.checks.remove(&entry(check));
        }
        for check in new.into_iter().flat_map(Instance::own_checks) {
            self.checks.insert(entry(check));
        }
        self.notify_subscribers(prefix, || new.or(old).and_then(owner_of));
    }

    /// Every record that has the check, and perhaps others.
    pub(super) fn check_candidates(
        &self,
        prefix: &str,
        id: &str,
    ) -> impl Iterator<Item = &Arc<str>> {
        let hash = self.hasher.hash_one((prefix, id));
        self.checks
            .range((hash, Arc::default())..)
            .take_while(move |(other, _)| *other == hash)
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
