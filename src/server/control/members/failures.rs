//! Detects that a member (a server or an agent) has died, and makes its node critical.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures_util::future::join_all;

use super::{LEASE_TTL, Members, liveness_check};
use crate::{
    cluster::{catalog::unstored::CheckOwner, store::writer::Writer},
    model::{Check, Health, health::upsert},
    runtime::{backoff::Backoff, clock, error::Result, log},
    server::node::{member::Member, protocol::HEARTBEAT_INTERVAL},
};

/// How long a failed member stays listed before it is removed.
const FAILED_MEMBER_RETENTION: Duration = Duration::from_secs(72 * 3600);
/// How often the leader looks for failed members that are due for removal.
const RETENTION_CHECK_INTERVAL: Duration = Duration::from_secs(3600);
/// How often the leader checks whether a member without a lease has been silent for long enough.
const SILENCE_CHECK_INTERVAL: Duration = Duration::from_millis(250);

impl Members {
    /// Records that `member` has just contacted this server.
    pub(super) fn record_contact(&self, member: &Member) {
        self.last_contact
            .lock()
            .insert(member.key(), self.clock.now());
    }

    /// Returns whether `member` has not contacted this server for `period`. Time in which this
    /// process was not running, for example because it was suspended, does not count. This server
    /// itself is never silent.
    fn is_silent(&self, member: &Member, period: Duration) -> bool {
        let last_contact = self
            .last_contact
            .lock()
            .get(&member.key())
            .copied()
            .unwrap_or_default();
        member.key() != self.local.key() && self.clock.now() >= last_contact + period
    }

    /// Marks the members that have lost their lease as failed, and removes them after
    /// [`FAILED_MEMBER_RETENTION`]. Runs on the leader, and never returns.
    ///
    /// A lease also expires while this process is suspended, so a member only counts as failed once
    /// it has also been silent for [`LEASE_TTL`].
    pub(super) async fn record_failures(self: Arc<Self>) {
        // Members could not renew their leases while no server was running, so give them
        // `LEASE_TTL` to reconnect.
        self.clock.sleep_until(self.clock.now() + LEASE_TTL).await;
        let mut changes = self.table.subscribe();
        let mut backoff = Backoff::NEARBY;
        loop {
            changes.mark_unchanged();
            // A member has lapsed if it has no lease, and is due to be marked as failed or to be
            // removed.
            let mut lapsed = self.table.without_lease();
            lapsed.retain(|member| {
                member.key() != self.local.key()
                    && member
                        .failed_since
                        .is_none_or(|since| clock::since(since) >= FAILED_MEMBER_RETENTION)
            });
            let silent = lapsed
                .iter()
                .filter(|member| self.is_silent(member, LEASE_TTL));
            let writes: Vec<_> = silent
                .map(|member| self.mark_failed_or_remove(member))
                .collect();
            let outcomes = join_all(writes).await;
            if let Some(error) = outcomes.into_iter().find_map(Result::err) {
                log::limited!(warn, %error, "cannot record that a node has failed");
                backoff.wait().await;
                continue;
            }
            backoff.reset();
            let interval = if lapsed.is_empty() {
                RETENTION_CHECK_INTERVAL
            } else {
                SILENCE_CHECK_INTERVAL
            };
            _ = tokio::time::timeout(interval, changes.changed()).await;
        }
    }

    /// Shows dead members as critical while the store refuses writes. The leader cannot record a
    /// failure then, so every server runs this task and keeps the failures in memory. Never
    /// returns.
    pub(super) async fn show_failures_while_read_only(self: Arc<Self>) {
        loop {
            tokio::time::sleep(HEARTBEAT_INTERVAL).await;
            let mut members = self.table.all();
            let keys: HashSet<String> = members.iter().map(Member::key).collect();
            self.last_contact.lock().retain(|key, _| keys.contains(key));
            self.fingerprints.lock().retain(|key, _| keys.contains(key));
            // With several servers, a member that has a lease may be sending its heartbeats to
            // another server. A single server receives every heartbeat, and must ignore leases,
            // because a full data directory cannot even record that a lease has expired.
            let may_use_another_server = |member: &Member| {
                self.election.is_store_shared() && self.table.lease(member).is_some()
            };
            members.retain(|member| {
                member.failed_since.is_none()
                    && !may_use_another_server(member)
                    && self.is_silent(member, LEASE_TTL + HEARTBEAT_INTERVAL)
            });
            if members.is_empty() {
                continue;
            }
            let outcome = self.catalog.replica.probe_writes().await;
            let dead = members
                .iter()
                .filter(|member| outcome.is_err() && self.is_silent(member, LEASE_TTL));
            // Report the failed probe as a refused write of each critical check. The catalog then
            // shows that check from memory.
            for member in dead {
                for partition in self.partitions_of(member) {
                    let node = CheckOwner::node(&partition, &member.name);
                    self.catalog.track_check_write(
                        &node,
                        &liveness_check(Health::Critical),
                        &outcome,
                    );
                }
            }
        }
    }

    /// Makes the node of `member` critical and marks the member as failed, or removes the member if
    /// it was already marked. Does nothing if the member has come back in the meantime.
    async fn mark_failed_or_remove(&self, member: &Member) -> Result<()> {
        let is_still_lapsed = |writer: &mut Writer<'_>| {
            Ok(writer.record(&member.lease_key()).is_none()
                && writer.get(&member.key())?.as_ref() == Some(member))
        };
        for partition in self.partitions_of(member) {
            let mark_critical = |writer: &mut Writer<'_>| {
                if is_still_lapsed(writer)? {
                    let set_critical =
                        |checks: &mut Vec<Check>| upsert(checks, &liveness_check(Health::Critical));
                    self.catalog.edit_checks(
                        writer,
                        (&partition, &member.name),
                        None,
                        set_critical,
                    )?;
                }
                Ok(())
            };
            self.election.write(mark_critical).await?;
        }
        if member.failed_since.is_none() {
            tracing::warn!(
                node = member.name,
                "a node has stopped renewing its lease, and is critical"
            );
        }
        let update_member =
            |writer: &mut Writer<'_>| match (is_still_lapsed(writer)?, member.failed_since) {
                (false, _) => Ok(()),
                (true, None) => writer.put(
                    &member.key(),
                    &Member {
                        failed_since: Some(clock::now()),
                        ..member.clone()
                    },
                ),
                (true, Some(_)) => self.delete_member(writer, member),
            };
        self.election.write(update_member).await
    }
}
