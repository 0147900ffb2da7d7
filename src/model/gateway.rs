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

const PREFIX: &str = "meshpact-";
const BOUND: &str = "meshpact-bound";
const HOST: &str = "meshpact-host-";
const LISTENER: &str = "meshpact-listener-";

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
        let listed = |prefix| {
            let under = tagged.iter().filter(|(tag, _)| tag.starts_with(prefix));
            under
                .filter_map(|(_, to)| to.address.parse().ok())
                .collect()
        };
        let bound = tagged.get(BOUND)?;
        let bound = SocketAddr::new(bound.address.parse().ok()?, bound.port);
        Some(Self {
            bound,
            host: listed(HOST),
            listening: listed(LISTENER),
        })
    }

    pub(crate) fn record_in(&self, gateway: &mut Instance) {
        let at = |ip: &IpAddr| ServiceAddress {
            address: ip.to_string(),
            port: self.bound.port(),
        };
        let tagged = &mut gateway.service.tagged_addresses;
        tagged.retain(|tag, _| !tag.starts_with(PREFIX));
        tagged.insert(BOUND.into(), at(&self.bound.ip()));
        for (prefix, addresses) in [(HOST, &self.host), (LISTENER, &self.listening)] {
            tagged.extend(
                addresses
                    .iter()
                    .enumerate()
                    .map(|(index, ip)| (format!("{prefix}{index}"), at(ip))),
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
        wanted.extend(
            Some(bound).filter(|ip| !ip.is_unspecified() && networks.containing(*ip).is_some()),
        );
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
    let network = networks.and_then(|networks| Some((networks, networks.of_peer(peer)?)));
    let mut told = Vec::new();
    for gateway in gateways {
        let mut plain = Instance::clone(gateway);
        plain
            .service
            .tagged_addresses
            .retain(|tag, _| !tag.starts_with(PREFIX));
        let Some((networks, network)) = network else {
            told.push(Arc::new(plain));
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
            let mut copy = plain.clone();
            // The WAN address is how the outside reaches the socket that the gateway was told to bind.
            let behind_nat = !network.trusted && placement.is_covered(*ip);
            copy.service
                .tagged_addresses
                .retain(|tag, _| behind_nat && tag == "wan");
            (copy.service.address, copy.service.port) = (ip.to_string(), placement.bound.port());
            told.push(Arc::new(copy));
        }
    }
    told
}

/// Where the cluster's own proxies and servers dial `gateway`: on a trusted network, once there are networks.
pub(crate) fn inside_address(
    gateway: &Instance,
    networks: Option<&GatewayNetworks>,
) -> Option<HostPort> {
    let (Some(networks), Some(placement)) = (networks, Placement::of(gateway)) else {
        return gateway.address().ok();
    };
    let trusted = |ip: &&IpAddr| {
        networks
            .containing(**ip)
            .is_some_and(|network| network.trusted)
    };
    let best = placement
        .listening
        .iter()
        .filter(trusted)
        .min_by_key(|ip| (**ip != placement.bound.ip(), ip.is_loopback()));
    HostPort::of_listener(SocketAddr::new(*best?, placement.bound.port()))
}
