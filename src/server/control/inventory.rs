//! Lists everything in a catalog that the host has replaced or wrapped.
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
};

use futures_util::future::join_all;
use lru::LruCache;
use parking_lot::Mutex;

use super::role::wait_if_some;
use crate::{
    cluster::catalog::{nodes::NodeView, table::CatalogTable},
    model::{Scope, ServiceKey, instance::Instances},
    parts::catalog::Catalog,
    runtime::{
        backoff::Backoff,
        error::Result,
        lifecycle::{Lifecycle, StopOnDrop},
        watch::{Input, Watch},
    },
};

/// How many inventories stay open between requests. A request can name any partition or peer.
const MAX_IDLE_INVENTORIES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// The inventories of a server, each of which is opened when a request first needs it.
pub(crate) struct Inventories {
    catalog: Arc<dyn Catalog>,
    stored: Arc<CatalogTable>,
    by_scope: Mutex<LruCache<Scope, Arc<Inventory>>>,
    /// Counts the changes to all inventories, so that an inventory that is opened again does not
    /// repeat an earlier version.
    change_count: Arc<AtomicU64>,
    lifecycle: Lifecycle,
}

/// The nodes and instances of one partition, or of one of its peers.
pub(crate) struct Inventory {
    subscriptions: Arc<Subscriptions>,
    /// Stops the task that follows the list of services.
    _stop_on_drop: StopOnDrop,
}

/// The watches behind an [`Inventory`].
struct Subscriptions {
    scope: Scope,
    catalog: Arc<dyn Catalog>,
    stored: Arc<CatalogTable>,
    names: Watch<Vec<ServiceKey>>,
    gateways: Watch<Instances>,
    /// The ordinary instances and the mesh instances of each service.
    services: Mutex<BTreeMap<ServiceKey, [Watch<Instances>; 2]>>,
    /// A number that rises whenever the set of services to watch may have changed.
    names_version: Watch<u64>,
    /// The last `names_version` that `services` was updated for. The lock serializes the updates.
    synced_version: tokio::sync::Mutex<Option<u64>>,
    /// A number that rises whenever any of the other watches changes.
    version: Watch<u64>,
}

impl Inventories {
    pub(crate) fn new(
        catalog: Arc<dyn Catalog>,
        stored: Arc<CatalogTable>,
        lifecycle: Lifecycle,
    ) -> Self {
        Self {
            catalog,
            stored,
            by_scope: Mutex::new(LruCache::new(MAX_IDLE_INVENTORIES)),
            change_count: Arc::default(),
            lifecycle,
        }
    }

    /// Returns the inventory of `scope`, which covers every service that the catalog lists now.
    pub(crate) async fn get(&self, scope: Scope) -> Result<Arc<Inventory>> {
        let existing = self.by_scope.lock().get(&scope).cloned();
        let inventory = match existing {
            Some(inventory) => inventory,
            None => {
                let opened = Arc::new(self.open(scope.clone()).await?);
                self.by_scope.lock().get_or_insert(scope, || opened).clone()
            }
        };
        inventory.subscriptions.sync(false).await;
        Ok(inventory)
    }

    async fn open(&self, scope: Scope) -> Result<Inventory> {
        let names = self.catalog.services(scope.clone()).await?;
        let gateways = match scope.peer {
            Some(_) => Watch::fixed(Vec::new()),
            None => self.catalog.gateways(scope.partition.clone()).await?,
        };
        let mut name_changes = 0;
        let names_version = Watch::derive_always(
            (names.clone(), self.stored.watch_change_count()),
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
        let by_key: BTreeMap<_, _> = lists
            .iter()
            .flat_map(|list| list.iter())
            .map(|instance| (instance.key(), instance))
            .filter(|(key, _)| key.scope == subscriptions.scope)
            .collect();
        by_key.into_values().cloned().collect()
    }

    /// Returns the nodes of a partition's inventory, sorted by name: the registered nodes, and the
    /// nodes that only an instance mentions.
    pub(crate) fn nodes(&self) -> Vec<NodeView> {
        let Subscriptions { stored, scope, .. } = &*self.subscriptions;
        let mut nodes = BTreeMap::new();
        for mut view in stored.nodes(&scope.partition) {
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
        nodes.into_values().collect()
    }

    pub(crate) fn node(&self, name: &str) -> Option<NodeView> {
        self.nodes()
            .into_iter()
            .find(|view| view.node.name.eq_ignore_ascii_case(name))
    }
}

impl Subscriptions {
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
        wanted.extend(self.stored.mesh_services());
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
