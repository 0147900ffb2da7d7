//! Decides from the outcomes of requests whether to eject an endpoint. Nothing here reads the clock.
//!
//! There are two rules:
//!
//! - **A run of failures** ejects an endpoint whatever its siblings do. That is how calls reach a
//!   failover target when a whole service is down.
//! - **More failures or slow responses than its siblings have** ejects an endpoint that still serves
//!   some requests. Trouble that all the instances share never triggers this rule.
//!
//! An endpoint that has recovered is on *probation* for a while. One failure then ejects it again,
//! and for longer, so that an endpoint which fails half the time costs few requests.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use super::{
    ejection::Ejection,
    latency_profile::LatencyProfile,
    path_scope::{PathScope, significant_part},
};
use crate::model::config::defaults::circuit_breaking::PassiveHealthCheck;

const DEFAULT_MAX_FAILURES: u32 = 5;
/// The number of recent requests by which an endpoint is compared with its siblings.
const WINDOW: u32 = u32::BITS;
/// The number of successes that ends a probation.
const PROBATION_SUCCESSES: u32 = 16;
/// The number of recent failures whose paths are remembered.
const REMEMBERED_PATHS: usize = 8;
/// No endpoint is ejected for slowness once this percentage of its destination is ejected. A slow
/// endpoint still serves, and the rest would only become slower under its load.
const MAX_EJECTED_PERCENT_FOR_SLOWNESS: u32 = 33;

/// What one request says about its endpoint.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Outcome {
    Success,
    /// The request has been waiting far longer than the siblings' requests take.
    Slow,
    /// A request that was reported as slow has succeeded after all.
    LateSuccess,
    Failure,
}

/// One request's outcome, with what is needed to judge it.
pub(super) struct Report<'a> {
    pub(super) outcome: Outcome,
    pub(super) path: &'a str,
    pub(super) sent_at: Instant,
    pub(super) now: Instant,
}

/// How the other endpoints of the same destination are doing.
#[derive(Clone, Copy, Default)]
pub(super) struct Siblings {
    /// The share of their recent requests that failed or were slow, or `None` if no sibling is in use.
    pub(super) failure_rate: Option<f64>,
    /// The time after which a typical sibling would call a response slow, if any has had a response.
    pub(super) slow_latency: Option<Duration>,
    /// The percentage of the destination's endpoints that is ejected already.
    pub(super) ejected_percent: u32,
}

/// A change of an endpoint's state.
#[derive(Debug, PartialEq)]
pub(super) enum Change {
    Ejected,
    Recovered,
}

/// What one caller has seen of one endpoint.
#[derive(Default)]
pub(super) struct Health {
    /// One bit for each recent request, the newest lowest. A set bit is a failure or a slow response.
    recent: u32,
    recent_count: u32,
    consecutive_failures: u32,
    /// The paths of the latest set bits, the newest first.
    failed_paths: VecDeque<Vec<u8>>,
    pub(super) latency: LatencyProfile,
    ejection: Ejection,
    /// The rules that were in force when the ejection began.
    ejected_under: PassiveHealthCheck,
    /// The paths that the ejection covers. They are kept until the probation is over.
    scope: PathScope,
    /// The number of successes that the probation still needs.
    probation: u32,
}

impl Health {
    pub(super) fn is_ejected(&self) -> bool {
        self.ejection.since().is_some()
    }

    pub(super) fn is_ejected_for(&self, path: &str) -> bool {
        self.is_ejected() && self.scope.covers(significant_part(path))
    }

    /// Returns whether the endpoint may take a request for `path`, which may be a trial.
    pub(super) fn try_admit(
        &mut self,
        path: &str,
        now: Instant,
        rules: &PassiveHealthCheck,
    ) -> bool {
        // An operator who changes the rules must not have to sit out a wait under the old ones.
        if self.is_ejected() && self.ejected_under != *rules {
            *self = Self::default();
        }
        !self.is_ejected_for(path) || self.ejection.try_admit(now, rules)
    }

    /// Returns how many of the recent requests failed or were slow, and how many there were.
    pub(super) fn recent_failures(&self) -> (u32, u32) {
        (self.recent.count_ones(), self.recent_count)
    }

    /// Returns the paths that a request for `path` stands for if it is a trial, and otherwise none.
    pub(super) fn paths_on_trial(&self, path: &str) -> PathScope {
        if self.is_ejected_for(path) {
            self.scope.clone()
        } else {
            PathScope::default()
        }
    }

    /// Records one outcome. `siblings` matters only for a failure or a slow response.
    pub(super) fn record(
        &mut self,
        report: &Report<'_>,
        siblings: &Siblings,
        rules: &PassiveHealthCheck,
    ) -> Option<Change> {
        if self.is_ejected_for(report.path) {
            // A request that was sent before the ejection says nothing about a recovery.
            let is_trial = self
                .ejection
                .since()
                .is_some_and(|since| report.sent_at >= since);
            if report.outcome != Outcome::Success || !is_trial {
                return None;
            }
            self.ejection.end();
            self.probation = PROBATION_SUCCESSES;
            return Some(Change::Recovered);
        }
        match report.outcome {
            Outcome::Success => self.record_success(),
            Outcome::LateSuccess => self.consecutive_failures = 0,
            Outcome::Slow | Outcome::Failure => {
                return self.record_trouble(report, siblings, rules);
            }
        }
        None
    }

    fn record_success(&mut self) {
        self.push_recent(false);
        self.consecutive_failures = 0;
        self.failed_paths
            .truncate(self.recent.count_ones() as usize);
        if self.probation > 0 && !self.is_ejected() {
            self.probation -= 1;
            if self.probation == 0 {
                self.ejection = Ejection::default();
                self.scope = PathScope::default();
            }
        }
    }

    fn record_trouble(
        &mut self,
        report: &Report<'_>,
        siblings: &Siblings,
        rules: &PassiveHealthCheck,
    ) -> Option<Change> {
        self.push_recent(true);
        self.failed_paths.truncate(REMEMBERED_PATHS - 1);
        self.failed_paths
            .push_front(significant_part(report.path).to_vec());
        if report.outcome == Outcome::Failure {
            self.consecutive_failures = self.consecutive_failures.saturating_add(1);
        }
        let evidence = self.failures_that_eject(siblings, rules)?;
        let mut max_percent = rules.max_ejection_percent.unwrap_or(100);
        if report.outcome == Outcome::Slow {
            max_percent = max_percent.min(MAX_EJECTED_PERCENT_FOR_SLOWNESS);
        }
        if siblings.ejected_percent >= max_percent {
            return None;
        }
        let paths = std::mem::take(&mut self.failed_paths);
        self.recent = 0;
        self.recent_count = 0;
        self.consecutive_failures = 0;
        if fastrand::u32(..100) >= rules.enforcing_consecutive_5xx.unwrap_or(100) {
            return None;
        }
        for path in paths.iter().take(evidence as usize) {
            self.scope.add(path);
        }
        self.ejection.begin(report.now, rules);
        self.ejected_under = *rules;
        Some(Change::Ejected)
    }

    /// Returns the number of the latest failures that make the endpoint an outlier, if they do.
    fn failures_that_eject(&self, siblings: &Siblings, rules: &PassiveHealthCheck) -> Option<u32> {
        let max_failures = match rules.max_failures {
            0 => DEFAULT_MAX_FAILURES,
            configured => configured,
        };
        if self.consecutive_failures >= max_failures {
            return Some(self.consecutive_failures);
        }
        // The endpoint must exceed what its siblings' rate predicts by a margin. Chance alone
        // causes larger differences the more failures there are, so the margin grows with them.
        let requests = f64::from(self.recent_count.max(WINDOW / 2));
        let expected = requests * siblings.failure_rate?;
        let least_margin = if self.probation > 0 { 1 } else { max_failures };
        let margin = f64::from(least_margin) + expected.min((requests - expected) / 2.0);
        let failures = self.recent.count_ones();
        (f64::from(failures) >= expected + margin).then_some(failures)
    }

    fn push_recent(&mut self, has_failed: bool) {
        self.recent = self.recent << 1 | u32::from(has_failed);
        self.recent_count = WINDOW.min(self.recent_count + 1);
    }
}

#[cfg(test)]
mod tests {
    use super::{Outcome::*, *};

    /// An endpoint's health, with a clock that advances by 1 ms for each request.
    struct Scenario {
        health: Health,
        siblings: Siblings,
        rules: PassiveHealthCheck,
        now: Instant,
    }

    impl Scenario {
        fn with_sibling_failure_rate(failure_rate: Option<f64>) -> Self {
            Self {
                health: Health::default(),
                siblings: Siblings {
                    failure_rate,
                    ..Siblings::default()
                },
                rules: PassiveHealthCheck::default(),
                now: Instant::now(),
            }
        }

        /// Offers `count` requests for `path`, and returns how many the endpoint took. Those have
        /// the `outcomes` in turn.
        fn offer(&mut self, count: usize, path: &str, outcomes: &[Outcome]) -> usize {
            let mut taken = 0;
            for _ in 0..count {
                self.now += Duration::from_millis(1);
                if self.health.try_admit(path, self.now, &self.rules) {
                    let report = Report {
                        outcome: outcomes[taken % outcomes.len()],
                        path,
                        sent_at: self.now,
                        now: self.now,
                    };
                    self.health.record(&report, &self.siblings, &self.rules);
                    taken += 1;
                }
            }
            taken
        }
    }

    #[test]
    fn a_run_of_failures_ejects_a_lone_endpoint_for_that_path_only() {
        let mut scenario = Scenario::with_sibling_failure_rate(None);
        assert_eq!(scenario.offer(100, "/bug", &[Failure]), 5);
        assert_eq!(scenario.offer(100, "/orders", &[Failure, Success]), 100);
        assert_eq!(scenario.offer(100, "/bug", &[Failure]), 0);
    }

    #[test]
    fn an_endpoint_that_fails_half_the_time_or_is_slow_takes_few_requests() {
        for outcomes in [[Success, Failure], [Slow, Slow]] {
            let mut scenario = Scenario::with_sibling_failure_rate(Some(0.0));
            let taken = scenario.offer(30_000, "/", &outcomes);
            assert!((8..=20).contains(&taken), "{taken}");
        }
    }

    #[test]
    fn trouble_that_the_siblings_share_ejects_nothing() {
        for (rate, outcomes) in [(0.5, [Success, Failure]), (1.0, [Slow, Slow])] {
            let mut scenario = Scenario::with_sibling_failure_rate(Some(rate));
            assert_eq!(scenario.offer(1000, "/", &outcomes), 1000);
        }
    }

    #[test]
    fn a_recovered_endpoint_is_forgiven_after_its_probation() {
        let mut scenario = Scenario::with_sibling_failure_rate(Some(0.0));
        scenario.offer(20_000, "/", &[Failure]);
        assert!(scenario.offer(9000, "/", &[Success]) >= 1000);
        assert_eq!(scenario.offer(505, "/", &[Failure]), 5 + 1);
    }

    #[test]
    fn a_success_that_was_sent_before_the_ejection_does_not_end_it() {
        let mut scenario = Scenario::with_sibling_failure_rate(None);
        let sent_at = scenario.now;
        scenario.offer(5, "/", &[Failure]);
        let report = Report {
            outcome: Success,
            path: "/",
            sent_at,
            now: scenario.now,
        };
        assert_eq!(
            scenario
                .health
                .record(&report, &scenario.siblings, &scenario.rules),
            None
        );
        assert!(scenario.health.is_ejected());
    }

    #[test]
    fn slowness_ejects_at_most_a_third_of_a_destination() {
        let mut scenario = Scenario::with_sibling_failure_rate(Some(0.0));
        scenario.siblings.ejected_percent = 33;
        assert_eq!(scenario.offer(100, "/", &[Slow]), 100);
        assert_eq!(scenario.offer(100, "/", &[Failure]), 1);
    }
}
