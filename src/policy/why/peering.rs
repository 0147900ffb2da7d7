//! The steps that only a call between clusters has.

use super::{DiagnosisInputs, Finding::*, Step, remedies::short};
use crate::{
    model::{
        PeerName, ServiceKey,
        peering::status::{Peering, PeeringState},
    },
    runtime::{clock, error::Quoted},
};

/// The name under which the stream carries a trust bundle.
const ROOTS: &str = "roots";

impl DiagnosisInputs {
    pub(super) fn peering(&self, peer: &PeerName) -> Step {
        let text = match self.peering.as_ref().map(|it| (it.state, it)) {
            Some((PeeringState::Active, _)) => {
                return Step::new("peering", Ok, format!("the stream with {peer} is up"));
            }
            None if self.peers.is_empty() => format!("there is no peering called {peer}"),
            None => {
                let names = Vec::from_iter(self.peers.iter().map(PeerName::as_str));
                format!(
                    "there is no peering called {peer}, only {}",
                    names.join(", ")
                )
            }
            // Calls need no stream.
            Some((PeeringState::Establishing | PeeringState::Failing, peering))
                if self.bundle.is_some() =>
            {
                return Step::new("peering", Unknown, down(peering)).with(self.peer_again(peer));
            }
            Some((PeeringState::Pending, _)) => format!("{peer} has not used its token yet"),
            Some((PeeringState::Deleting, _)) => {
                format!("the peering with {peer} is being deleted")
            }
            Some((PeeringState::Terminated, _)) => format!("{peer} has deleted the peering"),
            Some((PeeringState::Establishing | PeeringState::Failing, peering)) => down(peering),
        };
        Step::new("peering", Broken, text).with(self.peer_again(peer))
    }

    pub(super) fn their_export(&self, peer: &PeerName) -> Step {
        let mut listed = self
            .peering
            .iter()
            .flat_map(|it| it.imported_services.iter());
        let name = short(&self.destination);
        match listed.any(|listed| self.destination.is_listed_as(listed)) {
            true => Step::new(
                "export",
                Ok,
                format!("{peer} exports {name} to this cluster"),
            ),
            false => Step::new(
                "export",
                Broken,
                format!("{peer} does not export {name} to this cluster"),
            )
            .with([self.there(
                peer,
                &format!("exports add {name} --peer {}", self.datacenter),
            )]),
        }
    }

    pub(super) fn our_import(&self, peer: &PeerName) -> Step {
        let name = short(&self.destination);
        match self
            .problem(|subject| imported(subject).is_some_and(|it| is_about(it, &self.destination)))
        {
            None => Step::new(
                "import",
                Ok,
                format!("this cluster has taken what {peer} sent of {name}"),
            ),
            Some(problem) => Step::new(
                "import",
                Broken,
                format!("what {peer} sent of {name} was refused: {problem}"),
            )
            .with([self.there(peer, "services register MENDED_FILE")]),
        }
    }

    pub(super) fn their_import(&self, peer: &PeerName) -> Step {
        let name = short(&self.called);
        match self.problem(|subject| is_about(subject, &self.called)) {
            None => Step::new(
                "import",
                Unknown,
                format!("{peer} has not refused {name}; only it knows what it holds"),
            )
            .with([self.ask(peer)]),
            Some(problem) => Step::new(
                "import",
                Broken,
                format!("{name} is not getting to {peer}: {problem}"),
            )
            .with([self.here("services register MENDED_FILE")]),
        }
    }

    pub(super) fn trust(&self, peer: &PeerName) -> Step {
        let last_expiry = self.bundle.as_ref().and_then(|it| it.bundle.last_expiry());
        let refusals = (
            self.problem(|subject| imported(subject) == Some(ROOTS)),
            self.problem(|it| it == ROOTS),
        );
        let text = match (refusals, last_expiry) {
            ((Some(problem), _), _) => format!("the roots of {peer} were refused: {problem}"),
            ((_, Some(problem)), _) => format!("our roots are not getting to {peer}: {problem}"),
            (_, None) => format!("this cluster holds no roots of {peer}"),
            (_, Some(at)) if at <= clock::now() => {
                let text = format!("the roots of {peer} expired at {}", clock::to_rfc3339(at));
                return Step::new("trust", Broken, text).with([self.there(peer, "ca rotate")]);
            }
            _ => {
                return Step::new(
                    "trust",
                    Ok,
                    format!("this cluster holds the roots of {peer}"),
                );
            }
        };
        Step::new("trust", Broken, text).with(self.peer_again(peer))
    }

    fn problem(&self, is_it: impl Fn(&str) -> bool) -> Option<&String> {
        self.peering
            .as_ref()?
            .problems
            .iter()
            .find(|(subject, _)| is_it(subject))
            .map(|(_, problem)| problem)
    }
}

fn down(peering: &Peering) -> String {
    let cause = peering
        .last_error
        .as_deref()
        .map(|error| format!(" ({})", Quoted(error)))
        .unwrap_or_default();
    let age = peering
        .data_age()
        .map(|age| format!(", and calls go by what it said {} s ago", age.as_secs()));
    format!(
        "the stream with {} is down{cause}{}. It returns by itself once the peer can be reached; only if either side has moved \
         or lost its data, peer again",
        peering.name,
        age.unwrap_or_default()
    )
}

/// The name in the subject of a problem with something that we refused.
fn imported(subject: &str) -> Option<&str> {
    subject.strip_prefix("import \"")?.strip_suffix('"')
}

/// A service crosses as two resources.
fn is_about(resource: &str, service: &ServiceKey) -> bool {
    service.is_listed_as(resource)
        || service
            .sibling(service.name.sidecar())
            .is_listed_as(resource)
}
