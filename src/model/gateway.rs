//! What a gateway's registration says about its networks, as tagged addresses that never leave the cluster.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use super::{
    address::HostPort, config::networks::GatewayNetworks, instance::Instance, name::PeerName,
    service::ServiceAddress,
};

const TAG_PREFIX: &str = "meshpact-";
const BOUND_TAG: &str = "meshpact-bound";
const HOST_TAG_PREFIX: &str = "meshpact-host-";
const LISTENER_TAG_PREFIX: &str = "meshpact-listener-";

/// Where one gateway can listen, and where it does.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Placement {
    /// The address that it was told to bind. Every listener has this port.
    pub(crate) bound: SocketAddr,
    pub(crate) host: BTreeSet<IpAddr>,
    /// The addresses in networks at which it is listening.
    pub(crate) listening: BTreeSet<IpAddr>,
}

impl Placement {
    /// `None` for a gateway that knows nothing of networks.
    pub(crate) fn of(gateway: &Instance) -> Option<Self> {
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
        })
    }

    pub(crate) fn record_in(&self, gateway: &mut Instance) {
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

    /// The addresses in `networks` at which it should listen.
    pub(crate) fn wanted(&self, networks: Option<&GatewayNetworks>) -> BTreeSet<IpAddr> {
        let Some(networks) = networks else {
            return BTreeSet::new();
        };
        let bound = self.bound.ip();
        let mut wanted = networks.addresses_on(&self.host);
        if !bound.is_unspecified() && networks.containing(bound).is_some() {
            wanted.insert(bound);
        }
        wanted
    }

    /// Whether the socket that it was told to bind already receives what is sent to `address`.
    pub(crate) fn is_covered(&self, address: IpAddr) -> bool {
        let bound = self.bound.ip();
        bound == address || (bound.is_unspecified() && (bound.is_ipv6() || address.is_ipv4()))
    }
}

/// The gateways as `peer` is to know them: one copy for each listener on that peer's network, if it has one.
pub(crate) fn as_told_to(
    peer: &PeerName,
    gateways: &[Arc<Instance>],
    networks: Option<&GatewayNetworks>,
) -> Vec<Arc<Instance>> {
    let peer_network = networks.and_then(|networks| Some((networks, networks.of_peer(peer)?)));
    let mut advertised = Vec::new();
    for gateway in gateways {
        let mut untagged = Instance::clone(gateway);
        untagged
            .service
            .tagged_addresses
            .retain(|tag, _| !tag.starts_with(TAG_PREFIX));
        let Some((networks, network)) = peer_network else {
            advertised.push(Arc::new(untagged));
            continue;
        };
        let Some(placement) = Placement::of(gateway) else {
            continue;
        };
        for ip in placement
            .listening
            .iter()
            .filter(|ip| networks.containing(**ip) == Some(network))
        {
            let mut listener = untagged.clone();
            // The WAN address is how the outside reaches the socket that the gateway was told to bind.
            let behind_nat = !network.trusted && placement.is_covered(*ip);
            listener
                .service
                .tagged_addresses
                .retain(|tag, _| behind_nat && tag == "wan");
            listener.service.address = ip.to_string();
            listener.service.port = placement.bound.port();
            advertised.push(Arc::new(listener));
        }
    }
    advertised
}

/// Where the cluster's own proxies and servers dial `gateway`: on a trusted network, once there are networks.
pub(crate) fn inside_address(
    gateway: &Instance,
    networks: Option<&GatewayNetworks>,
) -> Option<HostPort> {
    let (Some(networks), Some(placement)) = (networks, Placement::of(gateway)) else {
        return gateway.address().ok();
    };
    let is_trusted = |ip: &&IpAddr| {
        networks
            .containing(**ip)
            .is_some_and(|network| network.trusted)
    };
    let best = placement
        .listening
        .iter()
        .filter(is_trusted)
        .min_by_key(|ip| (**ip != placement.bound.ip(), ip.is_loopback()));
    HostPort::of_listener(SocketAddr::new(*best?, placement.bound.port()))
}
