//! `gateway-networks`.

use std::{
    collections::{BTreeSet, HashSet},
    net::{IpAddr, Ipv4Addr},
    str::FromStr,
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    model::{
        as_text,
        document::{Document, Value},
        is_default,
        name::{NetworkName, PeerName},
    },
    runtime::error::{Error, Quoted, Result, each, ensure, error},
};

const VERSION: u64 = 1;
const MAX_CIDRS: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct GatewayNetworks {
    #[serde(rename = "metadata")]
    metadata: Metadata,
    pub(crate) networks: Vec<Network>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Metadata {
    v: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Network {
    pub(crate) name: NetworkName,
    #[serde(rename = "CIDRs", default)]
    cidrs: Vec<Cidr>,
    #[serde(default)]
    pub(crate) trusted: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) peers: Vec<PeerName>,
    /// How many gateways should listen on it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) gateways: u16,
}

#[derive(Clone, Debug)]
struct Cidr {
    written: String,
    range: IpNet,
}

impl GatewayNetworks {
    /// Looked at before anything else, since another version may give the same keys another meaning.
    pub(super) fn check_version(document: &Document) -> Result<()> {
        let version = document
            .get("metadata")
            .and_then(|metadata| metadata.get("v"));
        let error = match version.map(|version| &version.value) {
            Some(Value::Number(number)) if number.as_u64() == Some(VERSION) => return Ok(()),
            Some(Value::Number(number)) => {
                error!(
                    Unsupported,
                    "version {number} is unknown; this program reads {VERSION}"
                )
            }
            _ => error!(
                Invalid,
                "must be the number of the entry's format, which is {VERSION}"
            ),
        };
        Err(error.at("metadata.v"))
    }

    pub(crate) fn containing(&self, address: IpAddr) -> Option<&Network> {
        let address = address.to_canonical();
        self.networks.iter().find(|network| {
            network
                .cidrs
                .iter()
                .any(|cidr| cidr.range.contains(&address))
        })
    }

    pub(crate) fn of_peer(&self, peer: &PeerName) -> Option<&Network> {
        self.networks
            .iter()
            .find(|network| network.peers.contains(peer))
    }

    /// Those of a `host`'s addresses that fall in a network. All of 127.0.0.0/8 is a host's own although
    /// no interface lists it, so an address there counts when a CIDR names it alone.
    pub(crate) fn addresses_on(&self, host: &BTreeSet<IpAddr>) -> BTreeSet<IpAddr> {
        let ranges = self
            .networks
            .iter()
            .flat_map(|network| &network.cidrs)
            .map(|cidr| cidr.range);
        let aliases = ranges.filter(|range| {
            range.prefix_len() == 32
                && range.addr().is_loopback()
                && host.contains(&Ipv4Addr::LOCALHOST.into())
        });
        let listed = host
            .iter()
            .copied()
            .filter(|address| self.containing(*address).is_some());
        listed.chain(aliases.map(|range| range.addr())).collect()
    }

    /// The ranges of the trusted networks, without their names and their peers.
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
        let (mut names, mut peers, mut taken) = (HashSet::new(), HashSet::new(), Vec::new());
        let checked = each(
            "Networks",
            &self.networks,
            |Network {
                 name,
                 cidrs,
                 peers: users,
                 ..
             }| {
                ensure!(
                    names.insert(name),
                    Invalid.at("Name"),
                    "{name} is used twice"
                );
                ensure!(
                    !cidrs.is_empty(),
                    Invalid.at("CIDRs"),
                    "at least one is required"
                );
                each("CIDRs", cidrs, |Cidr { range, .. }| {
                    let overlaps =
                        |(_, other): &&(_, IpNet)| other.contains(range) || range.contains(other);
                    match taken.iter().find(overlaps) {
                        Some((owner, other)) => Err(error!(
                            Invalid,
                            "{range} overlaps {other} of the network {owner}"
                        )),
                        None => Ok(()),
                    }
                })?;
                taken.extend(cidrs.iter().map(|cidr| (name, cidr.range)));
                each("Peers", users, |peer| {
                    ensure!(
                        peers.insert(peer),
                        Invalid,
                        "{peer} has been given a network already"
                    );
                    Ok(())
                })
            },
        );
        checked.map(drop)
    }
}

impl FromStr for Cidr {
    type Err = Error;

    fn from_str(written: &str) -> Result<Self> {
        let range: IpNet = written.parse().map_err(|_| {
            error!(
                Invalid,
                "{} is not a CIDR such as 10.0.0.0/8 or fd00::/64",
                Quoted(written)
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
            "{range} is IPv4; write it as such"
        );
        Ok(Self {
            written: written.into(),
            range,
        })
    }
}

as_text!(Cidr.written);
