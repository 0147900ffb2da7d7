//! An endpoint with what calls have taught us about it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::Instant;

use super::endpoint::Endpoint;
use crate::runtime::{backoff::Backoff, log};

/// How many requests in a row must fail before an endpoint that accepts connections is ejected.
const MAX_CONSECUTIVE_FAILURES: u32 = 5;
const FIRST_EJECTION_TIME: Duration = Duration::from_millis(500);
/// The lengths of the later ejections, which continue doubling from the first.
const EJECTION_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(8));

/// It lasts for as long as its endpoint does. `P` holds the connections to it, which are thus pooled by
/// identity and not by address.
pub(crate) struct Backend<P> {
    pub(crate) endpoint: Endpoint,
    pub(crate) pool: P,
    created: Instant,
    /// In milliseconds after `born`; 0 while it is not ejected.
    ejected_until: AtomicU64,
    consecutive_failures: AtomicU32,
    trials: AtomicU32,
    pub(super) has_abandoned_dial: AtomicBool,
    /// Whether that dial is taking too long.
    pub(super) is_dial_overdue: AtomicBool,
    load: LoadGuard,
}

/// Counts as one open call to an endpoint for as long as it lives.
#[derive(Clone, Default)]
pub(crate) struct LoadGuard(Arc<()>);

impl<P> Backend<P> {
    pub(super) fn new(endpoint: Endpoint, pool: P) -> Self {
        Self {
            endpoint,
            pool,
            created: Instant::now(),
            ejected_until: 0.into(),
            consecutive_failures: 0.into(),
            trials: 0.into(),
            has_abandoned_dial: false.into(),
            is_dial_overdue: false.into(),
            load: LoadGuard::default(),
        }
    }

    pub(crate) fn record_success(&self) {
        // Read first, so that the usual call does not write to memory that every thread shares.
        if self.consecutive_failures.load(Relaxed) > 0 || self.ejected_until.load(Relaxed) > 0 {
            self.consecutive_failures.store(0, Relaxed);
            self.trials.store(0, Relaxed);
            if self.ejected_until.swap(0, Relaxed) > 0 {
                let address = self.endpoint.address();
                log::limited!(info, %address, "an endpoint is answering again");
            }
        }
    }

    /// A request got no answer, or a server error.
    pub(crate) fn record_failure(&self) {
        if self.consecutive_failures.fetch_add(1, Relaxed) >= MAX_CONSECUTIVE_FAILURES - 1 {
            self.eject();
        }
    }

    pub(crate) fn eject(&self) {
        if self
            .ejected_until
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

    /// Whether it may have this call. When an ejection ends, one call is let through as a trial, and the
    /// next ejection begins at once in case that fails.
    pub(super) fn try_admit(&self) -> bool {
        if self.is_dial_overdue.load(Relaxed) {
            return false;
        }
        let until = self.ejected_until.load(Relaxed);
        if until == 0 || self.millis_from_now(Duration::ZERO) < until {
            return until == 0;
        }
        let next_until =
            self.millis_from_now(EJECTION_BACKOFF.delay_after(self.trials.load(Relaxed) + 1));
        let is_trial = self
            .ejected_until
            .compare_exchange(until, next_until, Relaxed, Relaxed)
            .is_ok();
        self.trials.fetch_add(is_trial.into(), Relaxed);
        is_trial
    }

    pub(super) fn load(&self) -> &LoadGuard {
        &self.load
    }

    fn millis_from_now(&self, delay: Duration) -> u64 {
        (self.created.elapsed() + delay).as_millis() as u64
    }
}

impl LoadGuard {
    pub(crate) fn count(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}
