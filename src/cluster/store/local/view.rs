//! What the readers of an in-process store see: its contents, its feed and the time left on its leases.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{
    contents::{Contents, Request, StoreChange, StoreReply, lease_ended},
    log::Log,
};
use crate::{
    parts::store::{Commit, Snapshot},
    runtime::error::Result,
};

/// How long the feed waits before it tries again to end a lease.
const SWEEP_RETRY: Duration = Duration::from_secs(1);

/// Leases have no task of their own. Every write first ends those that have lapsed, and a reader that
/// finds one calls `sweep`, which submits [`Request::Sweep`] to the store.
pub(crate) struct LocalStore {
    state: Mutex<LocalState>,
    changed: Notify,
}

struct LocalState {
    contents: Contents,
    timers: BTreeMap<u64, Timer>,
    log: Log,
}

struct Timer {
    ttl: Duration,
    renewed: Instant,
}

impl LocalStore {
    /// Every lease in `contents` starts its time now.
    pub(crate) fn new(contents: Contents) -> Self {
        let renewed = Instant::now();
        let timers = contents
            .leases
            .iter()
            .map(|(&lease, &ttl)| (lease, Timer { ttl, renewed }))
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

    pub(crate) async fn snapshot<F: Future<Output = Result<StoreReply>>>(
        &self,
        sweep: impl Fn() -> F,
    ) -> Snapshot {
        self.sweep_if_due(&sweep).await;
        self.state.lock().contents.snapshot()
    }

    pub(crate) async fn changes<F: Future<Output = Result<StoreReply>>>(
        &self,
        revision: u64,
        sweep: impl Fn() -> F,
    ) -> Option<Vec<Commit>> {
        loop {
            let changed = self.changed.notified();
            let swept = self.sweep_if_due(&sweep).await;
            let commits = self.state.lock().log.after(revision)?;
            if !commits.is_empty() {
                return Some(commits);
            }
            match if swept {
                self.next_lapse()
            } else {
                Some(SWEEP_RETRY)
            } {
                Some(left) => _ = tokio::time::timeout(left, changed).await,
                None => changed.await,
            }
        }
    }

    pub(crate) fn renew_lease(&self, lease: u64) -> Result<()> {
        let mut state = self.state.lock();
        // Read under the lock, so that a lease that a writer has found lapsed is lapsed here too.
        let now = Instant::now();
        let running = state
            .timers
            .get_mut(&lease)
            .filter(|timer| !timer.left(now).is_zero());
        running.ok_or_else(|| lease_ended(lease))?.renewed = now;
        Ok(())
    }

    /// Carries out `request` and shows it at once.
    pub(crate) fn execute(&self, request: Request) -> Result<StoreReply> {
        let mut state = self.state.lock();
        let now = Instant::now();
        let lapsed = state.lapsed(now);
        let mut execute = |request| {
            let (receipt, change) = state.contents.execute(request)?;
            state.record(change, now);
            self.changed.notify_waiters();
            Ok(receipt)
        };
        for ending in lapsed {
            execute(ending)?;
        }
        execute(request)
    }

    /// False if a lapsed lease could not be ended. Reads go on regardless, as on a full disk.
    async fn sweep_if_due<F: Future<Output = Result<StoreReply>>>(
        &self,
        sweep: impl FnOnce() -> F,
    ) -> bool {
        self.next_lapse() != Some(Duration::ZERO) || sweep().await.is_ok()
    }

    fn next_lapse(&self) -> Option<Duration> {
        let now = Instant::now();
        self.state
            .lock()
            .timers
            .values()
            .map(|timer| timer.left(now))
            .min()
    }
}

/// For a store that carries out requests on a copy, and shows them once they are safe.
#[cfg(feature = "redb")]
impl LocalStore {
    pub(crate) fn contents(&self) -> Contents {
        self.state.lock().contents.clone()
    }

    pub(crate) fn lapsed(&self, now: Instant) -> Vec<Request> {
        self.state.lock().lapsed(now)
    }

    pub(crate) fn publish(&self, changes: Vec<StoreChange>, now: Instant) {
        let mut state = self.state.lock();
        for change in changes {
            state.contents.apply(&change);
            state.record(change, now);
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
    /// The requests that end the leases whose time is up.
    fn lapsed(&self, now: Instant) -> Vec<Request> {
        let lapsed = self
            .timers
            .iter()
            .filter(|(_, timer)| timer.left(now).is_zero());
        lapsed.map(|(&lease, _)| Request::EndLease(lease)).collect()
    }

    fn record(&mut self, change: StoreChange, now: Instant) {
        if let Some((lease, ttl)) = change.granted {
            self.timers.insert(lease, Timer { ttl, renewed: now });
        }
        if let Some(lease) = change.ended {
            self.timers.remove(&lease);
        }
        if let Some(commit) = change.into_commit() {
            self.log.push(commit);
        }
    }
}

impl Timer {
    fn left(&self, now: Instant) -> Duration {
        self.ttl
            .saturating_sub(now.saturating_duration_since(self.renewed))
    }
}
