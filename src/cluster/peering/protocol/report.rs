//! What is not getting through on a stream that is up. No I/O.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use super::wire::{ResourceId, ResourceType};
use crate::runtime::error::Quoted;

const MAX_PROBLEMS: usize = 100;
/// More than any qualified service name has.
const MAX_NAME_CHARS: usize = 1024;

/// What the session has to say for the peering's status.
#[derive(Default)]
pub(crate) struct StatusReport {
    pub(crate) problems: Arc<BTreeMap<String, String>>,
    /// The latest problem, until it is taken.
    pub(crate) latest_problem: Option<String>,
    pub(crate) roots_acknowledged: bool,
    /// Whether there is anything new here, until it is reset.
    pub(crate) changed: bool,
    /// The problems that are about imported services, each with the service's name.
    rejected_services: HashMap<String, String>,
}

impl StatusReport {
    /// Records, or with `None` clears, what is wrong with `subject`.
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

    /// Records, or with `None` clears, why we refused what the peer sent for `id`.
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

    /// Clears the refusals of services that are no longer `exported`, since no mended one will follow.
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
