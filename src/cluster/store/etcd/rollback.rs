//! Detects a rollback: an etcd that has lost committed writes, as it does when it is restored from
//! a backup.
//!
//! etcd's revision cannot reveal a rollback, because a restore can bump the revision and other
//! users' writes raise it. So each of our writes also sets a *marker* key, which is the store's
//! bare key prefix (see [`Keys`]). etcd counts those writes in the marker's version.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::{header_revision, keys::Keys, members::EtcdMembers, pb};
use crate::{
    cluster::store::health::rollback_error,
    runtime::error::{Error, ErrorKind, Result},
};

/// Remembers the newest state of the marker key that this store has seen, and checks etcd against
/// that state.
pub(super) struct RollbackGuard {
    members: Arc<EtcdMembers>,
    keys: Keys,
    newest_marker: Mutex<Marker>,
    /// The error that reports a rollback. Once set, the error is never cleared, because a server's
    /// in-memory copy of the store may be the only remaining copy of the lost writes.
    rollback: OnceLock<Error>,
}

/// One state of the marker key. Both fields are zero while the key does not exist.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Marker {
    /// The number of times that the marker has been set.
    version: i64,
    /// The revision at which the marker was last set.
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

    /// Returns a condition that makes a transaction fail if etcd lacks writes that this store has
    /// seen.
    pub(super) fn condition(&self) -> pb::Compare {
        self.keys
            .marker_has_reached(self.newest_marker.lock().version)
    }

    /// Records the changes to the marker among the `events` of a watch. Fails if the marker was
    /// deleted, which happens only when someone wipes the prefix.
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

    /// Reads the marker, and fails if its version is lower than a version that was seen before.
    /// Returns etcd's current revision.
    pub(super) async fn check(&self) -> Result<u64> {
        self.fail_if_rolled_back()?;
        let newest_seen = *self.newest_marker.lock();
        let reply = self
            .members
            .send_idempotent(|channel| channel.range(self.keys.read_marker()))
            .await?;
        let current = Marker::from_key_value(reply.kvs.first());
        if current.version < newest_seen.version {
            let lost = newest_seen.version - current.version;
            return Err(self.note_rollback(&format!(
                "it lacks at least {lost} of this cluster's writes"
            )));
        }
        self.remember(current);
        Ok(header_revision(reply.header))
    }

    /// Like [`check`](Self::check), but also detects a rollback after which other servers' writes
    /// have raised the marker's version again. To do so, this method reads the marker at the
    /// revision of its newest known state, and compares the two states.
    pub(super) async fn check_history(&self) -> Result<()> {
        let newest_seen = *self.newest_marker.lock();
        let revision = self.check().await?;
        if newest_seen == Marker::default() {
            return Ok(());
        }
        let request = pb::RangeRequest {
            revision: newest_seen.revision,
            ..self.keys.read_marker()
        };
        let is_same_history = revision.cast_signed() >= newest_seen.revision
            && match self
                .members
                .send_idempotent(|channel| channel.range(request.clone()))
                .await
            {
                Ok(reply) => Marker::from_key_value(reply.kvs.first()) == newest_seen,
                // That revision has been compacted, so this check cannot tell. The server has to
                // reload its in-memory copy of the store, and the reload compares etcd's contents
                // with that copy.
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

    /// Records a rollback permanently, and returns the error for it.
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
