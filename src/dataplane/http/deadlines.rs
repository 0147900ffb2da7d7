//! The request timeout and the idle timeout of one outbound request.
//!
//! The request timeout counts from the last frame of the request body that was sent, and is paused
//! while the request is waiting for more of its body from the client. So an upload may take a long
//! time, but a server cannot stall it for ever.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::Instant;

use super::{body::Body, pool::Pool, replay_body::ReplayBody};
use crate::{
    dataplane::routing::target::RouteTarget,
    runtime::error::{Error, Result, error},
};

/// The cap on a timeout: effectively infinite, and still safe to add to an `Instant`.
const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// The timeouts of one request, and the activity that they are measured from.
pub(crate) struct Deadlines {
    started: Instant,
    /// The timeout for the whole response, across all attempts.
    request_timeout: Option<Duration>,
    /// The timeout for a period with no data in either direction.
    idle_timeout: Option<Duration>,
    /// The request body, whose upload progress postpones both deadlines.
    replay_body: ReplayBody,
    /// When response data last arrived, in milliseconds after `started`.
    last_received_ms: AtomicU64,
}

impl Deadlines {
    pub(crate) fn new(target: &RouteTarget<Pool>, replay_body: &ReplayBody) -> Self {
        let RouteTarget { route, split, .. } = target;
        let non_zero = |limit: Duration| Some(limit).filter(|limit| !limit.is_zero());
        Self {
            started: Instant::now(),
            request_timeout: non_zero(route.destination.request_timeout.0)
                .or(split.request_timeout),
            idle_timeout: non_zero(route.destination.idle_timeout.0),
            replay_body: replay_body.clone(),
            last_received_ms: 0.into(),
        }
    }

    /// Postpones the timeouts by the time for which a body may wait for `100 Continue`. That wait is
    /// not the endpoint's fault.
    pub(crate) fn allow_for_continue(&mut self) {
        self.started += super::expect::CONTINUE_TIMEOUT;
    }

    /// Runs `work`, a step that precedes the response head, and fails if a timeout expires first.
    /// `default_timeout` applies if no request timeout is configured. It covers only this step,
    /// and not all attempts together.
    pub(crate) async fn run<T>(
        &self,
        default_timeout: Option<Duration>,
        work: impl Future<Output = T> + Unpin,
    ) -> Result<T> {
        tokio::select! {
            biased;
            value = work => Ok(value),
            error = self.wait_for_expiry(default_timeout) => Err(error),
        }
    }

    /// Returns the response `body`, changed so that it fails when a timeout expires.
    pub(crate) fn limit_response_body(self, body: Body) -> Body {
        if self.request_timeout.is_none() && self.idle_timeout.is_none() {
            return body;
        }
        let deadlines = Arc::new(self);
        let shared = deadlines.clone();
        let record_activity = move || {
            shared
                .last_received_ms
                .store(shared.started.elapsed().as_millis() as u64, Relaxed)
        };
        record_activity();
        body.abort_on(
            async move { deadlines.wait_for_expiry(None).await },
            record_activity,
        )
    }

    /// Waits until a timeout expires, and returns its error. Activity moves the deadlines, so they
    /// are computed again after each sleep.
    async fn wait_for_expiry(&self, default_timeout: Option<Duration>) -> Error {
        let (request_timeout, timeout_start) = match self.request_timeout {
            Some(limit) => (Some(limit), self.started),
            None => (default_timeout, Instant::now()),
        };
        loop {
            let now = Instant::now();
            let upload = self.replay_body.progress();
            let last_sent = upload.map_or(timeout_start, |upload| {
                if upload.is_waiting_for_source {
                    now
                } else {
                    upload.last_active.max(timeout_start)
                }
            });
            let last_received =
                self.started + Duration::from_millis(self.last_received_ms.load(Relaxed));
            let last_activity = upload.map_or(last_received, |upload| {
                upload.last_active.max(last_received)
            });
            let limits = [
                (
                    request_timeout,
                    last_sent,
                    "the response did not come within",
                ),
                (self.idle_timeout, last_activity, "the call was idle for"),
            ];
            let deadlines = limits.into_iter().filter_map(|(limit, start, message)| {
                Some((start + limit?.min(MAX_TIMEOUT), limit?, message))
            });
            match deadlines.min() {
                Some((deadline, limit, message)) if deadline <= now => {
                    return error!(TimedOut, "{message} {limit:?}");
                }
                Some((deadline, ..)) => tokio::time::sleep_until(deadline).await,
                None => std::future::pending().await,
            }
        }
    }
}
