//! The names of the cluster at the other end of a peering.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct RemoteCluster {
    pub(crate) partition: String,
    pub(crate) datacenter: String,
}

impl RemoteCluster {
    /// Whatever a peer calls itself, cut down to what is safe to store and show.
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
