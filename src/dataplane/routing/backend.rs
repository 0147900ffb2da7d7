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
const STRIKES: u32 = 5;
const FIRST_EJECTION: Duration = Duration::from_millis(500);
const LONGEST_EJECTION: Duration = Duration::from_secs(8);

/// It lasts for as long as its endpoint does. `P` holds the connections to it, which are thus pooled by
/// identity and not by address.
pub(crate) struct Backend<P> {
    pub(crate) endpoint: Endpoint,
    pub(crate) pool: P,
    born: Instant,
    /// In milliseconds after `born`; 0 while it is not ejected.
    ejected_until: AtomicU64,
    strikes: AtomicU32,
    trials: AtomicU32,
    pub(super) has_abandoned_dial: AtomicBool,
    /// Whether that dial is taking too long.
    pub(super) is_overdue: AtomicBool,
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
            born: Instant::now(),
            ejected_until: 0.into(),
            strikes: 0.into(),
            trials: 0.into(),
            has_abandoned_dial: false.into(),
            is_overdue: false.into(),
            load: LoadGuard::default(),
        }
    }

    pub(crate) fn succeeded(&self) {
        // Read first, so that the usual call does not write to memory that every thread shares.
        if self.strikes.load(Relaxed) > 0 || self.ejected_until.load(Relaxed) > 0 {
            self.strikes.store(0, Relaxed);
            self.trials.store(0, Relaxed);
            if self.ejected_until.swap(0, Relaxed) > 0 {
                log::limited!(info, address = %self.endpoint.address(), "an endpoint is answering again");
            }
        }
    }

    /// A request got no answer, or a server error.
    pub(crate) fn failed(&self) {
        if self.strikes.fetch_add(1, Relaxed) >= STRIKES - 1 {
            self.eject();
        }
    }

    pub(crate) fn eject(&self) {
        if self
            .ejected_until
            .compare_exchange(0, self.after(FIRST_EJECTION), Relaxed, Relaxed)
            .is_ok()
        {
            log::limited!(info, address = %self.endpoint.address(), "ejecting an endpoint that is failing");
        }
    }

    /// Whether it may have this call. When an ejection ends, one call is let through as a trial, and the
    /// next ejection begins at once in case that fails.
    pub(super) fn takes_a_call(&self) -> bool {
        if self.is_overdue.load(Relaxed) {
            return false;
        }
        let until = self.ejected_until.load(Relaxed);
        if until == 0 || self.after(Duration::ZERO) < until {
            return until == 0;
        }
        let next = self.after(
            Backoff::new(2 * FIRST_EJECTION, LONGEST_EJECTION)
                .delay_after(self.trials.load(Relaxed) + 1),
        );
        let won = self
            .ejected_until
            .compare_exchange(until, next, Relaxed, Relaxed)
            .is_ok();
        self.trials.fetch_add(won.into(), Relaxed);
        won
    }

    pub(super) fn load(&self) -> &LoadGuard {
        &self.load
    }

    fn after(&self, wait: Duration) -> u64 {
        (self.born.elapsed() + wait).as_millis() as u64
    }
}

impl LoadGuard {
    pub(crate) fn count(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}
