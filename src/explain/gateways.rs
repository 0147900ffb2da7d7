//! Which gateway gains or loses which listener, and what peers are told.

use std::{collections::BTreeSet, net::SocketAddr, sync::Arc};

use super::{Effect, Sign, Surroundings};
use crate::{
    config::{Lookup, Rulebook},
    model::{
        ConfigEntry, ConfigKind, Instance, PeerName,
        config::networks::GatewayNetworks,
        gateway::{Placement, as_told_to},
    },
};

pub(super) fn effects(rules: [&Rulebook; 2], place: &Surroundings) -> Vec<Effect> {
    let entries = rules.map(|rules| rules.only(ConfigKind::GatewayNetworks, &place.partition));
    let [before, after] = entries.each_ref().map(|entry| entry.as_ref().and_then(ConfigEntry::as_networks));
    if entries[0] == entries[1] {
        return Vec::new();
    }
    let (mut effects, settled) =
        (Vec::new(), Vec::from_iter(place.gateways.iter().map(|it| settled(it, after))));
    for (old, new) in place.gateways.iter().zip(&settled) {
        effects.extend(listener_effects(&old.service.id, listeners(old, before), listeners(new, after)));
    }
    for peer in &place.peers {
        let (old, new) = (told(peer, &place.gateways, before), told(peer, &settled, after));
        if old != new {
            let addresses = if new.is_empty() { "no gateway".into() } else { new.join(", ") };
            let effect =
                Effect::new("address", Sign::Change, format!("the peer {peer} is told to dial {addresses}"));
            effects.push(effect.about("Peer", peer).about("Addresses", new.join(",")));
        }
    }
    for (networks, network) in after.iter().flat_map(|all| all.networks.iter().map(move |it| (all, it))) {
        let is_on_it = |placement: &Placement| {
            placement.listening.iter().any(|ip| networks.containing(*ip) == Some(network))
        };
        let healthy = settled.iter().filter(|gateway| gateway.weight() > 0);
        let (has, wants) =
            (healthy.filter_map(|it| Placement::of(it)).filter(is_on_it).count(), network.gateways);
        if has < wants.into() {
            let text =
                format!("the network {} is short of gateways: it has {has} and wants {wants}", network.name);
            let effect = Effect::new("network", Sign::Warning, text).about("Network", &network.name);
            effects.push(effect.about("Has", has).about("Wants", wants));
        }
    }
    effects
}

/// `gateway` as it will register itself under `networks`.
fn settled(gateway: &Arc<Instance>, networks: Option<&GatewayNetworks>) -> Arc<Instance> {
    let Some(mut placement) = Placement::of(gateway) else { return gateway.clone() };
    placement.listening = placement.wanted(networks);
    let mut settled = Instance::clone(gateway);
    placement.record_in(&mut settled);
    Arc::new(settled)
}

/// Each with what it is for.
fn listeners(gateway: &Instance, networks: Option<&GatewayNetworks>) -> Vec<(SocketAddr, String)> {
    let Some(Placement { bound, listening, .. }) = Placement::of(gateway) else { return Vec::new() };
    let role = |ip| match networks.map(|networks| networks.containing(ip).filter(|_| !ip.is_unspecified())) {
        Some(Some(network)) => {
            format!("the {} network {}", if network.trusted { "trusted" } else { "untrusted" }, network.name)
        }
        Some(None) => "no network, and so admits only exports and peering streams".into(),
        None => "no network".into(),
    };
    let addresses: BTreeSet<_> = listening.into_iter().chain([bound.ip()]).collect();
    addresses.into_iter().map(|ip| (SocketAddr::new(ip, bound.port()), role(ip))).collect()
}

fn listener_effects(id: &str, old: Vec<(SocketAddr, String)>, new: Vec<(SocketAddr, String)>) -> Vec<Effect> {
    let has = |list: &[(SocketAddr, String)], address| list.iter().any(|(other, _)| other == address);
    let effect = |sign, address, text| {
        Effect::new("listener", sign, text).about("Gateway", id).about("Address", address)
    };
    let lost = old.iter().filter(|(address, _)| !has(&new, address));
    let lost = lost.map(|(address, role)| {
        effect(Sign::Loss, address, format!("the gateway {id} loses the listener {address} on {role}"))
    });
    let others = new.iter().filter(|listener| !old.contains(listener)).map(|(address, role)| {
        match has(&old, address) {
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
        }
    });
    lost.chain(others).collect()
}

fn told(peer: &PeerName, gateways: &[Arc<Instance>], networks: Option<&GatewayNetworks>) -> Vec<String> {
    let told = as_told_to(peer, gateways, networks);
    told.iter().filter_map(|gateway| Some(gateway.wan_address().ok()?.to_string())).collect()
}
