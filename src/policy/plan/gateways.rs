//! Which gateway gains or loses which listener, and what peers are told.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use super::{Effect, PlanInputs, Sign};
use crate::{
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Instance, PeerName,
        config::{defaults::GatewayMode, networks::GatewayNetworks},
        gateway::{Placement, as_told_to, inside_address},
    },
    policy::config_snapshot::{ConfigReader, ConfigSnapshot},
};

/// A partition's gateways under its networks, before or after.
pub(super) struct GatewayLayout {
    networks: Option<GatewayNetworks>,
    gateways: Vec<Arc<Instance>>,
}

impl GatewayLayout {
    pub(super) fn both(rules: [&ConfigSnapshot; 2], place: &PlanInputs) -> [Self; 2] {
        let [before, after] = rules.map(|rules| {
            rules
                .only(ConfigKind::GatewayNetworks, &place.partition)?
                .as_networks()
                .cloned()
        });
        let settle = |it: &Arc<Instance>| {
            if before == after {
                it.clone()
            } else {
                settled(it, after.as_ref())
            }
        };
        let gateways = place.gateways.iter().map(settle).collect();
        [
            Self {
                networks: before,
                gateways: place.gateways.to_vec(),
            },
            Self {
                networks: after,
                gateways,
            },
        ]
    }

    pub(super) fn healthy(&self) -> impl Iterator<Item = &Arc<Instance>> {
        self.gateways.iter().filter(|gateway| gateway.weight() > 0)
    }

    /// The addresses at which `peer` finds a healthy gateway.
    pub(super) fn told(&self, peer: &PeerName) -> Vec<String> {
        let told = as_told_to(
            peer,
            &Vec::from_iter(self.healthy().cloned()),
            self.networks.as_ref(),
        );
        told.iter()
            .filter_map(|gateway| Some(gateway.wan_address().ok()?.to_string()))
            .collect()
    }

    /// Why our own proxies have no gateway to leave through, if they have none.
    fn why_no_exit(&self) -> Option<&'static str> {
        if self.healthy().next().is_none() {
            return Some("no gateway is running");
        }
        let has_exit = self
            .healthy()
            .any(|gateway| inside_address(gateway, self.networks.as_ref()).is_some());
        (!has_exit).then_some("no gateway listens on a trusted network")
    }
}

pub(super) fn effects(rules: [&ConfigSnapshot; 2], place: &PlanInputs) -> Vec<Effect> {
    let layouts = GatewayLayout::both(rules, place);
    let mut effects = network_effects(&layouts, place);
    let [old, new] = [0, 1].map(|when| stranded(rules[when], &layouts[when], place));
    effects.extend(new.into_iter().filter(|(key, _)| !old.contains_key(key)).map(|(key, why)| {
        let text = format!(
            "{key} sets the gateway mode local, but {why}: such calls to peers and other partitions fail"
        );
        Effect::warning(text).about("Entry", key)
    }));
    effects
}

/// The entries that send calls through a gateway of ours although there is none, and why there is not.
fn stranded<'a>(
    rules: &'a ConfigSnapshot,
    layout: &GatewayLayout,
    place: &PlanInputs,
) -> BTreeMap<&'a ConfigKey, &'static str> {
    let sets_local = |entry: &&ConfigEntry| {
        let own = entry
            .as_defaults()
            .into_iter()
            .flat_map(|it| it.gateway_modes());
        let shared = entry
            .as_proxy_defaults()
            .and_then(|it| it.mesh_gateway.mode);
        entry.key().partition == place.partition
            && own.chain(shared).any(|mode| mode == GatewayMode::Local)
    };
    let why = layout.why_no_exit();
    rules
        .entries()
        .filter(sets_local)
        .filter_map(|entry| Some((entry.key(), why?)))
        .collect()
}

fn network_effects(layouts: &[GatewayLayout; 2], place: &PlanInputs) -> Vec<Effect> {
    let [before, after] = layouts.each_ref().map(|layout| layout.networks.as_ref());
    let mut effects = Vec::new();
    if before == after {
        return effects;
    }
    for (old, new) in layouts[0].gateways.iter().zip(&layouts[1].gateways) {
        effects.extend(listener_effects(
            &old.service.id,
            listeners(old, before),
            listeners(new, after),
        ));
        effects.extend(after.and_then(|networks| exposure(new, networks)));
    }
    for peer in place.peerings.iter().map(|peering| &peering.name) {
        let [old, new] = layouts.each_ref().map(|layout| layout.told(peer));
        if old != new {
            let (sign, addresses) = match new.is_empty() {
                true => (
                    Sign::Warning,
                    "no gateway, and so reaches none of our services".into(),
                ),
                false => (Sign::Change, new.join(", ")),
            };
            let effect = Effect::new(
                "address",
                sign,
                format!("the peer {peer} is told to dial {addresses}"),
            );
            effects.push(effect.about("Peer", peer).about("Addresses", new.join(",")));
        }
    }
    for (networks, network) in after
        .iter()
        .flat_map(|all| all.networks.iter().map(move |it| (all, it)))
    {
        let is_on_it = |placement: &Placement| {
            placement
                .listening
                .iter()
                .any(|ip| networks.containing(*ip) == Some(network))
        };
        let healthy = layouts[1].healthy();
        let (has, wants) = (
            healthy
                .filter_map(|it| Placement::of(it))
                .filter(is_on_it)
                .count(),
            network.gateways,
        );
        if has < wants.into() {
            let text = format!(
                "the network {} is short of gateways: it has {has} and wants {wants}",
                network.name
            );
            let effect =
                Effect::new("network", Sign::Warning, text).about("Network", &network.name);
            effects.push(effect.about("Has", has).about("Wants", wants));
        }
    }
    effects
}

/// A WAN address leads to the socket that the gateway was told to bind.
fn exposure(gateway: &Instance, networks: &GatewayNetworks) -> Option<Effect> {
    gateway.service.tagged_addresses.get("wan")?;
    let (placement, wan, id) = (
        Placement::of(gateway)?,
        gateway.wan_address().ok()?,
        &gateway.service.id,
    );
    let is_trusted = |ip: &&IpAddr| {
        networks
            .containing(**ip)
            .is_some_and(|network| network.trusted)
    };
    let ip = placement
        .listening
        .iter()
        .filter(is_trusted)
        .find(|ip| placement.is_covered(**ip))?;
    let address = SocketAddr::new(*ip, placement.bound.port());
    let text = format!(
        "the gateway {id} has the WAN address {wan} for its trusted listener {address}: whatever forwards it must keep callers' source addresses, or strangers are trusted"
    );
    Some(
        Effect::warning(text)
            .about("Gateway", id)
            .about("Address", address),
    )
}

/// `gateway` as it will register itself under `networks`.
fn settled(gateway: &Arc<Instance>, networks: Option<&GatewayNetworks>) -> Arc<Instance> {
    let Some(mut placement) = Placement::of(gateway) else {
        return gateway.clone();
    };
    placement.listening = placement.wanted(networks);
    let mut settled = Instance::clone(gateway);
    placement.record_in(&mut settled);
    Arc::new(settled)
}

/// Each with what it is for.
fn listeners(gateway: &Instance, networks: Option<&GatewayNetworks>) -> Vec<(SocketAddr, String)> {
    let Some(Placement {
        bound, listening, ..
    }) = Placement::of(gateway)
    else {
        return Vec::new();
    };
    let role = |ip| match networks
        .map(|networks| networks.containing(ip).filter(|_| !ip.is_unspecified()))
    {
        Some(Some(network)) => {
            format!(
                "the {} network {}",
                if network.trusted {
                    "trusted"
                } else {
                    "untrusted"
                },
                network.name
            )
        }
        Some(None) => "no network, and so admits only exports and peering streams".into(),
        None => "no network".into(),
    };
    let addresses: BTreeSet<_> = listening.into_iter().chain([bound.ip()]).collect();
    addresses
        .into_iter()
        .map(|ip| (SocketAddr::new(ip, bound.port()), role(ip)))
        .collect()
}

fn listener_effects(
    id: &str,
    old: Vec<(SocketAddr, String)>,
    new: Vec<(SocketAddr, String)>,
) -> Vec<Effect> {
    let has =
        |list: &[(SocketAddr, String)], address| list.iter().any(|(other, _)| other == address);
    let effect = |sign, address, text| {
        Effect::new("listener", sign, text)
            .about("Gateway", id)
            .about("Address", address)
    };
    let lost = old.iter().filter(|(address, _)| !has(&new, address));
    let lost = lost.map(|(address, role)| {
        effect(
            Sign::Loss,
            address,
            format!("the gateway {id} loses the listener {address} on {role}"),
        )
    });
    let others = new
        .iter()
        .filter(|listener| !old.contains(listener))
        .map(|(address, role)| match has(&old, address) {
            true => effect(
                Sign::Change,
                address,
                format!("the gateway {id} keeps the listener {address}, which is now on {role}"),
            ),
            false => effect(
                Sign::Gain,
                address,
                format!("the gateway {id} gains the listener {address} on {role}"),
            ),
        });
    lost.chain(others).collect()
}
