//! Which keys of the store are the cluster's records. A restore fills a new *generation*, and one write
//! makes it current.
//!
//! ```text
//! ~generation   the current generation, absent until the first restore
//! ~…            what belongs to the running servers, and outlasts a restore
//! @<id>/<key>   a record of a restored generation
//! <key>         a record of the first generation
//! ```

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub(super) const POINTER: &str = "~generation";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Generation {
    pub(crate) prefix: String,
    /// What is added to a revision to make an index, so that indexes keep rising in another store.
    pub(super) offset: u64,
}

impl Generation {
    /// Where the record, chunk or prefix `key` stands in the store.
    pub(super) fn stored(&self, key: impl AsRef<[u8]>) -> Bytes {
        let key = key.as_ref();
        [
            if is_transient(key) {
                b""
            } else {
                self.prefix.as_bytes()
            },
            key,
        ]
        .concat()
        .into()
    }

    /// The reverse. `None` for a key of another generation.
    pub(crate) fn own(&self, key: &Bytes) -> Option<Bytes> {
        if is_transient(key) {
            return Some(key.clone());
        }
        let rest = key
            .strip_prefix(self.prefix.as_bytes())
            .filter(|rest| !rest.starts_with(b"@"))?;
        Some(key.slice_ref(rest))
    }
}

/// Whether `key` belongs to the running servers, and to no generation.
pub(super) fn is_transient(key: &[u8]) -> bool {
    key.starts_with(b"~")
}
