//! Why one service cannot call another: the path of a call, step by step.

mod caller;
mod peering;
mod remedies;
mod steps;

use std::{fmt, sync::Arc};

use serde::{Serialize, Serializer};

use super::{exports::set::ExportSet, intentions::policy::Policy};
use crate::{
    model::{
        Datacenter, Partition, PeerName, ServiceKey, instance::Instances, peering::status::Peering,
    },
    runtime::error::Error,
    tls::bundle::PeerBundle,
};

/// The path of a call as far as this cluster can know it, up to the first step that is broken. From
/// [`Mesh::why`](crate::Mesh::why).
///
/// It displays as one line for each step, with the commands that would mend it or tell more.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Diagnosis {
    #[serde(serialize_with = "as_text")]
    source: ServiceKey,
    #[serde(serialize_with = "as_text")]
    destination: ServiceKey,
    steps: Vec<Step>,
}

/// One thing that a call needs.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Step {
    /// `route`, `peering`, `export`, `import`, `instances`, `gateway`, `trust`, `intention` or `caller`.
    /// More may be added.
    pub name: String,
    /// Whether it is there.
    pub finding: Finding,
    /// The same in a sentence.
    pub text: String,
    /// What to run, in order, to mend it or to learn what this cluster cannot know.
    pub remedies: Vec<Remedy>,
}

/// What is known of a [`Step`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Finding {
    /// It holds.
    Ok,
    /// It does not, and calls fail for that.
    Broken,
    /// It depends on the other cluster, or on the request.
    Unknown,
}

/// A `meshpact` command line.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Remedy {
    /// The peer in which to run it, or `None` for this cluster. A peer is taken to know this cluster by
    /// its datacenter's name.
    pub peer: Option<String>,
    /// The line. Words in capitals are for its user to fill in.
    pub command: String,
}

/// One share of the calls to a name.
pub(crate) struct Branching {
    /// The target that the router takes, or else the first. `None` if the routes cannot be compiled.
    pub(crate) target: Option<DiagnosisInputs>,
    pub(crate) fails_over: bool,
    /// Why the router has no endpoint for any target.
    pub(crate) dead_end: Option<Error>,
}

/// What is known about calls that end at one service.
pub(crate) struct DiagnosisInputs {
    pub(crate) datacenter: Datacenter,
    pub(crate) home: Partition,
    pub(crate) source: ServiceKey,
    /// The name that is called.
    pub(crate) called: ServiceKey,
    pub(crate) destination: ServiceKey,
    /// With whichever end is a peer's.
    pub(crate) peering: Option<Peering>,
    pub(crate) bundle: Option<PeerBundle>,
    /// Those of the destination's partition.
    pub(crate) exports: Arc<ExportSet>,
    pub(crate) instances: Arc<Instances>,
    pub(crate) mesh_instances: Arc<Instances>,
    /// Ours, as a calling peer is told of them.
    pub(crate) gateways: Instances,
    /// `None` for a peer's service.
    pub(crate) policy: Option<Arc<Policy>>,
    /// These two are for a name that may be mistyped, and are empty if the destination has instances.
    pub(crate) peers: Vec<PeerName>,
    pub(crate) namesakes: Vec<ServiceKey>,
}

impl Diagnosis {
    /// `callers` are the source's instances in the mesh, if it is ours.
    pub(crate) fn new(
        (source, called): (ServiceKey, ServiceKey),
        branches: &[Branching],
        caller_instances: Option<&Instances>,
    ) -> Self {
        let mut steps = Vec::new();
        let is_split = branches.len() > 1;
        for Branching {
            target,
            fails_over,
            dead_end,
        } in branches
        {
            let Some(target) = target else {
                if let Some(error) = dead_end {
                    steps.push(steps::unroutable_step(&called, error));
                }
                continue;
            };
            if target.destination != called || is_split {
                steps.push(target.route_step(is_split, *fails_over));
            }
            steps.extend(target.steps(dead_end.as_ref()));
        }
        if let Some(instances) = caller_instances {
            steps.push(caller::step(&source, &called, instances));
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

    /// The caller.
    pub fn source(&self) -> &ServiceKey {
        &self.source
    }

    /// The name that it calls.
    pub fn destination(&self) -> &ServiceKey {
        &self.destination
    }

    /// In the order in which they were looked at.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// The step at which calls fail, if this cluster knows of one.
    pub fn broken(&self) -> Option<&Step> {
        self.steps.last().filter(|last| last.is_broken())
    }
}

impl Step {
    fn new(name: &str, finding: Finding, text: impl Into<String>) -> Self {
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
            // Some of it is a peer's words, which must not steer a terminal.
            write!(
                f,
                "\n{label:<8} {name:<10} {}",
                text.replace(char::is_control, "\u{fffd}")
            )?;
            for Remedy { peer, command } in remedies {
                let location = peer
                    .as_ref()
                    .map_or("here".into(), |peer| format!("in {peer}"));
                write!(f, "\n{:<19} {location}: {command}", "")?;
            }
        }
        Ok(())
    }
}

fn as_text<S: Serializer>(service: &ServiceKey, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(service)
}
