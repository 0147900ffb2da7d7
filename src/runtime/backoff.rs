//! Exponential backoff, which every retry loop in the crate uses.

use std::time::Duration;

/// Exponential backoff with jitter.
///
/// A retry loop copies a `const` of this type, calls [`wait`](Self::wait) after each failure, and
/// calls [`reset`](Self::reset) after a success.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    initial_delay: Duration,
    max_delay: Duration,
    /// The number of consecutive failures.
    failures: u32,
}

impl Backoff {
    /// The backoff for retrying against the store, or another component that is close by and
    /// usually recovers soon.
    pub(crate) const NEARBY: Self = Self::new(Duration::from_millis(50), Duration::from_secs(2));

    pub(crate) const fn new(initial_delay: Duration, max_delay: Duration) -> Self {
        Self {
            initial_delay,
            max_delay,
            failures: 0,
        }
    }

    /// Lowers the maximum delay to `limit`, but not below the initial delay.
    pub(crate) fn capped_at(self, limit: Duration) -> Self {
        Self {
            max_delay: self.max_delay.min(limit).max(self.initial_delay),
            ..self
        }
    }

    /// Adopts the delays of `other` but keeps the failure count. This is for a loop whose delays
    /// depend on why its last attempt failed, or on how urgent the next one is.
    pub(crate) fn use_delays_of(&mut self, other: Self) {
        self.initial_delay = other.initial_delay;
        self.max_delay = other.max_delay;
    }

    /// Returns the number of failures that have been counted since the last reset.
    pub(crate) fn failures(&self) -> u32 {
        self.failures
    }

    /// Returns the delay after `failures` consecutive failures.
    ///
    /// The delay doubles with each failure, up to the maximum. Up to a quarter is then taken off at
    /// random, so that many clients do not all retry at the same moment.
    pub(crate) fn delay_after(&self, failures: u32) -> Duration {
        let doubled = self
            .initial_delay
            .saturating_mul(1 << failures.saturating_sub(1).min(20));
        doubled
            .min(self.max_delay)
            .mul_f64(1.0 - fastrand::f64() / 4.0)
    }

    /// Counts one more failure, and sleeps for the resulting delay.
    pub(crate) async fn wait(&mut self) {
        self.wait_at_least(Duration::ZERO).await;
    }

    /// Like [`wait`](Self::wait), but sleeps for no less than `minimum`, such as a server's
    /// `Retry-After`.
    pub(crate) async fn wait_at_least(&mut self, minimum: Duration) {
        tokio::time::sleep(self.next_delay().max(minimum)).await;
    }

    /// Counts one more failure, and returns the resulting delay. This is for a loop that does other
    /// work while it waits.
    pub(crate) fn next_delay(&mut self) -> Duration {
        self.failures = self.failures.saturating_add(1);
        self.delay_after(self.failures)
    }

    /// Starts again from the initial delay. Call this after a success.
    pub(crate) fn reset(&mut self) {
        self.failures = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_longest_and_lose_at_most_a_quarter() {
        let backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(10));
        for (failures, seconds) in [(1, 1), (2, 2), (4, 8), (5, 10), (u32::MAX, 10)] {
            let full = Duration::from_secs(seconds);
            assert!((full * 3 / 4..=full).contains(&backoff.delay_after(failures)));
        }
    }

    #[test]
    fn a_cap_lowers_the_maximum_but_not_below_the_initial_delay() {
        let backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(60));
        for (cap, seconds) in [(0, 2), (10, 10), (600, 60)] {
            let delay = backoff.capped_at(Duration::from_secs(cap)).delay_after(20);
            let full = Duration::from_secs(seconds);
            assert!((full * 3 / 4..=full).contains(&delay));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_reset_starts_again_from_the_first_delay() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
        for _ in 0..5 {
            backoff.wait().await;
        }
        backoff.reset();
        let start = tokio::time::Instant::now();
        backoff.wait().await;
        assert!(start.elapsed() < Duration::from_millis(1100));
    }
}
