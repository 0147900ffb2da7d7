//! Watches that are updated by Consul's blocking queries.
//!
//! Each watch has a task that repeats one request. The request passes the index or hash of the
//! previous response, so the server delays its response until the result changes or the `wait` time
//! passes. That index or hash is called the *cursor* here.

use std::{
    any::{Any, TypeId},
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{sync::OwnedSemaphorePermit, time::Instant};

use super::{RemoteBackend, request::ApiRequest, response::ApiResponse};
use crate::{
    consul_api::headers::{HASH_HEADER, INDEX_HEADER},
    runtime::{
        backoff::Backoff,
        error::{ErrorKind, Result, ResultExt, error},
        watch::{Publisher, Watch},
    },
};

/// How long the server may hold a blocking query, unless the watch sets its own `wait`.
pub(super) const DEFAULT_WAIT: Duration = Duration::from_secs(60);
/// The minimum time between the starts of two queries, so that a result that changes constantly
/// does not keep the server busy.
const MIN_QUERY_INTERVAL: Duration = Duration::from_millis(20);
/// While the index keeps advancing but the result stays the same, the interval between queries
/// doubles up to this limit.
const MAX_IDLE_QUERY_INTERVAL: Duration = Duration::from_millis(500);
/// The polling interval for an endpoint whose response has no index or hash to block on.
const NO_CURSOR_INTERVAL: Duration = Duration::from_secs(5);
/// The same, if the response is an error that counts as a result, such as a missing permission. Consul
/// logs every such response.
const TOLERATED_ERROR_INTERVAL: Duration = Duration::from_secs(30);
/// The minimum interval after a response with an unchanged index, in case the server responded at
/// once instead of blocking.
const NON_BLOCKING_INTERVAL: Duration = Duration::from_secs(1);
/// The number of consecutive failures at which a warning is logged. A quick restart of the server
/// causes fewer failures than this.
const FAILURES_BEFORE_WARNING: u32 = 3;
/// While a query keeps failing, the warning is repeated after this many more failures.
const FAILURES_BETWEEN_WARNINGS: u32 = 64;

/// The backoff for the two kinds of failure that need a quick recovery. While the server is
/// unreachable, proxies work from stale data. While the server denies a read of data that controls
/// access, such as intentions, proxies reject callers.
const OUTAGE_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(3));
/// The backoff for any other failure, such as an invalid response, which a quick retry is unlikely
/// to fix.
const PERSISTENT_ERROR_BACKOFF: Backoff =
    Backoff::new(Duration::from_millis(100), Duration::from_secs(15));

/// The publishers of the running queries, so that watches of the same URL and type share one query.
#[derive(Default)]
pub(super) struct SharedQueries(Mutex<HashMap<QueryKey, Weak<dyn Any + Send + Sync>>>);

type QueryKey = (String, TypeId);

/// The index or hash that the next query passes to the server, which blocks until it changes.
#[derive(PartialEq)]
struct PollCursor {
    /// The name of the query parameter: `index` or `hash`.
    parameter: &'static str,
    value: String,
    /// The client's failover count when this cursor was received, which identifies the server that
    /// gave it. The cursor is not valid on any other server.
    generation: usize,
}

/// The state of one watch's query.
struct RepeatedQuery {
    request: ApiRequest,
    /// The longest time for which the result goes unconfirmed.
    wait: Duration,
    cursor: Option<PollCursor>,
    /// The right to block. Without it, the query is polled.
    slot: Option<OwnedSemaphorePermit>,
}

impl SharedQueries {
    /// Makes later watches of each affected URL start a query of their own. The running queries keep
    /// serving their existing watches.
    pub(super) fn stop_sharing(&self, is_affected: impl Fn(&str) -> bool) {
        self.0.lock().retain(|(url, _), _| !is_affected(url));
    }
}

impl RemoteBackend {
    /// Watches the result of `request`, and converts each response with `parse`. Fails if the first
    /// response cannot be obtained or converted.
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

    /// Like [`watch`](Self::watch), but repeats the query at least every `wait`. `parse` is async,
    /// so it can send further requests.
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
        let key = (request.to_string(), TypeId::of::<T>());
        {
            // Subscribe while holding the lock, so that the query's task cannot conclude in between
            // that it has no watchers and exit.
            let queries = self.0.queries.0.lock();
            if let Some(shared) = queries
                .get(&key)
                .and_then(Weak::upgrade)
                .and_then(|any| any.downcast::<Publisher<T>>().ok())
            {
                return Ok(shared.watch());
            }
        }
        let reading = self.0.client.read(&request);
        let response = self.0.budget.in_lane(&request, reading).await?;
        let cursor = PollCursor::from_response(&response);
        let interval = match cursor {
            Some(_) => MIN_QUERY_INTERVAL,
            None => interval_without_cursor(&response),
        };
        let is_stale = response.is_stale();
        let publisher = Arc::new(Publisher::new(
            parse(response)
                .await
                .context(format_args!("cannot read {request}"))?,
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
            .insert(key, Arc::downgrade(&publisher) as _);
        let query = RepeatedQuery {
            request,
            wait,
            cursor,
            slot: None,
        };
        self.0.lifecycle.spawn(async move {
            let until_unwatched = async {
                loop {
                    publisher.unwatched().await;
                    let mut queries = backend.0.queries.0.lock();
                    // Check again under the lock, since a new watcher may have subscribed in the
                    // meantime.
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
                () = until_unwatched => {}
                () = backend.poll_forever(query, interval, &publisher, parse) => {}
            }
        });
        Ok(watch)
    }

    /// Returns the next response that may differ from the one that gave the query's cursor.
    async fn next_response(&self, query: &mut RepeatedQuery) -> Result<ApiResponse> {
        let client = &self.0.client;
        let budget = &self.0.budget;
        let RepeatedQuery {
            request,
            wait,
            cursor,
            slot,
        } = query;
        let deadline = Instant::now() + *wait;
        while let Some(cursor) = cursor
            && cursor.generation == client.generation()
        {
            if slot.is_none() {
                *slot = budget.try_slot(request, *wait);
            }
            let response = if slot.is_some() {
                client.send(&cursor.blocking(request, *wait)).await?
            } else {
                // A query that blocks for a moment is answered from the agent's own view, if it has one.
                let brief = cursor.blocking(request, Duration::from_millis(1));
                let sending = client.send(&brief);
                budget
                    .poll(client, request, &cursor.value, *wait, sending)
                    .await?
            };
            let is_due = Instant::now() >= deadline;
            if cursor.is_ahead_of(&response) {
                if is_due {
                    break;
                }
                tokio::time::sleep(MAX_IDLE_QUERY_INTERVAL).await;
            } else if slot.is_some() || is_due || !cursor.is_confirmed_by(&response) {
                return Ok(response);
            }
        }
        budget.in_lane(request, client.send(request)).await
    }

    /// Repeats `query`, at first after `interval`, and publishes each result. While the query fails, the
    /// last value stays in place and is marked as stale.
    async fn poll_forever<T, F>(
        &self,
        mut query: RepeatedQuery,
        mut interval: Duration,
        publisher: &Publisher<T>,
        parse: impl Fn(ApiResponse) -> F,
    ) where
        T: PartialEq + Send + Sync + 'static,
        F: Future<Output = Result<T>>,
    {
        let request = query.request.clone();
        let mut backoff = OUTAGE_BACKOFF;
        let mut query_started_at = Instant::now();
        // Whether the server refuses the token for a request that access decisions depend on.
        let mut is_access_data_refused = false;
        loop {
            tokio::time::sleep_until(query_started_at + interval).await;
            query_started_at = Instant::now();
            // Treat a response from a server that has lost contact with its cluster as a failure,
            // because the response's data may be older than the value that the watch already has.
            let response = self.next_response(&mut query).await.and_then(|response| {
                if response.is_stale() && response.status.is_success() {
                    Err(error!(
                        Unavailable,
                        "the server has lost contact with its cluster"
                    ))
                } else {
                    Ok(response)
                }
            });
            // Always block on the index that was just returned, even if it has gone backwards. The
            // response that carried the index reflects the server's current state.
            let next_cursor = response.as_ref().ok().and_then(PollCursor::from_response);
            let fallback_interval = response
                .as_ref()
                .map_or(NO_CURSOR_INTERVAL, interval_without_cursor);
            let retry_after = response
                .as_ref()
                .map_or(Duration::ZERO, ApiResponse::retry_after)
                .min(DEFAULT_WAIT);
            match async { parse(response?).await }.await {
                Ok(value) => {
                    // A wakeup is spurious if the query returned quickly but the value has not
                    // changed, for example because an unrelated write advanced the index.
                    let is_spurious_wakeup = backoff.failures() == 0
                        && query_started_at.elapsed() < MAX_IDLE_QUERY_INTERVAL
                        && *publisher.watch().get() == value;
                    publisher.publish(value);
                    is_access_data_refused = false;
                    if backoff.failures() >= FAILURES_BEFORE_WARNING {
                        tracing::info!("the watch of {request} has recovered");
                    }
                    interval = match &next_cursor {
                        None => fallback_interval,
                        // The budget paces a query that is polled.
                        Some(_) if query.slot.is_none() => MIN_QUERY_INTERVAL,
                        // An unchanged cursor may mean that the server did not block.
                        Some(_) if next_cursor == query.cursor => NON_BLOCKING_INTERVAL,
                        Some(_) if is_spurious_wakeup => {
                            (interval * 2).min(MAX_IDLE_QUERY_INTERVAL)
                        }
                        Some(_) => MIN_QUERY_INTERVAL,
                    };
                    query.cursor = next_cursor;
                    backoff.reset();
                }
                Err(error) => {
                    let is_refused = error.kind() == ErrorKind::Denied;
                    if is_refused {
                        publisher.mark_refused();
                    } else {
                        publisher.mark_stale();
                    }
                    // The server may come back with different data at a lower index, so the next
                    // query must not block.
                    query.cursor = None;
                    let failures = backoff.failures() + 1;
                    if failures % FAILURES_BETWEEN_WARNINGS == FAILURES_BEFORE_WARNING
                        && !is_access_data_refused
                    {
                        tracing::warn!(
                            %error,
                            "the watch of {request} is failing; keeping its last value"
                        );
                    }
                    if is_refused && request.controls_access && !is_access_data_refused {
                        tracing::error!(
                            %error,
                            "the token may no longer read {request}, so callers will be rejected \
                             until there is a valid token"
                        );
                        is_access_data_refused = true;
                    }
                    backoff.use_delays_of(if error.is_transient() || is_access_data_refused {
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

fn interval_without_cursor(response: &ApiResponse) -> Duration {
    if response.lacks_permission() || response.is_unknown_kind() {
        TOLERATED_ERROR_INTERVAL
    } else {
        NO_CURSOR_INTERVAL
    }
}

impl PollCursor {
    /// Returns `request` as a query that blocks at this cursor for up to `wait`.
    fn blocking(&self, request: &ApiRequest, wait: Duration) -> ApiRequest {
        let blocking = request
            .clone()
            .param(self.parameter, &self.value)
            .param("wait", format_args!("{}ms", wait.as_millis()));
        // Consul adds up to a sixteenth of `wait` as jitter. The extra 10 s allow for the response.
        blocking.timeout(wait + wait / 16 + Duration::from_secs(10))
    }

    fn is_confirmed_by(&self, response: &ApiResponse) -> bool {
        response.status.is_success()
            && !response.is_stale()
            && Self::from_response(response).as_ref() == Some(self)
    }

    /// Returns whether `response` comes from an agent's streamed view that is older than this cursor. A
    /// view that is still loading when the query's time is up answers with an empty list.
    fn is_ahead_of(&self, response: &ApiResponse) -> bool {
        let index = |text: &str| text.parse::<u64>().ok();
        response.is_streamed() && response.header(INDEX_HEADER).and_then(index) < index(&self.value)
    }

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
            generation: response.generation,
        })
    }
}
