//! Watches fed by blocking queries.

use std::{
    any::Any,
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{RemoteBackend, call::ApiRequest, reply::ApiResponse};
use crate::{
    consul_api::headers::{HASH_HEADER, INDEX_HEADER},
    runtime::{
        backoff::Backoff,
        error::{ErrorKind, Result, ResultExt, error},
        watch::{Publisher, Watch},
    },
};

pub(super) const USUAL_WAIT: Duration = Duration::from_secs(60);
/// Between queries, so that a result that changes all the time does not occupy the server.
const MIN_INTERVAL: Duration = Duration::from_millis(20);
/// What that grows to while the index keeps moving and the result does not.
const IDLE_INTERVAL: Duration = Duration::from_millis(500);
/// For an answer that gives nothing to block on.
const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// Fewer are a quick restart.
const FAILURES_WORTH_A_WARNING: u32 = 3;

/// For a server that is unreachable, or that rejects a token on which access decisions depend.
/// Proxies have stale data or reject callers until a retry succeeds, so the delay stays short.
const OUTAGE_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(3));
/// For any other failure, such as an invalid response, which a quick retry is unlikely to fix.
const PERSISTENT_ERROR_BACKOFF: Backoff =
    Backoff::new(Duration::from_millis(100), Duration::from_secs(15));

/// The running queries by URL, so that those who want the same thing share one.
#[derive(Default)]
pub(super) struct Polls(Mutex<HashMap<String, Weak<dyn Any + Send + Sync>>>);

/// What the next query waits to see changed.
#[derive(PartialEq)]
struct PollCursor {
    parameter: &'static str,
    value: String,
    turn: usize,
}

impl Polls {
    /// Running queries go on, but are shared no further.
    pub(super) fn forget(&self) {
        self.0.lock().clear();
    }
}

impl RemoteBackend {
    /// Follows `call`, whose every answer `parse` reads.
    pub(super) async fn watch<T>(
        &self,
        call: ApiRequest,
        parse: impl Fn(ApiResponse) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Watch<T>>
    where
        T: PartialEq + Send + Sync + 'static,
    {
        self.watch_with(call, USUAL_WAIT, move |reply| {
            std::future::ready(parse(reply))
        })
        .await
    }

    /// [`watch`](Self::watch) that asks again at least every `wait`, and whose `parse` can ask more.
    pub(super) async fn watch_with<T, F>(
        &self,
        call: ApiRequest,
        wait: Duration,
        parse: impl Fn(ApiResponse) -> F + Send + Sync + 'static,
    ) -> Result<Watch<T>>
    where
        T: PartialEq + Send + Sync + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let url = call.to_string();
        {
            // Subscribed under the lock, so that the query cannot decide meanwhile that it is unwatched.
            let polls = self.0.polls.0.lock();
            if let Some(shared) = polls
                .get(&url)
                .and_then(Weak::upgrade)
                .and_then(|any| any.downcast::<Publisher<T>>().ok())
            {
                return Ok(shared.watch());
            }
        }
        let reply = self.0.client.read(&call).await?;
        let (cursor, is_stale) = (PollCursor::of(&reply), reply.is_stale());
        let publisher = Arc::new(Publisher::new(
            parse(reply)
                .await
                .context(format_args!("cannot read {url}"))?,
        ));
        if is_stale {
            publisher.mark_stale();
        }
        let (api, watch) = (self.clone(), publisher.watch());
        self.0
            .polls
            .0
            .lock()
            .insert(url.clone(), Arc::downgrade(&publisher) as _);
        self.0.lifecycle.spawn(async move {
            let unwatched = async {
                loop {
                    publisher.unwatched().await;
                    let mut polls = api.0.polls.0.lock();
                    if futures_util::FutureExt::now_or_never(tokio::task::unconstrained(
                        publisher.unwatched(),
                    ))
                    .is_some()
                    {
                        return polls.retain(|_, other| {
                            !std::ptr::addr_eq(other.as_ptr(), Arc::as_ptr(&publisher))
                        });
                    }
                }
            };
            tokio::select! {
                () = unwatched => {}
                () = api.follow(&call, wait, cursor, &publisher, parse) => {}
            }
        });
        Ok(watch)
    }

    async fn follow<T, F>(
        &self,
        call: &ApiRequest,
        wait: Duration,
        mut cursor: Option<PollCursor>,
        publisher: &Publisher<T>,
        parse: impl Fn(ApiResponse) -> F,
    ) where
        T: PartialEq + Send + Sync + 'static,
        F: Future<Output = Result<T>>,
    {
        let mut pause = if cursor.is_some() {
            MIN_INTERVAL
        } else {
            POLL_INTERVAL
        };
        let mut backoff = OUTAGE_BACKOFF;
        let mut started = Instant::now();
        let mut refusal = None;
        loop {
            tokio::time::sleep_until(started + pause).await;
            started = Instant::now();
            let query = match cursor
                .as_ref()
                .filter(|cursor| cursor.turn == self.0.client.turn())
            {
                Some(PollCursor {
                    parameter, value, ..
                }) => {
                    let blocking = call
                        .clone()
                        .param(parameter, value)
                        .param("wait", format_args!("{}s", wait.as_secs()));
                    blocking.timeout(wait + wait / 16 + Duration::from_secs(10))
                }
                None => call.clone(),
            };
            // What the other end last knew may be older than what we do.
            let reply = self
                .0
                .client
                .send(&query)
                .await
                .and_then(|reply| match reply.is_stale() {
                    true if reply.status.is_success() => {
                        Err(error!(Unavailable, "it is out of touch with the cluster"))
                    }
                    _ => Ok(reply),
                });
            // Whatever index came is the one to wait on next, even if it has gone backwards: the answer
            // that came with it is current.
            let next = reply.as_ref().ok().and_then(PollCursor::of);
            let asked = reply
                .as_ref()
                .map_or(Duration::ZERO, ApiResponse::retry_after)
                .min(USUAL_WAIT);
            match async { parse(reply?).await }.await {
                Ok(value) => {
                    let in_vain = backoff.failures() == 0
                        && started.elapsed() < IDLE_INTERVAL
                        && *publisher.watch().get() == value;
                    publisher.publish(value);
                    // Only now, so that nobody is admitted by the view from before the refusal.
                    refusal = None;
                    if backoff.failures() >= FAILURES_WORTH_A_WARNING {
                        tracing::info!("{call} is answered again");
                    }
                    pause = match &next {
                        None => POLL_INTERVAL,
                        // A server that answers at once with nothing new is not blocking.
                        Some(_) if next == cursor => Duration::from_secs(1),
                        Some(_) if in_vain => (pause * 2).min(IDLE_INTERVAL),
                        Some(_) => MIN_INTERVAL,
                    };
                    cursor = next;
                    backoff.reset();
                }
                Err(error) => {
                    publisher.mark_stale();
                    // The server may come back with other data under lower indexes, so do not block.
                    cursor = None;
                    let failures = backoff.failures() + 1;
                    if failures % 64 == FAILURES_WORTH_A_WARNING && refusal.is_none() {
                        tracing::warn!(%error, "going on with the last answer to {call}");
                    }
                    if let Some(dependents) = &call.dependents
                        && error.kind() == ErrorKind::Denied
                        && refusal.is_none()
                    {
                        tracing::error!(%error, "the token may no longer read {call}, so callers will be turned away until the token file holds a valid one");
                        refusal = Some(
                            self.0
                                .refusals
                                .record(dependents.clone(), &self.0.lifecycle),
                        );
                    }
                    backoff.use_delays_of(if error.is_transient() || refusal.is_some() {
                        OUTAGE_BACKOFF
                    } else {
                        PERSISTENT_ERROR_BACKOFF
                    });
                    backoff.wait_at_least(asked).await;
                    pause = Duration::ZERO;
                }
            }
        }
    }
}

impl PollCursor {
    fn of(reply: &ApiResponse) -> Option<Self> {
        let index = reply
            .header(INDEX_HEADER)
            .filter(|index| index.parse::<u64>().is_ok_and(|index| index > 0));
        let (parameter, value) = index
            .map(|index| ("index", index))
            .or_else(|| Some(("hash", reply.header(HASH_HEADER)?)))?;
        Some(Self {
            parameter,
            value: value.into(),
            turn: reply.turn,
        })
    }
}
