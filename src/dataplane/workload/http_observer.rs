//! Watches one attempt of an outbound request, and reports what it says about its endpoint's health.
//!
//! Time that the request's own client costs is never held against the endpoint. Otherwise one client
//! with a slow upload could eject a healthy endpoint for everyone.

use std::{convert::Infallible, time::Duration};

use http::Response;
use tokio::time::{Instant, sleep_until};

use crate::{
    dataplane::{
        http::{
            body::Body,
            pool::Pool,
            replay_body::ReplayBody,
            retry::{AttemptError, is_server_error},
        },
        routing::{candidate::Candidate, latency_profile::MIN_SLOW_LATENCY, outlier::Outcome},
    },
    policy::error_format::GRPC_STATUS,
};

/// An attempt in progress. Dropping it without a result reports that the client gave up.
pub(super) struct AttemptObserver<'a> {
    candidate: &'a Candidate<'a, Pool>,
    body: &'a ReplayBody,
    sent_at: Instant,
    was_slow: bool,
    has_result: bool,
}

impl<'a> AttemptObserver<'a> {
    pub(super) fn new(candidate: &'a Candidate<'a, Pool>, body: &'a ReplayBody) -> Self {
        Self {
            candidate,
            body,
            sent_at: Instant::now(),
            was_slow: false,
            has_result: false,
        }
    }

    /// Reports the attempt as soon as it has become slow, so that a hung endpoint is noticed long
    /// before its first request times out. Never returns.
    pub(super) async fn watch_latency(&mut self) -> Infallible {
        if self.candidate.is_judged_by_latency() {
            // Most requests end before the siblings have to be looked at.
            sleep_until(self.sent_at + MIN_SLOW_LATENCY).await;
            Box::pin(self.report_when_slow()).await;
        }
        std::future::pending().await
    }

    async fn report_when_slow(&mut self) -> Option<()> {
        let slow_latency = self.candidate.slow_latency()?;
        loop {
            let now = Instant::now();
            let waited = self.waited(now)?;
            if waited >= slow_latency {
                self.was_slow = true;
                self.candidate.record(Outcome::Slow, self.sent_at, now);
                return Some(());
            }
            sleep_until(now + (slow_latency - waited)).await;
        }
    }

    /// Reports a response, or the failure of the request's connection.
    pub(super) fn record_outcome(mut self, outcome: &Result<Response<Body>, AttemptError>) {
        self.has_result = true;
        let response = match outcome {
            Ok(response) => response,
            Err(failure) if failure.is_unprocessed() => return,
            Err(_) => return self.record_failure(),
        };
        self.candidate.backend.mark_reachable();
        if is_server_error(response) {
            return self.record_failure();
        }
        let now = Instant::now();
        // A refusal is quick because no work was done, and would make the siblings look slow.
        let is_refusal = response.status().is_client_error()
            || response
                .headers()
                .get(GRPC_STATUS)
                .is_some_and(|status| status != "0");
        match self.waited(now) {
            Some(latency) if is_refusal => self.candidate.record_refusal(latency),
            Some(latency) => self.candidate.record_latency(latency),
            None => {}
        }
        let outcome = if self.was_slow {
            Outcome::LateSuccess
        } else {
            Outcome::Success
        };
        self.candidate.record(outcome, self.sent_at, now);
    }

    pub(super) fn record_timeout(mut self) {
        self.has_result = true;
        if !self.body.is_source_at_fault() {
            // Discard the endpoint's pooled connections. They may be dead too, and detecting that
            // would take a long time.
            self.candidate.state.pool.close_all();
        }
        self.record_failure();
    }

    /// Reports that the endpoint's sidecar could not reach its application.
    pub(super) fn record_not_delivered(mut self) {
        self.has_result = true;
        self.candidate.backend.mark_unreachable(self.candidate.call);
    }

    fn record_failure(&self) {
        let now = Instant::now();
        if let Some(waited) = self.waited(now) {
            self.candidate.record_wasted_time(waited);
            self.candidate.record(Outcome::Failure, self.sent_at, now);
        }
    }

    /// Returns how long the endpoint has had the request's latest data. Returns `None` if the client's
    /// body has stalled or failed, in which case the endpoint may be waiting for that body.
    fn waited(&self, now: Instant) -> Option<Duration> {
        let since = self
            .body
            .last_sent()
            .map_or(self.sent_at, |last| last.max(self.sent_at));
        (!self.body.is_source_at_fault()).then(|| now - since)
    }
}

impl Drop for AttemptObserver<'_> {
    /// Clients often give up before the proxy's own timeout, so a cancellation after a long wait is
    /// the only sign of a hung endpoint. A quick cancellation says nothing.
    fn drop(&mut self) {
        if self.has_result {
            return;
        }
        let now = Instant::now();
        let Some(waited) = self
            .waited(now)
            .filter(|waited| *waited >= MIN_SLOW_LATENCY)
        else {
            return;
        };
        if waited >= self.candidate.hung_latency() {
            return self.record_failure();
        }
        self.candidate.record_wasted_time(waited);
        if !self.was_slow
            && self
                .candidate
                .slow_latency()
                .is_some_and(|slow| waited >= slow)
        {
            self.candidate.record(Outcome::Slow, self.sent_at, now);
        }
    }
}
