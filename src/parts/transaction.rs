//! What a store is asked to do in one step.

use std::{collections::HashSet, fmt};

use bytes::Bytes;

use crate::runtime::error::{Result, ensure};

/// Writes that happen together or not at all.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Transaction {
    /// What must all hold.
    pub conditions: Vec<Condition>,
    /// The writes. No put may overlap another operation.
    pub operations: Vec<Operation>,
}

/// What a transaction depends on. A store refuses, as `Unsupported`, one that it does not know.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Condition {
    /// A key has not changed.
    #[non_exhaustive]
    WrittenAt {
        /// The key.
        key: Bytes,
        /// The revision that must have last written it; 0 if it must be absent.
        revision: u64,
    },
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
    #[non_exhaustive]
    Delete {
        /// The key.
        key: Bytes,
    },
    /// Deletes a range of keys.
    #[non_exhaustive]
    DeletePrefix {
        /// What they start with.
        prefix: Bytes,
    },
}

impl Transaction {
    /// The most conditions, and the most operations, that one may have. This is etcd's default.
    pub const MAX_OPERATIONS: usize = 128;
    /// The most that its keys and values may add up to. This is etcd's default.
    pub const MAX_BYTES: usize = 3 << 19;

    /// Requires that `revision` last wrote `key`, or with 0 that `key` is absent.
    #[must_use]
    pub fn when(mut self, key: impl Into<Bytes>, revision: u64) -> Self {
        self.conditions.push(Condition::WrittenAt {
            key: key.into(),
            revision,
        });
        self
    }

    /// Sets `key`, under `lease` if one is given.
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

    /// Deletes `key`.
    #[must_use]
    pub fn delete(mut self, key: impl Into<Bytes>) -> Self {
        self.operations.push(Operation::Delete { key: key.into() });
        self
    }

    /// Deletes every key that starts with `prefix`.
    #[must_use]
    pub fn delete_prefix(mut self, prefix: impl Into<Bytes>) -> Self {
        self.operations.push(Operation::DeletePrefix {
            prefix: prefix.into(),
        });
        self
    }

    /// Holds it to etcd's rules on size and overlap, so that every store refuses alike. Near the limit, etcd's
    /// framing and prefix can still make it too large there.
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
    pub(crate) fn key(&self) -> &Bytes {
        let (Self::Put { key, .. } | Self::Delete { key } | Self::DeletePrefix { prefix: key }) =
            self;
        key
    }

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
