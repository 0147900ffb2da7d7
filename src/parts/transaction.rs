//! The conditional, atomic writes that a [`Store`](super::Store) commits, and the limits that every
//! store enforces on them.

use std::{collections::HashSet, fmt};

use bytes::Bytes;

use crate::runtime::error::{Result, ensure};

/// A set of writes that [`Store::commit`](super::Store::commit) applies atomically, provided that
/// all conditions hold.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Transaction {
    /// The conditions that must all hold for the operations to be applied.
    pub conditions: Vec<Condition>,
    /// The writes. A key that is put may not be put again or deleted in the same transaction.
    /// Deletions may overlap each other.
    pub operations: Vec<Operation>,
}

/// A precondition of a [`Transaction`].
///
/// More variants may be added. A store must reject a variant that it does not know as
/// `Unsupported`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Condition {
    /// Holds if a key was last written at a given revision.
    #[non_exhaustive]
    WrittenAt {
        /// The key to check.
        key: Bytes,
        /// The revision at which the key must have last been written, or 0 if the key must be
        /// absent.
        revision: u64,
    },
}

/// A single write in a [`Transaction`].
///
/// More variants may be added. A store must reject a variant that it does not know as
/// `Unsupported`.
#[derive(Clone)]
#[non_exhaustive]
pub enum Operation {
    /// Creates or replaces a key.
    #[non_exhaustive]
    Put {
        /// The key to write.
        key: Bytes,
        /// The new value.
        value: Bytes,
        /// The lease to attach the key to, if any. The key is deleted when the lease ends.
        lease: Option<u64>,
    },
    /// Deletes a key. Does nothing if the key does not exist.
    #[non_exhaustive]
    Delete {
        /// The key to delete.
        key: Bytes,
    },
    /// Deletes every key that starts with a prefix.
    #[non_exhaustive]
    DeletePrefix {
        /// The prefix of the keys to delete.
        prefix: Bytes,
    },
}

impl Transaction {
    /// The maximum number of conditions in a transaction and, separately, the maximum number of
    /// operations. This is etcd's default limit.
    pub const MAX_OPERATIONS: usize = 128;
    /// The maximum total size of a transaction's keys and values: 1.5 MiB, which is etcd's default
    /// limit.
    pub const MAX_BYTES: usize = 3 << 19;

    /// Adds the condition that `key` was last written at `revision`. A `revision` of 0 requires the
    /// key to be absent.
    #[must_use]
    pub fn when(mut self, key: impl Into<Bytes>, revision: u64) -> Self {
        self.conditions.push(Condition::WrittenAt {
            key: key.into(),
            revision,
        });
        self
    }

    /// Adds an operation that sets `key` to `value`, and attaches the key to `lease` if one is
    /// given.
    #[must_use]
    pub fn put(
        mut self,
        key: impl Into<Bytes>,
        value: impl Into<Bytes>,
        lease: Option<u64>,
    ) -> Self {
        self.operations.push(Operation::Put {
            key: key.into(),
            value: value.into(),
            lease,
        });
        self
    }

    /// Adds an operation that deletes `key`.
    #[must_use]
    pub fn delete(mut self, key: impl Into<Bytes>) -> Self {
        self.operations.push(Operation::Delete { key: key.into() });
        self
    }

    /// Adds an operation that deletes every key that starts with `prefix`.
    #[must_use]
    pub fn delete_prefix(mut self, prefix: impl Into<Bytes>) -> Self {
        self.operations.push(Operation::DeletePrefix {
            prefix: prefix.into(),
        });
        self
    }

    /// Checks the transaction against etcd's rules, so that all stores reject the same
    /// transactions.
    ///
    /// # Errors
    ///
    /// Fails with `TooLarge` if the transaction exceeds [`MAX_OPERATIONS`](Self::MAX_OPERATIONS) or
    /// [`MAX_BYTES`](Self::MAX_BYTES). Fails with `Invalid` if a key is empty, or if a key that is
    /// put is also put again or deleted.
    ///
    /// etcd can still reject a transaction that is just under the size limit, because etcd also
    /// counts its own framing and the store's key prefix.
    pub fn check(&self) -> Result<()> {
        let count = self.conditions.len().max(self.operations.len());
        ensure!(
            count <= Self::MAX_OPERATIONS,
            TooLarge,
            "a transaction of {count} operations is over the limit of {}",
            Self::MAX_OPERATIONS
        );
        let condition_keys = self
            .conditions
            .iter()
            .map(|Condition::WrittenAt { key, .. }| key);
        let keys = condition_keys.chain(self.operations.iter().map(Operation::key));
        ensure!(
            keys.clone().all(|key| !key.is_empty()),
            Invalid,
            "a key cannot be empty"
        );
        let mut bytes: usize = keys.map(Bytes::len).sum();
        let mut put_keys = HashSet::new();
        for operation in &self.operations {
            if let Operation::Put { key, value, .. } = operation {
                bytes += value.len();
                let is_only_write =
                    put_keys.insert(key) && !self.operations.iter().any(|other| other.deletes(key));
                ensure!(
                    is_only_write,
                    Invalid,
                    "a transaction writes the key {key:?} twice"
                );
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
    /// Returns the key that the operation writes, or the prefix that it deletes.
    pub(crate) fn key(&self) -> &Bytes {
        let (Self::Put { key, .. } | Self::Delete { key } | Self::DeletePrefix { prefix: key }) =
            self;
        key
    }

    /// Returns whether the operation deletes `key`.
    fn deletes(&self, key: &[u8]) -> bool {
        match self {
            Self::Put { .. } => false,
            Self::Delete { key: deleted } => deleted == key,
            Self::DeletePrefix { prefix } => key.starts_with(prefix),
        }
    }
}

impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self {
            Self::Put { .. } => "Put",
            Self::Delete { .. } => "Delete",
            Self::DeletePrefix { .. } => "DeletePrefix",
        };
        f.debug_tuple(name).field(self.key()).finish()
    }
}
