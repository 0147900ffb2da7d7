//! An endpoint that a call is trying. The call reports its outcome here, where the endpoint is
//! compared with its *siblings*: the other endpoints of the same destination.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    backend::{Backend, CallerState, LoadGuard},
    call::Call,
    outlier::{Change, Outcome, Report, Siblings},
    target::RouteTarget,
};
use crate::{
    model::{config::resolver::Balancing, traffic::call_event::CallEvent},
    runtime::log,
};

/// A request that its client cancels counts as failed if it has waited this long, and also
/// `HUNG_FACTOR` times as long as the endpoint's responses used to take.
const MIN_HUNG_LATENCY: Duration = Duration::from_millis(500);
const HUNG_FACTOR: u32 = 10;
/// The most siblings that an endpoint is compared with.
const SAMPLED_SIBLINGS: usize = 8;
/// The most siblings that are looked at to find those.
const MAX_VISITED_SIBLINGS: usize = 64;

/// One endpoint, as one call sees it.
pub(crate) struct Candidate<'a, P> {
    pub(crate) backend: &'a Arc<Backend<P>>,
    pub(crate) state: Arc<CallerState<P>>,
    pub(crate) call: &'a Call<'a>,
    pub(super) target: &'a RouteTarget<P>,
    /// All the endpoints of the destination, including this one.
    pub(super) destination: &'a [Arc<Backend<P>>],
}

impl<P: Default> Candidate<'_, P> {
    /// Returns whether the endpoint may take the call now, possibly as a trial.
    pub(super) fn try_admit(&self) -> bool {
        if !self.backend.is_worth_dialing() {
            return false;
        }
        let mut health = self.state.health.lock();
        !health.is_ejected()
            || health.try_admit(self.call.path, Instant::now(), &self.target.outlier_rules)
    }

    /// Returns a guard to hold while the call is active, if the balancing policy counts active calls.
    pub(crate) fn load_guard(&self) -> Option<LoadGuard> {
        let counts_load = matches!(
            self.target.split.balancing,
            Balancing::LeastRequest(_) | Balancing::PeakEwma
        );
        counts_load.then(|| self.backend.load().clone())
    }

    /// Returns whether slow responses alone can eject the endpoint. They cannot for a call with a
    /// hash, because one key's requests may be heavier than the others. Nor can they under
    /// `peak_ewma`, which uses a slow endpoint when the fast ones are busy.
    pub(crate) fn is_judged_by_latency(&self) -> bool {
        self.destination.len() > 1 && self.call.hash_key.is_none() && !self.is_balanced_by_latency()
    }

    fn is_balanced_by_latency(&self) -> bool {
        self.target.split.balancing == Balancing::PeakEwma
    }

    /// Returns the time after which a response counts as slow, if there is a sibling to compare with.
    pub(crate) fn slow_latency(&self) -> Option<Duration> {
        self.survey_siblings().slow_latency
    }

    /// Returns the time after which a cancelled request counts as failed.
    pub(crate) fn hung_latency(&self) -> Duration {
        let median = self.state.health.lock().latency.median();
        MIN_HUNG_LATENCY.max(median.unwrap_or_default() * HUNG_FACTOR)
    }

    /// Records how long the endpoint took to begin a successful response.
    pub(crate) fn record_latency(&self, latency: Duration) {
        let path = self.call.path;
        self.state.health.lock().latency.record(path, latency);
        self.record_connect_latency(latency);
    }

    /// Records how long the endpoint took to accept a TCP call. Only `peak_ewma` uses that time.
    pub(crate) fn record_connect_latency(&self, latency: Duration) {
        if self.is_balanced_by_latency() {
            self.state.peak_ewma.lock().record(latency, Instant::now());
        }
    }

    /// Records how long a request has waited for a failure, or for its client to give up.
    pub(crate) fn record_wasted_time(&self, waited: Duration) {
        if self.is_balanced_by_latency() {
            self.state
                .peak_ewma
                .lock()
                .record_at_least(waited, Instant::now());
        }
    }

    /// Records that the endpoint has refused a request after `latency`, for example with a 403.
    pub(crate) fn record_refusal(&self, latency: Duration) {
        if self.is_balanced_by_latency() {
            self.state
                .peak_ewma
                .lock()
                .record_refusal(latency, Instant::now());
        }
    }

    /// Records the `outcome` of a request, which may eject the endpoint or end its ejection.
    pub(crate) fn record(&self, outcome: Outcome, sent_at: Instant, now: Instant) {
        // The siblings are read first, so that no two endpoints are ever locked at once.
        let siblings = match outcome {
            Outcome::Failure | Outcome::Slow => self.survey_siblings(),
            Outcome::Success | Outcome::LateSuccess => Siblings::default(),
        };
        let report = Report {
            outcome,
            path: self.call.path,
            sent_at,
            now,
        };
        let change =
            self.state
                .health
                .lock()
                .record(&report, &siblings, &self.target.outlier_rules);
        let address = self.backend.endpoint.address();
        match change {
            Some(Change::Ejected) => {
                let (event, reason) = if outcome == Outcome::Slow {
                    (CallEvent::LatencyEjection, "latency")
                } else {
                    (CallEvent::ErrorEjection, "errors")
                };
                self.call.count(event);
                let service = &self.target.service;
                log::limited!(info, %service, %address, reason, "ejecting an endpoint");
            }
            Some(Change::Recovered) => {
                log::limited!(info, %address, "an ejected endpoint has recovered")
            }
            None => {}
        }
    }

    /// Looks at a few siblings that are in use for the call's path, starting from a random one.
    fn survey_siblings(&self) -> Siblings {
        let (before, after) = self
            .destination
            .split_at(fastrand::usize(..self.destination.len()));
        let others = after
            .iter()
            .chain(before)
            .filter(|other| !Arc::ptr_eq(other, self.backend));
        let on_trial = self.state.health.lock().paths_on_trial(self.call.path);
        // Only a limit on the ejected share needs every sibling to be counted.
        let visits_all = self.target.outlier_rules.max_ejection_percent.is_some();
        let mut visited = 0;
        let mut ejected = 0;
        let mut sampled = 0;
        let mut failures = 0;
        let mut requests = 0;
        let mut slow_latencies = Vec::new();
        for sibling in others {
            if !visits_all && (sampled == SAMPLED_SIBLINGS || visited == MAX_VISITED_SIBLINGS) {
                break;
            }
            visited += 1;
            let state = sibling.state_for(self.call);
            let health = state.health.lock();
            let (recent_failures, recent_requests) = health.recent_failures();
            if sibling.is_unreachable() || health.is_ejected_for(self.call.path) {
                ejected += 1;
            } else if recent_requests > 0 {
                // A sibling without requests, such as one in another zone, has not proved healthy.
                sampled += 1;
                failures += recent_failures;
                requests += recent_requests;
                slow_latencies.extend(health.latency.slow_latency(self.call.path, &on_trial));
            }
        }
        slow_latencies.sort_unstable();
        Siblings {
            failure_rate: (sampled > 0).then(|| f64::from(failures) / f64::from(requests)),
            slow_latency: slow_latencies.get(slow_latencies.len() / 2).copied(),
            ejected_percent: (ejected * 100 / (visited + 1)) as u32,
        }
    }
}
