//! Why one service cannot call another: the path of a call, step by step.

mod peering;
mod remedies;
mod steps;

use std::{fmt, sync::Arc};

use serde::Serialize;

use crate::{
    base::error::Error,
    catalog::Instances,
    exports::ExportSet,
    identity::PeerBundle,
    intentions::Policy,
    model::{Datacenter, Partition, ServiceKey},
    peering::Peering,
};

/// The path of a call as far as this cluster can know it, up to the first step that is broken. From
/// [`Mesh::why`](crate::Mesh::why).
///
/// It displays as one line for each step, with the commands that would mend it or tell more.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Diagnosis {
    source: String,
    destination: String,
    steps: Vec<Step>,
}

/// One thing that a call needs.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Step {
    /// `route`, `peering`, `export`, `import`, `instances`, `gateway`, `trust` or `intention`. More may be added.
    pub name: &'static str,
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
    /// In the order of failover. Empty if the routes cannot be compiled.
    pub(crate) targets: Vec<Evidence>,
    /// Why the router has no endpoint for any of them.
    pub(crate) dead_end: Option<Error>,
}

/// What is known about calls that end at one service.
pub(crate) struct Evidence {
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
}

impl Diagnosis {
    pub(crate) fn new(source: &ServiceKey, called: &ServiceKey, branches: &[Branching]) -> Self {
        let mut steps = Vec::new();
        for Branching { targets, dead_end } in branches {
            if targets.is_empty() {
                steps.extend(dead_end.as_ref().map(steps::unroutable));
            }
            // A call fails over from a target that cannot be reached, and not from one that denies it.
            let is_reached = |walk: &Vec<Step>| walk.last().is_some_and(|last| last.name == "intention");
            let walks = Vec::from_iter(targets.iter().map(|target| target.walk(dead_end.as_ref())));
            let taken = walks.iter().position(is_reached).unwrap_or(0);
            if let Some(target) =
                targets.get(taken).filter(|it| it.destination != *called || branches.len() > 1)
            {
                steps.push(target.route(branches.len() > 1, taken > 0));
            }
            steps.extend(walks.into_iter().nth(taken).into_iter().flatten());
            if steps.last().is_some_and(Step::is_broken) {
                break;
            }
        }
        Self { source: source.to_string(), destination: called.to_string(), steps }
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
    fn new(name: &'static str, finding: Finding, text: impl Into<String>) -> Self {
        Self { name, finding, text: text.into(), remedies: Vec::new() }
    }

    fn with(self, remedies: impl IntoIterator<Item = Remedy>) -> Self {
        Self { remedies: remedies.into_iter().collect(), ..self }
    }

    fn is_broken(&self) -> bool {
        self.finding == Finding::Broken
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "From {} to {}:", self.source, self.destination)?;
        for Step { name, finding, text, remedies } in &self.steps {
            let mark = match finding {
                Finding::Ok => "ok",
                Finding::Broken => "BROKEN",
                Finding::Unknown => "unknown",
            };
            // Some of it is a peer's words, which must not steer a terminal.
            write!(f, "\n{mark:<8} {name:<10} {}", text.replace(char::is_control, "\u{fffd}"))?;
            for Remedy { peer, command } in remedies {
                let place = peer.as_ref().map_or("here".into(), |peer| format!("in {peer}"));
                write!(f, "\n{:<19} {place}: {command}", "")?;
            }
        }
        Ok(())
    }
}
