//! The [`Streams`] trait, which tells a gateway where it may relay peering streams.

use serde::{Deserialize, Serialize};

use crate::{
    model::{HostPort, Partition, address::Reach},
    runtime::{BoxFuture, error::Result, watch::Watch},
};

/// Where a gateway learns which peering ports it relays to.
pub(crate) trait Streams: Send + Sync {
    /// Empty unless `partition` peers through gateways.
    fn routes(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Vec<StreamRoute>>>>;
}

/// A peering port: this cluster's own, or that of a cluster which it dials.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct StreamRoute {
    pub(crate) server_name: String,
    #[serde(default)]
    pub(crate) addresses: Vec<HostPort>,
    pub(crate) is_own: bool,
    pub(crate) over_loopback: bool,
}

impl StreamRoute {
    pub(crate) fn reach(&self) -> Reach {
        if self.is_own {
            Reach::Local
        } else {
            Reach::of_peer(self.over_loopback)
        }
    }
}
