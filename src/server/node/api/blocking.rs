//! Blocking queries: reads that wait until their result has an index above `?index=`.
//!
//! A result's index is the store's index at the time when the result was first seen to differ from
//! the previous one. The index therefore advances only when the result changes, advances for
//! deletions too, and does not go back after a restart.
//!
//! To detect a difference, the last result of each query is cached, which also saves encoding it
//! again. A query that has been evicted from the cache starts again from the store's current index,
//! which has one of two effects. If that index is higher than the client's, the client is woken
//! although nothing has changed. If it is not higher, because the result has changed without a
//! write to the store, the client may learn of the next change only when its wait times out. A
//! part that the host program supplies often changes without a write to the store, so a cluster
//! with such a part takes its indexes from the clock instead.
//!
//! A waiting query holds semaphore *permits*, of which there are `max_waiting_queries`. An ordinary
//! query takes one permit, and a query that uses more memory takes several.

use std::{num::NonZeroUsize, sync::Arc};

use axum::response::{IntoResponse, Response};
use http::{HeaderValue, StatusCode};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{
    Api,
    index::Moment,
    query_cache::{CachedQuery, QueryCache},
    reply::{ErrorResponse, LAST_CONTACT_HEADER, RenderedResponse, Reply, ResponseVersion},
    request::Params,
};
use crate::{
    consul_api::headers::{INDEX_HEADER, KNOWN_LEADER_HEADER},
    runtime::{error::Result, lifecycle::Phase, watch::Watch},
};

/// An estimate of the memory that a filter with regular expressions can hold.
const REGEX_BYTES: usize = 2 << 20;
/// A query whose filter has a regular expression counts as this many waiting queries.
const REGEX_PERMITS: usize = 64;
/// A request counts as one more waiting query for every this many bytes of its URI and headers.
const HEAD_BYTES_PER_PERMIT: usize = 8 << 10;
/// How many callers `BlockingQueries::caller_permissions` remembers.
const MAX_TRACKED_CALLERS: NonZeroUsize = NonZeroUsize::new(65_536).unwrap();

/// The state that all blocking queries share.
pub(super) struct BlockingQueries {
    pub(super) cache: QueryCache,
    /// Permits for the waiting queries of authenticated callers.
    authenticated_waiters: Semaphore,
    /// Permits for the waiting queries of unauthenticated callers. These are separate so that such
    /// callers cannot crowd out authenticated ones.
    unauthenticated_waiters: Semaphore,
    /// The permissions that each recent caller was last seen with.
    caller_permissions: Mutex<LruCache<String, CallerPermissions>>,
}

struct CallerPermissions {
    /// The fingerprint of the caller's authorizer.
    fingerprint: String,
    /// The moment at which the caller was first seen with that fingerprint.
    since: Moment,
}

impl BlockingQueries {
    pub(super) fn new(max_waiting: usize) -> Self {
        let max_waiting = max_waiting.min(Semaphore::MAX_PERMITS);
        // `LruCache::new` would allocate the full capacity up front.
        let mut caller_permissions = LruCache::unbounded();
        caller_permissions.resize(MAX_TRACKED_CALLERS);
        Self {
            cache: QueryCache::new(),
            authenticated_waiters: Semaphore::new(max_waiting),
            unauthenticated_waiters: Semaphore::new(max_waiting),
            caller_permissions: Mutex::new(caller_permissions),
        }
    }
}

impl Api {
    /// Runs a blocking query. `open_watch` creates a watch of the data, and is awaited only if the
    /// query is not cached. `render` encodes the watched value. Responds once the result's index is
    /// above `?index=`, or when the wait times out.
    pub(crate) async fn blocking_query<T: Send + Sync + 'static>(
        &self,
        params: &Params,
        open_watch: impl Future<Output = Result<Watch<T>>>,
        render: impl Fn(&T) -> RenderedResponse + Send + Sync + 'static,
    ) -> Reply {
        let (response, index) = self.wait_for_index(params, open_watch, render).await?;
        Ok(with_index_headers(response, index))
    }

    /// Runs a query like `blocking_query`, but returns the result and its index separately.
    pub(crate) async fn wait_for_index<T: Send + Sync + 'static>(
        &self,
        params: &Params,
        open_watch: impl Future<Output = Result<Watch<T>>>,
        render: impl Fn(&T) -> RenderedResponse + Send + Sync + 'static,
    ) -> Result<(RenderedResponse, u64), ErrorResponse> {
        let client_index = if params.text("index").is_some() {
            params.number("index")?
        } else {
            None
        };
        let key = format!("{} {}", self.authorizer.fingerprint(), params.cache_key()).into();
        let cache = &self.shared.blocking.cache;
        let query = match cache.get(&key) {
            Some(query) => query,
            None => {
                let extra_bytes = if has_regex(params) { REGEX_BYTES } else { 0 };
                let query = CachedQuery::new(open_watch.await?, render, extra_bytes);
                cache.insert(key, query)
            }
        };
        let restored_at = self.catalog.replica.restored_at();
        let current = || {
            let (response, index) = self.current_result(&query);
            let index = match response.version {
                // `ResponseVersion::Index` means that the response uses a stored record's own
                // index. A client that sends that index has already seen this version.
                ResponseVersion::Index(_) if client_index == Some(index) => index,
                // A snapshot restore brings back records with old indexes, and must still wake the
                // clients that are waiting.
                ResponseVersion::Index(_) => index.max(*restored_at.get()),
                _ => index.max(self.index_source.index_at(self.permissions_since)),
            };
            (response, index)
        };
        self.wait_for_change(params, query.watch.clone(), current, |(_, index)| {
            *index > client_index.unwrap_or(0)
        })
        .await
    }

    /// Calls `current` now and after each change of `watch`, and returns the first value that
    /// passes `is_changed`. If the wait times out or the server starts to drain, returns the
    /// current value regardless. Fails with 429 if too many queries are waiting already.
    pub(crate) async fn wait_for_change<T: Send + Sync + 'static, U>(
        &self,
        params: &Params,
        mut watch: Watch<T>,
        current: impl Fn() -> U,
        is_changed: impl Fn(&U) -> bool,
    ) -> Result<U, ErrorResponse> {
        let wait = params.wait()?;
        // Mark the watch's present value as seen, so that only later changes wake the loop below.
        watch.wait_for(|_| true).await;
        if let Some(value) = Some(current()).filter(&is_changed) {
            return Ok(value);
        }
        let limit = self.mesh.limits().max_waiting_queries;
        let permits_needed = params.head_bytes / HEAD_BYTES_PER_PERMIT
            + if has_regex(params) { REGEX_PERMITS } else { 1 };
        let blocking = &self.shared.blocking;
        let waiters = if self.is_unauthenticated {
            &blocking.unauthenticated_waiters
        } else {
            &blocking.authenticated_waiters
        };
        // A query never takes more than `limit` permits, so even a costly query can wait if it is
        // alone.
        let _permits = waiters
            .try_acquire_many(limit.clamp(1, permits_needed) as u32)
            .map_err(|_| {
                ErrorResponse(RenderedResponse::new(
                    StatusCode::TOO_MANY_REQUESTS,
                    format!("max_waiting_queries ({limit}) is reached"),
                ))
            })?;
        let changed = async {
            loop {
                watch.changed().await;
                if let Some(value) = Some(current()).filter(&is_changed) {
                    return value;
                }
            }
        };
        Ok(tokio::select! {
            value = changed => value,
            // The jitter keeps clients that started together from all returning together.
            () = tokio::time::sleep(wait.mul_f64(1.0 + fastrand::f64() / 16.0)) => current(),
            () = self.lifecycle.reached(Phase::Draining) => current(),
        })
    }

    /// Returns the moment since which `caller` has had the permissions of this request.
    /// `caller` identifies a caller across requests.
    ///
    /// Responses to that caller must not have an earlier index. When a caller's permissions change,
    /// its requests map to a different cached query, whose index may be lower than the last one
    /// that the caller received. The caller would then wait, although its result has already
    /// changed.
    pub(crate) fn permissions_unchanged_since(&self, caller: String) -> Moment {
        let fingerprint = self.authorizer.fingerprint();
        let caller_permissions = &self.shared.blocking.caller_permissions;
        if let Some(previous) = caller_permissions.lock().get(&caller)
            && previous.fingerprint == fingerprint
        {
            return previous.since;
        }
        let since = self.catalog.replica.read_consistent(Moment::now);
        caller_permissions
            .lock()
            .put(caller, CallerPermissions { fingerprint, since });
        since
    }

    /// Returns the query's current response and its index. Advances the index if the response
    /// differs from the previous one.
    fn current_result(&self, query: &CachedQuery) -> (RenderedResponse, u64) {
        let mut last = query.last.lock();
        if let Some(unchanged) = last
            .response
            .as_ref()
            .filter(|previous| Arc::ptr_eq(previous, &query.watch.peek()))
        {
            return (RenderedResponse::clone(unchanged), last.index);
        }
        let (lazy_response, now) = self
            .catalog
            .replica
            .read_consistent(|revision| (query.watch.get(), Moment::now(revision)));
        let response = RenderedResponse::clone(&lazy_response);
        if last
            .response
            .replace(lazy_response)
            .is_none_or(|previous| **previous != response)
        {
            last.index = match response.version {
                ResponseVersion::Index(record_index) => record_index,
                // Advance even if the store has not: a renewed certificate changes the result
                // without a write.
                _ => self.index_source.index_at(now).max(last.index + 1),
            };
        }
        (response, last.index)
    }
}

/// Returns whether `?filter=` may contain a regular expression.
fn has_regex(params: &Params) -> bool {
    params
        .text("filter")
        .is_some_and(|filter| filter.contains("matches"))
}

/// Adds `X-Consul-Index` to `response`, and the headers which say that its data is current.
pub(crate) fn with_index_headers(response: RenderedResponse, index: u64) -> Response {
    let headers = [
        (INDEX_HEADER, index.into()),
        (KNOWN_LEADER_HEADER, HeaderValue::from_static("true")),
        (LAST_CONTACT_HEADER, HeaderValue::from_static("0")),
    ];
    (headers, response).into_response()
}
