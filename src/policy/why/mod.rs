//! Diagnoses why one service cannot call another, by checking each requirement of the call in turn.
//!
//! `dataplane::why` gathers the inputs, and this file turns them into a [`Diagnosis`]. `steps`
//! orders the checks and implements most of them. `peering` has the checks for calls between
//! clusters, `instances` checks a local destination, and `caller` checks a local source. `health`
//! finds the health check to blame, `tunnels` checks the tunnels of dial-out gateways, and `remedies`
//! builds the suggested commands.

pub(crate) mod caller;
mod health;
mod instances;
mod peering;
mod remedies;
mod steps;
mod tunnels;

use std::{fmt, sync::Arc};

use serde::{Serialize, Serializer};

use self::caller::CallerInputs;
use super::{exports::set::ExportSet, intentions::policy::Policy};
use crate::{
    model::{
        Datacenter, Partition, PeerName, ServiceKey, instance::Instances, peering::status::Peering,
    },
    runtime::error::Error,
    tls::bundle::PeerBundle,
};

/// The result of checking each requirement of a call, up to the first one that is broken. Returned
/// by [`Mesh::why`](crate::Mesh::why).
///
/// A diagnosis uses only the data that this cluster has. It displays as one line per step, each
/// followed by any commands that would fix the step or reveal more.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Diagnosis {
    #[serde(serialize_with = "as_text")]
    source: ServiceKey,
    #[serde(serialize_with = "as_text")]
    destination: ServiceKey,
    steps: Vec<Step>,
}

/// One requirement of a call, and the result of checking it.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Step {
    /// The requirement: `route`, `peering`, `export`, `import`, `instances`, `gateway`, `trust`,
    /// `intention`, `caller` or `call`. More may be added.
    pub name: String,
    /// Whether the requirement is met.
    pub finding: Finding,
    /// A sentence that explains the finding.
    pub text: String,
    /// The commands to run, in order, to fix the problem or to check what this cluster cannot check
    /// itself.
    pub remedies: Vec<Remedy>,
}

/// The result of checking a [`Step`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Finding {
    /// The requirement is met.
    Ok,
    /// The requirement is not met, so calls fail.
    Broken,
    /// This cluster cannot determine whether the requirement is met, for example because the result
    /// depends on the other cluster or on the request.
    Unknown,
}

/// A suggested `meshpact` command that fixes or investigates a [`Step`].
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Remedy {
    /// The peer in which to run the command, or `None` to run it in this cluster. Commands for a
    /// peer assume that the peer refers to this cluster by its datacenter name.
    pub peer: Option<String>,
    /// The command line. Words in capitals are placeholders for the user to replace.
    pub command: String,
}

/// The routing outcome for one split of the called service's discovery chain.
pub(crate) struct SplitOutcome {
    /// The inputs for the target that routing currently selects, or for the first target if no
    /// target has an endpoint. The value is `None` if the chain cannot be compiled.
    pub(crate) target: Option<DiagnosisInputs>,
    /// Whether `target` is a failover target rather than the split's first target.
    pub(crate) fails_over: bool,
    /// The error that routing reported, if none of the split's targets has an endpoint.
    pub(crate) routing_error: Option<Error>,
}

/// The data that this cluster has about calls from one source to one routing target.
pub(crate) struct DiagnosisInputs {
    pub(crate) datacenter: Datacenter,
    /// The local partition in which the call starts or, for a call from a peer, arrives.
    pub(crate) local_partition: Partition,
    pub(crate) source: ServiceKey,
    /// The service that the source requests, before routing.
    pub(crate) called: ServiceKey,
    /// The service that the call is routed to.
    pub(crate) destination: ServiceKey,
    /// The peering with the other cluster, if the source or the destination is in a peer and that
    /// peering exists.
    pub(crate) peering: Option<Peering>,
    /// The trust bundle of the source's or the destination's peer, if this cluster has received it.
    pub(crate) bundle: Option<PeerBundle>,
    /// The exports of the destination's partition. Empty for a call within that partition.
    pub(crate) exports: Arc<ExportSet>,
    /// The instances registered under the destination's name.
    pub(crate) instances: Arc<Instances>,
    /// The instances that accept mTLS for the destination: its sidecars and Connect-native
    /// instances or, for an imported service, the peer's gateways.
    pub(crate) mesh_instances: Arc<Instances>,
    /// This cluster's gateways, as advertised to the calling peer. Empty if the source is local.
    pub(crate) gateways: Instances,
    /// This cluster's gateways that dial out. Empty if the source is local.
    pub(crate) dial_out_gateways: Instances,
    /// The destination's intentions, or `None` if the destination is in a peer.
    pub(crate) policy: Option<Arc<Policy>>,
    /// The names of all peers, to suggest in case the peer's name was mistyped. Empty if the
    /// destination has instances.
    pub(crate) peers: Vec<PeerName>,
    /// Services with the destination's name in other namespaces or peers, to suggest as
    /// alternatives. Empty if the destination has instances.
    pub(crate) same_name_services: Vec<ServiceKey>,
}

impl Diagnosis {
    /// Diagnoses calls from `source` to `called`, following each of the discovery chain's `splits`.
    ///
    /// `caller` is `None` if the source is in a peer.
    pub(crate) fn new(
        (source, called): (ServiceKey, ServiceKey),
        splits: &[SplitOutcome],
        caller: Option<&CallerInputs>,
    ) -> Self {
        let mut steps = Vec::new();
        let is_split = splits.len() > 1;
        for SplitOutcome {
            target,
            fails_over,
            routing_error,
        } in splits
        {
            let Some(target) = target else {
                if let Some(error) = routing_error {
                    steps.push(steps::unroutable_step(&called, error));
                }
                continue;
            };
            if target.destination != called || is_split {
                steps.push(target.route_step(is_split, *fails_over));
            }
            steps.extend(target.steps(routing_error.as_ref()));
        }
        if let Some(caller) = caller {
            let is_denial = |step: &&mut Step| step.name == "intention" && step.is_broken();
            if let Some(denial) = steps.iter_mut().find(is_denial) {
                caller.question_unknown_source(denial, &source, &called);
            }
            steps.push(caller.step(&source, &called));
        }
        if let Some(first_broken) = steps.iter().position(Step::is_broken) {
            steps.truncate(first_broken + 1);
        }
        Self {
            source,
            destination: called,
            steps,
        }
    }

    /// Appends `step` to a diagnosis that has no broken step.
    pub(crate) fn with_step(mut self, step: Step) -> Self {
        self.steps.push(step);
        self
    }

    /// Returns the calling service.
    pub fn source(&self) -> &ServiceKey {
        &self.source
    }

    /// Returns the service that the source requests, before routing.
    pub fn destination(&self) -> &ServiceKey {
        &self.destination
    }

    /// Returns the steps in the order in which they were checked.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// Returns the step at which calls fail, or `None` if no step was found to be broken.
    pub fn broken(&self) -> Option<&Step> {
        self.steps.last().filter(|last| last.is_broken())
    }
}

impl Step {
    pub(crate) fn new(name: &str, finding: Finding, text: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            finding,
            text: text.into(),
            remedies: Vec::new(),
        }
    }

    fn with_remedies(self, remedies: impl IntoIterator<Item = Remedy>) -> Self {
        Self {
            remedies: remedies.into_iter().collect(),
            ..self
        }
    }

    fn is_broken(&self) -> bool {
        self.finding == Finding::Broken
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "From {} to {}:", self.source, self.destination)?;
        for Step {
            name,
            finding,
            text,
            remedies,
        } in &self.steps
        {
            let label = match finding {
                Finding::Ok => "ok",
                Finding::Broken => "BROKEN",
                Finding::Unknown => "unknown",
            };
            // The text can include strings from a peer, so replace control characters to prevent
            // terminal escape injection.
            write!(
                f,
                "\n{label:<8} {name:<10} {}",
                text.replace(char::is_control, "\u{fffd}")
            )?;
            for Remedy { peer, command } in remedies {
                let location = peer
                    .as_ref()
                    .map_or("here".into(), |peer| format!("in {peer}"));
                let command = command.replace(char::is_control, "\u{fffd}");
                write!(f, "\n{:<19} {location}: {command}", "")?;
            }
        }
        Ok(())
    }
}

/// Serializes a service key as its `Display` text.
fn as_text<S: Serializer>(service: &ServiceKey, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(service)
}
