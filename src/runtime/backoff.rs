//! The delays between attempts at something that keeps failing.

use std::time::Duration;

/// Exponential backoff with jitter. It counts the failures in a row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    first: Duration,
    longest: Duration,
    failures: u32,
}

impl Backoff {
    /// For a store or another part of the mesh that is close by, and usually recovers soon.
    pub(crate) const NEARBY: Self = Self::new(Duration::from_millis(50), Duration::from_secs(2));

    pub(crate) const fn new(first: Duration, longest: Duration) -> Self {
        Self {
            first,
            longest,
            failures: 0,
        }
    }

    /// The delay after `failures` failures in a row. It doubles from `first` up to `longest`, and up to a quarter is
    /// taken off at random so that many clients do not return in step.
    pub(crate) fn delay_after(&self, failures: u32) -> Duration {
        let doubled = self
            .first
            .saturating_mul(1 << failures.saturating_sub(1).min(20));
        doubled
            .min(self.longest)
            .mul_f64(1.0 - fastrand::f64() / 4.0)
    }

    /// Counts one more failure, and waits for the delay that follows from it.
    pub(crate) async fn wait(&mut self) {
        self.failures = self.failures.saturating_add(1);
        tokio::time::sleep(self.delay_after(self.failures)).await;
    }

    /// Starts again from the first delay, after a success.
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
