//! The diagnosis steps that apply only to calls between peered clusters: the peering itself, the
//! peer's exports, imports and trust.

use super::{DiagnosisInputs, Finding::*, Step, remedies::short_name};
use crate::{
    model::{
        PeerName, ServiceKey,
        peering::status::{Peering, PeeringState},
    },
    runtime::{clock, error::Quoted},
};

/// The resource ID of the trust bundle on a peering stream.
const TRUST_BUNDLE_RESOURCE: &str = "roots";

impl DiagnosisInputs {
    /// Checks that the peering exists and that its stream is up.
    pub(super) fn peering_step(&self, peer: &PeerName) -> Step {
        let text = match self
            .peering
            .as_ref()
            .map(|peering| (peering.state, peering))
        {
            Some((PeeringState::Active, _)) => {
                return Step::new("peering", Ok, format!("the stream with {peer} is up"));
            }
            None if self.peers.is_empty() => format!("there is no peering called {peer}"),
            None => {
                let names: Vec<_> = self.peers.iter().map(PeerName::as_str).collect();
                format!(
                    "there is no peering called {peer}, only {}",
                    names.join(", ")
                )
            }
            // Calls can still succeed while the stream is down, using the data already imported.
            Some((PeeringState::Establishing | PeeringState::Failing, peering))
                if self.bundle.is_some() =>
            {
                return Step::new("peering", Unknown, describe_outage(peering))
                    .with_remedies(self.reestablish_peering(peer));
            }
            Some((PeeringState::Pending, _)) => format!("{peer} has not used its token yet"),
            Some((PeeringState::Deleting, _)) => {
                format!("the peering with {peer} is being deleted")
            }
            Some((PeeringState::Terminated, _)) => format!("{peer} has deleted the peering"),
            Some((PeeringState::Establishing | PeeringState::Failing, peering)) => {
                describe_outage(peering)
            }
        };
        Step::new("peering", Broken, text).with_remedies(self.reestablish_peering(peer))
    }

    /// Checks that `peer` exports the destination to this cluster.
    pub(super) fn peer_export_step(&self, peer: &PeerName) -> Step {
        let mut imported_names = self
            .peering
            .iter()
            .flat_map(|peering| peering.imported_services.iter());
        let name = short_name(&self.destination);
        if imported_names.any(|listed| self.destination.is_listed_as(listed)) {
            Step::new(
                "export",
                Ok,
                format!("{peer} exports {name} to this cluster"),
            )
        } else {
            Step::new(
                "export",
                Broken,
                format!("{peer} does not export {name} to this cluster"),
            )
            .with_remedies([self.run_in_peer(
                peer,
                &format!("exports add {name} --peer {}", self.datacenter),
            )])
        }
    }

    /// Checks that this cluster accepted the data that `peer` sent for the destination.
    pub(super) fn local_import_step(&self, peer: &PeerName) -> Step {
        let name = short_name(&self.destination);
        match self.find_problem(|subject| {
            rejected_import(subject)
                .is_some_and(|resource| is_resource_for(resource, &self.destination))
        }) {
            None => Step::new(
                "import",
                Ok,
                format!("this cluster has accepted the data that {peer} sent for {name}"),
            ),
            Some(problem) => Step::new(
                "import",
                Broken,
                format!("the data that {peer} sent for {name} was refused: {problem}"),
            )
            .with_remedies([self.run_in_peer(peer, "services register CORRECTED_FILE")]),
        }
    }

    /// Checks for a known problem in replicating `self.called` to `peer`. That is the service which
    /// the peer asks for, before any routing. If there is no such problem, the step's finding is
    /// `Unknown`, because this cluster cannot see what the peer has stored.
    pub(super) fn peer_import_step(&self, peer: &PeerName) -> Step {
        let name = short_name(&self.called);
        match self.find_problem(|subject| is_resource_for(subject, &self.called)) {
            None => Step::new(
                "import",
                Unknown,
                format!("{peer} has not refused {name}; only {peer} knows what it has imported"),
            )
            .with_remedies([self.diagnose_in_peer(peer)]),
            Some(problem) => Step::new(
                "import",
                Broken,
                format!("{name} is not being replicated to {peer}: {problem}"),
            )
            .with_remedies([self.run_locally("services register CORRECTED_FILE")]),
        }
    }

    /// Checks that the clusters have exchanged trust bundles, and that the peer's roots have not
    /// all expired.
    pub(super) fn trust_step(&self, peer: &PeerName) -> Step {
        let last_expiry = self
            .bundle
            .as_ref()
            .and_then(|roots| roots.bundle.last_expiry());
        let import_problem =
            self.find_problem(|subject| rejected_import(subject) == Some(TRUST_BUNDLE_RESOURCE));
        let export_problem = self.find_problem(|subject| subject == TRUST_BUNDLE_RESOURCE);
        let text = match (import_problem, export_problem, last_expiry) {
            (Some(problem), _, _) => format!("the roots of {peer} were refused: {problem}"),
            (_, Some(problem), _) => {
                format!("this cluster's roots are not being replicated to {peer}: {problem}")
            }
            (_, _, None) => format!("this cluster holds no roots of {peer}"),
            (_, _, Some(expiry)) if expiry <= clock::now() => {
                let text = format!(
                    "the roots of {peer} expired at {}",
                    clock::to_rfc3339(expiry)
                );
                return Step::new("trust", Broken, text)
                    .with_remedies([self.run_in_peer(peer, "ca rotate")]);
            }
            _ => {
                return Step::new(
                    "trust",
                    Ok,
                    format!("this cluster holds the roots of {peer}"),
                );
            }
        };
        Step::new("trust", Broken, text).with_remedies(self.reestablish_peering(peer))
    }

    /// Returns the first of the peering's replication problems whose subject `matches_subject`
    /// accepts. The subject is the problem's key in [`Peering::problems`]. It is the bare name for
    /// a resource that this cluster sends, and `import "<name>"` for one that it has rejected.
    pub(super) fn find_problem(&self, matches_subject: impl Fn(&str) -> bool) -> Option<&String> {
        self.peering
            .as_ref()?
            .problems
            .iter()
            .find(|(subject, _)| matches_subject(subject))
            .map(|(_, problem)| problem)
    }
}

/// Describes a peering whose stream is down, with the last error and the age of the imported data.
fn describe_outage(peering: &Peering) -> String {
    let cause = peering
        .last_error
        .as_deref()
        .map(|error| format!(" ({})", Quoted(error)))
        .unwrap_or_default();
    let age = peering
        .data_age()
        .map(|age| format!(", and calls use the data received {} s ago", age.as_secs()));
    format!(
        "the stream with {} is down{cause}{}. It reconnects automatically once the peer is \
         reachable; peer again only if either side has moved or lost its data",
        peering.name,
        age.unwrap_or_default()
    )
}

/// Returns the resource name from a problem's subject of the form `import "<name>"`, which marks a
/// resource that this cluster rejected.
fn rejected_import(subject: &str) -> Option<&str> {
    subject.strip_prefix("import \"")?.strip_suffix('"')
}

/// Returns whether `resource` belongs to `service`. Each service is replicated as two resources:
/// one under its own name and one under its sidecar's name.
fn is_resource_for(resource: &str, service: &ServiceKey) -> bool {
    service.is_listed_as(resource)
        || service
            .with_name(service.name.sidecar())
            .is_listed_as(resource)
}
