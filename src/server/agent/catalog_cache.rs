//! An agent's cached copy of the catalog. The agent serves discovery from this copy while it is
//! *offline*, which means that it can reach no server.
//!
//! The cache has two layers. A *snapshot* covers the agent's whole partition, and the larger it is,
//! the less often it is refreshed. A *lookup* is the servers' response for a single service, and
//! takes precedence over the snapshot if it is newer. Caching lookups keeps the cache from being
//! older than a response that the agent has already given.

use std::{
    collections::HashMap,
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, SystemTime},
};

use http::StatusCode;
use lru::LruCache;
use parking_lot::Mutex;
use serde::Deserialize;

use super::{server_link::ServerLink, token_cache::TokenHolder};
use crate::{
    cluster::store::{replica::Replica, writer::Writer},
    consul_api::headers::{HASH_HEADER, INDEX_HEADER},
    model::{Instance, Node, Partition, ServiceKey, instance::Instances},
    remote::request::ApiRequest,
    runtime::{
        backoff::Backoff,
        clock,
        error::{Result, error},
    },
    server::node::protocol::CatalogSnapshot,
};

/// The store key of the snapshot.
const SNAPSHOT_KEY: &str = "agent/view";
/// The store key of the time at which the snapshot was fetched.
const SNAPSHOT_TIME_KEY: &str = "agent/view-time";
/// How long a server may hold the blocking query for the snapshot.
const BLOCKING_QUERY_WAIT: Duration = Duration::from_secs(30);
/// The average bandwidth that each agent may use to refresh its snapshot.
const REFRESH_BYTES_PER_SECOND: f64 = 20_000.0;
const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(250);
const MAX_LOOKUPS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub(super) struct CatalogCache {
    /// The agent's partition, which is the only one that the snapshot covers.
    partition: Partition,
    state: Mutex<CacheState>,
}

struct CacheState {
    snapshot: Option<Arc<CatalogSnapshot>>,
    /// When a server last confirmed that `snapshot` was current.
    confirmed_at: Option<SystemTime>,
    /// The instances in `snapshot`, grouped by service.
    snapshot_by_service: HashMap<LookupKey, Instances>,
    /// The results of lookups that are newer than `snapshot`, or are for another partition.
    lookups: LruCache<LookupKey, CachedInstances>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct LookupKey {
    /// The service, with its name in lowercase because lookups are case-insensitive.
    service: ServiceKey,
    /// Whether the lookup is for the endpoints that accept mTLS for the service, such as its
    /// sidecars, rather than for the service's own instances.
    mesh: bool,
}

/// The cached instances of one service, from a lookup or from the snapshot.
#[derive(Clone)]
pub(super) struct CachedInstances {
    pub(super) instances: Instances,
    /// The index of the servers' catalog at which `instances` were read.
    pub(super) index: u64,
}

impl LookupKey {
    fn new(service: &ServiceKey, mesh: bool) -> Self {
        Self {
            service: service.lowercased(),
            mesh,
        }
    }
}

impl CatalogCache {
    /// Creates the cache, with the snapshot from the agent's store if there is one.
    pub(super) async fn load(replica: &Replica, partition: &Partition) -> Result<Self> {
        // These two calls to `write` only read a record, and change nothing.
        let snapshot = replica.write(|writer| writer.get(SNAPSHOT_KEY)).await?;
        let confirmed_at = replica
            .write(|writer| writer.get(SNAPSHOT_TIME_KEY))
            .await?;
        let cache = Self {
            partition: partition.clone(),
            state: Mutex::new(CacheState {
                snapshot: None,
                confirmed_at,
                snapshot_by_service: HashMap::new(),
                lookups: LruCache::new(MAX_LOOKUPS),
            }),
        };
        if let Some(snapshot) = snapshot {
            cache.set_snapshot(snapshot);
        }
        Ok(cache)
    }

    /// Returns when a server last confirmed that the snapshot was current.
    pub(super) fn confirmed_at(&self) -> Option<SystemTime> {
        self.state.lock().confirmed_at
    }

    /// Returns the snapshot. Fails if there is none yet, or if `partition` is not the agent's.
    pub(super) fn snapshot(&self, partition: &Partition) -> Result<Arc<CatalogSnapshot>> {
        match &self.state.lock().snapshot {
            Some(snapshot) if *partition == self.partition => Ok(snapshot.clone()),
            _ => Err(error!(
                Unavailable,
                "no server answers, and this agent has no cached copy of that partition's catalog"
            )),
        }
    }

    /// Returns the newest cached instances of `service`, or with `mesh` the endpoints that accept
    /// mTLS for it.
    pub(super) fn instances(&self, service: &ServiceKey, mesh: bool) -> Result<CachedInstances> {
        let snapshot = self.snapshot(&service.partition);
        let key = LookupKey::new(service, mesh);
        let mut state = self.state.lock();
        if let Some(lookup) = state.lookups.peek(&key).cloned() {
            // An empty result stays first in line for eviction (see `insert_lookup`).
            if !lookup.instances.is_empty() {
                state.lookups.promote(&key);
            }
            return Ok(lookup);
        }
        Ok(CachedInstances {
            instances: state
                .snapshot_by_service
                .get(&key)
                .cloned()
                .unwrap_or_default(),
            index: snapshot?.index,
        })
    }

    /// Replaces the snapshot, and drops the lookups that the new snapshot supersedes.
    fn set_snapshot(&self, snapshot: CatalogSnapshot) {
        let by_service = group_by_service(&snapshot.instances);
        let state = &mut *self.state.lock();
        // If the index goes back, the snapshot comes from another cluster or from a store that was
        // rolled back. The indexes of the cached lookups then mean nothing.
        let has_index_gone_back = state
            .snapshot
            .as_ref()
            .is_some_and(|old| old.index > snapshot.index);
        let is_superseded = |key: &LookupKey, lookup: &CachedInstances| {
            has_index_gone_back
                || (key.service.partition == self.partition && lookup.index <= snapshot.index)
        };
        let superseded: Vec<_> = state
            .lookups
            .iter()
            .filter(|(key, lookup)| is_superseded(key, lookup))
            .map(|(key, _)| key.clone())
            .collect();
        for key in superseded {
            state.lookups.pop(&key);
        }
        state.snapshot = Some(Arc::new(snapshot));
        state.snapshot_by_service = by_service;
    }

    /// Returns whether the cache has nothing for `service` that is at least as new as `index`.
    fn is_older_than(&self, service: &ServiceKey, mesh: bool, index: u64) -> bool {
        !self
            .instances(service, mesh)
            .is_ok_and(|cached| cached.index >= index)
    }

    /// Caches the result of a lookup, unless the cache already has a result that is as new.
    fn insert_lookup(&self, service: &ServiceKey, mesh: bool, lookup: CachedInstances) {
        if !self.is_older_than(service, mesh, lookup.index) {
            return;
        }
        let key = LookupKey::new(service, mesh);
        let is_empty = lookup.instances.is_empty();
        let lookups = &mut self.state.lock().lookups;
        lookups.put(key.clone(), lookup);
        // Evict empty results first. Anyone can look up names that do not exist, and those lookups
        // must not push the real services out of the cache.
        if is_empty {
            lookups.demote(&key);
        }
    }
}

/// Lists each instance under its own service. An instance that accepts mTLS for a service is also
/// listed as a mesh endpoint of that service.
fn group_by_service(instances: &Instances) -> HashMap<LookupKey, Instances> {
    let mut by_service = HashMap::<_, Instances>::new();
    for instance in instances {
        let mut add = |key| by_service.entry(key).or_default().push(instance.clone());
        let service = instance.service.key();
        add(LookupKey::new(&service, false));
        // A peer exports the mesh endpoints of a service under the name of the service's sidecar.
        let mesh_service = match service.peer {
            Some(_) => service
                .name
                .strip_sidecar_suffix()
                .map(|name| service.with_name(name)),
            None => instance.mesh_service(),
        };
        if let Some(mesh_service) = mesh_service {
            add(LookupKey::new(&mesh_service, true));
        }
    }
    by_service
}

impl ServerLink {
    /// Returns the instances of `service` from the servers, or from the cache if no server is
    /// reachable. With `mesh`, returns the endpoints that accept mTLS for the service.
    pub(super) async fn look_up_service(
        &self,
        service: &ServiceKey,
        mesh: bool,
    ) -> Result<Instances> {
        if !self.is_offline() {
            match self.fetch_service(service, mesh).await {
                Err(error) if error.is_transient() => self.mark_offline(),
                result => return result,
            }
        }
        Ok(self.catalog_cache.instances(service, mesh)?.instances)
    }

    /// Returns the node called `name` from the servers, or from the cache if no server is
    /// reachable.
    pub(super) async fn look_up_node(
        &self,
        partition: &Partition,
        name: &str,
    ) -> Result<Option<Arc<Node>>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct NodeResponse {
            node: Arc<Node>,
        }

        if !self.is_offline() {
            let request = ApiRequest::get("/v1/catalog/node")
                .segment(name)
                .partition(partition);
            match self.send_with_failover(request).await {
                Err(error) if error.is_transient() => self.mark_offline(),
                result => {
                    let found = result?.decode::<Option<NodeResponse>>()?;
                    return Ok(found.map(|response| response.node));
                }
            }
        }
        let snapshot = self.catalog_cache.snapshot(partition)?;
        let node = snapshot
            .nodes
            .iter()
            .find(|node| node.name.eq_ignore_ascii_case(name));
        Ok(node.cloned())
    }

    /// Refreshes the cached instances of `service` if they are older than `index`.
    ///
    /// Call this before relaying a response with that index, so that the client does not get older
    /// data if the agent then goes offline.
    pub(super) async fn refresh_if_older(&self, service: &ServiceKey, mesh: bool, index: u64) {
        if self.catalog_cache.is_older_than(service, mesh, index) && !self.is_offline() {
            _ = self.fetch_service(service, mesh).await;
        }
    }

    /// Fetches the instances of `service` from the servers, and caches them.
    async fn fetch_service(&self, service: &ServiceKey, mesh: bool) -> Result<Instances> {
        let path = if mesh {
            "/v1/health/connect"
        } else {
            "/v1/health/service"
        };
        let response = self
            .send_with_failover(ApiRequest::get(path).service(service))
            .await?;
        let index = response
            .header(INDEX_HEADER)
            .and_then(|index| index.parse().ok())
            .unwrap_or(0);
        let instances: Instances = response
            .read::<Vec<Instance>>()?
            .into_iter()
            .map(Arc::new)
            .collect();
        let lookup = CachedInstances {
            instances: instances.clone(),
            index,
        };
        self.catalog_cache.insert_lookup(service, mesh, lookup);
        Ok(instances)
    }

    /// Keeps the snapshot up to date with blocking queries. Never returns.
    pub(super) async fn watch_catalog(self: Arc<Self>) {
        let mut hash = String::new();
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(1));
        loop {
            self.offline_since().wait_for(Option::is_none).await;
            // Keep the permissions of the agent's own tokens cached too. Without them, an offline
            // agent could not authorize DNS queries, or requests that have no token.
            for holder in [TokenHolder::Default, TokenHolder::Dns] {
                _ = self.resolve_token(holder, BLOCKING_QUERY_WAIT).await;
            }
            let failover = self.client().next_failover();
            let result = tokio::select! {
                result = self.fetch_snapshot(&mut hash) => result,
                // After a failover, abandon the query to the old server and start a new one.
                () = failover => Ok(0),
            };
            match result {
                Ok(size) => {
                    backoff.reset();
                    let interval = Duration::from_secs_f64(size as f64 / REFRESH_BYTES_PER_SECOND);
                    tokio::time::sleep(interval.max(MIN_REFRESH_INTERVAL)).await;
                }
                Err(error) => {
                    tracing::debug!(%error, "cannot refresh the cached catalog");
                    backoff.wait().await;
                }
            }
        }
    }

    /// Waits for a snapshot whose hash differs from `hash`, caches and stores it, and updates
    /// `hash`. Returns the size of the snapshot in bytes, or 0 if the catalog has not changed.
    async fn fetch_snapshot(&self, hash: &mut String) -> Result<usize> {
        let cache = &self.catalog_cache;
        let request = ApiRequest::get("/v1/meshpact/view")
            .partition(&cache.partition)
            .param("hash", &hash)
            .param("wait", format_args!("{}s", BLOCKING_QUERY_WAIT.as_secs()))
            .timeout(3 * BLOCKING_QUERY_WAIT);
        let response = self.client().send(&request).await?;
        let now = clock::now();
        if response.status == StatusCode::NOT_MODIFIED {
            cache.state.lock().confirmed_at = Some(now);
            return Ok(0);
        }
        let new_hash = response.header(HASH_HEADER).unwrap_or_default().to_owned();
        let body = response.body.clone();
        cache.set_snapshot(response.decode()?);
        cache.state.lock().confirmed_at = Some(now);
        *hash = new_hash;
        let store = |writer: &mut Writer<'_>| {
            writer.set(SNAPSHOT_KEY, Some(body.clone()))?;
            writer.put(SNAPSHOT_TIME_KEY, &now)
        };
        if let Err(error) = self.local_catalog.replica.write(store).await {
            tracing::warn!(%error, "cannot store the cached catalog");
        }
        Ok(body.len())
    }
}
