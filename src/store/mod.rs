//! Where a cluster keeps its state: the [`Store`] trait, and the replica that reads and writes
//! records through it.

mod contact;
mod contents;
#[cfg(feature = "etcd")]
mod etcd;
mod generation;
mod log;
mod memory;
mod record;
#[cfg(feature = "redb")]
mod redb;
mod replica;
#[cfg(feature = "server")]
mod restore;
mod servers;
mod view;
mod writer;

use std::{
    collections::HashSet,
    fmt,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use bytes::Bytes;

#[cfg(feature = "etcd")]
pub use self::etcd::{EtcdBuilder, EtcdStore};
pub use self::memory::MemoryStore;
#[cfg(feature = "redb")]
pub use self::redb::RedbStore;
pub(crate) use self::{
    record::{Record, key_segment},
    replica::{Replica, Table, Update},
    servers::Servers,
    writer::Writer,
};
#[cfg(feature = "server")]
pub(crate) use self::{restore::Image, servers::Server};
use crate::base::{
    BoxFuture,
    error::{Result, ensure},
};

/// Ordered byte keys with atomic compare-and-swap, a change feed and leases: the part of etcd that a
/// cluster needs.
///
/// Every transaction that changes something takes a higher *revision*.
pub trait Store: Send + Sync + 'static {
    /// Whether other servers of the cluster use it at the same time. If so they elect a leader, and each
    /// keeps checking that it can reach the store. By default a cluster has its store to itself.
    fn is_shared(&self) -> bool {
        false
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

    /// The certificate files that it needs in order to reach its data, each with the time at which the
    /// first certificate in it expires. By default there are none.
    fn certificate_expiries(&self) -> Vec<(PathBuf, SystemTime)> {
        Vec::new()
    }
}

/// Writes that happen together or not at all.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Transaction {
    /// Keys, each with the revision that must have last written it; 0 if it must be absent.
    pub conditions: Vec<(Bytes, u64)>,
    /// The writes. No put may overlap another operation.
    pub operations: Vec<Operation>,
}

/// One write. A store refuses, as `Unsupported`, one that it does not know.
#[derive(Clone)]
#[non_exhaustive]
pub enum Operation {
    /// Sets a key.
    #[non_exhaustive]
    Put {
        /// The key.
        key: Bytes,
        /// Its new value.
        value: Bytes,
        /// The lease that it ends with, if any.
        lease: Option<u64>,
    },
    /// Deletes a key, if it exists.
    Delete(Bytes),
    /// Deletes every key that starts with these bytes.
    DeletePrefix(Bytes),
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

/// The whole store at one revision.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Snapshot {
    /// That revision.
    pub revision: u64,
    /// Every key, in order.
    pub entries: Vec<Entry>,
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

impl Transaction {
    /// The most conditions, and the most operations, that one may have. This is etcd's default.
    pub const MAX_OPERATIONS: usize = 128;
    /// The most that its keys and values may add up to. This is etcd's default.
    pub const MAX_BYTES: usize = 3 << 19;

    /// Requires that `revision` last wrote `key`, or with 0 that `key` is absent.
    #[must_use]
    pub fn when(mut self, key: impl Into<Bytes>, revision: u64) -> Self {
        self.conditions.push((key.into(), revision));
        self
    }

    /// Sets `key`, under `lease` if one is given.
    #[must_use]
    pub fn put(mut self, key: impl Into<Bytes>, value: impl Into<Bytes>, lease: Option<u64>) -> Self {
        self.operations.push(Operation::Put { key: key.into(), value: value.into(), lease });
        self
    }

    /// Deletes `key`.
    #[must_use]
    pub fn delete(mut self, key: impl Into<Bytes>) -> Self {
        self.operations.push(Operation::Delete(key.into()));
        self
    }

    /// Deletes every key that starts with `prefix`.
    #[must_use]
    pub fn delete_prefix(mut self, prefix: impl Into<Bytes>) -> Self {
        self.operations.push(Operation::DeletePrefix(prefix.into()));
        self
    }

    /// Refuses what etcd would, so that what runs on one store runs on all.
    pub fn check(&self) -> Result<()> {
        let count = self.conditions.len().max(self.operations.len());
        ensure!(
            count <= Self::MAX_OPERATIONS,
            TooLarge,
            "a transaction of {count} operations is over the limit of {}",
            Self::MAX_OPERATIONS
        );
        ensure!(self.conditions.iter().all(|(key, _)| !key.is_empty()), Invalid, "a key cannot be empty");
        let mut bytes: usize = self.conditions.iter().map(|(key, _)| key.len()).sum();
        let mut puts = HashSet::new();
        for operation in &self.operations {
            bytes += operation.key().len();
            ensure!(!operation.key().is_empty(), Invalid, "a key cannot be empty");
            if let Operation::Put { key, value, .. } = operation {
                bytes += value.len();
                let alone = puts.insert(key) && !self.operations.iter().any(|other| other.deletes(key));
                ensure!(alone, Invalid, "a transaction writes the key {key:?} twice");
            }
        }
        ensure!(
            bytes <= Self::MAX_BYTES,
            TooLarge,
            "a transaction of {bytes} bytes is over the limit of {}",
            Self::MAX_BYTES
        );
        Ok(())
    }
}

impl Operation {
    fn key(&self) -> &Bytes {
        let (Self::Put { key, .. } | Self::Delete(key) | Self::DeletePrefix(key)) = self;
        key
    }

    fn deletes(&self, key: &[u8]) -> bool {
        match self {
            Self::Put { .. } => false,
            Self::Delete(deleted) => deleted == key,
            Self::DeletePrefix(prefix) => key.starts_with(prefix),
        }
    }
}

impl Outcome {
    /// An outcome, for implementations of [`Store`].
    pub fn new(committed: bool, revision: u64) -> Self {
        Self { committed, revision }
    }
}

impl Snapshot {
    /// A snapshot, for implementations of [`Store`].
    pub fn new(revision: u64, entries: Vec<Entry>) -> Self {
        Self { revision, entries }
    }
}

impl Commit {
    /// A commit, for implementations of [`Store`].
    pub fn new(revision: u64, written: Vec<Entry>, deleted: Vec<Bytes>) -> Self {
        Self { revision, written, deleted }
    }
}

impl Entry {
    /// An entry, for implementations of [`Store`].
    pub fn new(key: Bytes, value: Bytes, revision: u64) -> Self {
        Self { key, value, revision }
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { conditions, operations } = self;
        f.debug_struct("Transaction").field("conditions", conditions).field("operations", operations).finish()
    }
}

impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self {
            Self::Put { .. } => "Put",
            Self::Delete(_) => "Delete",
            Self::DeletePrefix(_) => "DeletePrefix",
        };
        f.debug_tuple(name).field(self.key()).finish()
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
