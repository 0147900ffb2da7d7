//! The state that readers of an in-process store see: its contents, its change feed and its lease
//! timers.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{
    contents::{Contents, Request, StoreChange, StoreReply, lease_ended},
    log::Log,
};
use crate::{
    parts::store::{Commit, Snapshot},
    runtime::{backoff::Backoff, error::Result},
};

/// The shared state of an in-process store.
///
/// No background task expires leases. Instead, every write first revokes the leases that have
/// expired. A reader that finds an expired lease calls its `expire_leases` argument, which must
/// submit [`Request::ExpireLeases`] to the store.
pub(crate) struct LocalStore {
    state: Mutex<LocalState>,
    /// Wakes the callers that are waiting in [`changes`](Self::changes).
    changed: Notify,
}

struct LocalState {
    contents: Contents,
    /// The timer of each lease, by lease ID.
    timers: BTreeMap<u64, LeaseTimer>,
    log: Log,
}

struct LeaseTimer {
    ttl: Duration,
    renewed_at: Instant,
}

impl LocalStore {
    /// Creates the state, and gives every lease in `contents` its full time to live from now.
    pub(crate) fn new(contents: Contents) -> Self {
        let renewed_at = Instant::now();
        let timers = contents
            .leases
            .iter()
            .map(|(&lease, &ttl)| (lease, LeaseTimer { ttl, renewed_at }))
            .collect();
        let log = Log::starting_after(contents.revision);
        Self {
            state: Mutex::new(LocalState {
                contents,
                timers,
                log,
            }),
            changed: Notify::new(),
        }
    }

    /// Returns all entries. If a lease has expired, first tries to revoke it with `expire_leases`.
    pub(crate) async fn snapshot<F: Future<Output = Result<StoreReply>>>(
        &self,
        expire_leases: impl Fn() -> F,
    ) -> Snapshot {
        _ = self.expire_if_due(&expire_leases).await;
        self.state.lock().contents.snapshot()
    }

    /// Waits for commits after `revision`. Returns `None` if the log has dropped some of them.
    pub(crate) async fn changes<F: Future<Output = Result<StoreReply>>>(
        &self,
        revision: u64,
        expire_leases: impl Fn() -> F,
    ) -> Option<Vec<Commit>> {
        let mut backoff = Backoff::NEARBY;
        loop {
            let changed = self.changed.notified();
            let expiry_outcome = self.expire_if_due(&expire_leases).await;
            let commits = self.state.lock().log.commits_after(revision)?;
            if !commits.is_empty() {
                return Some(commits);
            }
            if expiry_outcome.is_err() {
                tokio::select! {
                    () = changed => {}
                    () = backoff.wait() => {}
                }
                continue;
            }
            backoff.reset();
            match self.time_to_next_expiry() {
                Some(time_left) => _ = tokio::time::timeout(time_left, changed).await,
                None => changed.await,
            }
        }
    }

    /// Restarts the timer of `lease`. Fails if the lease has expired or has been revoked.
    pub(crate) fn renew_lease(&self, lease: u64) -> Result<()> {
        let mut state = self.state.lock();
        // Read the clock under the lock, so that a lease that a writer has found expired cannot be
        // renewed here.
        let now = Instant::now();
        let timer = state
            .timers
            .get_mut(&lease)
            .filter(|timer| !timer.time_left(now).is_zero());
        timer.ok_or_else(|| lease_ended(lease))?.renewed_at = now;
        Ok(())
    }

    /// Revokes the expired leases, then executes `request`. Readers see the result at once.
    pub(crate) fn execute(&self, request: Request) -> Result<StoreReply> {
        let mut state = self.state.lock();
        let now = Instant::now();
        let revocations = state.expiry_revocations(now);
        let mut execute = |request| {
            let (reply, change) = state.contents.execute(request)?;
            state.record_change(change, now);
            self.changed.notify_waiters();
            Ok(reply)
        };
        for revocation in revocations {
            execute(revocation)?;
        }
        execute(request)
    }

    /// Calls `expire_leases` if a lease has expired. Revoking the lease is a write and can fail,
    /// for example on a full disk. Callers must still serve their reads after such a failure.
    async fn expire_if_due<F: Future<Output = Result<StoreReply>>>(
        &self,
        expire_leases: impl FnOnce() -> F,
    ) -> Result<()> {
        if self.time_to_next_expiry() == Some(Duration::ZERO) {
            expire_leases().await?;
        }
        Ok(())
    }

    fn time_to_next_expiry(&self) -> Option<Duration> {
        let now = Instant::now();
        self.state
            .lock()
            .timers
            .values()
            .map(|timer| timer.time_left(now))
            .min()
    }
}

/// Methods for the disk store, which executes requests on a copy of the contents and publishes the
/// changes once they are durable.
#[cfg(feature = "redb")]
impl LocalStore {
    pub(crate) fn contents(&self) -> Contents {
        self.state.lock().contents.clone()
    }

    /// Returns the requests that revoke the expired leases.
    pub(crate) fn expiry_revocations(&self, now: Instant) -> Vec<Request> {
        self.state.lock().expiry_revocations(now)
    }

    /// Makes `changes` visible to readers.
    pub(crate) fn publish(&self, changes: Vec<StoreChange>, now: Instant) {
        let mut state = self.state.lock();
        for change in changes {
            state.contents.apply(&change);
            state.record_change(change, now);
        }
        self.changed.notify_waiters();
    }
}

impl Default for LocalStore {
    fn default() -> Self {
        Self::new(Contents::default())
    }
}

impl LocalState {
    /// Returns the requests that revoke the expired leases.
    fn expiry_revocations(&self, now: Instant) -> Vec<Request> {
        let expired = self
            .timers
            .iter()
            .filter(|(_, timer)| timer.time_left(now).is_zero());
        expired
            .map(|(&lease, _)| Request::RevokeLease(lease))
            .collect()
    }

    /// Updates the lease timers and the log after `change` has been applied to the contents.
    fn record_change(&mut self, change: StoreChange, now: Instant) {
        if let Some((lease, ttl)) = change.granted_lease {
            self.timers.insert(
                lease,
                LeaseTimer {
                    ttl,
                    renewed_at: now,
                },
            );
        }
        if let Some(lease) = change.revoked_lease {
            self.timers.remove(&lease);
        }
        if let Some(commit) = change.into_commit() {
            self.log.push(commit);
        }
    }
}

impl LeaseTimer {
    fn time_left(&self, now: Instant) -> Duration {
        self.ttl
            .saturating_sub(now.saturating_duration_since(self.renewed_at))
    }
}
