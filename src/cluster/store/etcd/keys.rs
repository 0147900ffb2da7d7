//! Translates between this crate's keys, transactions and commits and etcd's messages. It does no
//! I/O.

use bytes::Bytes;

use super::{pb, pb::request_op::Request};
use crate::{
    parts::{
        store::{Commit, Entry},
        transaction::{Condition, Operation, Transaction},
    },
    runtime::error::{Result, ensure},
};

/// The prefix under which the store's keys are kept in etcd.
///
/// No store key is empty, so the bare prefix is free for use as the *marker* key. Every write also
/// sets the marker, unless its transaction has no room for another operation. Readers of the store
/// never see the marker.
///
/// The marker has two uses. Its etcd version counts the writes, so a version that falls reveals
/// that etcd has been rolled back. Setting it also produces a watch event, which advances the
/// change feed.
#[derive(Clone)]
pub(super) struct Keys {
    prefix: Bytes,
}

impl Keys {
    pub(super) fn new(prefix: &str) -> Result<Self> {
        ensure!(!prefix.is_empty(), Invalid, "the etcd prefix is empty");
        // Without the slash, the prefix `east` would include the keys of `east-2`.
        let slash = if prefix.ends_with('/') { "" } else { "/" };
        Ok(Self {
            prefix: format!("{prefix}{slash}").into(),
        })
    }

    pub(super) fn prefix(&self) -> &Bytes {
        &self.prefix
    }

    /// Returns the end of the prefix's key range, which is exclusive.
    pub(super) fn end(&self) -> Bytes {
        prefix_range_end(&self.prefix)
    }

    /// Returns a request that reads the marker. This is the cheapest read that needs a quorum, so
    /// it also serves as the health probe.
    pub(super) fn read_marker(&self) -> pb::RangeRequest {
        pb::RangeRequest {
            key: self.prefix.clone(),
            ..Default::default()
        }
    }

    /// Returns a transaction that only sets the marker.
    pub(super) fn touch_marker(&self) -> pb::TxnRequest {
        txn(
            Vec::new(),
            [Request::Put(pb::PutRequest {
                key: self.prefix.clone(),
                ..Default::default()
            })],
        )
    }

    /// Returns a condition that holds if the marker has been set at least `version` times.
    pub(super) fn marker_has_reached(&self, version: i64) -> pb::Compare {
        pb::Compare {
            relation: pb::compare::Relation::Greater.into(),
            target: pb::compare::Target::Version.into(),
            key: self.prefix.clone(),
            version: Some(version - 1),
            mod_revision: None,
        }
    }

    /// Returns a transaction that tests the user's permissions. It has no effect, because its
    /// condition can never hold, but etcd still checks that the user may perform its operations.
    pub(super) fn permission_check(&self) -> pb::TxnRequest {
        let read = pb::RangeRequest {
            range_end: self.end(),
            count_only: true,
            ..self.read_marker()
        };
        let write = pb::DeleteRangeRequest {
            key: self.prefix.clone(),
            range_end: Bytes::new(),
        };
        txn(
            // No key is ever written at revision -1.
            vec![written_at_condition(self.prefix.clone(), -1)],
            [Request::Range(read), Request::DeleteRange(write)],
        )
    }

    /// Translates `transaction` into etcd's request.
    pub(super) fn transaction(&self, transaction: &Transaction) -> pb::TxnRequest {
        let conditions = transaction.conditions.iter();
        let compare = conditions.map(|Condition::WrittenAt { key, revision }| {
            written_at_condition(self.etcd_key(key), revision.cast_signed())
        });
        // If a transaction has no operations, an etcd member evaluates it against the member's own
        // copy, however stale. Adding a read makes the transaction linearizable.
        let read = transaction
            .operations
            .is_empty()
            .then(|| Request::Range(self.read_marker()));
        txn(
            compare.collect(),
            transaction
                .operations
                .iter()
                .map(|operation| self.operation(operation))
                .chain(read),
        )
    }

    /// Translates one of etcd's key-value pairs into an [`Entry`]. Returns `None` for the marker.
    pub(super) fn entry(&self, key_value: pb::KeyValue) -> Option<Entry> {
        let key = key_value
            .key
            .strip_prefix(&*self.prefix)
            .filter(|key| !key.is_empty())?;
        // Copy the key and the value, because a slice would keep the whole of a large message
        // alive.
        let [key, value] = [key, &key_value.value].map(Bytes::copy_from_slice);
        Some(Entry::new(
            key,
            value,
            key_value.mod_revision.cast_unsigned(),
        ))
    }

    /// Groups watch events into one commit for each revision after `after_revision`. A revision
    /// that only set the marker becomes an empty commit.
    pub(super) fn commits(&self, events: Vec<pb::Event>, after_revision: u64) -> Vec<Commit> {
        let mut commits: Vec<Commit> = Vec::new();
        for event in events {
            let kind = event.kind();
            let Some(key_value) = event.kv else {
                continue;
            };
            let revision = key_value.mod_revision.cast_unsigned();
            if revision > commits.last().map_or(after_revision, |last| last.revision) {
                commits.push(Commit::new(revision, Vec::new(), Vec::new()));
            }
            match (commits.last_mut(), self.entry(key_value), kind) {
                (Some(commit), Some(entry), pb::event::Kind::Put) => commit.written.push(entry),
                (Some(commit), Some(entry), pb::event::Kind::Delete) => {
                    commit.deleted.push(entry.key)
                }
                _ => {}
            }
        }
        commits
    }

    fn operation(&self, operation: &Operation) -> Request {
        let key = self.etcd_key(operation.key());
        match operation {
            Operation::Put { value, lease, .. } => {
                // `Some(0)` names a lease that was never granted, so the put must fail. But etcd
                // takes 0 to mean no lease, so send -1, an ID that etcd never grants.
                let lease =
                    lease.map_or(0, |lease| if lease == 0 { -1 } else { lease.cast_signed() });
                Request::Put(pb::PutRequest {
                    key,
                    value: value.clone(),
                    lease,
                })
            }
            Operation::Delete { .. } => Request::DeleteRange(pb::DeleteRangeRequest {
                key,
                range_end: Bytes::new(),
            }),
            Operation::DeletePrefix { .. } => Request::DeleteRange(pb::DeleteRangeRequest {
                range_end: prefix_range_end(&key),
                key,
            }),
        }
    }

    fn etcd_key(&self, key: &[u8]) -> Bytes {
        [&self.prefix, key].concat().into()
    }
}

/// Returns the first key that sorts after every key with the prefix `start`. Such a key always
/// exists, because our prefix ends in `/`.
fn prefix_range_end(start: &[u8]) -> Bytes {
    let mut end = start.to_vec();
    while end.pop_if(|byte| *byte == u8::MAX).is_some() {}
    if let Some(last) = end.last_mut() {
        *last += 1;
    }
    end.into()
}

/// Returns the condition that `key` was last written at `revision`.
fn written_at_condition(key: Bytes, revision: i64) -> pb::Compare {
    pb::Compare {
        target: pb::compare::Target::Mod.into(),
        key,
        mod_revision: Some(revision),
        ..Default::default()
    }
}

fn txn(compare: Vec<pb::Compare>, requests: impl IntoIterator<Item = Request>) -> pb::TxnRequest {
    let success = requests.into_iter().map(|request| pb::RequestOp {
        request: Some(request),
    });
    pb::TxnRequest {
        compare,
        success: success.collect(),
    }
}
