//! The cache of blocking queries and their last results.
//!
//! A query is *active* while at least one request is using it, and *idle* otherwise. Only idle
//! queries are in the LRU list, so a query is never evicted while a request is waiting on it.

use std::{
    collections::HashMap,
    ops::Deref,
    sync::{Arc, LazyLock},
    time::Duration,
};

use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    index::{IndexSource, Moment},
    reply::RenderedResponse,
};
use crate::{cluster::store::replica::Replica, runtime::watch::Watch};

const MAX_IDLE_QUERIES: usize = 4096;
/// The limit on the estimated memory of all idle queries together.
const MAX_IDLE_BYTES: usize = 64 << 20;
/// How long a query must be idle to expire, and also how often expired queries are removed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1800);

/// The cached queries, by cache key.
pub(super) struct QueryCache {
    /// Lock order: this lock is taken before the `last` lock of any query.
    entries: Mutex<Entries>,
}

struct Entries {
    active: HashMap<Arc<str>, ActiveEntry>,
    idle: LruCache<Arc<str>, IdleEntry>,
    /// The sum of `estimated_bytes` over the idle entries.
    idle_bytes: usize,
}

struct ActiveEntry {
    query: Arc<CachedQuery>,
    /// The number of [`QueryGuard`]s for this query.
    requests: usize,
}

struct IdleEntry {
    query: Arc<CachedQuery>,
    /// An estimate of the memory that the entry holds.
    estimated_bytes: usize,
    idle_since: Instant,
}

/// A response that is encoded when a request first needs it, rather than each time that its data
/// changes.
type LazyResponse = LazyLock<RenderedResponse, Box<dyn FnOnce() -> RenderedResponse + Send>>;

/// A watch of one query's result, and the result that was last given to a request.
pub(super) struct CachedQuery {
    pub(super) watch: Watch<LazyResponse>,
    /// The result that was last given to a request. Lock order: this lock is taken before the
    /// replica's locks.
    pub(super) last: Mutex<LastResult>,
    /// The memory that the query holds in addition to its key and its response body.
    extra_bytes: usize,
}

#[derive(Default)]
pub(super) struct LastResult {
    pub(super) response: Option<Arc<LazyResponse>>,
    pub(super) index: u64,
}

/// One request's use of a cached query. The query becomes idle when its last guard is dropped.
pub(super) struct QueryGuard<'a> {
    cache: &'a QueryCache,
    key: Arc<str>,
    query: Arc<CachedQuery>,
}

impl QueryCache {
    pub(super) fn new() -> Self {
        Self {
            entries: Mutex::new(Entries {
                active: HashMap::new(),
                // `evict_to_limits` enforces the count together with the size.
                idle: LruCache::unbounded(),
                idle_bytes: 0,
            }),
        }
    }

    /// Returns the query that is cached under `key`, if there is one.
    pub(super) fn get(&self, key: &Arc<str>) -> Option<QueryGuard<'_>> {
        let query = self.entries.lock().acquire(key)?;
        Some(QueryGuard {
            cache: self,
            key: key.clone(),
            query,
        })
    }

    /// Caches `query` under `key` and returns it. If another request has cached a query under that
    /// key in the meantime, returns that query instead.
    ///
    /// This is the only place that evicts by count or size. Evicting whenever a query became idle
    /// would be too eager: when one change wakes many queries, they are all idle until their
    /// clients poll again, and they would evict each other.
    pub(super) fn insert(&self, key: Arc<str>, query: CachedQuery) -> QueryGuard<'_> {
        let mut entries = self.entries.lock();
        let query = entries
            .acquire(&key)
            .unwrap_or_else(|| entries.activate(&key, Arc::new(query)));
        entries.evict_to_limits();
        QueryGuard {
            cache: self,
            key,
            query,
        }
    }

    /// Periodically removes the queries that have been idle for [`IDLE_TIMEOUT`]. Never returns.
    ///
    /// An idle query costs memory, and also work for each change to the data that it watches.
    pub(super) async fn expire_idle_queries(&self, replica: &Replica, index_source: IndexSource) {
        loop {
            tokio::time::sleep(IDLE_TIMEOUT).await;
            let now = replica.read_consistent(Moment::now);
            self.entries
                .lock()
                .remove_expired(index_source.index_at(now));
        }
    }
}

impl Entries {
    /// Counts one more request for the query under `key`, and returns that query.
    fn acquire(&mut self, key: &Arc<str>) -> Option<Arc<CachedQuery>> {
        if let Some(entry) = self.active.get_mut(key) {
            entry.requests += 1;
            return Some(entry.query.clone());
        }
        let query = self.remove_idle(key)?;
        Some(self.activate(key, query))
    }

    /// Adds `query` as an active query with one request, and returns it.
    fn activate(&mut self, key: &Arc<str>, query: Arc<CachedQuery>) -> Arc<CachedQuery> {
        let entry = ActiveEntry {
            query: query.clone(),
            requests: 1,
        };
        self.active.insert(key.clone(), entry);
        query
    }

    /// Counts one request fewer for the query under `key`. After the last request, the query
    /// becomes the most recently used idle query.
    fn release(&mut self, key: &Arc<str>) {
        if let Some(entry) = self.active.get_mut(key)
            && entry.requests > 1
        {
            entry.requests -= 1;
        } else if let Some(ActiveEntry { query, .. }) = self.active.remove(key) {
            let estimated_bytes = key.len() + query.estimated_bytes();
            self.idle_bytes += estimated_bytes;
            let entry = IdleEntry {
                query,
                estimated_bytes,
                idle_since: Instant::now(),
            };
            self.idle.put(key.clone(), entry);
        }
    }

    fn remove_idle(&mut self, key: &Arc<str>) -> Option<Arc<CachedQuery>> {
        let entry = self.idle.pop(key)?;
        self.idle_bytes -= entry.estimated_bytes;
        Some(entry.query)
    }

    /// Evicts the least recently used idle queries until the rest are within the limits.
    fn evict_to_limits(&mut self) {
        while (self.idle.len() > MAX_IDLE_QUERIES || self.idle_bytes > MAX_IDLE_BYTES)
            && let Some((_, evicted)) = self.idle.pop_lru()
        {
            self.idle_bytes -= evicted.estimated_bytes;
        }
    }

    /// Removes the queries that have been idle for [`IDLE_TIMEOUT`] and whose last index is below
    /// `current_index`.
    ///
    /// A removed query starts again from the current index when it is next requested. Unless that
    /// index is higher than the one that the client holds, the client could miss a change to the
    /// result that happened without a write to the store.
    fn remove_expired(&mut self, current_index: u64) {
        let expired: Vec<_> = self
            .idle
            .iter()
            .filter(|(_, entry)| {
                entry.idle_since.elapsed() >= IDLE_TIMEOUT
                    && entry.query.last.lock().index < current_index
            })
            .map(|(key, _)| key.clone())
            .collect();
        for key in &expired {
            self.remove_idle(key);
        }
        self.active.shrink_to_fit();
    }
}

impl CachedQuery {
    /// Creates a query whose result is `render` applied to the value of `source`.
    pub(super) fn new<T: Send + Sync + 'static>(
        source: Watch<T>,
        render: impl Fn(&T) -> RenderedResponse + Send + Sync + 'static,
        extra_bytes: usize,
    ) -> Self {
        let render = Arc::new(render);
        let watch = Watch::derive_always(source, move |value| {
            let render = render.clone();
            LazyResponse::new(Box::new(move || render(&value)))
        });
        Self {
            watch,
            last: Mutex::default(),
            extra_bytes,
        }
    }

    /// Returns an estimate of the memory that the query holds, not counting its key.
    fn estimated_bytes(&self) -> usize {
        let last = self.last.lock();
        self.extra_bytes
            + last
                .response
                .as_ref()
                .map_or(0, |response| response.body.len())
    }
}

impl Deref for QueryGuard<'_> {
    type Target = CachedQuery;

    fn deref(&self) -> &CachedQuery {
        &self.query
    }
}

impl Drop for QueryGuard<'_> {
    fn drop(&mut self) {
        self.cache.entries.lock().release(&self.key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn insert<'a>(cache: &'a QueryCache, key: &str, estimated_bytes: usize) -> QueryGuard<'a> {
        let query = CachedQuery::new(Watch::fixed(()), RenderedResponse::json, estimated_bytes);
        cache.insert(key.into(), query)
    }

    fn is_cached(cache: &QueryCache, key: &str) -> bool {
        let entries = cache.entries.lock();
        entries.active.contains_key(key) || entries.idle.contains(key)
    }

    #[test]
    fn the_least_recently_used_query_is_evicted_when_too_many_are_idle() {
        let cache = QueryCache::new();
        for number in 0..=MAX_IDLE_QUERIES {
            insert(&cache, &number.to_string(), 0);
        }
        assert!(cache.get(&"0".into()).is_some());
        insert(&cache, "new", 0);
        assert!(is_cached(&cache, "0"));
        assert!(!is_cached(&cache, "1"));
        assert!(is_cached(&cache, "2"));
    }

    #[test]
    fn a_query_is_evicted_by_size_only_after_its_last_request_ends() {
        let cache = QueryCache::new();
        let first = insert(&cache, "large", MAX_IDLE_BYTES);
        let second = insert(&cache, "large", 0);
        assert!(Arc::ptr_eq(&first.query, &second.query));
        drop(first);
        insert(&cache, "a", 0);
        assert!(is_cached(&cache, "large"));
        drop(second);
        insert(&cache, "b", 0);
        assert!(!is_cached(&cache, "large"));
        assert_eq!(cache.entries.lock().idle_bytes, "b".len());
    }

    #[tokio::test(start_paused = true)]
    async fn an_idle_query_expires_only_if_the_store_has_advanced() {
        let cache = QueryCache::new();
        let _waiting = insert(&cache, "active", 0);
        insert(&cache, "behind", 0).last.lock().index = 4;
        insert(&cache, "current", 0).last.lock().index = 5;
        tokio::time::advance(IDLE_TIMEOUT).await;
        insert(&cache, "recent", 0);
        cache.entries.lock().remove_expired(5);
        assert!(!is_cached(&cache, "behind"));
        for key in ["active", "current", "recent"] {
            assert!(is_cached(&cache, key), "{key}");
        }
    }
}
