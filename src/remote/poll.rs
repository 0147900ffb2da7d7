//! Watches fed by blocking queries.

use std::{
    any::Any,
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::FutureExt;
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

pub(super) const DEFAULT_WAIT: Duration = Duration::from_secs(60);
/// Between queries, so that a result that changes all the time does not occupy the server.
const MIN_QUERY_INTERVAL: Duration = Duration::from_millis(20);
/// What that grows to while the index keeps moving and the result does not.
const MAX_IDLE_QUERY_INTERVAL: Duration = Duration::from_millis(500);
/// For an answer that gives nothing to block on.
const NO_CURSOR_INTERVAL: Duration = Duration::from_secs(5);
/// The interval when a server responds without its index having advanced.
const NON_BLOCKING_INTERVAL: Duration = Duration::from_secs(1);
/// Fewer are a quick restart.
const FAILURES_BEFORE_WARNING: u32 = 3;
/// While a query keeps failing, the warning is repeated after this many more failures.
const FAILURES_BETWEEN_WARNINGS: u32 = 64;

/// For a server that is unreachable, or that rejects a token on which access decisions depend.
/// Proxies have stale data or reject callers until a retry succeeds, so the delay stays short.
const OUTAGE_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(3));
/// For any other failure, such as an invalid response, which a quick retry is unlikely to fix.
const PERSISTENT_ERROR_BACKOFF: Backoff =
    Backoff::new(Duration::from_millis(100), Duration::from_secs(15));

/// The running queries by URL, so that those who want the same thing share one.
#[derive(Default)]
pub(super) struct SharedQueries(Mutex<HashMap<String, Weak<dyn Any + Send + Sync>>>);

/// What the next query waits to see changed.
#[derive(PartialEq)]
struct PollCursor {
    parameter: &'static str,
    value: String,
    generation: usize,
}

impl SharedQueries {
    /// Running queries go on, but are shared no further.
    pub(super) fn stop_sharing(&self) {
        self.0.lock().clear();
    }
}

impl RemoteBackend {
    /// Follows `request`, whose every answer `parse` reads.
    pub(super) async fn watch<T>(
        &self,
        request: ApiRequest,
        parse: impl Fn(ApiResponse) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Watch<T>>
    where
        T: PartialEq + Send + Sync + 'static,
    {
        self.watch_with_wait(request, DEFAULT_WAIT, move |response| {
            std::future::ready(parse(response))
        })
        .await
    }

    /// [`watch`](Self::watch) that asks again at least every `wait`, and whose `parse` can ask more.
    pub(super) async fn watch_with_wait<T, F>(
        &self,
        request: ApiRequest,
        wait: Duration,
        parse: impl Fn(ApiResponse) -> F + Send + Sync + 'static,
    ) -> Result<Watch<T>>
    where
        T: PartialEq + Send + Sync + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let url = request.to_string();
        {
            // Subscribed under the lock, so that the query cannot decide meanwhile that it is unwatched.
            let queries = self.0.queries.0.lock();
            if let Some(shared) = queries
                .get(&url)
                .and_then(Weak::upgrade)
                .and_then(|any| any.downcast::<Publisher<T>>().ok())
            {
                return Ok(shared.watch());
            }
        }
        let response = self.0.client.read(&request).await?;
        let cursor = PollCursor::from_response(&response);
        let is_stale = response.is_stale();
        let publisher = Arc::new(Publisher::new(
            parse(response)
                .await
                .context(format_args!("cannot read {url}"))?,
        ));
        if is_stale {
            publisher.mark_stale();
        }
        let backend = self.clone();
        let watch = publisher.watch();
        self.0
            .queries
            .0
            .lock()
            .insert(url.clone(), Arc::downgrade(&publisher) as _);
        self.0.lifecycle.spawn(async move {
            let unwatched = async {
                loop {
                    publisher.unwatched().await;
                    let mut queries = backend.0.queries.0.lock();
                    // Check again under the lock, since a new watcher may have subscribed meanwhile.
                    let is_unwatched = tokio::task::unconstrained(publisher.unwatched())
                        .now_or_never()
                        .is_some();
                    if is_unwatched {
                        queries.retain(|_, other| {
                            !std::ptr::addr_eq(other.as_ptr(), Arc::as_ptr(&publisher))
                        });
                        return;
                    }
                }
            };
            tokio::select! {
                () = unwatched => {}
                () = backend.poll_forever(&request, wait, cursor, &publisher, parse) => {}
            }
        });
        Ok(watch)
    }

    async fn poll_forever<T, F>(
        &self,
        request: &ApiRequest,
        wait: Duration,
        mut cursor: Option<PollCursor>,
        publisher: &Publisher<T>,
        parse: impl Fn(ApiResponse) -> F,
    ) where
        T: PartialEq + Send + Sync + 'static,
        F: Future<Output = Result<T>>,
    {
        let mut interval = if cursor.is_some() {
            MIN_QUERY_INTERVAL
        } else {
            NO_CURSOR_INTERVAL
        };
        let mut backoff = OUTAGE_BACKOFF;
        let mut started = Instant::now();
        let mut refusal_guard = None;
        loop {
            tokio::time::sleep_until(started + interval).await;
            started = Instant::now();
            let query = match cursor
                .as_ref()
                .filter(|cursor| cursor.generation == self.0.client.generation())
            {
                Some(PollCursor {
                    parameter, value, ..
                }) => {
                    let blocking = request
                        .clone()
                        .param(parameter, value)
                        .param("wait", format_args!("{}s", wait.as_secs()));
                    blocking.timeout(wait + wait / 16 + Duration::from_secs(10))
                }
                None => request.clone(),
            };
            // What the other end last knew may be older than what we do.
            let response = self.0.client.send(&query).await.and_then(|response| {
                if response.is_stale() && response.status.is_success() {
                    Err(error!(Unavailable, "it is out of touch with the cluster"))
                } else {
                    Ok(response)
                }
            });
            // Whatever index came is the one to wait on next, even if it has gone backwards: the answer
            // that came with it is current.
            let next_cursor = response.as_ref().ok().and_then(PollCursor::from_response);
            let retry_after = response
                .as_ref()
                .map_or(Duration::ZERO, ApiResponse::retry_after)
                .min(DEFAULT_WAIT);
            match async { parse(response?).await }.await {
                Ok(value) => {
                    let is_spurious_wakeup = backoff.failures() == 0
                        && started.elapsed() < MAX_IDLE_QUERY_INTERVAL
                        && *publisher.watch().get() == value;
                    publisher.publish(value);
                    // Only now, so that nobody is admitted by the view from before the refusal.
                    refusal_guard = None;
                    if backoff.failures() >= FAILURES_BEFORE_WARNING {
                        tracing::info!("{request} is answered again");
                    }
                    interval = match &next_cursor {
                        None => NO_CURSOR_INTERVAL,
                        // A server that answers at once with nothing new is not blocking.
                        Some(_) if next_cursor == cursor => NON_BLOCKING_INTERVAL,
                        Some(_) if is_spurious_wakeup => {
                            (interval * 2).min(MAX_IDLE_QUERY_INTERVAL)
                        }
                        Some(_) => MIN_QUERY_INTERVAL,
                    };
                    cursor = next_cursor;
                    backoff.reset();
                }
                Err(error) => {
                    publisher.mark_stale();
                    // The server may come back with other data under lower indexes, so do not block.
                    cursor = None;
                    let failures = backoff.failures() + 1;
                    if failures % FAILURES_BETWEEN_WARNINGS == FAILURES_BEFORE_WARNING
                        && refusal_guard.is_none()
                    {
                        tracing::warn!(%error, "going on with the last answer to {request}");
                    }
                    if let Some(affected_proxies) = &request.affected_proxies
                        && error.kind() == ErrorKind::Denied
                        && refusal_guard.is_none()
                    {
                        tracing::error!(%error, "the token may no longer read {request}, so callers will be turned away until the token file holds a valid one");
                        refusal_guard = Some(
                            self.0
                                .refusals
                                .record(affected_proxies.clone(), &self.0.lifecycle),
                        );
                    }
                    backoff.use_delays_of(if error.is_transient() || refusal_guard.is_some() {
                        OUTAGE_BACKOFF
                    } else {
                        PERSISTENT_ERROR_BACKOFF
                    });
                    backoff.wait_at_least(retry_after).await;
                    interval = Duration::ZERO;
                }
            }
        }
    }
}

impl PollCursor {
    fn from_response(response: &ApiResponse) -> Option<Self> {
        let index = response
            .header(INDEX_HEADER)
            .filter(|index| index.parse::<u64>().is_ok_and(|index| index > 0));
        let (parameter, value) = index
            .map(|index| ("index", index))
            .or_else(|| Some(("hash", response.header(HASH_HEADER)?)))?;
        Some(Self {
            parameter,
            value: value.into(),
            generation: response.turn,
        })
    }
}
