//! Noticing that a member has died, and turning its node critical.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures_util::future::join_all;

use super::{LEASE, Members, liveness};
use crate::{
    cluster::{catalog::unstored::CheckOwner, store::writer::Writer},
    model::{Check, Health, health::upsert},
    runtime::{backoff::Backoff, clock, error::Result, log},
    server::node::{member::Member, protocol::HEARTBEAT},
};

/// How long a failed member stays listed.
const FORGET_AFTER: Duration = Duration::from_secs(72 * 3600);
const FORGET_CHECK_INTERVAL: Duration = Duration::from_secs(3600);

impl Members {
    pub(super) fn hear_from(&self, member: &Member) {
        self.last_heard
            .lock()
            .insert(member.key(), self.clock.now());
    }

    /// Whether `member` has not called this server for `period` of the time in which the server was running.
    fn is_silent(&self, member: &Member, period: Duration) -> bool {
        let heard = self
            .last_heard
            .lock()
            .get(&member.key())
            .copied()
            .unwrap_or_default();
        member.key() != self.own.key() && self.clock.now() >= heard + period
    }

    /// The leader's task: records the members that have lost their lease as failed. Never returns.
    ///
    /// A lease also runs out while this server is paused, so a member must have been silent for as long too.
    pub(super) async fn record_failures(self: Arc<Self>) {
        // With no server to hear them, the nodes could not renew. They get one lease's time to return.
        self.clock.sleep_until(self.clock.now() + LEASE).await;
        let mut changes = self.roll.news();
        let mut backoff = Backoff::NEARBY;
        loop {
            changes.mark_unchanged();
            let mut lapsed = self.roll.without_lease();
            lapsed.retain(|member| {
                member.key() != self.own.key()
                    && member
                        .failed_since
                        .is_none_or(|since| clock::since(since) >= FORGET_AFTER)
            });
            let due = lapsed.iter().filter(|member| self.is_silent(member, LEASE));
            let outcomes =
                join_all(Vec::from_iter(due.map(|member| self.give_up_on(member)))).await;
            if let Some(error) = outcomes.into_iter().find_map(Result::err) {
                log::limited!(warn, %error, "cannot record that a node has failed");
                backoff.wait().await;
                continue;
            }
            backoff.reset();
            let interval = if lapsed.is_empty() {
                FORGET_CHECK_INTERVAL
            } else {
                HEARTBEAT / 4
            };
            _ = tokio::time::timeout(interval, changes.changed()).await;
        }
    }

    /// Every server's task: while the store refuses writes the leader cannot record a failure, so each server shows
    /// the dead members as critical from its own memory. Never returns.
    pub(super) async fn show_failures_while_read_only(self: Arc<Self>) {
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            let mut members = self.roll.all();
            let keys: HashSet<String> = members.iter().map(Member::key).collect();
            self.last_heard.lock().retain(|key, _| keys.contains(key));
            // A full data directory cannot even end a lease, but then this server hears every heartbeat.
            let may_be_elsewhere =
                |member: &Member| self.servers.are_several() && self.roll.lease(member).is_some();
            members.retain(|member| {
                member.failed_since.is_none()
                    && !may_be_elsewhere(member)
                    && self.is_silent(member, LEASE + HEARTBEAT)
            });
            if members.is_empty() {
                continue;
            }
            let outcome = self.catalog.replica.probe_writes().await;
            for member in members
                .iter()
                .filter(|member| outcome.is_err() && self.is_silent(member, LEASE))
            {
                for partition in self.partitions_of(member) {
                    let node = CheckOwner::node(&partition, &member.name);
                    self.catalog
                        .track_check_write(&node, &liveness(Health::Critical), &outcome);
                }
            }
        }
    }

    async fn give_up_on(&self, member: &Member) -> Result<()> {
        let is_still_gone = |writer: &mut Writer<'_>| {
            Ok(writer.record(&member.lease_key()).is_none()
                && writer.get(&member.key())?.as_ref() == Some(member))
        };
        for partition in self.partitions_of(member) {
            let mark = |writer: &mut Writer<'_>| {
                if is_still_gone(writer)? {
                    let fail =
                        |checks: &mut Vec<Check>| upsert(checks, &liveness(Health::Critical));
                    self.catalog
                        .edit_checks(writer, (&partition, &member.name), None, fail)?;
                }
                Ok(())
            };
            self.servers.write(mark).await?;
        }
        if member.failed_since.is_none() {
            tracing::warn!(
                node = member.name,
                "a node has stopped renewing its lease, and is critical"
            );
        }
        let close = |writer: &mut Writer<'_>| match (is_still_gone(writer)?, member.failed_since) {
            (false, _) => Ok(()),
            (true, None) => writer.put(
                &member.key(),
                &Member {
                    failed_since: Some(clock::now()),
                    ..member.clone()
                },
            ),
            (true, Some(_)) => self.forget(writer, member),
        };
        self.servers.write(close).await
    }
}
