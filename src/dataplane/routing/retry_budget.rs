//! Limits the retries that routes ask for to a share of the requests, so that retries cannot multiply
//! the load on a service that is already failing. Nothing here reads the clock.

use tokio::time::Instant;

/// The retries that each request earns.
const RETRIES_PER_REQUEST: f64 = 0.2;
/// The retries that are allowed however few requests there are.
const RETRIES_PER_SECOND: f64 = 10.0;
/// The most retries that can be saved up.
const MAX_SAVED: f64 = 100.0;

/// A token bucket of retries, which starts full.
#[derive(Default)]
pub(super) struct RetryBudget {
    /// How many retries are missing from a full bucket.
    spent: f64,
    last_refill: Option<Instant>,
}

impl RetryBudget {
    pub(super) fn record_request(&mut self) {
        self.earn(RETRIES_PER_REQUEST);
    }

    /// Takes one retry from the budget, and returns whether there was one.
    pub(super) fn try_spend(&mut self, now: Instant) -> bool {
        if let Some(last_refill) = self.last_refill.replace(now) {
            self.earn((now - last_refill).as_secs_f64() * RETRIES_PER_SECOND);
        }
        let is_allowed = self.spent + 1.0 <= MAX_SAVED;
        if is_allowed {
            self.spent += 1.0;
        }
        is_allowed
    }

    fn earn(&mut self, retries: f64) {
        self.spent = (self.spent - retries).max(0.0);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn spend_all(budget: &mut RetryBudget, now: Instant) -> usize {
        (0..1000).filter(|_| budget.try_spend(now)).count()
    }

    #[test]
    fn retries_are_earned_by_requests_and_by_time_up_to_a_limit() {
        let start = Instant::now();
        let mut budget = RetryBudget::default();
        assert_eq!(spend_all(&mut budget, start), 100);
        for _ in 0..51 {
            budget.record_request();
        }
        assert_eq!(spend_all(&mut budget, start), 10);
        assert_eq!(spend_all(&mut budget, start + Duration::from_secs(2)), 20);
        assert_eq!(
            spend_all(&mut budget, start + Duration::from_secs(3600)),
            100
        );
    }
}
