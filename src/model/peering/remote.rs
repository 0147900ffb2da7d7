//! The names that the cluster at the other end of a peering reports for itself.

use serde::{Deserialize, Serialize};

/// The peer's own partition and datacenter names. They come from the peer, and are not validated as
/// names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct RemoteCluster {
    pub(crate) partition: String,
    pub(crate) datacenter: String,
}

impl RemoteCluster {
    /// Creates the value from untrusted names. Control characters are removed and each name is
    /// truncated to 128 characters, so that the names are safe to store and display.
    pub(crate) fn sanitized(partition: &str, datacenter: &str) -> Self {
        let sanitize = |text: &str| {
            text.chars()
                .filter(|ch| !ch.is_control())
                .take(128)
                .collect()
        };
        Self {
            partition: sanitize(partition),
            datacenter: sanitize(datacenter),
        }
    }
}
