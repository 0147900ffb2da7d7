//! The [`Store`] trait: the key-value store in which a cluster keeps its state.

use std::{fmt, time::Duration};

use bytes::Bytes;

use super::transaction::Transaction;
use crate::runtime::{BoxFuture, error::Result, expiry::Expiry};

/// Ordered byte keys with atomic compare-and-swap, a change feed and leases: the part of etcd that a
/// cluster needs.
///
/// Every transaction that changes something takes a higher *revision*.
pub trait Store: Send + Sync + 'static {
    /// Whether other servers of the cluster use it at the same time. If so they elect a leader, and each
    /// keeps checking that it can reach the store. A store that wraps another must give that one's answer.
    fn is_shared(&self) -> bool;

    /// Whether its contents outlast the process, which is the default. A server without ACLs guards the keys and
    /// the policy in such a store against the other users of its machine.
    fn is_durable(&self) -> bool {
        true
    }

    /// Everything in the store, at one revision.
    fn snapshot(&self) -> BoxFuture<'_, Result<Snapshot>>;

    /// Applies all of `transaction` if its conditions hold, or else none of it. Must refuse what
    /// [`Transaction::check`] refuses. Even one that writes nothing sees every earlier commit, and the
    /// feed reaches the revision of its outcome.
    fn commit(&self, transaction: Transaction) -> BoxFuture<'_, Result<Outcome>>;

    /// Waits for commits after `revision` and returns them in order. `None` means that some have
    /// been forgotten, and the reader must take a new snapshot.
    fn changes(&self, revision: u64) -> BoxFuture<'_, Result<Option<Vec<Commit>>>>;

    /// A new lease. The keys put under it are deleted when it goes unrenewed for `ttl`.
    fn grant_lease(&self, ttl: Duration) -> BoxFuture<'_, Result<u64>>;

    /// Starts a lease's time again. Fails with `NotFound` if it has ended.
    fn renew_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>>;

    /// Ends a lease now, if it has not ended.
    fn revoke_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>>;

    /// The certificate files that it needs in order to reach its data, by path, each with the time at which
    /// the first certificate in it expires. By default there are none.
    fn certificate_expiries(&self) -> Vec<Expiry> {
        Vec::new()
    }
}

/// What became of a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// Whether its conditions held.
    pub committed: bool,
    /// The store's revision afterwards.
    pub revision: u64,
}

impl Outcome {
    /// An outcome, for implementations of [`Store`].
    pub fn new(committed: bool, revision: u64) -> Self {
        Self {
            committed,
            revision,
        }
    }
}

/// The whole store at one revision.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Snapshot {
    /// That revision.
    pub revision: u64,
    /// Every key, in order.
    pub entries: Vec<Entry>,
}

impl Snapshot {
    /// A snapshot, for implementations of [`Store`].
    pub fn new(revision: u64, entries: Vec<Entry>) -> Self {
        Self { revision, entries }
    }
}

/// What one transaction changed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Commit {
    /// The revision that it took.
    pub revision: u64,
    /// The keys that it set.
    pub written: Vec<Entry>,
    /// The keys that it deleted.
    pub deleted: Vec<Bytes>,
}

impl Commit {
    /// A commit, for implementations of [`Store`].
    pub fn new(revision: u64, written: Vec<Entry>, deleted: Vec<Bytes>) -> Self {
        Self {
            revision,
            written,
            deleted,
        }
    }
}

/// A key with its value.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The key.
    pub key: Bytes,
    /// The value. It may hold private keys, and is left out of `Debug`.
    pub value: Bytes,
    /// The revision that last wrote it.
    pub revision: u64,
}

impl Entry {
    /// An entry, for implementations of [`Store`].
    pub fn new(key: Bytes, value: Bytes, revision: u64) -> Self {
        Self {
            key,
            value,
            revision,
        }
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Entry")
            .field("key", &self.key)
            .field("revision", &self.revision)
            .finish_non_exhaustive()
    }
}
