//! Generations, which make a snapshot restore atomic.
//!
//! A *generation* is a complete set of the cluster's records under one key prefix. A restore fills
//! a new generation, and then makes it current with a single write.
//!
//! ```text
//! ~generation   the current generation, absent until the first restore
//! ~…            state of the running servers, which survives a restore
//! @<id>/<key>   a record of a restored generation
//! <key>         a record of the first generation
//! ```

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// The key of the record that names the current generation.
pub(super) const GENERATION_KEY: &str = "~generation";

/// The location of the cluster's records in the store.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Generation {
    /// The prefix of the store keys. It is empty for the first generation.
    pub(crate) prefix: String,
    /// The number that is added to a store revision to make the index that clients see, such as a
    /// `ModifyIndex`. It keeps indexes rising when a snapshot is restored into a store whose
    /// revisions are lower.
    pub(super) offset: u64,
}

impl Generation {
    /// Returns the *store key* for `key`, which may be a record's key, the key of one chunk of a
    /// large record, or a key prefix. The store key is `key` with this generation's prefix added,
    /// unless `key` starts with `~` (see `is_runtime_key`).
    pub(super) fn store_key(&self, key: impl AsRef<[u8]>) -> Bytes {
        let key = key.as_ref();
        let prefix = if is_runtime_key(key) {
            ""
        } else {
            &self.prefix
        };
        [prefix.as_bytes(), key].concat().into()
    }

    /// Reverses [`store_key`](Self::store_key). Returns `None` for a key of another generation.
    pub(crate) fn record_key(&self, key: &Bytes) -> Option<Bytes> {
        if is_runtime_key(key) {
            return Some(key.clone());
        }
        let rest = key
            .strip_prefix(self.prefix.as_bytes())
            .filter(|rest| !rest.starts_with(b"@"))?;
        Some(key.slice_ref(rest))
    }
}

/// Returns whether `key` is a *runtime key*, which holds state of the running servers, such as the
/// leader's ID. Such keys belong to no generation, so they are left out of snapshots and survive a
/// restore.
pub(super) fn is_runtime_key(key: &[u8]) -> bool {
    key.starts_with(b"~")
}
