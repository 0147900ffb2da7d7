//! Which way the peering streams go, and which peers must hear of that.

use super::{Effect, PlanInputs, Sign, gateways::GatewayLayout};
use crate::{
    model::{
        ConfigEntry, ConfigKind,
        peering::status::{Peering, PeeringState},
    },
    policy::config_snapshot::{ConfigReader, ConfigSnapshot},
};

pub(super) fn effects(rules: [&ConfigSnapshot; 2], place: &PlanInputs) -> Vec<Effect> {
    let through_gateways = rules.map(|rules| {
        let entry = rules.only(ConfigKind::Mesh, &place.partition);
        entry
            .as_ref()
            .and_then(ConfigEntry::as_mesh)
            .is_some_and(|it| it.peers_through_gateways())
    });
    let (layouts, mut effects) = (GatewayLayout::both(rules, place), Vec::new());
    if through_gateways[0] != through_gateways[1] {
        let text = match through_gateways[1] {
            true => {
                "peering streams go through the gateways, whose addresses tokens and announcements now hold"
            }
            false => {
                "peering streams go straight to the servers, whose addresses tokens and announcements now hold"
            }
        };
        effects.push(Effect::new("stream", Sign::Change, text.into()));
        if through_gateways[1] && layouts[1].healthy().next().is_none() {
            effects.push(Effect::warning(
                "no gateway is running, so no peering token can be issued".into(),
            ));
        }
    }
    for Peering { name: peer, .. } in place.peerings.iter().filter(|peering| dials_us(peering)) {
        // The servers' own port stays open, so only an address at a gateway can be lost.
        let [old, new] =
            [0, 1].map(|when| through_gateways[when].then(|| layouts[when].told(peer)));
        let Some(old) = old.filter(|old| !old.is_empty()) else {
            continue;
        };
        let text = match new {
            Some(new) if new.iter().any(|address| old.contains(address)) => continue,
            Some(new) if new.is_empty() => {
                format!("the peer {peer} is left with no address for its peering stream")
            }
            _ => format!(
                "the peer {peer} hears where its peering stream moves to only over that stream: if it is out of touch, it will need a new token"
            ),
        };
        effects.push(Effect::new("stream", Sign::Warning, text).about("Peer", peer));
    }
    effects
}

fn dials_us(peering: &Peering) -> bool {
    peering.addresses.is_empty()
        && !matches!(
            peering.state,
            PeeringState::Deleting | PeeringState::Terminated
        )
}
