//! The builder of the `gateway-networks` entry.

use super::{
    accessors::accessors,
    entry::{self, TypedEntry, default_is_new, typed_entry},
    fields::Fields,
};
use crate::model::config::networks::FORMAT_VERSION;

/// The `gateway-networks` entry, named `default`, which says which networks a partition's gateways
/// listen on, and which network each peer uses.
///
/// ```
/// use meshpact::model::policy::{GatewayNetworks, Network};
///
/// GatewayNetworks::new()
///     .network(Network::new("private").cidrs(["10.0.0.0/8"]).trusted(true))
///     .network(Network::new("public").cidrs(["203.0.113.0/24"]).peers(["overseas"]))
///     .build()?;
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct GatewayNetworks(Fields);

/// A named set of address ranges in [`GatewayNetworks`].
#[derive(Clone, Debug)]
pub struct Network(Fields);

typed_entry!(GatewayNetworks, GatewayNetworks);
default_is_new!(GatewayNetworks);

impl GatewayNetworks {
    /// Starts the entry with no networks. The entry needs at least one.
    pub fn new() -> Self {
        Self(entry::named(Self::KIND, "default").with("metadata.v", FORMAT_VERSION))
    }

    /// Sets the partition. The default is the partition of the mesh that writes the entry.
    #[must_use]
    pub fn partition(self, partition: &str) -> Self {
        Self(self.0.with_text("Partition", partition))
    }

    accessors! {
        /// Replaces the networks. Their address ranges may not overlap.
        networks, get_networks: list(Network, network) = "Networks";
    }
}

impl Network {
    /// Starts an untrusted network. The network needs at least one address range.
    pub fn new(name: &str) -> Self {
        Self(Fields::new().with_text("Name", name))
    }

    /// Returns the network's name.
    pub fn get_name(&self) -> &str {
        self.0.text("Name").unwrap_or_default()
    }

    accessors! {
        /// Sets the address ranges, such as `10.0.0.0/8` or `fd00::/64`.
        cidrs, get_cidrs: texts = "CIDRs";
        /// Sets whether callers on this network may use a gateway to reach peers, other
        /// partitions and any service of the gateway's own partition. Other callers can reach only
        /// exported services and the peering port.
        trusted, get_trusted: value(bool) = "Trusted";
        /// Sets the peers that connect over this network. A peer can be in only one network.
        peers, get_peers: texts = "Peers";
        /// Sets how many gateways the network should have. A [`Plan`](crate::Plan) warns if there
        /// are fewer.
        gateways, get_gateways: value(u16) = "Gateways";
    }
}
