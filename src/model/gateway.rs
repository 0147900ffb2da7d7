//! How a mesh gateway records its listeners in the catalog, and which listener each client should
//! dial.
//!
//! A gateway stores its bind address, its machine's IP addresses and its active listeners as tagged
//! addresses with the prefix `meshpact-`. A *tag* here is the key of a tagged address, and not a
//! service tag. These tagged addresses are removed before the gateway is advertised to a peer.
//!
//! A *network* is a set of address ranges in the `gateway-networks` config entry. Only callers on a
//! *trusted* network may use a gateway for internal and outbound traffic.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use super::{
    address::HostPort, config::networks::GatewayNetworks, instance::Instance, name::PeerName,
    service::ServiceAddress, tunnel::dials_out,
};

/// The prefix of every tag that this module writes.
const TAG_PREFIX: &str = "meshpact-";
/// The tag that holds `GatewayAddresses::bound`.
const BOUND_TAG: &str = "meshpact-bound";
/// The prefix of the numbered tags that hold `GatewayAddresses::host`.
const HOST_TAG_PREFIX: &str = "meshpact-host-";
/// The prefix of the numbered tags that hold `GatewayAddresses::listening`.
const LISTENER_TAG_PREFIX: &str = "meshpact-listener-";

/// The addresses that one gateway could listen on, and the addresses that it does listen on.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct GatewayAddresses {
    /// The gateway's configured bind address. All of the gateway's listeners use this port.
    pub(crate) bound: SocketAddr,
    /// The IP addresses of the machine that the gateway runs on.
    pub(crate) host: BTreeSet<IpAddr>,
    /// The addresses that the gateway listens on within the networks of the `gateway-networks`
    /// entry.
    pub(crate) listening: BTreeSet<IpAddr>,
    /// Whether the gateway dials out, and so listens only on trusted networks.
    pub(crate) dials_out: bool,
}

impl GatewayAddresses {
    /// Reads the addresses that `gateway` has recorded in its tagged addresses. Returns `None` if
    /// the gateway has not recorded them.
    pub(crate) fn from_instance(gateway: &Instance) -> Option<Self> {
        let tagged = &gateway.service.tagged_addresses;
        let addresses_with_prefix = |prefix| {
            let matching = tagged.iter().filter(|(tag, _)| tag.starts_with(prefix));
            matching
                .filter_map(|(_, entry)| entry.address.parse().ok())
                .collect()
        };
        let bound = tagged.get(BOUND_TAG)?;
        let bound = SocketAddr::new(bound.address.parse().ok()?, bound.port);
        Some(Self {
            bound,
            host: addresses_with_prefix(HOST_TAG_PREFIX),
            listening: addresses_with_prefix(LISTENER_TAG_PREFIX),
            dials_out: dials_out(gateway),
        })
    }

    /// Records these addresses in the tagged addresses of `gateway`, replacing any that were
    /// recorded earlier.
    pub(crate) fn write_to(&self, gateway: &mut Instance) {
        let with_port = |ip: &IpAddr| ServiceAddress {
            address: ip.to_string(),
            port: self.bound.port(),
        };
        let tagged = &mut gateway.service.tagged_addresses;
        tagged.retain(|tag, _| !tag.starts_with(TAG_PREFIX));
        tagged.insert(BOUND_TAG.into(), with_port(&self.bound.ip()));
        for (prefix, addresses) in [
            (HOST_TAG_PREFIX, &self.host),
            (LISTENER_TAG_PREFIX, &self.listening),
        ] {
            tagged.extend(
                addresses
                    .iter()
                    .enumerate()
                    .map(|(index, ip)| (format!("{prefix}{index}"), with_port(ip))),
            );
        }
    }

    /// Returns the addresses within `networks` that the gateway should listen on.
    pub(crate) fn desired_listeners(&self, networks: Option<&GatewayNetworks>) -> BTreeSet<IpAddr> {
        let Some(networks) = networks else {
            return BTreeSet::new();
        };
        let bound = self.bound.ip();
        let mut listeners = networks.addresses_in_networks(&self.host);
        if !bound.is_unspecified() && networks.network_containing(bound).is_some() {
            listeners.insert(bound);
        }
        if self.dials_out {
            listeners.retain(|ip| {
                networks
                    .network_containing(*ip)
                    .is_some_and(|it| it.trusted)
            });
        }
        listeners
    }

    /// Returns whether the socket at the configured bind address already accepts connections to
    /// `address`, so that `address` needs no separate listener.
    pub(crate) fn is_served_by_bound_socket(&self, address: IpAddr) -> bool {
        let bound = self.bound.ip();
        bound == address || (bound.is_unspecified() && (bound.is_ipv6() || address.is_ipv4()))
    }
}

/// Returns the gateway instances to advertise to `peer`.
///
/// If `networks` assigns the peer to a network, the result has one instance for each gateway
/// listener on that network. Otherwise each gateway is advertised once, at its registered
/// addresses. A dial-out gateway is never advertised.
pub(crate) fn advertised_to(
    peer: &PeerName,
    gateways: &[Arc<Instance>],
    networks: Option<&GatewayNetworks>,
) -> Vec<Arc<Instance>> {
    let peer_network =
        networks.and_then(|networks| Some((networks, networks.network_for_peer(peer)?)));
    let mut advertised = Vec::new();
    for gateway in gateways.iter().filter(|gateway| !dials_out(gateway)) {
        let mut untagged = Instance::clone(gateway);
        untagged
            .service
            .tagged_addresses
            .retain(|tag, _| !tag.starts_with(TAG_PREFIX));
        let Some((networks, network)) = peer_network else {
            advertised.push(Arc::new(untagged));
            continue;
        };
        let Some(gateway_addresses) = GatewayAddresses::from_instance(gateway) else {
            continue;
        };
        for ip in gateway_addresses
            .listening
            .iter()
            .filter(|ip| networks.network_containing(**ip) == Some(network))
        {
            let mut listener = untagged.clone();
            // A WAN address forwards outside traffic to the configured bind address. Keep the WAN
            // address only if this listener is on an untrusted network, and is served by the socket
            // at that bind address.
            let keeps_wan_address =
                !network.trusted && gateway_addresses.is_served_by_bound_socket(*ip);
            listener
                .service
                .tagged_addresses
                .retain(|tag, _| keeps_wan_address && tag == "wan");
            listener.service.address = ip.to_string();
            listener.service.port = gateway_addresses.bound.port();
            advertised.push(Arc::new(listener));
        }
    }
    advertised
}

/// Returns the address at which this cluster's own proxies and servers dial `gateway`.
///
/// If networks are configured and the gateway has recorded its listeners, the address is a listener
/// on a trusted network, or `None` if there is no such listener. Otherwise it is the gateway's
/// registered address.
pub(crate) fn internal_address(
    gateway: &Instance,
    networks: Option<&GatewayNetworks>,
) -> Option<HostPort> {
    let (Some(networks), Some(gateway_addresses)) =
        (networks, GatewayAddresses::from_instance(gateway))
    else {
        return gateway.address().ok();
    };
    let is_trusted = |ip: &&IpAddr| {
        networks
            .network_containing(**ip)
            .is_some_and(|network| network.trusted)
    };
    // Prefer the configured bind address, then any address that is not loopback.
    let best = gateway_addresses
        .listening
        .iter()
        .filter(is_trusted)
        .min_by_key(|ip| (**ip != gateway_addresses.bound.ip(), ip.is_loopback()));
    HostPort::from_bound_address(SocketAddr::new(*best?, gateway_addresses.bound.port()))
}
