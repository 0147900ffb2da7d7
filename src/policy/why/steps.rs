//! Orders the steps of a diagnosis, and implements the checks of routes, local exports, a peer's
//! instances, gateways and intentions.

use super::{
    DiagnosisInputs,
    Finding::*,
    Step,
    caller::did_you_mean,
    health::count_healthy,
    remedies::{in_partition, short_name},
};
use crate::{
    model::{PeerName, Scope, ServiceKey},
    runtime::error::Error,
};

/// Returns the step for a service whose discovery chain cannot be compiled.
pub(super) fn unroutable_step(called: &ServiceKey, error: &Error) -> Step {
    Step::new("route", Broken, error.to_string()).with_remedies([in_partition(
        &called.partition,
        "config write CORRECTED_FILE",
    )])
}

impl DiagnosisInputs {
    /// Checks every requirement of the call, in order. The requirements depend on whether the call
    /// crosses a peering or a partition boundary.
    ///
    /// `routing_error` is the error that routing reported, if it found no endpoint for the call.
    /// That error reveals causes that none of the checks looks for specifically.
    pub(super) fn steps(&self, routing_error: Option<&Error>) -> Vec<Step> {
        let mut steps = match (&self.source.peer, &self.destination.peer) {
            (_, Some(peer)) => vec![
                self.peering_step(peer),
                self.peer_export_step(peer),
                self.local_import_step(peer),
                self.peer_instances_step(peer),
                // Routing also fails without the peer's trust bundle, which `trust_step` reports.
                self.peer_gateway_step(peer, routing_error.filter(|_| self.bundle.is_some())),
                self.trust_step(peer),
            ],
            (Some(peer), None) => vec![
                self.peering_step(peer),
                self.local_export_step(&Scope::new(
                    self.local_partition.clone(),
                    Some(peer.clone()),
                )),
                self.peer_import_step(peer),
                self.local_instances_step(routing_error),
                self.local_gateway_step(peer),
                self.trust_step(peer),
            ],
            (None, None) if self.source.partition == self.destination.partition => {
                vec![self.local_instances_step(routing_error)]
            }
            (None, None) => {
                let mut steps = vec![
                    self.local_export_step(&self.source.scope()),
                    self.local_instances_step(None),
                ];
                if let Some(error) = routing_error {
                    steps.push(self.missing_local_gateway_step(error));
                }
                steps
            }
        };
        steps.push(self.intention_step());
        if let Some(first_broken) = steps.iter().position(Step::is_broken) {
            // For a destination in a peer, `steps[0]` is the peering step, and `Unknown` means that
            // the stream is down. While the stream is down, the data imported from the peer is
            // stale. Report the stream as the thing to fix, rather than a later step that relies on
            // that data.
            if self.destination.peer.is_some() && steps[0].finding == Unknown {
                steps[0].finding = Broken;
            } else {
                steps[first_broken].text += &did_you_mean(&self.same_name_services);
            }
        }
        steps
    }

    /// Reports that the discovery chain sends calls to the destination. `is_split` is true if only
    /// some of the calls go there, and `fails_over` is true if the destination is a failover
    /// target.
    pub(super) fn route_step(&self, is_split: bool, fails_over: bool) -> Step {
        let prefix = if is_split { "some " } else { "" };
        let verb = if fails_over { "fail over" } else { "go" };
        Step::new(
            "route",
            Ok,
            format!(
                "{prefix}calls to {} {verb} to {}",
                self.called, self.destination
            ),
        )
    }

    /// Checks that this cluster exports the service to `audience`, the caller's peer or partition.
    fn local_export_step(&self, audience: &Scope) -> Step {
        // A peer needs the name that it calls to be exported. Another partition evaluates the
        // discovery chain itself, so it needs the chain's target to be exported.
        let (service, flag, name) = match &audience.peer {
            Some(peer) => (&self.called, "--peer", peer.as_str()),
            None => (
                &self.destination,
                "--to-partition",
                audience.partition.as_str(),
            ),
        };
        if self.exports.is_exported_to(service, audience) {
            Step::new("export", Ok, format!("{service} is exported to {name}"))
        } else {
            Step::new(
                "export",
                Broken,
                format!("{service} is not exported to {name}"),
            )
            .with_remedies([self.run_at_destination(&format!(
                "exports add {} {flag} {name}",
                short_name(service)
            ))])
        }
    }

    /// Checks that `peer` reports a healthy instance of the destination.
    fn peer_instances_step(&self, peer: &PeerName) -> Step {
        let name = short_name(&self.destination);
        let instances = &*self.instances;
        let broken = |text| {
            Step::new("instances", Broken, text)
                .with_remedies([self.run_in_peer(peer, "services register FILE")])
        };
        match (instances.len(), count_healthy(instances)) {
            (0, _) if self.mesh_instances.is_empty() => {
                broken(format!("{peer} lists no instance of {name}"))
            }
            (0, _) => {
                let text = format!(
                    "{peer} lists no instance under the name {name}; only {peer} knows whether it \
                     routes that name to another service"
                );
                Step::new("instances", Unknown, text)
            }
            (count, 0) => broken(format!(
                "none of the {count} in {peer} is healthy. Fix an instance, or add another"
            )),
            (count, healthy) => Step::new(
                "instances",
                Ok,
                format!(
                    "{healthy} of {count} instances in {peer} are healthy; only {peer} can see \
                     whether their sidecars are"
                ),
            ),
        }
    }

    /// Checks that this cluster advertises a healthy gateway to the calling `peer`.
    fn local_gateway_step(&self, peer: &PeerName) -> Step {
        let mut healthy_gateways = self.gateways.iter().filter(|gateway| gateway.weight() > 0);
        match healthy_gateways.find_map(|gateway| gateway.wan_address().ok()) {
            Some(address) => Step::new(
                "gateway",
                Ok,
                format!(
                    "{peer} is told to dial {address}; only {peer} knows whether it can connect"
                ),
            ),
            None if self.dial_out_gateways.iter().any(|it| it.weight() > 0) => {
                self.outbound_tunnel_step(peer)
            }
            None => Step::new(
                "gateway",
                Broken,
                format!("this cluster has no healthy gateway for {peer}"),
            )
            .with_remedies([self.start_local_gateway()]),
        }
    }

    /// Checks that `peer` advertises a healthy gateway for the destination, and that routing can
    /// use that gateway. If the peer has a healthy gateway, a transient `routing_error` is taken to
    /// mean that the call needs a local gateway too, and that there is none.
    fn peer_gateway_step(&self, peer: &PeerName, routing_error: Option<&Error>) -> Step {
        // With a tunnel open, routing can still fail for another reason, which is reported below.
        if let Some(step) = self.inbound_tunnel_step(peer)
            && (step.is_broken() || routing_error.is_none())
        {
            return step;
        }
        let name = short_name(&self.destination);
        let start_gateway = self.run_in_peer(peer, "gateway --address HOST:PORT");
        // For an imported service, `mesh_instances` holds the peer's gateways.
        let gateway_address = self
            .mesh_instances
            .iter()
            .find(|gateway| gateway.weight() > 0)
            .and_then(|gateway| gateway.wan_address().ok());
        match (gateway_address, routing_error) {
            (None, _) if self.mesh_instances.is_empty() => {
                let text = format!(
                    "{peer} advertises no gateway for {name}; either {peer} has no gateway, or \
                     {name} has no sidecar there"
                );
                Step::new("gateway", Broken, text)
                    .with_remedies([self.diagnose_in_peer(peer), start_gateway])
            }
            (None, _) => Step::new(
                "gateway",
                Broken,
                format!("no gateway of {peer} is healthy"),
            )
            .with_remedies([start_gateway]),
            (_, Some(error)) if error.is_transient() => self.missing_local_gateway_step(error),
            (_, Some(error)) => {
                Step::new("gateway", Broken, error.to_string())
                    .with_remedies([self
                        .run_in_peer(peer, "gateway --address HOST:PORT --wan-address HOST:PORT")])
            }
            (Some(address), None) => Step::new(
                "gateway",
                Ok,
                format!("{peer} has a healthy gateway at {address}"),
            ),
        }
    }

    /// Reports that the call's `MeshGateway` mode requires a gateway in this cluster, and that no
    /// such gateway is available.
    fn missing_local_gateway_step(&self, error: &Error) -> Step {
        Step::new("gateway", Broken, error.to_string())
            .with_remedies([self.run_locally("gateway --address HOST:PORT")])
    }

    /// Checks the destination's intentions. The result is unknown if the destination is in a peer,
    /// or if the intention has L7 permissions.
    fn intention_step(&self) -> Step {
        let Some(policy) = &self.policy else {
            let peer = self.destination.peer.iter();
            let text = format!(
                "only {} knows its intentions",
                String::from_iter(peer.clone().map(PeerName::as_str))
            );
            return Step::new("intention", Unknown, text)
                .with_remedies(peer.map(|peer| self.diagnose_in_peer(peer)));
        };
        let decision = policy.decide(&self.source);
        let step = |finding| Step::new("intention", finding, decision.summary());
        match (decision.is_allowed(), decision.depends_on_request()) {
            (true, _) => step(Ok),
            (_, true) => step(Unknown),
            _ => step(Broken).with_remedies([self.run_at_destination(&format!(
                "intention allow {} {}",
                self.intention_source(),
                short_name(&self.destination)
            ))]),
        }
    }
}
