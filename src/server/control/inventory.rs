//! Lists everything in a catalog that the host program (the *host*) has replaced or wrapped.
//!
//! The [`Catalog`] trait answers for one service at a time, but some routes list a whole partition,
//! or one node. For the built-in catalog those routes read the store's table. For any other catalog
//! they read an [`Inventory`], which keeps a watch open on every service.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroUsize,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use futures_util::future::join_all;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::role::wait_if_some;
use crate::{
    cluster::catalog::{nodes::NodeView, stored::StoredCatalog},
    model::{Instance, Scope, ServiceKey, instance::Instances},
    parts::catalog::Catalog,
    runtime::{
        backoff::Backoff,
        error::Result,
        lifecycle::{Lifecycle, StopOnDrop},
        watch::{Input, Watch},
    },
};

/// How many inventories stay open between requests. A limit is needed because one ACL token may
/// have access to every partition name, and each name that it asks for opens an inventory.
const MAX_IDLE_INVENTORIES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// How long an inventory must be unused to be closed, and also how often that is checked.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);

/// The nodes of a partition, keyed by their names in lowercase.
type NodesByName = BTreeMap<String, NodeView>;

/// The inventories of a server, each of which is opened when a request first needs it.
pub(crate) struct Inventories {
    catalog: Arc<dyn Catalog>,
    stored: Arc<StoredCatalog>,
    by_scope: Mutex<LruCache<Scope, OpenInventory>>,
    /// Counts the changes to all inventories, so that an inventory that is opened again does not
    /// repeat an earlier version.
    change_count: Arc<AtomicU64>,
    lifecycle: Lifecycle,
}

struct OpenInventory {
    inventory: Arc<Inventory>,
    last_used: Instant,
}

/// The nodes and instances of one partition, or of one of its peers.
pub(crate) struct Inventory {
    subscriptions: Arc<Subscriptions>,
    /// The nodes as they were last listed, with the version that they were listed at.
    nodes: Mutex<Option<(u64, Arc<NodesByName>)>>,
    /// Stops the task that follows the list of services.
    _stop_on_drop: StopOnDrop,
}

/// The watches behind an [`Inventory`].
struct Subscriptions {
    scope: Scope,
    catalog: Arc<dyn Catalog>,
    stored: Arc<StoredCatalog>,
    names: Watch<Vec<ServiceKey>>,
    gateways: Watch<Instances>,
    /// For each service, its ordinary instances and the instances that accept mTLS for it.
    services: Mutex<BTreeMap<ServiceKey, [Watch<Instances>; 2]>>,
    /// A number that rises whenever the set of services to watch may have changed.
    names_version: Watch<u64>,
    /// The last `names_version` that `services` was updated for. The lock serializes the updates.
    synced_version: tokio::sync::Mutex<Option<u64>>,
    /// A number that rises whenever any of the other watches changes.
    version: Watch<u64>,
}

impl Inventories {
    /// Creates the inventories, and starts the task that closes the idle ones.
    pub(crate) fn start(
        catalog: Arc<dyn Catalog>,
        stored: Arc<StoredCatalog>,
        lifecycle: &Lifecycle,
    ) -> Arc<Self> {
        let inventories = Arc::new(Self {
            catalog,
            stored,
            by_scope: Mutex::new(LruCache::new(MAX_IDLE_INVENTORIES)),
            change_count: Arc::default(),
            lifecycle: lifecycle.clone(),
        });
        lifecycle.spawn(inventories.clone().close_idle());
        inventories
    }

    /// Returns the inventory of `scope`, which covers every service that the catalog lists now.
    pub(crate) async fn get(&self, scope: Scope) -> Result<Arc<Inventory>> {
        let existing = self.by_scope.lock().get_mut(&scope).map(|open| {
            open.last_used = Instant::now();
            open.inventory.clone()
        });
        let inventory = match existing {
            Some(inventory) => inventory,
            None => {
                let opened = OpenInventory {
                    inventory: Arc::new(self.open(scope.clone()).await?),
                    last_used: Instant::now(),
                };
                self.by_scope
                    .lock()
                    .get_or_insert(scope, || opened)
                    .inventory
                    .clone()
            }
        };
        // `false` skips the sync if the list of services has not changed.
        inventory.subscriptions.sync(false).await;
        Ok(inventory)
    }

    /// Periodically closes the inventories that no request or cached query has used for
    /// [`IDLE_TIMEOUT`]. Never returns.
    async fn close_idle(self: Arc<Self>) {
        loop {
            tokio::time::sleep(IDLE_TIMEOUT).await;
            let mut by_scope = self.by_scope.lock();
            let mut idle_scopes = Vec::new();
            for (scope, open) in by_scope.iter_mut() {
                if Arc::strong_count(&open.inventory) > 1 {
                    open.last_used = Instant::now();
                } else if open.last_used.elapsed() >= IDLE_TIMEOUT {
                    idle_scopes.push(scope.clone());
                }
            }
            for scope in &idle_scopes {
                by_scope.pop(scope);
            }
        }
    }

    async fn open(&self, scope: Scope) -> Result<Inventory> {
        let names = self.catalog.services(scope.clone()).await?;
        let gateways = match scope.peer {
            Some(_) => Watch::fixed(Vec::new()),
            None => self.catalog.gateways(scope.partition.clone()).await?,
        };
        let mut name_changes = 0;
        let names_version = Watch::derive_always(
            (names.clone(), self.stored.table.watch_change_count()),
            move |_| {
                name_changes += 1;
                name_changes
            },
        );
        let change_count = self.change_count.clone();
        let version =
            Watch::with_dynamic_inputs(move || change_count.fetch_add(1, Ordering::Relaxed));
        let fixed_inputs = || vec![names_version.boxed(), gateways.boxed()];
        version.set_inputs(fixed_inputs(), &fixed_inputs());
        let subscriptions = Arc::new(Subscriptions {
            scope,
            catalog: self.catalog.clone(),
            stored: self.stored.clone(),
            names,
            gateways,
            services: Mutex::default(),
            names_version,
            synced_version: tokio::sync::Mutex::default(),
            version,
        });
        let (lifecycle, stop_on_drop) = Lifecycle::new(Some(&self.lifecycle));
        lifecycle.spawn(subscriptions.clone().follow_names());
        Ok(Inventory {
            subscriptions,
            nodes: Mutex::default(),
            _stop_on_drop: stop_on_drop,
        })
    }
}

impl Inventory {
    /// Watches a number that rises whenever the inventory may have changed.
    pub(crate) fn watch_version(&self) -> Watch<u64> {
        self.subscriptions.version.clone()
    }

    /// Returns every instance once, including sidecars and gateways, sorted by node.
    ///
    /// If a registration in the store has the same key as an instance that the host program
    /// supplies, only the host program's instance is listed. Without this rule, a token with no
    /// access to that instance could hide it, by registering another service under the same key.
    pub(crate) fn instances(&self) -> Instances {
        let subscriptions = &self.subscriptions;
        let mut lists = vec![subscriptions.gateways.get()];
        lists.extend(
            subscriptions
                .services
                .lock()
                .values()
                .flatten()
                .map(Watch::get),
        );
        let mut by_key = BTreeMap::new();
        for instance in lists.iter().flat_map(|list| list.iter()) {
            let key = instance.key();
            if key.scope != subscriptions.scope {
                continue;
            }
            let listed = by_key.entry(key).or_insert(instance);
            if listed.service != instance.service && subscriptions.is_registration(listed) {
                *listed = instance;
            }
        }
        by_key.into_values().cloned().collect()
    }

    /// Returns the nodes of a partition's inventory, sorted by name.
    pub(crate) fn nodes(&self) -> Vec<NodeView> {
        self.nodes_by_name().values().cloned().collect()
    }

    pub(crate) fn node(&self, name: &str) -> Option<NodeView> {
        self.nodes_by_name()
            .get(&name.to_ascii_lowercase())
            .cloned()
    }

    /// Returns the nodes of a partition's inventory. They are listed once for each version.
    pub(crate) fn nodes_by_name(&self) -> Arc<NodesByName> {
        let mut cached = self.nodes.lock();
        // Read the version first, so that a change during the listing makes the result out of date.
        let version = *self.subscriptions.version.get();
        match &*cached {
            Some((listed_at, nodes)) if *listed_at == version => nodes.clone(),
            _ => {
                let nodes = Arc::new(self.list_nodes());
                *cached = Some((version, nodes.clone()));
                nodes
            }
        }
    }

    /// Lists the registered nodes, and the nodes that only an instance mentions.
    fn list_nodes(&self) -> NodesByName {
        let Subscriptions { stored, scope, .. } = &*self.subscriptions;
        let mut nodes = BTreeMap::new();
        for mut view in stored.table.nodes(&scope.partition) {
            // The catalog decides which of the registered instances are listed.
            view.instances.clear();
            nodes.insert(view.node.name.to_ascii_lowercase(), view);
        }
        for instance in self.instances() {
            let view = nodes
                .entry(instance.node.name.to_ascii_lowercase())
                .or_insert_with(|| NodeView {
                    node: instance.node.clone(),
                    node_checks: Vec::new(),
                    instances: Vec::new(),
                });
            for check in &instance.checks {
                let is_listed = || view.node_checks.iter().any(|listed| listed.id == check.id);
                if check.service_id.is_empty() && !is_listed() {
                    view.node_checks.push(check.clone());
                }
            }
            view.instances.push(instance);
        }
        nodes
    }
}

impl Subscriptions {
    /// Returns whether `instance` comes from the store rather than from the host.
    fn is_registration(&self, instance: &Instance) -> bool {
        self.stored
            .node(&self.scope.partition, &instance.node.name)
            .instance(&instance.service.namespace, &instance.service.id)
            .is_some_and(|stored| stored.service == instance.service)
    }

    /// Updates the watches whenever the list of services changes, and retries the services that the
    /// catalog has failed to open. Never returns.
    async fn follow_names(self: Arc<Self>) {
        let mut names_version = self.names_version.clone();
        let mut backoff = Backoff::NEARBY;
        loop {
            let is_complete = self.sync(true).await;
            if is_complete {
                backoff.reset();
            }
            tokio::select! {
                _ = names_version.changed() => {}
                () = wait_if_some((!is_complete).then(|| backoff.wait())) => {}
            }
        }
    }

    /// Opens the watches of new services, and drops those of services that are gone. Unless
    /// `is_forced`, does nothing if the list of services is unchanged since the last call.
    ///
    /// A service that the catalog fails to open is left out, so that it does not hide the others.
    /// Returns `false` if that has happened in this call.
    async fn sync(&self, is_forced: bool) -> bool {
        let mut synced_version = self.synced_version.lock().await;
        let names_version = Some(*self.names_version.get());
        if !is_forced && *synced_version == names_version {
            return true;
        }
        let mut wanted: BTreeSet<_> = self.names.get().iter().cloned().collect();
        // The destination of a registered sidecar need not have an instance of its own.
        wanted.extend(self.stored.table.mesh_services());
        wanted.retain(|service| service.scope() == self.scope);

        let mut services = self.services.lock().clone();
        let count_before = services.len();
        services.retain(|service, _| wanted.contains(service));
        let has_removed_any = services.len() < count_before;
        wanted.retain(|service| !services.contains_key(service));

        let opened = join_all(wanted.iter().map(|service| self.open_service(service))).await;
        let mut is_complete = true;
        let mut added = Vec::new();
        for (service, outcome) in wanted.into_iter().zip(opened) {
            match outcome {
                Ok(watches) => {
                    added.extend(watches.iter().map(Input::boxed));
                    services.insert(service, watches);
                }
                Err(error) => {
                    tracing::warn!(%error, "the catalog cannot list the instances of {service}");
                    is_complete = false;
                }
            }
        }
        if has_removed_any || !added.is_empty() {
            let mut inputs = vec![self.names_version.boxed(), self.gateways.boxed()];
            inputs.extend(services.values().flatten().map(Input::boxed));
            *self.services.lock() = services;
            self.version.set_inputs(inputs, &added);
        }
        *synced_version = names_version;
        is_complete
    }

    async fn open_service(&self, service: &ServiceKey) -> Result<[Watch<Instances>; 2]> {
        Ok([
            self.catalog.instances(service.clone()).await?,
            self.catalog.mesh_instances(service.clone()).await?,
        ])
    }
}
