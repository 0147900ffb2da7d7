//! [`ConfigChange`]: a write or deletion of one config entry, with an optional check-and-set index.

use super::{ConfigEntry, key::ConfigKey};

/// A write or deletion of one config entry.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConfigChange {
    /// The entry's key.
    pub key: ConfigKey,
    /// The entry's new content, or `None` to delete the entry.
    pub entry: Option<ConfigEntry>,
    /// If set, the change fails with a `Conflict` error unless the stored entry has this modify
    /// index. 0 means that the entry must not exist.
    pub if_index: Option<u64>,
}

impl ConfigChange {
    /// Returns a change that creates or replaces `entry`.
    pub fn put(entry: ConfigEntry) -> Self {
        Self {
            key: entry.key().clone(),
            entry: Some(entry),
            if_index: None,
        }
    }

    /// Returns a change that deletes the entry with `key`, if the entry exists.
    pub fn delete(key: ConfigKey) -> Self {
        Self {
            key,
            entry: None,
            if_index: None,
        }
    }

    /// Makes the change conditional on the stored entry having the modify index `index`. Pass 0 to
    /// require that the entry does not exist.
    #[must_use]
    pub fn if_index(self, index: u64) -> Self {
        Self {
            if_index: Some(index),
            ..self
        }
    }
}
