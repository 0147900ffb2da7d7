//! Predicts whether peering streams go through gateways or directly to the servers, and warns about
//! peers that could lose their stream as a result.

use super::{Effect, EffectSign, PlanInputs, gateways::GatewayLayout};
use crate::{
    model::{
        ConfigEntry, ConfigKind,
        peering::status::{Peering, PeeringState},
    },
    policy::config_snapshot::{ConfigReader, ConfigSnapshot},
};

/// Returns an effect if the path of the peering streams changes. Also returns a warning for each
/// peer that dials this cluster's gateways and would lose every address that it now dials.
/// `configs` holds the config before and after the change.
pub(super) fn effects(configs: [&ConfigSnapshot; 2], inputs: &PlanInputs) -> Vec<Effect> {
    let [was_through_gateways, is_through_gateways] = configs.map(|config| {
        let entry = config.singleton(ConfigKind::Mesh, &inputs.partition);
        entry
            .as_ref()
            .and_then(ConfigEntry::as_mesh)
            .is_some_and(|mesh| mesh.peers_through_gateways())
    });
    let [old_layout, new_layout] = GatewayLayout::before_and_after(configs, inputs);
    let mut effects = Vec::new();
    if was_through_gateways != is_through_gateways {
        let text = if is_through_gateways {
            "peering streams go through the gateways, so peers are now given their addresses"
        } else {
            "peering streams go straight to the servers, so peers are now given their addresses"
        };
        effects.push(Effect::new("stream", EffectSign::Change, text.into()));
        if is_through_gateways && new_layout.healthy_gateways().next().is_none() {
            effects.push(Effect::warning(
                "no gateway is running, so no peering token can be issued".into(),
            ));
        }
    }
    for Peering { name: peer, .. } in inputs
        .peerings
        .iter()
        .filter(|peering| is_dialed_by_peer(peering))
    {
        // The servers' peering port always stays open, so a peer can lose only gateway addresses.
        let old = was_through_gateways.then(|| old_layout.advertised_addresses(peer));
        let new = is_through_gateways.then(|| new_layout.advertised_addresses(peer));
        let Some(old) = old.filter(|old| !old.is_empty()) else {
            continue;
        };
        let text = match new {
            Some(new) if new.iter().any(|address| old.contains(address)) => continue,
            Some(new) if new.is_empty() => {
                format!("the peer {peer} is left with no address for its peering stream")
            }
            _ => format!(
                "the peer {peer} hears where its peering stream moves to only over that stream: \
                 if the peer is disconnected, it will need a new token"
            ),
        };
        effects.push(Effect::new("stream", EffectSign::Warning, text).with_subject("Peer", peer));
    }
    effects
}

/// Returns whether the peering has not ended and the peer is the side that dials. `addresses` is
/// what this cluster dials, so it is empty in that case.
fn is_dialed_by_peer(peering: &Peering) -> bool {
    peering.addresses.is_empty()
        && !matches!(
            peering.state,
            PeeringState::Deleting | PeeringState::Terminated
        )
}
