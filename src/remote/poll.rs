//! Watches that are updated by Consul's blocking queries.
//!
//! Each watch has a task that repeats one request. The request passes the index or hash of the
//! previous response, so the server delays its response until the result changes or the `wait` time
//! passes. That index or hash is called the *cursor* here.

use std::{
    any::Any,
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::Instant;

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

/// The publishers of the running queries, by URL, so that watches of the same URL share one query.
#[derive(Default)]
pub(super) struct SharedQueries(Mutex<HashMap<String, Weak<dyn Any + Send + Sync>>>);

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

impl SharedQueries {
    /// Makes later watches start queries of their own. The running queries keep serving their
    /// existing watches.
    pub(super) fn stop_sharing(&self) {
        self.0.lock().clear();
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
        let url = request.to_string();
        {
            // Subscribe while holding the lock, so that the query's task cannot conclude in between
            // that it has no watchers and exit.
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
                () = backend.poll_forever(&request, wait, cursor, &publisher, parse) => {}
            }
        });
        Ok(watch)
    }

    /// Repeats `request` as a blocking query, and publishes each result. While the query fails, the
    /// last value stays in place and is marked as stale.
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
        let mut query_started_at = Instant::now();
        // Whether the server refuses the token for a request that access decisions depend on.
        let mut is_access_data_refused = false;
        loop {
            tokio::time::sleep_until(query_started_at + interval).await;
            query_started_at = Instant::now();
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
                    // Consul adds up to a sixteenth of `wait` as jitter. The extra 10 s allow for
                    // the response itself.
                    blocking.timeout(wait + wait / 16 + Duration::from_secs(10))
                }
                None => request.clone(),
            };
            // Treat a response from a server that has lost contact with its cluster as a failure,
            // because the response's data may be older than the value that the watch already has.
            let response = self.0.client.send(&query).await.and_then(|response| {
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
                        None => NO_CURSOR_INTERVAL,
                        // An unchanged cursor may mean that the server did not block.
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
                    let is_refused = error.kind() == ErrorKind::Denied;
                    if is_refused {
                        publisher.mark_refused();
                    } else {
                        publisher.mark_stale();
                    }
                    // The server may come back with different data at a lower index, so the next
                    // query must not block.
                    cursor = None;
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
                             until the token file holds a valid token"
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
            generation: response.generation,
        })
    }
}
