//! Uses the status of the peerings to explain why a service has no instances in this cluster's
//! catalog.

use crate::{
    model::ServiceKey,
    runtime::error::{Error, error},
};

/// The parts of a peering's status that can explain a missing service.
pub(crate) struct PeeringSummary<'a> {
    pub(crate) name: &'a str,
    pub(crate) state: PeeringCondition,
    /// The services that the peer last reported as exported to this cluster.
    pub(crate) exports: &'a [String],
}

/// A peering's state, reduced to the cases that need different explanations.
#[derive(Clone, Copy)]
pub(crate) enum PeeringCondition {
    NeverConnected,
    Up,
    Down,
    Deleted,
}

/// Returns an error that says why `service` has no instances, or `None` if the peerings offer no
/// explanation.
pub(crate) fn explain_missing_service(
    service: &ServiceKey,
    peers: &[PeeringSummary<'_>],
) -> Option<Error> {
    let Some(peer) = &service.peer else {
        let peer = peers
            .iter()
            .find(|peer| peer.exports_service(service))?
            .name;
        return Some(error!(
            NotFound,
            "{service} has no instance in the mesh, but {peer} exports one; call that as \
             Target::peer({peer:?}, {:?}), or give the upstream destination_peer = {peer:?}",
            service.name
        ));
    };
    let Some(peering) = peers.iter().find(|peering| *peer == peering.name) else {
        let names: Vec<_> = peers.iter().map(|peer| peer.name).collect();
        let names = if names.is_empty() {
            "none".into()
        } else {
            names.join(", ")
        };
        return Some(error!(
            NotFound,
            "{service} is unknown: there is no such peering (this cluster has {names})"
        ));
    };
    let reason = match (peering.state, peering.exports_service(service)) {
        (PeeringCondition::NeverConnected, _) => {
            format!("is unknown: the peering with {peer} has not connected yet")
        }
        (PeeringCondition::Deleted, _) => {
            format!("is unknown: the peering with {peer} has been deleted")
        }
        (PeeringCondition::Down, _) => format!("is unknown, and the peering with {peer} is down"),
        (PeeringCondition::Up, false) => {
            format!("is unknown: {peer} does not export it to this cluster")
        }
        (PeeringCondition::Up, true) => format!(
            "is exported, but cannot be reached through the mesh: {peer} has no mesh instance of \
             it, or no gateway"
        ),
    };
    Some(error!(NotFound, "{service} {reason}"))
}

impl PeeringSummary<'_> {
    pub(crate) fn exports_service(&self, service: &ServiceKey) -> bool {
        self.exports
            .iter()
            .any(|listed| service.is_listed_as(listed))
    }
}
