//! Blocking queries: reads that wait until their result has an index above `?index=`.
//!
//! A result's index is the store's index at the time when the result was first seen to differ from
//! the previous one. The index therefore advances only when the result changes, advances for
//! deletions too, and does not go back after a restart.
//!
//! To detect a difference, the last result of each query is cached, which also saves encoding it
//! again. A query that has been evicted starts again from the store's current index. Its client may
//! then be woken although nothing has changed. If the result has changed without a write to the
//! store, the client may instead learn of the next change only when its wait times out.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
    time::Duration,
};

use axum::response::{IntoResponse, Response};
use http::{HeaderValue, StatusCode};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};

use super::{
    Api,
    reply::{ErrorResponse, LAST_CONTACT_HEADER, RenderedResponse, Reply, ResponseVersion},
    request::Params,
};
use crate::{
    cluster::store::replica::Replica,
    consul_api::headers::{IN_TOUCH_HEADER, INDEX_HEADER},
    runtime::{error::Result, lifecycle::Phase, watch::Watch},
};

/// Of the results that nobody is waiting on.
const MAX_REMEMBERED: usize = 4096;
const MAX_REMEMBERED_BYTES: usize = 64 << 20;
const MAX_IDLE: Duration = Duration::from_secs(1800);
/// What a filter with regular expressions can take up, and how many waiting queries that counts as.
const REGEX_BYTES: usize = 2 << 20;
const REGEX_PERMITS: usize = 64;
/// A request with a long head counts as several too.
const HEAD_BYTES_PER_PERMIT: usize = 8 << 10;
const MAX_VIEWERS: usize = 65_536;

pub(super) struct QueryCache {
    queries: Mutex<HashMap<String, Arc<CachedQuery>>>,
    /// Permits for the waiting queries of authenticated callers.
    authenticated_waiters: Semaphore,
    /// A separate allowance, so that unauthenticated callers cannot crowd out the others.
    unauthenticated_waiters: Semaphore,
    /// The fingerprint of each caller's rights, and the revision at which they were first seen to
    /// be those.
    viewers: Mutex<HashMap<String, (String, u64)>>,
}

/// Rendered when someone asks, not when it changes.
type LazyResponse = LazyLock<RenderedResponse, Box<dyn FnOnce() -> RenderedResponse + Send>>;

struct CachedQuery {
    watch: Watch<LazyResponse>,
    last: Mutex<LastResult>,
    extra_bytes: usize,
}

struct LastResult {
    rendering: Option<Arc<LazyResponse>>,
    index: u64,
    asked: Instant,
}

impl Api {
    /// Runs a blocking query. `open` creates a watch of the data, and is awaited only if the query
    /// is not cached. `render` encodes the watched value. Responds once the result's index is above
    /// `?index=`, or when the wait times out.
    pub(crate) async fn block<T: Send + Sync + 'static>(
        &self,
        params: &Params,
        open: impl Future<Output = Result<Watch<T>>>,
        render: impl Fn(&T) -> RenderedResponse + Send + Sync + 'static,
    ) -> Reply {
        let (response, index) = self.wait_for_index(params, open, render).await?;
        Ok(indexed(response, index))
    }

    /// Runs a blocking query like `block`, but returns the result and its index separately.
    pub(crate) async fn wait_for_index<T: Send + Sync + 'static>(
        &self,
        params: &Params,
        open: impl Future<Output = Result<Watch<T>>>,
        render: impl Fn(&T) -> RenderedResponse + Send + Sync + 'static,
    ) -> Result<(RenderedResponse, u64), ErrorResponse> {
        let client_index = if params.text("index").is_some() {
            params.number("index")?
        } else {
            None
        };
        let cache_key = format!("{} {}", self.rights.fingerprint(), params.cache_key());
        let remembered = self
            .shared
            .query_cache
            .queries
            .lock()
            .get(&cache_key)
            .cloned();
        let query = match remembered {
            Some(query) => query,
            None => self
                .shared
                .query_cache
                .remember(cache_key, CachedQuery::new(open.await?, render, params)),
        };
        let restored_at = self.catalog.replica.restored_at();
        let current = || {
            let (response, index) = self.current_result(&query);
            let index = match response.age {
                // A client that sends the record's own index has already seen this version.
                ResponseVersion::Index(_) if client_index == Some(index) => index,
                // A snapshot restore brings back records with old indexes, and must still wake the
                // clients that are waiting.
                ResponseVersion::Index(_) => index.max(*restored_at.get()),
                _ => index.max(self.rights_since),
            };
            (response, index)
        };
        self.park(params, query.watch.clone(), current, |(_, index)| {
            *index > client_index.unwrap_or(0)
        })
        .await
    }

    /// Calls `current` now and after each change of `watch`, and returns the first value that
    /// passes `is_changed`. If the wait times out or the server starts to drain, returns the
    /// current value regardless. Fails with 429 if too many queries are waiting already.
    pub(crate) async fn park<T: Send + Sync + 'static, U>(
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
        let cache = &self.shared.query_cache;
        let waiters = if self.is_unauthenticated {
            &cache.unauthenticated_waiters
        } else {
            &cache.authenticated_waiters
        };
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

    /// Returns the store index since which `viewer` has had the permissions of this request.
    /// `viewer` identifies a caller across requests.
    ///
    /// Responses to that caller must have at least this index. Under its earlier permissions the
    /// caller may have received a higher index than the result has now, and it would then wait for
    /// a change that has already happened.
    pub(crate) fn viewing_since(&self, viewer: String) -> u64 {
        let fingerprint = self.rights.fingerprint();
        if let Some((_, since)) = self
            .shared
            .query_cache
            .viewers
            .lock()
            .get(&viewer)
            .filter(|(previous, _)| *previous == fingerprint)
        {
            return *since;
        }
        let since = self.catalog.replica.settled(|revision| revision);
        let mut viewers = self.shared.query_cache.viewers.lock();
        if viewers.len() >= MAX_VIEWERS {
            viewers.clear();
        }
        viewers.insert(viewer, (fingerprint, since));
        since
    }

    /// Returns the query's current response and its index. Advances the index if the response
    /// differs from the previous one.
    fn current_result(&self, query: &CachedQuery) -> (RenderedResponse, u64) {
        let mut last = query.last.lock();
        last.asked = Instant::now();
        if let Some(unchanged) = last
            .rendering
            .as_ref()
            .filter(|previous| Arc::ptr_eq(previous, &query.watch.peek()))
        {
            return (RenderedResponse::clone(unchanged), last.index);
        }
        let (rendering, revision) = self
            .catalog
            .replica
            .settled(|revision| (query.watch.get(), revision));
        let response = RenderedResponse::clone(&rendering);
        if last
            .rendering
            .replace(rendering)
            .is_none_or(|previous| **previous != response)
        {
            last.index = match response.age {
                ResponseVersion::Index(record_index) => record_index,
                // Advance even if the store has not: a renewed certificate changes the result
                // without a write.
                _ => revision.max(last.index + 1),
            };
        }
        (response, last.index)
    }
}

impl CachedQuery {
    fn new<T: Send + Sync + 'static>(
        source: Watch<T>,
        render: impl Fn(&T) -> RenderedResponse + Send + Sync + 'static,
        params: &Params,
    ) -> Self {
        let render = Arc::new(render);
        let watch = Watch::compile(source, move |value| {
            let render = render.clone();
            LazyResponse::new(Box::new(move || render(&value)))
        });
        Self {
            watch,
            extra_bytes: if has_regex(params) { REGEX_BYTES } else { 0 },
            last: Mutex::new(LastResult {
                rendering: None,
                index: 0,
                asked: Instant::now(),
            }),
        }
    }
}

impl QueryCache {
    pub(crate) fn new(max_waiting: usize) -> Self {
        let max_waiting = max_waiting.min(Semaphore::MAX_PERMITS);
        Self {
            queries: Mutex::default(),
            authenticated_waiters: Semaphore::new(max_waiting),
            unauthenticated_waiters: Semaphore::new(max_waiting),
            viewers: Mutex::default(),
        }
    }

    /// Never returns. A remembered query costs memory, and work for each change to what it watches.
    pub(super) async fn expire_idle_queries(&self, replica: &Replica) {
        loop {
            tokio::time::sleep(MAX_IDLE).await;
            let revision = replica.settled(|revision| revision);
            // Unless the store has moved on, starting afresh could hide a change that took no
            // write.
            let can_go =
                |last: &LastResult| last.asked.elapsed() >= MAX_IDLE && last.index < revision;
            let mut queries = self.queries.lock();
            queries.retain(|_, query| Arc::strong_count(query) > 1 || !can_go(&query.last.lock()));
            queries.shrink_to_fit();
        }
    }

    fn remember(&self, identity: String, query: CachedQuery) -> Arc<CachedQuery> {
        let mut queries = self.queries.lock();
        if queries.len() % 16 == 15 {
            forget_oldest(&mut queries);
        }
        queries
            .entry(identity)
            .or_insert_with(|| Arc::new(query))
            .clone()
    }
}

/// Returns whether `?filter=` may contain a regular expression.
fn has_regex(params: &Params) -> bool {
    params
        .text("filter")
        .is_some_and(|filter| filter.contains("matches"))
}

fn forget_oldest(queries: &mut HashMap<String, Arc<CachedQuery>>) {
    let idle = queries
        .iter()
        .filter(|(_, query)| Arc::strong_count(query) == 1)
        .map(|(identity, query)| {
            let last = query.last.lock();
            (
                last.asked,
                identity.len()
                    + query.extra_bytes
                    + last
                        .rendering
                        .as_ref()
                        .map_or(0, |rendering| rendering.body.len()),
            )
        });
    let (mut idle, mut bytes): (Vec<_>, _) = (idle.collect(), 0);
    idle.sort_unstable_by(|a, b| b.cmp(a));
    let first_over = idle.iter().enumerate().find(|(count, (_, size))| {
        bytes += size;
        *count >= MAX_REMEMBERED || bytes > MAX_REMEMBERED_BYTES
    });
    if let Some((_, (cutoff, _))) = first_over {
        queries
            .retain(|_, query| Arc::strong_count(query) > 1 || query.last.lock().asked > *cutoff);
    }
}

/// Adds `X-Consul-Index` to `response`, and the headers which say that its data is current.
pub(crate) fn indexed(response: RenderedResponse, index: u64) -> Response {
    let headers = [
        (INDEX_HEADER, index.into()),
        (IN_TOUCH_HEADER, HeaderValue::from_static("true")),
        (LAST_CONTACT_HEADER, HeaderValue::from_static("0")),
    ];
    (headers, response).into_response()
}
