//! The tunnels of dial-out gateways, and how a gateway records its own tunnels in the catalog.
//!
//! A *dial-out* gateway cannot be dialed by peers. It opens a *tunnel* to each gateway of each peer
//! instead, and the peer's calls come back through those tunnels.
//!
//! A gateway's catalog entry has its [`TunnelRole`] in the metadata, and a tagged address for each
//! tunnel. The servers read the entries of all gateways, to learn which imports can be reached.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use super::{address::HostPort, instance::Instance, name::PeerName, service::ServiceAddress};

/// The most gateways of one peer to which a dial-out gateway opens tunnels.
pub(crate) const MAX_TUNNEL_GATEWAYS: usize = 32;
/// The key under which [`Peering::problems`](crate::Peering::problems) has a problem with tunnels.
pub(crate) const TUNNEL_PROBLEM: &str = "tunnel";

/// The metadata key that holds a gateway's [`TunnelRole`].
const ROLE_KEY: &str = "meshpact-tunnels";
/// The prefix of the tagged addresses, which are named `<prefix><peer>.<number>`.
const TAG_PREFIX: &str = "meshpact-tunnel.";
/// The tagged address that holds [`TunnelReport::arrival`].
const ARRIVAL_TAG: &str = "meshpact-tunnel.arrival";
/// The prefix of the metadata keys that hold errors, which are named `<prefix><peer>`.
const ERROR_KEY_PREFIX: &str = "meshpact-tunnel-error-";
/// The most errors, and the longest error, that fit within the limits on metadata.
const MAX_ERRORS: usize = 48;
const MAX_ERROR_BYTES: usize = 512;

/// An open tunnel between one of this cluster's gateways and a peer. It displays as
/// `edge-1 from 203.0.113.7`, or as `edge-1 to hub.example.com:8443`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Tunnel {
    /// The service ID of this cluster's gateway.
    pub gateway: String,
    /// Whether this cluster's gateway has dialed out, so that the tunnel carries the peer's calls to
    /// this cluster. Otherwise the peer has dialed, and the tunnel carries this cluster's calls.
    pub is_outbound: bool,
    /// The `host:port` that this cluster's gateway has dialed, or else the IP address from which the
    /// peer has connected.
    pub peer_address: String,
}

/// What a gateway does with tunnels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TunnelRole {
    /// The gateway listens for peers, and accepts their tunnels.
    Accepts,
    /// The gateway opens tunnels, and its address is not given to peers.
    DialsOut,
}

/// The state of one gateway's tunnels.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct TunnelReport {
    /// The addresses at the peer's end of the open tunnels. The port is 0 if the peer has dialed.
    pub(crate) open: BTreeMap<PeerName, Vec<ServiceAddress>>,
    /// Why the gateway cannot open a tunnel to a peer.
    pub(crate) errors: BTreeMap<PeerName, String>,
    /// The local address at which tunnels have arrived. It tells apart gateways that listen on every
    /// interface, and so are registered at the address of a load balancer that they share.
    pub(crate) arrival: Option<HostPort>,
}

impl TunnelRole {
    /// Returns the role of `gateway`, or `None` if that gateway does not support tunnels.
    pub(crate) fn of(gateway: &Instance) -> Option<Self> {
        let name = gateway.service.meta.get(ROLE_KEY)?;
        [Self::Accepts, Self::DialsOut]
            .into_iter()
            .find(|role| role.name() == name)
    }

    pub(crate) fn write_to(self, gateway: &mut Instance) {
        let meta = &mut gateway.service.meta;
        meta.insert(ROLE_KEY.into(), self.name().into());
    }

    fn name(self) -> &'static str {
        match self {
            Self::Accepts => "accepts",
            Self::DialsOut => "dials-out",
        }
    }
}

/// Returns whether `gateway` is a dial-out gateway.
pub(crate) fn dials_out(gateway: &Instance) -> bool {
    TunnelRole::of(gateway) == Some(TunnelRole::DialsOut)
}

impl TunnelReport {
    /// Reads the report in the catalog entry of `gateway`.
    pub(crate) fn read_from(gateway: &Instance) -> Self {
        let arrival = gateway.service.tagged_addresses.get(ARRIVAL_TAG);
        let mut report = Self {
            arrival: arrival.and_then(|it| HostPort::new(&it.address, it.port).ok()),
            ..Self::default()
        };
        for (tag, address) in &gateway.service.tagged_addresses {
            let peer = tag.strip_prefix(TAG_PREFIX);
            if let Some(peer) = peer.and_then(|rest| rest.rsplit_once('.')?.0.parse().ok()) {
                report.open.entry(peer).or_default().push(address.clone());
            }
        }
        for (key, error) in &gateway.service.meta {
            let peer = key.strip_prefix(ERROR_KEY_PREFIX);
            if let Some(peer) = peer.and_then(|peer| peer.parse().ok()) {
                report.errors.insert(peer, error.clone());
            }
        }
        report
    }

    /// Adds this report to the catalog entry of `gateway`.
    pub(crate) fn write_to(&self, gateway: &mut Instance) {
        let service = &mut gateway.service;
        let arrival = self
            .arrival
            .iter()
            .map(|it| (ARRIVAL_TAG.into(), it.into()));
        service.tagged_addresses.extend(arrival);
        for (peer, addresses) in &self.open {
            for (number, address) in addresses.iter().enumerate() {
                let tag = format!("{TAG_PREFIX}{peer}.{number}");
                service.tagged_addresses.insert(tag, address.clone());
            }
        }
        for (peer, error) in self.errors.iter().take(MAX_ERRORS) {
            let error = &error[..error.floor_char_boundary(MAX_ERROR_BYTES)];
            let key = format!("{ERROR_KEY_PREFIX}{peer}");
            service.meta.insert(key, error.into());
        }
    }

    /// Removes the report from the catalog entry of `gateway`.
    pub(crate) fn remove_from(gateway: &mut Instance) {
        let service = &mut gateway.service;
        let tagged_addresses = &mut service.tagged_addresses;
        tagged_addresses.retain(|tag, _| !tag.starts_with(TAG_PREFIX));
        let meta = &mut service.meta;
        meta.retain(|key, _| !key.starts_with(ERROR_KEY_PREFIX));
    }
}

impl Tunnel {
    /// Describes the tunnel of `gateway` that has `address` in the gateway's report.
    pub(crate) fn new(gateway: &Instance, address: &ServiceAddress) -> Self {
        let dialed = HostPort::new(&address.address, address.port);
        Self {
            gateway: gateway.service.id.clone(),
            is_outbound: dials_out(gateway),
            peer_address: dialed.map_or_else(|_| address.address.clone(), |it| it.to_string()),
        }
    }
}

impl fmt::Display for Tunnel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let direction = if self.is_outbound { "to" } else { "from" };
        write!(f, "{} {direction} {}", self.gateway, self.peer_address)
    }
}
