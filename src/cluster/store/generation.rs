//! Which keys of the store are the cluster's records. A restore fills a new *generation*, and one write
//! makes it current.
//!
//! ```text
//! ~generation   the current generation, absent until the first restore
//! ~…            state of the running servers, which survives a restore
//! @<id>/<key>   a record of a restored generation
//! <key>         a record of the first generation
//! ```

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub(super) const GENERATION_KEY: &str = "~generation";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Generation {
    pub(crate) prefix: String,
    /// What is added to a revision to make an index, so that indexes keep rising in another store.
    pub(super) offset: u64,
}

impl Generation {
    /// Where the record, chunk or prefix `key` stands in the store.
    pub(super) fn store_key(&self, key: impl AsRef<[u8]>) -> Bytes {
        let key = key.as_ref();
        let prefix = if is_runtime_key(key) {
            ""
        } else {
            &self.prefix
        };
        [prefix.as_bytes(), key].concat().into()
    }

    /// The reverse. `None` for a key of another generation.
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

/// Whether `key` belongs to the running servers, and to no generation.
pub(super) fn is_runtime_key(key: &[u8]) -> bool {
    key.starts_with(b"~")
}
