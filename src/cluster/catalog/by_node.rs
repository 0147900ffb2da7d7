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
use crate::model::{Instance, Namespace};

/// What has checks on a node: a service by its namespace and ID, or with `None` the node itself.
pub(crate) type OwnerId = Option<(Namespace, String)>;

/// What has changed on one node since its follower last looked.
#[derive(Default)]
pub(crate) struct NodeChanges {
    owners: Mutex<BTreeSet<OwnerId>>,
    news: Notify,
}

#[derive(Default)]
pub(super) struct ByNode {
    /// The hash of a node's prefix and a check's ID, with the record that has the check.
    checks: BTreeSet<(u64, Arc<str>)>,
    hasher: RandomState,
    /// By node prefix.
    followers: HashMap<String, Vec<Weak<NodeChanges>>>,
}

impl NodeChanges {
    pub(crate) fn take(&self) -> BTreeSet<OwnerId> {
        std::mem::take(&mut self.owners.lock())
    }

    /// Waits until there may be something to take. Cancel safe.
    pub(crate) async fn arrived(&self) {
        self.news.notified().await;
    }
}

impl ByNode {
    /// To begin with, the node and all that is `present` count as changed.
    pub(super) fn follow(&mut self, prefix: &str, present: &[Arc<Instance>]) -> Arc<NodeChanges> {
        let owners = present
            .iter()
            .map(|instance| owner_of(instance))
            .chain([None])
            .collect();
        let changes = Arc::new(NodeChanges {
            owners: Mutex::new(owners),
            news: Notify::new(),
        });
        let followers = self.followers.entry(prefix.into()).or_default();
        followers.retain(|follower| follower.strong_count() > 0);
        followers.push(Arc::downgrade(&changes));
        changes
    }

    pub(super) fn node_changed(&self, prefix: &str) {
        self.tell(prefix, || None);
    }

    pub(super) fn instance_changed(
        &mut self,
        key: &Arc<str>,
        old: Option<&Instance>,
        new: Option<&Instance>,
    ) {
        let prefix = records::split_key(key).0;
        for (instance, is_new) in [(old, false), (new, true)] {
            for check in instance.into_iter().flat_map(Instance::own_checks) {
                let entry = (self.hasher.hash_one((prefix, &*check.id)), key.clone());
                _ = if is_new {
                    self.checks.insert(entry)
                } else {
                    self.checks.remove(&entry)
                };
            }
        }
        self.tell(prefix, || new.or(old).and_then(owner_of));
    }

    /// Every record that has the check, and perhaps others.
    pub(super) fn may_have_check(&self, prefix: &str, id: &str) -> impl Iterator<Item = &Arc<str>> {
        let hash = self.hasher.hash_one((prefix, id));
        let from = self.checks.range((hash, Arc::default())..);
        from.take_while(move |(other, _)| *other == hash)
            .map(|(_, key)| key)
    }

    fn tell(&self, prefix: &str, owner: impl Fn() -> OwnerId) {
        for follower in self
            .followers
            .get(prefix)
            .into_iter()
            .flatten()
            .filter_map(Weak::upgrade)
        {
            follower.owners.lock().insert(owner());
            follower.news.notify_one();
        }
    }
}

fn owner_of(instance: &Instance) -> OwnerId {
    Some((
        instance.service.namespace.clone(),
        instance.service.id.clone(),
    ))
}
