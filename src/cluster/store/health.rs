//! Tracks whether this server can reach a shared store, and catches up with other servers' writes.
//!
//! Both jobs use a *read barrier*: the server commits an empty transaction to learn the store's
//! revision, and then waits until the replica has applied that revision. A server whose barriers
//! fail for [`STORE_TIMEOUT`] is *cut off*: it refuses writes and serves only stale reads.
//!
//! The *replica* is this server's in-memory copy of the store. Its *tables* index the records, and
//! serve the reads.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use tokio::sync::Mutex;

use super::replica::Replica;
use crate::{
    parts::transaction::Transaction,
    runtime::{
        backoff::Backoff,
        clock,
        error::{Error, Result, error},
        watch::{Publisher, Watch},
    },
};

/// How long the store may fail to respond before this server counts as cut off. This is long enough
/// for etcd to elect a leader, and shorter than a server's lease.
pub(crate) const STORE_TIMEOUT: Duration = Duration::from_secs(4);

/// This server's connectivity to the store.
pub(super) struct StoreHealth {
    /// The value is `None` unless this server is cut off.
    cut_off: Publisher<Option<CutOff>>,
    /// The number of read barriers that have started.
    barriers_started: AtomicU64,
    /// The sequence number of the last barrier that succeeded. The lock is held while a barrier
    /// runs, so the callers that queue for the lock share the next barrier.
    last_passed_barrier: Mutex<u64>,
    /// The error that reports a *rollback*: the store has lost committed writes. Once set, the
    /// error is never cleared, because this server's replica may be the only copy of those writes.
    pub(super) rollback: OnceLock<Error>,
}

/// The time since which this server has been unable to use the store, and the reason.
#[derive(Clone, PartialEq)]
pub(crate) struct CutOff {
    pub(crate) since: SystemTime,
    pub(crate) error: Error,
}

impl Default for StoreHealth {
    fn default() -> Self {
        Self {
            cut_off: Publisher::new(None),
            barriers_started: 0.into(),
            last_passed_barrier: Mutex::new(0),
            rollback: OnceLock::new(),
        }
    }
}

impl StoreHealth {
    pub(super) fn fail_if_rolled_back(&self) -> Result<()> {
        self.rollback.get().cloned().map_or(Ok(()), Err)
    }
}

impl Replica {
    /// Watches whether this server is cut off. The value is `None` while the store responds, and is
    /// always `None` for a store that is not shared.
    pub(crate) fn cut_off(&self) -> Watch<Option<CutOff>> {
        self.health.cut_off.watch()
    }

    /// Waits until this server is cut off, and returns the reason.
    pub(crate) async fn wait_until_cut_off(&self) -> Error {
        let mut state = self.cut_off();
        loop {
            if let Some(cut_off) = &*state.wait_for(Option::is_some).await {
                return cut_off.error.clone();
            }
        }
    }

    /// Waits until the tables show every write that any server had acknowledged before this call.
    /// Fails at once if this server is cut off.
    pub(crate) async fn sync(&self) -> Result<()> {
        if !self.store.is_shared() {
            return Ok(());
        }
        tokio::select! {
            biased;
            error = self.wait_until_cut_off() => Err(error),
            outcome = self.sync_even_if_cut_off() => outcome,
        }
    }

    /// Like [`sync`](Self::sync), but tries the store even while this server is cut off. A success
    /// here is what ends the cut-off state.
    pub(crate) async fn sync_even_if_cut_off(&self) -> Result<()> {
        let health = &self.health;
        health.fail_if_rolled_back()?;
        let started_before_call = health.barriers_started.load(Ordering::SeqCst);
        let mut last_passed = health.last_passed_barrier.lock().await;
        if *last_passed > started_before_call {
            // A barrier that started after this call has succeeded, so it covers this call too.
            return Ok(());
        }
        let barrier_number = health.barriers_started.fetch_add(1, Ordering::SeqCst) + 1;
        let since = clock::now();
        let mut cause = error!(Unavailable, "the store does not answer");
        let attempts = async {
            // The delays stay short, so that a store that recovers just before the timeout does not
            // get this server cut off.
            let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_millis(100));
            while let Err(error) = self.read_barrier().await
                && health.rollback.get().is_none()
            {
                cause = error;
                backoff.wait().await;
            }
        };
        let finished_in_time = tokio::time::timeout(STORE_TIMEOUT, attempts).await.is_ok();
        health.fail_if_rolled_back()?;
        if finished_in_time {
            *last_passed = barrier_number;
            if health.cut_off.watch().get().is_some() {
                tracing::info!("the store answers again");
                self.freshness.set_stale_since(None);
                health.cut_off.publish(None);
            }
            return Ok(());
        }
        let error = error!(
            Unavailable,
            "this server is cut off from the store's quorum: {cause}"
        );
        self.freshness
            .set_stale_since(self.freshness.stale_since().or(Some(since)));
        health.cut_off.update(|cut_off| {
            cut_off.is_none().then(|| {
                tracing::warn!(%error, "refusing writes, and serving only stale reads");
                Some(CutOff {
                    since,
                    error: error.clone(),
                })
            })
        });
        Err(error)
    }

    /// Reads the store's revision, and waits until the tables show that revision.
    async fn read_barrier(&self) -> Result<()> {
        let applied = *self.applied.borrow();
        let revision = self.store.commit(Transaction::default()).await?.revision;
        self.check_no_rollback(applied, revision)?;
        self.wait_for_revision(revision).await;
        Ok(())
    }

    /// Fails if the store's `revision` is below the revision that the replica has `applied`, or if
    /// a rollback was found earlier. A store that has lost its disk, or has been restored from a
    /// backup, can come back with the same ID and an earlier revision.
    pub(super) fn check_no_rollback(&self, applied: u64, revision: u64) -> Result<()> {
        if revision < applied {
            self.note_rollback(&format!(
                "it was at revision {applied}, and is at {revision}"
            ));
        }
        self.health.fail_if_rolled_back()
    }

    /// Cuts this server off permanently, because the store has lost committed writes. Does nothing
    /// unless the store is shared.
    pub(super) fn note_rollback(&self, evidence: &str) {
        let StoreHealth {
            cut_off, rollback, ..
        } = &self.health;
        if self.store.is_shared() && rollback.get().is_none() {
            let error = rollback.get_or_init(|| rollback_error(evidence));
            tracing::error!(%error, "refusing writes, and serving only stale reads");
            let since = self.freshness.stale_since().unwrap_or_else(clock::now);
            self.freshness.set_stale_since(Some(since));
            cut_off.publish(Some(CutOff {
                since,
                error: error.clone(),
            }));
        }
    }
}

/// Returns the error that a server reports once its store has lost committed writes. `evidence`
/// says how the loss was detected.
pub(super) fn rollback_error(evidence: &str) -> Error {
    error!(
        Unavailable,
        "this server is cut off permanently: the store has gone back in time ({evidence}); \
         save a stale snapshot from this server before you restart it"
    )
}
