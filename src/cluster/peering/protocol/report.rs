//! Collects the problems of a connected stream, such as resources that could not be sent or were
//! rejected, for the peering's status. No I/O.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use super::wire::{ResourceId, ResourceType};
use crate::runtime::error::Quoted;

/// The most problems that a report keeps, so that a peer cannot make the report grow without bound.
const MAX_PROBLEMS: usize = 100;
/// The length at which a name from the peer is truncated. No valid qualified service name is this
/// long.
const MAX_NAME_CHARS: usize = 1024;

/// What one peering stream contributes to its peering's status. The task that drives the stream's
/// `Session`, in `transport/stream.rs`, copies the report into the peering's `Activity`.
#[derive(Default)]
pub(crate) struct StatusReport {
    /// The description of each current problem, by subject. A subject is usually a resource's name.
    pub(crate) problems: Arc<BTreeMap<String, String>>,
    /// The newest problem. The session's driver takes it in order to log it.
    pub(crate) latest_problem: Option<String>,
    /// Whether the peer has acknowledged the trust bundle that was sent last.
    pub(crate) roots_acknowledged: bool,
    /// Whether the report has changed since the session's driver last published it and cleared this
    /// flag.
    pub(crate) changed: bool,
    /// The name of each imported service that we have rejected, keyed by the subject under which
    /// `problems` lists the rejection.
    rejected_services: HashMap<String, String>,
}

impl StatusReport {
    /// Records `problem` as the current problem of `subject`, or clears that subject's problem if
    /// `problem` is `None`.
    pub(crate) fn set(&mut self, subject: &str, problem: Option<String>) {
        match problem {
            Some(problem) if self.problems.get(subject) != Some(&problem) => {
                self.latest_problem = Some(format!("{subject}: {problem}"));
                if self.problems.len() < MAX_PROBLEMS || self.problems.contains_key(subject) {
                    Arc::make_mut(&mut self.problems).insert(subject.into(), problem);
                }
            }
            None if self.problems.contains_key(subject) => {
                _ = Arc::make_mut(&mut self.problems).remove(subject)
            }
            _ => return,
        }
        self.changed = true;
    }

    /// Records why we rejected the peer's resource `id`, or clears the reason if `problem` is
    /// `None`.
    pub(super) fn set_rejection(&mut self, id: ResourceId, problem: Option<String>) {
        let subject = format!("import {}", Quoted(&id.name));
        self.set(&subject, problem);
        if id.kind == ResourceType::Service && self.problems.contains_key(&subject) {
            self.rejected_services
                .insert(subject, id.name.chars().take(MAX_NAME_CHARS).collect());
        } else {
            self.rejected_services.remove(&subject);
        }
    }

    /// Clears the rejections of services that the peer no longer exports. The peer will never send
    /// a corrected version of those services, so nothing else would clear them.
    pub(crate) fn retain_rejections(&mut self, is_exported: impl Fn(&str) -> bool) {
        let unexported: Vec<_> = self
            .rejected_services
            .extract_if(|_, name| !is_exported(name))
            .collect();
        for (subject, _) in unexported {
            self.set(&subject, None);
        }
    }
}
