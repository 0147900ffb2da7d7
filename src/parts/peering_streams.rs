//! The [`PeeringStreamRoutes`] trait, which supplies the destinations to which a gateway may relay
//! peering streams. A peering stream is the long-lived gRPC stream between the servers of two
//! peered clusters.

use serde::{Deserialize, Serialize};

use crate::{
    model::{HostPort, Partition, address::DialPolicy},
    runtime::{BoxFuture, error::Result, watch::Watch},
};

/// A source of the peering ports to which a mesh gateway may relay peering streams.
pub(crate) trait PeeringStreamRoutes: Send + Sync {
    /// Watches the routes for the gateways of `partition`. The list is empty unless the partition
    /// is configured to peer through mesh gateways.
    fn routes(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Vec<StreamRoute>>>>;
}

/// A peering port that a gateway may relay to. The port belongs either to this cluster or to a peer
/// that this cluster dials.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct StreamRoute {
    /// The TLS server name (SNI) that selects this route.
    pub(crate) server_name: String,
    #[serde(default)]
    pub(crate) addresses: Vec<HostPort>,
    /// Whether the port belongs to this cluster rather than to a peer.
    pub(crate) is_own: bool,
    /// Whether the peering runs over loopback, in which case the peer's addresses may be loopback
    /// addresses.
    pub(crate) over_loopback: bool,
}

impl StreamRoute {
    /// Returns the policy that limits which IP addresses the gateway may dial for this route.
    /// Addresses that a peer supplied are restricted, because peers are not trusted.
    pub(crate) fn dial_policy(&self) -> DialPolicy {
        if self.is_own {
            DialPolicy::Local
        } else {
            DialPolicy::for_peer(self.over_loopback)
        }
    }
}
