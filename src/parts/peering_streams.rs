//! The [`PeeringStreamRoutes`] trait, which supplies the destinations to which a gateway may relay
//! peering streams. A peering stream is the long-lived gRPC stream between the servers of two
//! peered clusters.

use serde::{Deserialize, Serialize};

use crate::{
    model::{HostPort, Partition, address::DialPolicy},
    runtime::{BoxFuture, error::Result, watch::Watch},
};

/// A source of the peering ports to which a mesh gateway may relay peering streams.
///
/// Only a backend that peers through mesh gateways needs this trait. Set it with
/// [`MeshBuilder::peering_stream_routes`](crate::MeshBuilder::peering_stream_routes).
///
/// # Errors
///
/// A read method fails only if it cannot supply a first value: with `Unavailable` if the backend is
/// unreachable, or `Denied` if the backend refuses this process.
pub trait PeeringStreamRoutes: Send + Sync + 'static {
    /// Watches the routes for the gateways of `partition`. The list is empty unless the partition
    /// is configured to peer through mesh gateways.
    fn routes(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Vec<StreamRoute>>>>;
}

/// A peering port that a gateway may relay to. The port belongs either to this cluster or to a peer
/// that this cluster dials.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct StreamRoute {
    /// The TLS server name (SNI) that selects this route.
    pub server_name: String,
    /// The addresses of the peering port.
    #[serde(default)]
    pub addresses: Vec<HostPort>,
    /// Whether the port belongs to this cluster rather than to a peer. A gateway does not dial
    /// a peer's port at a link-local address, nor at a loopback address unless `over_loopback` is
    /// set.
    pub is_own: bool,
    /// Whether the peering runs over loopback, in which case the peer's addresses may be loopback
    /// addresses.
    pub over_loopback: bool,
}

impl StreamRoute {
    /// Creates the route to the peering port of a peer that is on another machine.
    pub fn new(server_name: &str, addresses: Vec<HostPort>) -> Self {
        Self {
            server_name: server_name.into(),
            addresses,
            is_own: false,
            over_loopback: false,
        }
    }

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
