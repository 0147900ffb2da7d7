//! The `gateway-networks` config entry, which defines the networks that mesh gateways listen on and
//! assigns peers to those networks.

use std::{
    collections::{BTreeSet, HashSet},
    net::{IpAddr, Ipv4Addr},
    str::FromStr,
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    model::{
        document::{Document, Value},
        impl_traits_via_text, is_default,
        name::{NetworkName, PeerName},
    },
    runtime::error::{Error, Quoted, Result, ensure, error, try_map_items},
};

/// The only supported value of `metadata.v`.
pub(crate) const FORMAT_VERSION: u64 = 1;
/// The maximum number of CIDRs in all of an entry's networks together.
const MAX_CIDRS: usize = 1024;

/// The body of the `gateway-networks` entry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct GatewayNetworks {
    #[serde(rename = "metadata")]
    metadata: Metadata,
    pub(crate) networks: Vec<Network>,
}

/// The entry's `metadata` block.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Metadata {
    /// The version of the entry's format.
    v: u64,
}

/// A named set of address ranges. The ranges of different networks may not overlap.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Network {
    pub(crate) name: NetworkName,
    #[serde(rename = "CIDRs", default)]
    cidrs: Vec<Cidr>,
    /// Whether callers on this network may use a gateway for internal and outbound traffic. Other
    /// callers can reach only exported services and the peering port.
    #[serde(default)]
    pub(crate) trusted: bool,
    /// The peers to which gateways advertise their listeners on this network.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) peers: Vec<PeerName>,
    /// The desired number of gateways on this network. A `Plan` for a change to this entry warns if
    /// fewer healthy gateways would listen on the network.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) gateways: u16,
}

/// An address range, with its original text for serialization.
#[derive(Clone, Debug)]
struct Cidr {
    source: String,
    range: IpNet,
}

impl GatewayNetworks {
    /// Refuses an unknown format version. This check runs before the body is deserialized, because
    /// another version may give the same keys different meanings.
    pub(super) fn check_version(document: &Document) -> Result<()> {
        let version = document
            .get("metadata")
            .and_then(|metadata| metadata.get("v"));
        let error = match version.map(|version| &version.value) {
            Some(Value::Number(number)) if number.as_u64() == Some(FORMAT_VERSION) => return Ok(()),
            Some(Value::Number(number)) => {
                error!(
                    Unsupported,
                    "version {number} is unknown; only version {FORMAT_VERSION} is supported"
                )
            }
            _ => error!(
                Invalid,
                "must be the entry's format version, which is {FORMAT_VERSION}"
            ),
        };
        Err(error.at("metadata.v"))
    }

    /// Returns the network that contains `address`.
    pub(crate) fn network_containing(&self, address: IpAddr) -> Option<&Network> {
        let address = address.to_canonical();
        self.networks.iter().find(|network| {
            network
                .cidrs
                .iter()
                .any(|cidr| cidr.range.contains(&address))
        })
    }

    /// Returns the network that `peer` is assigned to.
    pub(crate) fn network_for_peer(&self, peer: &PeerName) -> Option<&Network> {
        self.networks
            .iter()
            .find(|network| network.peers.contains(peer))
    }

    /// Returns the addresses in `host_addresses`, a machine's interface addresses, that are within
    /// any network.
    ///
    /// A machine can listen on every address in 127.0.0.0/8, although its interfaces do not list
    /// them all. An address in that range is therefore included too, if a `/32` CIDR names it and
    /// the machine has 127.0.0.1.
    pub(crate) fn addresses_in_networks(
        &self,
        host_addresses: &BTreeSet<IpAddr>,
    ) -> BTreeSet<IpAddr> {
        let ranges = self
            .networks
            .iter()
            .flat_map(|network| &network.cidrs)
            .map(|cidr| cidr.range);
        let loopback_aliases = ranges.filter(|range| {
            range.prefix_len() == 32
                && range.addr().is_loopback()
                && host_addresses.contains(&Ipv4Addr::LOCALHOST.into())
        });
        let interface_addresses = host_addresses
            .iter()
            .copied()
            .filter(|address| self.network_containing(*address).is_some());
        interface_addresses
            .chain(loopback_aliases.map(|range| range.addr()))
            .collect()
    }

    /// Returns the redacted copy that is shown to other partitions. It has only the ranges of the
    /// trusted networks. The networks' names are replaced, and their peers are removed.
    pub(super) fn only_trusted(&self) -> Self {
        let trusted = self
            .networks
            .iter()
            .filter(|network| network.trusted)
            .enumerate();
        let networks = trusted.filter_map(|(index, network)| {
            let name = format!("trusted-{index}").parse().ok()?;
            Some(Network {
                name,
                cidrs: network.cidrs.clone(),
                trusted: true,
                peers: Vec::new(),
                gateways: 0,
            })
        });
        Self {
            metadata: self.metadata.clone(),
            networks: networks.collect(),
        }
    }

    pub(super) fn validate(&self) -> Result<()> {
        ensure!(
            !self.networks.is_empty(),
            Invalid.at("Networks"),
            "at least one is required"
        );
        let total: usize = self
            .networks
            .iter()
            .map(|network| network.cidrs.len())
            .sum();
        ensure!(
            total <= MAX_CIDRS,
            TooLarge.at("Networks"),
            "have more than {MAX_CIDRS} CIDRs"
        );
        let mut seen_names = HashSet::new();
        let mut seen_peers = HashSet::new();
        let mut seen_ranges: Vec<(&NetworkName, IpNet)> = Vec::new();
        try_map_items("Networks", &self.networks, |network| {
            let name = &network.name;
            ensure!(
                seen_names.insert(name),
                Invalid.at("Name"),
                "{name} is used twice"
            );
            ensure!(
                !network.cidrs.is_empty(),
                Invalid.at("CIDRs"),
                "at least one is required"
            );
            try_map_items("CIDRs", &network.cidrs, |Cidr { range, .. }| {
                let overlapping = seen_ranges
                    .iter()
                    .find(|(_, other)| other.contains(range) || range.contains(other));
                match overlapping {
                    Some((owner, other)) => Err(error!(
                        Invalid,
                        "{range} overlaps {other} of the network {owner}"
                    )),
                    None => Ok(()),
                }
            })?;
            seen_ranges.extend(network.cidrs.iter().map(|cidr| (name, cidr.range)));
            try_map_items("Peers", &network.peers, |peer| {
                ensure!(
                    seen_peers.insert(peer),
                    Invalid,
                    "{peer} is already assigned to a network"
                );
                Ok(())
            })
        })?;
        Ok(())
    }
}

impl FromStr for Cidr {
    type Err = Error;

    fn from_str(source: &str) -> Result<Self> {
        let range: IpNet = source.parse().map_err(|_| {
            error!(
                Invalid,
                "{} is not a CIDR such as 10.0.0.0/8 or fd00::/64",
                Quoted(source)
            )
        })?;
        ensure!(
            range == range.trunc(),
            Invalid,
            "{range} has host bits set; the network is {}",
            range.trunc()
        );
        ensure!(
            range.addr() == range.addr().to_canonical(),
            Invalid,
            "{range} is an IPv4-mapped range; write it in IPv4 notation"
        );
        Ok(Self {
            source: source.into(),
            range,
        })
    }
}

impl_traits_via_text!(Cidr.source);
