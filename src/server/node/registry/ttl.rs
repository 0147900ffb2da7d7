//! TTL checks, which pass for as long as their service keeps reporting.
//!
//! The store holds the time of a recent report for each check, so that a check whose TTL expires
//! while the node is down is critical as soon as the node is back. The store keys are:
//!
//! ```text
//! ttl/<partition>/<node>/node                      report times of the node's checks, by ID
//! ttl/<partition>/<node>/service/<namespace>/<id>  report times of one service's checks, by ID
//! ```

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use super::LocalRegistry;
use crate::{
    cluster::store::{record::key_segment, writer::Writer},
    model::{Check, Health, InstanceKey, Partition},
    runtime::{
        clock,
        error::{Quoted, Result, ensure},
    },
    server::node::{auth::authorizer::Authorizer, running_clock::Uptime},
};

/// Limits the writes for a service that reports often. A report's time is stored only if the stored
/// time is at least `ttl / WRITES_PER_TTL` old. The cost is that after a restart, a check can
/// expire early by up to that long.
const WRITES_PER_TTL: u32 = 3;

/// The time of a recent report, by check ID.
type ReportTimes = BTreeMap<String, SystemTime>;

impl LocalRegistry {
    /// Records the status that a service reports for its TTL check `id`, and restarts the TTL.
    pub(crate) async fn update_ttl(
        &self,
        authorizer: &Authorizer,
        id: &str,
        status: Health,
        output: &str,
    ) -> Result<()> {
        let _update_guard = self.check_update_lock.read().await;
        let (check, owner) = self.find_check(id)?;
        ensure!(
            check_ttl(&check).is_some(),
            Invalid,
            "{} is not a TTL check",
            Quoted(id)
        );
        self.restart_ttl(&check);
        let outcome = self
            .set_status(authorizer, &check, owner.as_ref(), status, output)
            .await;
        let catalog_shows_status = || {
            self.current_check(&check, owner.as_ref())
                .is_some_and(|current| current.status == status)
        };
        match outcome {
            // The catalog shows the reported status, so the report has taken effect even though its
            // time or its output could not be stored.
            Err(error) if error.is_store_failure() && catalog_shows_status() => Ok(()),
            outcome => outcome,
        }
    }

    /// Gives `check` its full TTL again, starting now.
    pub(super) fn restart_ttl(&self, check: &Check) {
        let expiry = check_ttl(check).map(|ttl| self.clock.now().saturating_add(ttl));
        self.states.update(check, |state| state.ttl_expiry = expiry);
    }

    /// Returns when a TTL check expires. If the check has had no report since this node started,
    /// the expiry is computed from the stored time of its last report. If no time is stored either,
    /// the check gets its full TTL.
    pub(super) fn ttl_expiry(
        &self,
        check: &Check,
        owner: Option<&InstanceKey>,
        ttl: Duration,
    ) -> Uptime {
        if let Some(expiry) = self.states.get_or_create(check, |state| state.ttl_expiry) {
            return expiry;
        }
        let stored = self.catalog.replica.record(&self.report_times_key(owner));
        let reported =
            stored.and_then(|record| record.json::<ReportTimes>().ok()?.remove(&check.id));
        let remaining = ttl.saturating_sub(reported.map(clock::since).unwrap_or_default());
        let expiry = self.clock.now().saturating_add(remaining);
        self.states
            .get_or_create(check, |state| *state.ttl_expiry.get_or_insert(expiry))
    }

    /// Stores the current time as the report time of the TTL checks among `checks`, unless all
    /// their stored times are recent.
    pub(super) fn record_ttl_reports<'a>(
        &self,
        writer: &mut Writer<'_>,
        owner: Option<&InstanceKey>,
        checks: impl IntoIterator<Item = &'a Check>,
    ) -> Result<()> {
        let reported: Vec<_> = checks
            .into_iter()
            .filter_map(|check| Some((&check.id, check_ttl(check)?)))
            .collect();
        if reported.is_empty() {
            return Ok(());
        }
        let key = self.report_times_key(owner);
        let mut times = writer.get::<ReportTimes>(&key)?.unwrap_or_default();
        let now = clock::now();
        let is_recent = |(id, ttl): &(&String, Duration)| {
            // A time far in the future is not recent either: it means that the system's clock has
            // been set back.
            let age = times.get(*id).map(|time| {
                now.duration_since(*time)
                    .unwrap_or_else(|ahead| ahead.duration())
            });
            age.is_some_and(|age| age < *ttl / WRITES_PER_TTL)
        };
        if reported.iter().all(is_recent) {
            return Ok(());
        }
        times.retain(|id, _| self.own_node().check(id).is_some());
        times.extend(reported.into_iter().map(|(id, _)| (id.clone(), now)));
        writer.put(&key, &times)
    }

    /// Returns the store key of the report times of the instance `owner`, or of the node's own
    /// checks.
    pub(super) fn report_times_key(&self, owner: Option<&InstanceKey>) -> String {
        let prefix = report_times_prefix(&self.partition, &self.node.name);
        match owner {
            Some(owner) => format!(
                "{prefix}service/{}/{}",
                owner.namespace,
                key_segment(&owner.id)
            ),
            None => format!("{prefix}node"),
        }
    }
}

/// Returns the prefix of the store keys of all report times on a node.
pub(crate) fn report_times_prefix(partition: &Partition, node: &str) -> String {
    format!(
        "ttl/{partition}/{}/",
        key_segment(&node.to_ascii_lowercase())
    )
}

/// Returns the TTL of `check`, or `None` if it is not a TTL check.
fn check_ttl(check: &Check) -> Option<Duration> {
    check
        .definition
        .as_ref()
        .filter(|definition| definition.is_ttl())
        .map(|definition| definition.ttl.0)
}
