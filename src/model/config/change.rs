//! A write or a deletion of one config entry.

use super::{ConfigEntry, key::ConfigKey};

/// A write or deletion of one config entry.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConfigChange {
    /// The entry's key.
    pub key: ConfigKey,
    /// Its new content, or `None` to delete it.
    pub entry: Option<ConfigEntry>,
    /// The modify index that it must still have (0 for "absent"), or else the write is a `Conflict`.
    pub if_index: Option<u64>,
}

impl ConfigChange {
    /// Creates or replaces `entry`.
    pub fn put(entry: ConfigEntry) -> Self {
        Self {
            key: entry.key().clone(),
            entry: Some(entry),
            if_index: None,
        }
    }

    /// Deletes the entry at `key`, if there is one.
    pub fn delete(key: ConfigKey) -> Self {
        Self {
            key,
            entry: None,
            if_index: None,
        }
    }

    /// Makes the change only if the entry's modify index is `index`; 0 if it must not exist.
    #[must_use]
    pub fn if_index(self, index: u64) -> Self {
        Self {
            if_index: Some(index),
            ..self
        }
    }
}
