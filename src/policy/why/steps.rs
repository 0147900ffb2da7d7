//! The order of the steps, and those that any call can have.

use super::{
    DiagnosisInputs,
    Finding::*,
    Step,
    remedies::{short, within, word},
};
use crate::{
    model::{Health, Instance, PeerName, Scope, ServiceKey, instance::Instances},
    runtime::error::{Error, Quoted},
};

pub(super) fn unroutable(called: &ServiceKey, error: &Error) -> Step {
    Step::new("route", Broken, error.to_string())
        .with([within(&called.partition, "config write MENDED_FILE")])
}

impl DiagnosisInputs {
    /// `dead_end` covers whatever stops the router that no step looks for.
    pub(super) fn walk(&self, dead_end: Option<&Error>) -> Vec<Step> {
        let mut steps = match (&self.source.peer, &self.destination.peer) {
            (_, Some(peer)) => vec![
                self.peering(peer),
                self.their_export(peer),
                self.our_import(peer),
                self.their_instances(peer),
                self.their_gateway(peer, dead_end.filter(|_| self.bundle.is_some())),
                self.trust(peer),
            ],
            (Some(peer), None) => vec![
                self.peering(peer),
                self.our_export(&Scope::new(self.home.clone(), Some(peer.clone()))),
                self.their_import(peer),
                self.our_instances(dead_end),
                self.our_gateway(peer),
                self.trust(peer),
            ],
            (None, None) if self.source.partition == self.destination.partition => {
                vec![self.our_instances(dead_end)]
            }
            (None, None) => {
                let mut steps = vec![
                    self.our_export(&self.source.scope()),
                    self.our_instances(None),
                ];
                steps.extend(dead_end.map(|error| self.no_way_through(error)));
                steps
            }
        };
        steps.push(self.intention());
        if let Some(at) = steps.iter().position(Step::is_broken) {
            // What a peer has said is out of date while its stream is down, so that is the thing to mend.
            if self.destination.peer.is_some() && steps[0].finding == Unknown {
                steps[0].finding = Broken;
            } else if !self.namesakes.is_empty() {
                let names = Vec::from_iter(self.namesakes.iter().map(ToString::to_string));
                steps[at].text += &format!(". Did you mean {}?", names.join(" or "));
            }
        }
        steps
    }

    pub(super) fn route(&self, is_a_share: bool, fails_over: bool) -> Step {
        let (some, go) = (
            if is_a_share { "some " } else { "" },
            if fails_over { "fail over" } else { "go" },
        );
        Step::new(
            "route",
            Ok,
            format!(
                "{some}calls to {} {go} to {}",
                self.called, self.destination
            ),
        )
    }

    fn our_export(&self, audience: &Scope) -> Step {
        // A peer calls the exported name, and another partition the service that its own routes end at.
        let (service, flag, name) = match &audience.peer {
            Some(peer) => (&self.called, "--peer", peer.as_str()),
            None => (
                &self.destination,
                "--to-partition",
                audience.partition.as_str(),
            ),
        };
        match self.exports.reaches(service, audience) {
            true => Step::new("export", Ok, format!("{service} is exported to {name}")),
            false => Step::new(
                "export",
                Broken,
                format!("{service} is not exported to {name}"),
            )
            .with([self.at_destination(&format!("exports add {} {flag} {name}", short(service)))]),
        }
    }

    fn our_instances(&self, dead_end: Option<&Error>) -> Step {
        let (service, all) = (&self.destination, &*self.mesh_instances);
        let broken = |text, command: &str| {
            Step::new("instances", Broken, text).with([self.at_destination(command)])
        };
        match (all.first(), healthy(all), dead_end) {
            (None, ..) if self.instances.is_empty() => broken(
                format!("{service} has no instance"),
                "services register FILE",
            ),
            (None, ..) => broken(
                format!(
                    "{service} is not in the mesh: its registration needs connect {{ sidecar_service {{}} }}"
                ),
                "services register MENDED_FILE",
            ),
            (Some(first), 0, _) => {
                let text = format!(
                    "none of the {} in the mesh is healthy; {}",
                    all.len(),
                    ailment(first)
                );
                let id = first
                    .service
                    .proxy
                    .as_ref()
                    .map(|proxy| &proxy.destination_service_id);
                let is_well = |id: &&String| {
                    self.instances
                        .iter()
                        .any(|it| it.service.id == **id && it.weight() > 0)
                };
                match id.filter(is_well) {
                    Some(id) => broken(
                        text + ". If that sidecar is running, look in its log for a refused token",
                        &format!("sidecar --sidecar-for {}", word(id)),
                    ),
                    None => broken(
                        text + ". Mend that, or add another",
                        "services register FILE",
                    ),
                }
            }
            (_, _, Some(error)) => broken(error.to_string(), "services register FILE"),
            (_, count, None) => Step::new(
                "instances",
                Ok,
                format!("{count} of {} in the mesh healthy", all.len()),
            ),
        }
    }

    fn their_instances(&self, peer: &PeerName) -> Step {
        let (name, all) = (short(&self.destination), &*self.instances);
        let broken = |text| {
            Step::new("instances", Broken, text).with([self.there(peer, "services register FILE")])
        };
        match (all.len(), healthy(all)) {
            (0, _) if self.mesh_instances.is_empty() => {
                broken(format!("{peer} lists no instance of {name}"))
            }
            (0, _) => {
                let text = format!(
                    "{peer} lists none under {name}; only it knows whether it routes the name elsewhere"
                );
                Step::new("instances", Unknown, text)
            }
            (count, 0) => broken(format!(
                "none of the {count} in {peer} is healthy. Mend one, or add another"
            )),
            (count, well) => Step::new(
                "instances",
                Ok,
                format!("{well} of {count} in {peer} healthy"),
            ),
        }
    }

    fn our_gateway(&self, peer: &PeerName) -> Step {
        let mut usable = self.gateways.iter().filter(|it| it.weight() > 0);
        match usable.find_map(|it| it.wan_address().ok()) {
            Some(address) => Step::new(
                "gateway",
                Ok,
                format!("{peer} is told to dial {address}; only it knows whether it gets through"),
            ),
            None => Step::new(
                "gateway",
                Broken,
                format!("this cluster has no healthy gateway for {peer}"),
            )
            .with([self.here("gateway --address HOST:PORT")]),
        }
    }

    fn their_gateway(&self, peer: &PeerName, dead_end: Option<&Error>) -> Step {
        let (name, start) = (
            short(&self.destination),
            self.there(peer, "gateway --address HOST:PORT"),
        );
        let usable = self
            .mesh_instances
            .iter()
            .find(|it| it.weight() > 0)
            .and_then(|it| it.wan_address().ok());
        match (usable, dead_end) {
            (None, _) if self.mesh_instances.is_empty() => {
                let text = format!(
                    "{peer} offers none for {name}; only it knows whether it has no gateway, or {name} no sidecar"
                );
                Step::new("gateway", Broken, text).with([self.ask(peer), start])
            }
            (None, _) => Step::new(
                "gateway",
                Broken,
                format!("no gateway of {peer} is healthy"),
            )
            .with([start]),
            (_, Some(error)) if error.is_transient() => self.no_way_through(error),
            (_, Some(error)) => Step::new("gateway", Broken, error.to_string())
                .with([self.there(peer, "gateway --address HOST:PORT --wan-address HOST:PORT")]),
            (Some(address), None) => Step::new(
                "gateway",
                Ok,
                format!("{peer} has a healthy gateway at {address}"),
            ),
        }
    }

    /// The gateway mode asks for one of this cluster's.
    fn no_way_through(&self, error: &Error) -> Step {
        Step::new("gateway", Broken, error.to_string())
            .with([self.here("gateway --address HOST:PORT")])
    }

    fn intention(&self) -> Step {
        let Some(policy) = &self.policy else {
            let peer = self.destination.peer.iter();
            let text = format!(
                "only {} knows its intentions",
                String::from_iter(peer.clone().map(PeerName::as_str))
            );
            return Step::new("intention", Unknown, text).with(peer.map(|peer| self.ask(peer)));
        };
        let decision = policy.decide(&self.source);
        let step = |finding| Step::new("intention", finding, decision.in_general());
        match (decision.is_allowed(), decision.depends_on_request()) {
            (true, _) => step(Ok),
            (_, true) => step(Unknown),
            _ => step(Broken).with([self.at_destination(&format!(
                "intention allow {} {}",
                self.caller(),
                short(&self.destination)
            ))]),
        }
    }
}

fn healthy(instances: &Instances) -> usize {
    instances
        .iter()
        .filter(|instance| instance.weight() > 0)
        .count()
}

fn ailment(instance: &Instance) -> String {
    let id = Quoted(&instance.service.id);
    match instance
        .checks
        .iter()
        .find(|check| check.status == Health::Critical)
    {
        Some(check) if check.output.is_empty() => {
            format!("{id} fails the check {}", Quoted(&check.id))
        }
        Some(check) => format!(
            "{id} fails the check {}: {}",
            Quoted(&check.id),
            Quoted(&check.output)
        ),
        None => format!("{id} has a weight of 0"),
    }
}
