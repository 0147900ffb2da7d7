//! Notices an etcd that has gone back in time, as it does when it is restored from a backup.
//!
//! etcd's revision cannot show that: a restore can bump it, and other users' writes raise it. So each of our writes
//! also sets the marker key, and etcd counts those writes in the marker's version.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::{keys::Keys, members::EtcdMembers, pb, revision_in};
use crate::{
    cluster::store::health::gone_back,
    runtime::error::{Error, ErrorKind, Result},
};

pub(super) struct RollbackGuard {
    members: Arc<EtcdMembers>,
    keys: Keys,
    newest: Mutex<Marker>,
    /// Set for good once a rollback is found. The store's readers may then hold the only copy of the lost writes.
    verdict: OnceLock<Error>,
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
            newest: Mutex::default(),
            verdict: OnceLock::new(),
        }
    }

    /// Fails if a rollback has been found.
    pub(super) fn verdict(&self) -> Result<()> {
        self.verdict.get().cloned().map_or(Ok(()), Err)
    }

    /// The condition that keeps a transaction out of an etcd that lacks writes which this store has seen.
    pub(super) fn condition(&self) -> pb::Compare {
        self.keys.marker_has_reached(self.newest.lock().version)
    }

    /// Looks for the marker among the events of a watch. It is deleted only when someone wipes the prefix.
    pub(super) fn observe(&self, events: &[pb::Event]) -> Result<()> {
        for event in events {
            let Some(stored) = event.kv.as_ref().filter(|it| it.key == self.keys.prefix()) else {
                continue;
            };
            match event.kind() {
                pb::event::Kind::Put => self.remember(Marker::of(Some(stored))),
                pb::event::Kind::Delete => return Err(self.condemn("its keys have been deleted")),
            }
        }
        self.verdict()
    }

    /// Fails if etcd counts fewer of our writes than it once did. Returns etcd's revision.
    pub(super) async fn check(&self) -> Result<u64> {
        self.verdict()?;
        let seen = *self.newest.lock();
        let reply = self
            .members
            .repeatable(|channel| channel.range(self.keys.probe()))
            .await?;
        let current = Marker::of(reply.kvs.first());
        if current.version < seen.version {
            let lost = seen.version - current.version;
            return Err(self.condemn(&format!(
                "it lacks at least {lost} of this cluster's writes"
            )));
        }
        self.remember(current);
        Ok(revision_in(reply.header))
    }

    /// As [`check`](Self::check), and also fails if other servers' writes have since made up for the lost ones.
    pub(super) async fn check_history(&self) -> Result<()> {
        let seen = *self.newest.lock();
        let revision = self.check().await?;
        if seen == Marker::default() {
            return Ok(());
        }
        let request = pb::RangeRequest {
            revision: seen.revision,
            ..self.keys.probe()
        };
        let is_same_history = revision.cast_signed() >= seen.revision
            && match self
                .members
                .repeatable(|channel| channel.range(request.clone()))
                .await
            {
                Ok(reply) => Marker::of(reply.kvs.first()) == seen,
                // That revision is compacted. The reader has to reload, and compares the contents then.
                Err(error) if error.kind() == ErrorKind::Conflict => true,
                Err(error) => return Err(error),
            };
        if is_same_history {
            Ok(())
        } else {
            Err(self.condemn("its history is not the one that it had"))
        }
    }

    fn remember(&self, marker: Marker) {
        let mut newest = self.newest.lock();
        *newest = marker.max(*newest);
    }

    fn condemn(&self, evidence: &str) -> Error {
        self.verdict.get_or_init(|| gone_back(evidence)).clone()
    }
}

impl Marker {
    fn of(stored: Option<&pb::KeyValue>) -> Self {
        stored.map_or_else(Self::default, |it| Self {
            version: it.version,
            revision: it.mod_revision,
        })
    }
}
