//! The [`Store`] trait: the key-value store in which a cluster keeps its state.

use std::{fmt, time::Duration};

use bytes::Bytes;

use super::transaction::Transaction;
use crate::runtime::{BoxFuture, error::Result, expiry::Expiry};

/// An ordered key-value store with atomic compare-and-swap, a change feed and leases. This is the
/// subset of etcd that a cluster needs.
///
/// Keys are arbitrary non-empty byte strings, in bytewise order. Values include the cluster's
/// private keys, so protect them accordingly.
///
/// # Revisions
///
/// The store has a single counter, its *revision*, which must never decrease. Every transaction
/// that changes something gets a new, higher revision, which all of its writes share. No write may
/// have revision 0, because conditions use 0 to mean that a key is absent.
///
/// # How a cluster uses the store
///
/// A cluster keeps a copy of the whole store in memory and serves reads from that copy. It loads
/// the copy with [`snapshot`](Self::snapshot), and keeps it current by calling
/// [`changes`](Self::changes) in a loop. After each [`commit`](Self::commit), it waits until the
/// change feed has delivered the outcome's revision.
///
/// # Errors
///
/// Any method may fail with `Unavailable` if the backend is unreachable, and with `Internal` if the
/// stored data is damaged.
pub trait Store: Send + Sync + 'static {
    /// Returns whether other servers of the same cluster use this store concurrently.
    ///
    /// If the store is shared, the servers elect a leader, and each server keeps checking that it
    /// can reach the store. A store that wraps another store must return the inner store's value.
    fn is_shared(&self) -> bool;

    /// Returns whether the store's contents survive the process. The default is `true`.
    ///
    /// If the store is durable and ACLs are off, then by default only root and the server's own
    /// operating system user may fetch private keys or change who has access.
    fn is_durable(&self) -> bool {
        true
    }

    /// Returns a consistent copy of the whole store at a single revision, sorted by key.
    fn snapshot(&self) -> BoxFuture<'_, Result<Snapshot>>;

    /// Applies all operations of `transaction` atomically if all of its conditions hold, and
    /// otherwise applies none.
    ///
    /// A condition that does not hold is not an error: return an [`Outcome`] whose `committed` is
    /// `false`.
    ///
    /// Commits must be linearizable. Even a transaction with no operations must observe every
    /// earlier commit, because servers use an empty transaction as a read barrier. In every case,
    /// [`changes`](Self::changes) must eventually reach the outcome's revision.
    ///
    /// # Errors
    ///
    /// - Whatever [`Transaction::check`] returns. An implementation must reject every transaction
    ///   that `check` rejects.
    /// - `NotFound` if a put names a lease that has expired, was revoked or never existed.
    /// - `Unsupported` if the transaction has a kind of condition or operation that the
    ///   implementation does not know.
    /// - `TimedOut` if the backend did not respond, so that the transaction may or may not have
    ///   been applied.
    fn commit(&self, transaction: Transaction) -> BoxFuture<'_, Result<Outcome>>;

    /// Waits until there is at least one commit after `revision`, then returns the commits that
    /// follow `revision`, oldest first and without gaps.
    ///
    /// Returns `None` if some of those commits are no longer in the store's history. The reader
    /// then starts again from a new [`snapshot`](Self::snapshot), so a store is free to bound its
    /// history.
    ///
    /// The future must be cancel safe: a reader that drops it and calls again with the same
    /// `revision` must not miss a commit.
    fn changes(&self, revision: u64) -> BoxFuture<'_, Result<Option<Vec<Commit>>>>;

    /// Creates a lease and returns its ID, which must not be 0.
    ///
    /// The lease expires if it is not renewed for `ttl`. The keys that were put under the lease are
    /// then deleted, and the deletion appears in [`changes`](Self::changes) like any other commit.
    fn grant_lease(&self, ttl: Duration) -> BoxFuture<'_, Result<u64>>;

    /// Restarts a lease's time to live.
    ///
    /// # Errors
    ///
    /// Fails with `NotFound` if the lease has expired or was revoked.
    fn renew_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>>;

    /// Ends a lease immediately and deletes its keys. Succeeds if the lease has already ended.
    fn revoke_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>>;

    /// Returns the expiry times of the certificate files that the store needs to reach its backend,
    /// so that the cluster can report them.
    ///
    /// Each item is named after a file's path and holds the earliest expiry among the certificates
    /// in that file. The default implementation returns an empty list.
    fn certificate_expiries(&self) -> Vec<Expiry> {
        Vec::new()
    }
}

/// The result of [`Store::commit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// Whether all conditions held, so that the operations were applied.
    pub committed: bool,
    /// The store's revision after the transaction, whether or not the transaction was applied.
    pub revision: u64,
}

impl Outcome {
    /// Creates an outcome. Intended for implementations of [`Store`].
    pub fn new(committed: bool, revision: u64) -> Self {
        Self {
            committed,
            revision,
        }
    }
}

/// The contents of the whole store at one revision, returned by [`Store::snapshot`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Snapshot {
    /// The store's revision when the snapshot was taken.
    pub revision: u64,
    /// Every entry in the store, sorted by key.
    pub entries: Vec<Entry>,
}

impl Snapshot {
    /// Creates a snapshot. Intended for implementations of [`Store`].
    pub fn new(revision: u64, entries: Vec<Entry>) -> Self {
        Self { revision, entries }
    }
}

/// The changes made at one revision, returned by [`Store::changes`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Commit {
    /// The revision at which the changes were made.
    pub revision: u64,
    /// The entries that were created or replaced.
    pub written: Vec<Entry>,
    /// The keys that were deleted. A prefix deletion is listed as the individual keys that it
    /// removed.
    pub deleted: Vec<Bytes>,
}

impl Commit {
    /// Creates a commit. Intended for implementations of [`Store`].
    pub fn new(revision: u64, written: Vec<Entry>, deleted: Vec<Bytes>) -> Self {
        Self {
            revision,
            written,
            deleted,
        }
    }
}

/// A key and its value in a [`Store`].
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The key.
    pub key: Bytes,
    /// The value. It may contain private keys, so the `Debug` output omits it.
    pub value: Bytes,
    /// The revision at which the key was last written, like etcd's `mod_revision`.
    pub revision: u64,
}

impl Entry {
    /// Creates an entry. Intended for implementations of [`Store`].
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
