//! The time limits on one request. They count from when the last of its body went by, and not while its sender
//! is being waited for. So an upload may take long, but a server cannot hold it up for ever.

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

/// As good as for ever, and still safe to add to an `Instant`.
const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

pub(crate) struct Deadlines {
    started: Instant,
    /// For the whole answer, over all attempts.
    request: Option<Duration>,
    /// For silence in both directions.
    idle: Option<Duration>,
    payload: ReplayBody,
    /// When the last of the answer so far came, in milliseconds after `started`.
    heard: AtomicU64,
}

impl Deadlines {
    pub(crate) fn new(
        RouteTarget { route, leg, .. }: &RouteTarget<Pool>,
        payload: &ReplayBody,
    ) -> Self {
        let set = |limit: Duration| Some(limit).filter(|limit| !limit.is_zero());
        Self {
            started: Instant::now(),
            request: set(route.destination.request_timeout.0).or(leg.request_timeout),
            idle: set(route.destination.idle_timeout.0),
            payload: payload.clone(),
            heard: 0.into(),
        }
    }

    /// Runs `work` for as long as there is time. `patience` applies if no request time-out is set.
    pub(crate) async fn before_answer<T>(
        &self,
        patience: Option<Duration>,
        work: impl Future<Output = T> + Unpin,
    ) -> Result<T> {
        tokio::select! {
            biased;
            value = work => Ok(value),
            error = self.passed(patience) => Err(error),
        }
    }

    pub(crate) fn during_answer(self, body: Body) -> Body {
        if self.request.is_none() && self.idle.is_none() {
            return body;
        }
        let timed = Arc::new(self);
        let noted = timed.clone();
        let note = move || {
            noted
                .heard
                .store(noted.started.elapsed().as_millis() as u64, Relaxed)
        };
        note();
        body.cut_short_by(async move { timed.passed(None).await }, note)
    }

    async fn passed(&self, patience: Option<Duration>) -> Error {
        let (request, since) = match self.request {
            Some(limit) => (Some(limit), self.started),
            None => (patience, Instant::now()),
        };
        loop {
            let (now, upload) = (Instant::now(), self.payload.progress());
            let sent = upload.map_or(since, |upload| {
                if upload.paused {
                    now
                } else {
                    upload.at.max(since)
                }
            });
            let heard = self.started + Duration::from_millis(self.heard.load(Relaxed));
            let active = upload.map_or(heard, |upload| upload.at.max(heard));
            let limits = [
                (request, sent, "the answer did not come within"),
                (self.idle, active, "the call was idle for"),
            ];
            let due = limits
                .into_iter()
                .filter_map(|(limit, from, what)| Some((from + limit?.min(LONGEST), limit?, what)));
            match due.min() {
                Some((at, limit, what)) if at <= now => {
                    return error!(TimedOut, "{what} {limit:?}");
                }
                Some((at, ..)) => tokio::time::sleep_until(at).await,
                None => std::future::pending().await,
            }
        }
    }
}
