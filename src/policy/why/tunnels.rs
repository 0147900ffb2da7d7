//! The diagnosis of a call that goes through the tunnel of a dial-out gateway, from either end.

use super::{DiagnosisInputs, Finding::*, Remedy, Step, remedies::short_name};
use crate::model::{
    PeerName,
    peering::status::gateway_problem_subject,
    tunnel::{TUNNEL_PROBLEM, Tunnel},
};

impl DiagnosisInputs {
    /// Checks that `peer` has a tunnel open to this cluster. Returns `None` if the destination is not
    /// called through a tunnel, or if the peer also has a healthy gateway that can be dialed.
    pub(super) fn inbound_tunnel_step(&self, peer: &PeerName) -> Option<Step> {
        let (tunnelled, direct): (Vec<_>, Vec<_>) = self
            .mesh_instances
            .iter()
            .partition(|it| it.is_via_tunnel());
        if tunnelled.is_empty() || direct.iter().any(|gateway| gateway.weight() > 0) {
            return None;
        }
        if tunnelled.iter().any(|gateway| gateway.weight() > 0) {
            let text = format!(
                "{peer} dials out, and has a tunnel open: {}",
                self.list_tunnels(false)
            );
            return Some(Step::new("gateway", Ok, text));
        }
        let problem = self.tunnel_problem().map_or_else(
            || format!("the gateway of {peer} dials out, and has no tunnel open to this cluster"),
            String::clone,
        );
        let remedies = [
            self.run_in_peer(peer, &format!("peering read {}", self.datacenter)),
            self.run_locally("gateway --address HOST:PORT --wan-address HOST:PORT"),
        ];
        Some(Step::new("gateway", Broken, problem).with_remedies(remedies))
    }

    /// Checks that this cluster's dial-out gateways have a tunnel open to the calling `peer`.
    pub(super) fn outbound_tunnel_step(&self, peer: &PeerName) -> Step {
        let tunnels = self.list_tunnels(true);
        if !tunnels.is_empty() {
            let text = format!("this cluster dials out, and has a tunnel open: {tunnels}");
            return Step::new("gateway", Ok, text);
        }
        let subject = gateway_problem_subject(&self.called);
        if let Some(problem) = self.find_problem(|it| it == subject) {
            let text = format!("{}: {problem}", short_name(&self.called));
            return Step::new("gateway", Broken, text)
                .with_remedies([self.run_locally("gateway --address HOST:PORT")]);
        }
        let cause = self.tunnel_problem().map(|problem| format!(": {problem}"));
        let text = format!(
            "this cluster dials out, and has no tunnel open to {peer}{}",
            cause.unwrap_or_default()
        );
        // If there is an address to dial, the fault lies on the way there, and no command fixes that.
        let start_gateway = (!self.knows_gateways_of_peer())
            .then(|| self.run_in_peer(peer, "gateway --address HOST:PORT --wan-address HOST:PORT"));
        Step::new("gateway", Broken, text).with_remedies(start_gateway)
    }

    /// Returns the command that starts a local gateway of the kind that this cluster has used so far.
    pub(super) fn start_local_gateway(&self) -> Remedy {
        if !self.dial_out_gateways.is_empty() || self.knows_gateways_of_peer() {
            self.run_locally("gateway --dial-out")
        } else {
            self.run_locally("gateway --address HOST:PORT")
        }
    }

    /// Returns whether the peer has named gateways for tunnels, which it does only for a cluster that has
    /// had a dial-out gateway.
    fn knows_gateways_of_peer(&self) -> bool {
        let peering = self.peering.as_ref();
        peering.is_some_and(|peering| !peering.gateway_addresses.is_empty())
    }

    fn list_tunnels(&self, is_outbound: bool) -> String {
        let tunnels = self.peering.iter().flat_map(|peering| &peering.tunnels);
        let tunnels = tunnels.filter(|tunnel| tunnel.is_outbound == is_outbound);
        Vec::from_iter(tunnels.map(Tunnel::to_string)).join(", ")
    }

    fn tunnel_problem(&self) -> Option<&String> {
        self.find_problem(|subject| subject == TUNNEL_PROBLEM)
    }
}
