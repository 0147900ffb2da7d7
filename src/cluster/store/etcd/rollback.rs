//! Notices an etcd that has gone back in time, as it does when it is restored from a backup.
//!
//! etcd's revision cannot show that: a restore can bump it, and other users' writes raise it. So each of our writes
//! also sets the marker key, and etcd counts those writes in the marker's version.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::{header_revision, keys::Keys, members::EtcdMembers, pb};
use crate::{
    cluster::store::health::rollback_error,
    runtime::error::{Error, ErrorKind, Result},
};

pub(super) struct RollbackGuard {
    members: Arc<EtcdMembers>,
    keys: Keys,
    newest_marker: Mutex<Marker>,
    /// Set for good once a rollback is found. The store's readers may then hold the only copy of the lost writes.
    rollback: OnceLock<Error>,
}

/// One state of the marker key. It is all zeros while the key does not exist.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Marker {
    version: i64,
    revision: i64,
}

impl RollbackGuard {
    pub(super) fn new(members: Arc<EtcdMembers>, keys: Keys) -> Self {
        Self {
            members,
            keys,
            newest_marker: Mutex::default(),
            rollback: OnceLock::new(),
        }
    }

    /// Fails if a rollback has been found.
    pub(super) fn fail_if_rolled_back(&self) -> Result<()> {
        self.rollback.get().cloned().map_or(Ok(()), Err)
    }

    /// The condition that keeps a transaction out of an etcd that lacks writes which this store has seen.
    pub(super) fn condition(&self) -> pb::Compare {
        self.keys
            .marker_has_reached(self.newest_marker.lock().version)
    }

    /// Looks for the marker among the events of a watch. It is deleted only when someone wipes the prefix.
    pub(super) fn observe(&self, events: &[pb::Event]) -> Result<()> {
        for event in events {
            let Some(key_value) = event
                .kv
                .as_ref()
                .filter(|key_value| key_value.key == self.keys.prefix())
            else {
                continue;
            };
            match event.kind() {
                pb::event::Kind::Put => self.remember(Marker::from_key_value(Some(key_value))),
                pb::event::Kind::Delete => {
                    return Err(self.note_rollback("its keys have been deleted"));
                }
            }
        }
        self.fail_if_rolled_back()
    }

    /// Fails if etcd counts fewer of our writes than it once did. Returns etcd's revision.
    pub(super) async fn check(&self) -> Result<u64> {
        self.fail_if_rolled_back()?;
        let seen = *self.newest_marker.lock();
        let reply = self
            .members
            .send_idempotent(|channel| channel.range(self.keys.read_marker()))
            .await?;
        let current = Marker::from_key_value(reply.kvs.first());
        if current.version < seen.version {
            let lost = seen.version - current.version;
            return Err(self.note_rollback(&format!(
                "it lacks at least {lost} of this cluster's writes"
            )));
        }
        self.remember(current);
        Ok(header_revision(reply.header))
    }

    /// As [`check`](Self::check), and also fails if other servers' writes have since made up for the lost ones.
    pub(super) async fn check_history(&self) -> Result<()> {
        let seen = *self.newest_marker.lock();
        let revision = self.check().await?;
        if seen == Marker::default() {
            return Ok(());
        }
        let request = pb::RangeRequest {
            revision: seen.revision,
            ..self.keys.read_marker()
        };
        let is_same_history = revision.cast_signed() >= seen.revision
            && match self
                .members
                .send_idempotent(|channel| channel.range(request.clone()))
                .await
            {
                Ok(reply) => Marker::from_key_value(reply.kvs.first()) == seen,
                // That revision is compacted. The reader has to reload, and compares the contents then.
                Err(error) if error.kind() == ErrorKind::Conflict => true,
                Err(error) => return Err(error),
            };
        if is_same_history {
            Ok(())
        } else {
            Err(self.note_rollback("its history differs from the one that this server saw"))
        }
    }

    fn remember(&self, marker: Marker) {
        let mut newest_marker = self.newest_marker.lock();
        *newest_marker = marker.max(*newest_marker);
    }

    fn note_rollback(&self, evidence: &str) -> Error {
        self.rollback
            .get_or_init(|| rollback_error(evidence))
            .clone()
    }
}

impl Marker {
    fn from_key_value(key_value: Option<&pb::KeyValue>) -> Self {
        key_value.map_or_else(Self::default, |key_value| Self {
            version: key_value.version,
            revision: key_value.mod_revision,
        })
    }
}
