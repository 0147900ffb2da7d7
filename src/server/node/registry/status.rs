//! Stores the results of checks.
//!
//! A change of status is written at once. A change of only the output is deferred, as in Consul.
//! Otherwise an output that contains a time or a counter would cause a write for every probe, and
//! would wake every watcher of the service.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;

use super::{LocalRegistry, truncate_output};
use crate::{
    cluster::{catalog::unstored::CheckOwner, store::writer::Writer},
    model::{Check, Health, InstanceKey},
    runtime::error::Result,
    server::node::{auth::authorizer::Authorizer, running_clock::Uptime},
};

/// How often a check's output is written while its status stays the same.
const OUTPUT_WRITE_INTERVAL: Duration = Duration::from_secs(300);

/// The in-memory state of a registry's checks, keyed by service ID and check ID. The task that
/// runs the checks (see the `checker` module) adds and removes the entries.
#[derive(Default)]
pub(super) struct CheckStates(Mutex<HashMap<(String, String), CheckState>>);

#[derive(Default)]
pub(super) struct CheckState {
    /// When the check turns critical, if it is a TTL check.
    pub(super) ttl_expiry: Option<Uptime>,
    /// Until this time, a change of only the output is not written.
    next_output_write: Uptime,
    /// The latest result, if its output was not written.
    deferred: Option<(Health, String)>,
}

impl CheckStates {
    /// Calls `access` with the state of `check`, and first creates that state if there is none.
    pub(super) fn get_or_create<T>(
        &self,
        check: &Check,
        access: impl FnOnce(&mut CheckState) -> T,
    ) -> T {
        access(self.0.lock().entry(state_key(check)).or_default())
    }

    /// Calls `access` with the state of `check`. Returns `None` if the checker has not created that
    /// state.
    pub(super) fn update<T>(
        &self,
        check: &Check,
        access: impl FnOnce(&mut CheckState) -> T,
    ) -> Option<T> {
        self.0.lock().get_mut(&state_key(check)).map(access)
    }

    pub(super) fn remove(&self, service_id: &str, check_id: &str) {
        self.0.lock().remove(&(service_id.into(), check_id.into()));
    }
}

impl CheckState {
    /// Records a new result, and returns whether writing its output should be deferred. `current`
    /// is the check as the catalog shows it.
    fn should_defer(&mut self, current: &Check, status: Health, output: &str, now: Uptime) -> bool {
        self.deferred = None;
        if status != current.status || output == current.output {
            return false;
        }
        if now < self.next_output_write {
            self.deferred = Some((status, output.into()));
            return true;
        }
        self.next_output_write = now + OUTPUT_WRITE_INTERVAL;
        false
    }
}

impl LocalRegistry {
    /// Replaces the output of `check` with its latest output, if writing that was deferred.
    pub(crate) fn refresh_output(&self, check: &mut Check) {
        let deferred = self
            .states
            .update(check, |state| state.deferred.clone())
            .flatten();
        if let Some((_, output)) = deferred.filter(|(status, _)| *status == check.status) {
            check.output = output;
        }
    }

    /// Stores a result for `check`. Does nothing if the check has been removed or redefined in the
    /// meantime. `owner` is the instance that has the check, or `None` for a check of the node.
    pub(super) async fn set_status(
        &self,
        authorizer: &Authorizer,
        check: &Check,
        owner: Option<&InstanceKey>,
        status: Health,
        output: &str,
    ) -> Result<()> {
        let Some(current) = self.current_check(check, owner) else {
            return Ok(());
        };
        let output = truncate_output(output);
        let now = self.clock.now();
        let defers_output = self.states.update(check, |state| {
            state.should_defer(&current, status, output, now)
        }) == Some(true);
        let edit = |checks: &mut Vec<Check>| {
            if let Some(stored) = checks
                .iter_mut()
                .find(|stored| is_same_check(stored, check))
                && (stored.status != status || !defers_output)
            {
                stored.status = status;
                stored.output = output.into();
            }
        };
        let plan = |writer: &mut Writer<'_>| {
            self.record_ttl_reports(writer, owner, [check])?;
            self.catalog
                .edit_checks(writer, (&self.partition, &self.node.name), owner, edit)
                .map(drop)
        };
        let outcome = self.write(authorizer, plan).await;

        // If the store refused the write and the new result is worse than the stored one,
        // `track_check_write` makes the catalog show the new result anyway, from memory. Like the
        // write, that in-memory result keeps the old output if the new output is deferred.
        let output = if defers_output {
            current.output.clone()
        } else {
            output.into()
        };
        let check_owner = owner.map_or_else(
            || CheckOwner::node(&self.partition, &self.node.name),
            CheckOwner::instance,
        );
        self.catalog.track_check_write(
            &check_owner,
            &Check {
                status,
                output,
                ..current
            },
            &outcome,
        );
        outcome
    }

    /// Returns `check` as the catalog now shows it, or `None` if it has been removed or redefined.
    pub(super) fn current_check(
        &self,
        check: &Check,
        owner: Option<&InstanceKey>,
    ) -> Option<Check> {
        let is_same = |other: &&Check| is_same_check(other, check);
        match owner {
            Some(owner) => self
                .own_node()
                .instance(&owner.namespace, &owner.id)?
                .service_checks()
                .find(is_same)
                .cloned(),
            None => self.own_node().node_checks().iter().find(is_same).cloned(),
        }
    }
}

/// Returns whether two checks have the same ID and definition, whatever their results.
fn is_same_check(a: &Check, b: &Check) -> bool {
    a.id == b.id && a.definition == b.definition
}

fn state_key(check: &Check) -> (String, String) {
    (check.service_id.clone(), check.id.clone())
}
