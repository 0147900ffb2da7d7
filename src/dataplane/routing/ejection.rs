//! The timing of an endpoint's ejections. Nothing here reads the clock.
//!
//! An ejection does not end by itself. When its time is up, one call is admitted as a *trial*, and
//! the other calls avoid the endpoint until a trial has succeeded.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    model::config::defaults::circuit_breaking::PassiveHealthCheck,
    runtime::clock::EFFECTIVELY_FOREVER,
};

const DEFAULT_FIRST_LENGTH: Duration = Duration::from_millis(500);
/// How often the time between two trials doubles.
const MAX_DOUBLINGS: u32 = 4;
/// The length beyond which that time does not double. Envoy has the same limit.
const MAX_LENGTH: Duration = Duration::from_secs(300);

/// Whether an endpoint is ejected, and how often it has failed to recover.
#[derive(Default)]
pub(super) struct Ejection {
    current: Option<Period>,
    /// The number of waits since the endpoint last proved healthy. Each makes the next one longer.
    waits: u32,
}

struct Period {
    since: Instant,
    next_trial: Instant,
}

impl Ejection {
    /// Returns when the current ejection began, if there is one.
    pub(super) fn since(&self) -> Option<Instant> {
        self.current.as_ref().map(|period| period.since)
    }

    /// Ejects the endpoint, or restarts its ejection.
    pub(super) fn begin(&mut self, now: Instant, rules: &PassiveHealthCheck) {
        self.current = Some(Period {
            since: now,
            next_trial: now + next_wait(&mut self.waits, rules),
        });
    }

    /// Returns whether the endpoint may take a call, which may be a trial.
    pub(super) fn try_admit(&mut self, now: Instant, rules: &PassiveHealthCheck) -> bool {
        let Some(period) = &mut self.current else {
            return true;
        };
        let is_trial = now >= period.next_trial;
        if is_trial {
            period.next_trial = now + next_wait(&mut self.waits, rules);
        }
        is_trial
    }

    /// Ends the ejection. Until the state is reset, another ejection continues where this one left
    /// off, with a longer wait.
    pub(super) fn end(&mut self) {
        self.current = None;
    }
}

/// Returns the time until the next trial, and counts the wait.
fn next_wait(waits: &mut u32, rules: &PassiveHealthCheck) -> Duration {
    let configured = rules.base_ejection_time.0.min(EFFECTIVELY_FOREVER);
    let first = if configured.is_zero() {
        DEFAULT_FIRST_LENGTH
    } else {
        configured
    };
    let wait = (first * (1 << *waits)).min(MAX_LENGTH.max(first));
    *waits = MAX_DOUBLINGS.min(*waits + 1);
    let interval = rules.interval.0.min(EFFECTIVELY_FOREVER);
    if interval.is_zero() {
        return wait;
    }
    interval.mul_f64(wait.div_duration_f64(interval).ceil())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Period;

    fn waits_in_millis(base_seconds: u64, interval_seconds: u64) -> [u128; 6] {
        let rules = PassiveHealthCheck {
            base_ejection_time: Period(Duration::from_secs(base_seconds)),
            interval: Period(Duration::from_secs(interval_seconds)),
            ..PassiveHealthCheck::default()
        };
        let mut waits = 0;
        std::array::from_fn(|_| next_wait(&mut waits, &rules).as_millis())
    }

    #[test]
    fn waits_double_up_to_a_limit() {
        assert_eq!(waits_in_millis(0, 0), [500, 1000, 2000, 4000, 8000, 8000]);
        assert_eq!(waits_in_millis(100, 0)[..3], [100_000, 200_000, 300_000]);
        assert_eq!(waits_in_millis(400, 0), [400_000; 6]);
    }

    #[test]
    fn waits_are_rounded_up_to_the_interval() {
        assert_eq!(waits_in_millis(0, 3), [3000, 3000, 3000, 6000, 9000, 9000]);
    }

    #[test]
    fn only_one_call_is_admitted_when_the_time_is_up() {
        let rules = PassiveHealthCheck::default();
        let start = Instant::now();
        let mut ejection = Ejection::default();
        ejection.begin(start, &rules);
        let admitted = [499, 500, 501, 1499, 1500]
            .map(|millis| ejection.try_admit(start + Duration::from_millis(millis), &rules));
        assert_eq!(admitted, [false, true, false, false, true]);
    }
}
