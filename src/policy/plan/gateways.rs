//! Predicts which listeners each gateway gains or loses, and which gateway addresses are advertised
//! to each peer.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use super::{Effect, EffectSign, PlanInputs};
use crate::{
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Instance, PeerName,
        config::{defaults::GatewayMode, networks::GatewayNetworks},
        gateway::{GatewayAddresses, advertised_to, internal_address},
    },
    policy::config_snapshot::{ConfigReader, ConfigSnapshot},
};

/// A partition's gateways and its `gateway-networks` entry, either before or after the change.
pub(super) struct GatewayLayout {
    networks: Option<GatewayNetworks>,
    gateways: Vec<Arc<Instance>>,
}

impl GatewayLayout {
    /// Returns the current layout and the layout that is predicted after the change. Both list the
    /// same gateways in the same order.
    pub(super) fn before_and_after(
        configs: [&ConfigSnapshot; 2],
        inputs: &PlanInputs,
    ) -> [Self; 2] {
        let [before, after] = configs.map(|config| {
            config
                .singleton(ConfigKind::GatewayNetworks, &inputs.partition)?
                .as_networks()
                .cloned()
        });
        let predict = |gateway: &Arc<Instance>| {
            if before == after {
                gateway.clone()
            } else {
                predicted_registration(gateway, after.as_ref())
            }
        };
        let gateways = inputs.gateways.iter().map(predict).collect();
        [
            Self {
                networks: before,
                gateways: inputs.gateways.to_vec(),
            },
            Self {
                networks: after,
                gateways,
            },
        ]
    }

    pub(super) fn healthy_gateways(&self) -> impl Iterator<Item = &Arc<Instance>> {
        self.gateways.iter().filter(|gateway| gateway.weight() > 0)
    }

    /// Returns the addresses of healthy gateways that are advertised to `peer`.
    pub(super) fn advertised_addresses(&self, peer: &PeerName) -> Vec<String> {
        let healthy: Vec<_> = self.healthy_gateways().cloned().collect();
        advertised_to(peer, &healthy, self.networks.as_ref())
            .iter()
            .filter_map(|gateway| Some(gateway.wan_address().ok()?.to_string()))
            .collect()
    }

    /// Returns the reason why this partition's proxies have no local gateway to send traffic
    /// through, or `None` if they have one.
    fn why_no_local_gateway(&self) -> Option<&'static str> {
        if self.healthy_gateways().next().is_none() {
            return Some("no gateway is running");
        }
        let has_local_address = self
            .healthy_gateways()
            .any(|gateway| internal_address(gateway, self.networks.as_ref()).is_some());
        (!has_local_address).then_some("no gateway listens on a trusted network")
    }
}

/// Returns the effects of a changed `gateway-networks` entry. Also warns about each
/// `service-defaults` or `proxy-defaults` entry that sets the gateway mode `local` while no local
/// gateway is available, unless that was already so before the change. `configs` holds the config
/// entries before and after the change.
pub(super) fn effects(configs: [&ConfigSnapshot; 2], inputs: &PlanInputs) -> Vec<Effect> {
    let layouts = GatewayLayout::before_and_after(configs, inputs);
    let mut effects = network_effects(&layouts, inputs);
    let old = entries_without_local_gateway(configs[0], &layouts[0], inputs);
    let new = entries_without_local_gateway(configs[1], &layouts[1], inputs);
    for (key, reason) in new {
        if !old.contains_key(key) {
            let text = format!(
                "{key} sets the gateway mode local, but {reason}: such calls to peers and other \
                 partitions fail"
            );
            effects.push(Effect::warning(text).with_subject("Entry", key));
        }
    }
    effects
}

/// Returns the entries that set the gateway mode `local` although no local gateway is available,
/// each with the reason why no gateway is available.
fn entries_without_local_gateway<'a>(
    config: &'a ConfigSnapshot,
    layout: &GatewayLayout,
    inputs: &PlanInputs,
) -> BTreeMap<&'a ConfigKey, &'static str> {
    let sets_local_mode = |entry: &&ConfigEntry| {
        let service_modes = entry
            .as_defaults()
            .into_iter()
            .flat_map(|defaults| defaults.gateway_modes());
        let global_mode = entry
            .as_proxy_defaults()
            .and_then(|defaults| defaults.mesh_gateway.mode);
        entry.key().partition == inputs.partition
            && service_modes
                .chain(global_mode)
                .any(|mode| mode == GatewayMode::Local)
    };
    let reason = layout.why_no_local_gateway();
    config
        .entries()
        .filter(sets_local_mode)
        .filter_map(|entry| Some((entry.key(), reason?)))
        .collect()
}

/// Returns the effects of a changed `gateway-networks` entry: changes to listeners and advertised
/// addresses, and warnings about networks that have too few gateways.
fn network_effects(layouts: &[GatewayLayout; 2], inputs: &PlanInputs) -> Vec<Effect> {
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
        effects.extend(after.and_then(|networks| wan_exposure_warning(new, networks)));
    }
    for peer in inputs.peerings.iter().map(|peering| &peering.name) {
        let [old, new] = layouts
            .each_ref()
            .map(|layout| layout.advertised_addresses(peer));
        if old != new {
            let (sign, addresses) = if new.is_empty() {
                (
                    EffectSign::Warning,
                    "no gateway, and so reaches none of our services".into(),
                )
            } else {
                (EffectSign::Change, new.join(", "))
            };
            let effect = Effect::new(
                "address",
                sign,
                format!("the peer {peer} is told to dial {addresses}"),
            );
            effects.push(
                effect
                    .with_subject("Peer", peer)
                    .with_subject("Addresses", new.join(",")),
            );
        }
    }
    let Some(networks) = after else {
        return effects;
    };
    for network in &networks.networks {
        let listens_on_network = |gateway_addresses: &GatewayAddresses| {
            gateway_addresses
                .listening
                .iter()
                .any(|ip| networks.network_containing(*ip) == Some(network))
        };
        let actual = layouts[1]
            .healthy_gateways()
            .filter_map(|gateway| GatewayAddresses::from_instance(gateway))
            .filter(listens_on_network)
            .count();
        let wanted = network.gateways;
        if actual < wanted.into() {
            let text = format!(
                "the network {} is short of gateways: it has {actual} and wants {wanted}",
                network.name
            );
            let effect = Effect::new("network", EffectSign::Warning, text)
                .with_subject("Network", &network.name);
            effects.push(
                effect
                    .with_subject("Has", actual)
                    .with_subject("Wants", wanted),
            );
        }
    }
    effects
}

/// Returns a warning if the gateway's WAN address leads to a listener on a trusted network.
///
/// A load balancer or NAT forwards the WAN address to the gateway's bind address. If that device
/// replaces source addresses with its own, outside clients appear to come from the trusted network.
fn wan_exposure_warning(gateway: &Instance, networks: &GatewayNetworks) -> Option<Effect> {
    // The warning applies only to a gateway that has registered an explicit WAN address.
    gateway.service.tagged_addresses.get("wan")?;
    let gateway_addresses = GatewayAddresses::from_instance(gateway)?;
    let wan = gateway.wan_address().ok()?;
    let id = &gateway.service.id;
    let is_trusted = |ip: &&IpAddr| {
        networks
            .network_containing(**ip)
            .is_some_and(|network| network.trusted)
    };
    let ip = gateway_addresses
        .listening
        .iter()
        .filter(is_trusted)
        .find(|ip| gateway_addresses.is_served_by_bound_socket(**ip))?;
    let address = SocketAddr::new(*ip, gateway_addresses.bound.port());
    let text = format!(
        "the gateway {id} has the WAN address {wan} for its trusted listener {address}: whatever \
         forwards that address must preserve source addresses, or outside clients will be trusted"
    );
    Some(
        Effect::warning(text)
            .with_subject("Gateway", id)
            .with_subject("Address", address),
    )
}

/// Returns `gateway` as it will register itself once `networks` is in effect.
fn predicted_registration(
    gateway: &Arc<Instance>,
    networks: Option<&GatewayNetworks>,
) -> Arc<Instance> {
    let Some(mut gateway_addresses) = GatewayAddresses::from_instance(gateway) else {
        return gateway.clone();
    };
    gateway_addresses.listening = gateway_addresses.desired_listeners(networks);
    let mut predicted = Instance::clone(gateway);
    gateway_addresses.write_to(&mut predicted);
    Arc::new(predicted)
}

/// An address that a gateway listens on.
#[derive(PartialEq)]
struct GatewayListener {
    address: SocketAddr,
    /// A description of the listener's network, worded to follow "on" in an effect's sentence.
    network: String,
}

/// Returns the listeners of `gateway`, or none if its registration does not record them.
fn listeners(gateway: &Instance, networks: Option<&GatewayNetworks>) -> Vec<GatewayListener> {
    let Some(GatewayAddresses {
        bound, listening, ..
    }) = GatewayAddresses::from_instance(gateway)
    else {
        return Vec::new();
    };
    let describe_network = |ip: IpAddr| {
        let Some(networks) = networks else {
            return "no network".into();
        };
        match networks
            .network_containing(ip)
            .filter(|_| !ip.is_unspecified())
        {
            Some(network) if network.trusted => format!("the trusted network {}", network.name),
            Some(network) => format!("the untrusted network {}", network.name),
            None => "no network, and so admits only exports and peering streams".into(),
        }
    };
    let addresses: BTreeSet<_> = listening.into_iter().chain([bound.ip()]).collect();
    addresses
        .into_iter()
        .map(|ip| GatewayListener {
            address: SocketAddr::new(ip, bound.port()),
            network: describe_network(ip),
        })
        .collect()
}

/// Describes the listeners that the gateway `id` loses, gains or moves to another network.
fn listener_effects(id: &str, old: Vec<GatewayListener>, new: Vec<GatewayListener>) -> Vec<Effect> {
    let has_address = |listeners: &[GatewayListener], address: &SocketAddr| {
        listeners
            .iter()
            .any(|listener| listener.address == *address)
    };
    let effect = |sign, address, text| {
        Effect::new("listener", sign, text)
            .with_subject("Gateway", id)
            .with_subject("Address", address)
    };
    let mut effects = Vec::new();
    for GatewayListener { address, network } in &old {
        if !has_address(&new, address) {
            let text = format!("the gateway {id} loses the listener {address} on {network}");
            effects.push(effect(EffectSign::Loss, address, text));
        }
    }
    for GatewayListener { address, network } in
        new.iter().filter(|listener| !old.contains(listener))
    {
        if has_address(&old, address) {
            let text =
                format!("the gateway {id} keeps the listener {address}, which is now on {network}");
            effects.push(effect(EffectSign::Change, address, text));
        } else {
            let text = format!("the gateway {id} gains the listener {address} on {network}");
            effects.push(effect(EffectSign::Gain, address, text));
        }
    }
    effects
}
