//! An endpoint together with its runtime state: connection pool, load and passive health checking
//! (outlier ejection).

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::endpoint::{Endpoint, Labels};
use crate::runtime::{backoff::Backoff, log};

/// The number of consecutive failed requests after which an endpoint is ejected. A failure to
/// connect ejects it at once.
const MAX_CONSECUTIVE_FAILURES: u32 = 5;
/// How long an endpoint is ejected before its first trial call, which is a single call that tests
/// whether the endpoint has recovered.
const FIRST_EJECTION_TIME: Duration = Duration::from_millis(500);
/// The lengths of the later ejections, which continue doubling from the first.
const EJECTION_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(8));

/// An endpoint and its runtime state, which survives recompilation of the route table for as long
/// as the endpoint is unchanged.
///
/// `P` is the type of the connection pool. An [`Endpoint`] includes the expected server identity,
/// so connections are pooled by identity and not only by address.
pub(crate) struct Backend<P> {
    pub(crate) endpoint: Endpoint,
    /// The endpoint's latest tags, metadata and locality. The copy in `endpoint` dates from when
    /// the backend was created.
    pub(super) labels: Mutex<Arc<Labels>>,
    pub(crate) pool: P,
    created_at: Instant,
    /// When the ejection ends, in milliseconds after `created_at`, or 0 if the endpoint is not
    /// ejected.
    ejected_until_ms: AtomicU64,
    consecutive_failures: AtomicU32,
    /// The number of trial calls since the last success. Each makes the next ejection longer.
    trials: AtomicU32,
    /// Whether a dial is still running in the background after its caller gave up. See `dial.rs`.
    pub(super) has_abandoned_dial: AtomicBool,
    /// Whether the abandoned dial has taken so long that new calls should avoid this endpoint.
    pub(super) is_dial_overdue: AtomicBool,
    /// The guard that active calls clone, so that its reference count gives their number.
    load: LoadGuard,
}

/// Counts as one active call to an endpoint until it is dropped, for least-request balancing.
#[derive(Clone, Default)]
pub(crate) struct LoadGuard(Arc<()>);

impl<P> Backend<P> {
    pub(super) fn new(endpoint: Endpoint, pool: P) -> Self {
        Self {
            labels: endpoint.labels.0.clone().into(),
            endpoint,
            pool,
            created_at: Instant::now(),
            ejected_until_ms: 0.into(),
            consecutive_failures: 0.into(),
            trials: 0.into(),
            has_abandoned_dial: false.into(),
            is_dial_overdue: false.into(),
            load: LoadGuard::default(),
        }
    }

    /// Records a successful call, which clears the failure count and ends any ejection.
    pub(crate) fn record_success(&self) {
        // Read before writing, so that the common case does not write to a cache line that every
        // thread shares.
        if self.consecutive_failures.load(Relaxed) > 0 || self.ejected_until_ms.load(Relaxed) > 0 {
            self.consecutive_failures.store(0, Relaxed);
            self.trials.store(0, Relaxed);
            if self.ejected_until_ms.swap(0, Relaxed) > 0 {
                let address = self.endpoint.address();
                log::limited!(info, %address, "an ejected endpoint has recovered");
            }
        }
    }

    /// Records a request that got no response or a server error, and ejects the endpoint after too
    /// many in a row.
    pub(crate) fn record_failure(&self) {
        if self.consecutive_failures.fetch_add(1, Relaxed) >= MAX_CONSECUTIVE_FAILURES - 1 {
            self.eject();
        }
    }

    /// Ejects the endpoint, unless it is ejected already.
    pub(crate) fn eject(&self) {
        if self
            .ejected_until_ms
            .compare_exchange(
                0,
                self.millis_from_now(FIRST_EJECTION_TIME),
                Relaxed,
                Relaxed,
            )
            .is_ok()
        {
            let address = self.endpoint.address();
            log::limited!(info, %address, "ejecting an endpoint that is failing");
        }
    }

    /// Returns whether the endpoint may take a call now.
    ///
    /// When an ejection ends, exactly one call is admitted as a trial. The next ejection starts at
    /// the same moment, so that other calls avoid the endpoint until the trial has succeeded.
    pub(super) fn try_admit(&self) -> bool {
        if self.is_dial_overdue.load(Relaxed) {
            return false;
        }
        let until = self.ejected_until_ms.load(Relaxed);
        if until == 0 || self.millis_from_now(Duration::ZERO) < until {
            return until == 0;
        }
        let next_until =
            self.millis_from_now(EJECTION_BACKOFF.delay_after(self.trials.load(Relaxed) + 1));
        let is_trial = self
            .ejected_until_ms
            .compare_exchange(until, next_until, Relaxed, Relaxed)
            .is_ok();
        self.trials.fetch_add(is_trial.into(), Relaxed);
        is_trial
    }

    pub(super) fn load(&self) -> &LoadGuard {
        &self.load
    }

    /// Returns the time `delay` from now, in milliseconds after `created_at`.
    fn millis_from_now(&self, delay: Duration) -> u64 {
        (self.created_at.elapsed() + delay).as_millis() as u64
    }
}

impl LoadGuard {
    /// Returns the number of active calls. The backend's own guard is not counted.
    pub(crate) fn count(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}
