//! The in-memory catalog of the services imported from peers.
//!
//! Each service is stored at `import/<partition>/<peer>/<namespace>/<name>`, as the protobuf
//! payload that the peer sent. This table decodes those records and publishes them through watches.
//!
//! The peer sends a service's mesh instances as a separate *resource*, under the name of the
//! service's sidecar. The table stores that resource as a service of its own.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Arc, Weak},
};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{record::PeeringKey, tunnels::through_tunnels};
use crate::{
    cluster::{
        peering::protocol::wire::{decode, decode::ImportedService},
        store::replica::{Table, Update},
    },
    model::{HostPort, Partition, Scope, ServiceKey, ServiceKind, instance::Instances},
    parts::catalog::Catalog,
    runtime::{
        BoxFuture,
        error::{Result, ensure},
        persistent_map::PersistentMap,
        ready,
        watch::{Batch, Freshness, Topics, Watch},
    },
};

/// A read-only catalog of the services that peers export to this cluster.
#[derive(Default)]
pub(crate) struct ImportTable(Mutex<ImportState>);

#[derive(Default)]
struct ImportState {
    peers: HashMap<Scope, PeerImports>,
    /// The addresses of the local gateways that hold a tunnel from each peer.
    tunnel_entrances: HashMap<Scope, Vec<HostPort>>,
    /// Services that have been decoded for validation and are being written to the store, by
    /// lowercased key. `apply` takes them from here rather than decoding the stored record again.
    validated: HashMap<ServiceKey, ImportedService>,
    /// Whether each peer's imports are stale. The peering table marks them stale while the peer is
    /// disconnected.
    freshness: HashMap<Scope, Weak<Freshness>>,
    /// Whether this server's replica of the store is stale, which makes all imports stale too.
    store_freshness: Arc<Freshness>,
    instances: Topics<ServiceKey, Instances>,
    names: Topics<Scope, Vec<ServiceKey>>,
    scope_instances: Topics<Scope, Instances>,
    /// The same instances as in `peers`, by partition.
    partitions: HashMap<Partition, PartitionImports>,
    partition_topics: Topics<Partition, PartitionImports>,
    /// How many transactions have changed any import.
    change_count: u64,
    /// Publishes `change_count` to watchers.
    change_topic: Topics<(), u64>,
}

/// The instances of each service that a partition imports, by lowercased key.
pub(crate) type PartitionImports = PersistentMap<ServiceKey, Arc<Instances>>;

/// The services imported from one peer.
#[derive(Default)]
struct PeerImports {
    /// The services, by lowercased key.
    services: BTreeMap<ServiceKey, ImportedService>,
    /// The instances to publish for those `services` that are reached through tunnels.
    tunnelled: BTreeMap<ServiceKey, Arc<Instances>>,
    /// The sum of the services' `memory_bytes`.
    memory_bytes: usize,
}

/// A service that has passed validation. Keep this guard until the service has been stored, so that
/// the table can reuse the decoded instances.
pub(crate) struct ValidatedImport<'a> {
    table: &'a ImportTable,
    service: ServiceKey,
    /// Whether the service has no instances.
    pub(crate) is_empty: bool,
}

impl ImportTable {
    /// Returns the store key of a service imported through `peering`.
    pub(crate) fn record_key(peering: &PeeringKey, service: &ServiceKey) -> String {
        format!(
            "{}{}/{}",
            peering.import_prefix(),
            service.namespace,
            service.name.lowercased()
        )
    }

    /// Makes the imports count as stale whenever this server's replica of the store is stale.
    pub(super) fn set_store_freshness(&self, store: &Arc<Freshness>) {
        self.0.lock().store_freshness = store.clone();
    }

    /// Returns the staleness marker that all watches on the imports of `scope` share.
    pub(super) fn freshness(&self, scope: &Scope) -> Arc<Freshness> {
        self.0.lock().freshness(scope)
    }

    /// Watches every instance imported into `scope`.
    pub(crate) fn watch_all(&self, scope: Scope) -> Watch<Instances> {
        let state = &mut *self.0.lock();
        let freshness = state.freshness(&scope);
        let imports = state.peers.get(&scope);
        state
            .scope_instances
            .watch(scope, &freshness, || all_instances(imports))
    }

    /// Watches every instance that `partition` imports from any peer.
    pub(crate) fn watch_partition(&self, partition: &Partition) -> Watch<PartitionImports> {
        let state = &mut *self.0.lock();
        let current = state.partitions.get(partition).cloned().unwrap_or_default();
        state
            .partition_topics
            .watch(partition.clone(), &state.store_freshness, || current)
    }

    /// Returns the payload that the current version of `service` was decoded from.
    pub(crate) fn payload(&self, service: &ServiceKey) -> Option<Bytes> {
        let state = self.0.lock();
        Some(
            state
                .imported_service(&service.lowercased())?
                .payload
                .clone(),
        )
    }

    /// Returns whether any service that is imported into `scope` is reached through tunnels.
    pub(crate) fn uses_tunnels(&self, scope: &Scope) -> bool {
        let state = self.0.lock();
        let imports = state.peers.get(scope);
        imports.is_some_and(|imports| !imports.tunnelled.is_empty())
    }

    /// Sets the addresses of the local gateways that hold a tunnel from the peer of each scope, and
    /// publishes the imports that are reached through those tunnels again.
    pub(crate) fn set_tunnel_entrances(&self, changes: Vec<(Scope, Vec<HostPort>)>) {
        let mut batch = Batch::default();
        let state = &mut *self.0.lock();
        let mut changed_scopes = HashSet::new();
        for (scope, entrances) in changes {
            if entrances.is_empty() {
                state.tunnel_entrances.remove(&scope);
            } else {
                state.tunnel_entrances.insert(scope.clone(), entrances);
            }
            let imports = state.peers.get(&scope).into_iter();
            let services = imports.flat_map(|imports| imports.tunnelled.keys().cloned());
            for service in services.collect::<Vec<_>>() {
                state.publish_service(&service, &mut batch);
                changed_scopes.insert(scope.clone());
            }
        }
        if !changed_scopes.is_empty() {
            state.publish_scopes(changed_scopes, &mut batch);
        }
    }

    /// Watches a counter that increases whenever any import changes.
    pub(crate) fn watch_changes(&self) -> Watch<u64> {
        let state = &mut *self.0.lock();
        state
            .change_topic
            .watch((), &Arc::default(), || state.change_count)
    }

    /// Decodes a service before it is stored. Fails if `payload` is invalid, or would take the
    /// peer's imports over `max_bytes` or over the limit on their number.
    pub(crate) fn validate(
        &self,
        service: &ServiceKey,
        payload: Bytes,
        max_bytes: usize,
    ) -> Result<ValidatedImport<'_>> {
        let service = service.lowercased();
        let (previous, count, memory_bytes) = {
            let state = self.0.lock();
            let imports = state.peers.get(&service.scope());
            let count = imports.map_or(0, |imports| imports.services.len());
            let memory_bytes = imports.map_or(0, |imports| imports.memory_bytes);
            (
                state.imported_service(&service).cloned(),
                count,
                memory_bytes,
            )
        };
        let is_new = previous.is_none();
        let previous = previous.unwrap_or_default();
        let available_bytes = max_bytes.saturating_sub(memory_bytes - previous.memory_bytes);
        let imported = decode::service_instances(&service, payload, available_bytes, &previous)?;
        let is_empty = imported.instances.is_empty();
        // Each listed service can have two resources: its instances and its sidecars.
        let is_within_count_limit = is_empty || !is_new || count < 2 * decode::MAX_SERVICES;
        ensure!(
            is_within_count_limit,
            TooLarge,
            "this peer exports too many services"
        );
        self.0.lock().validated.insert(service.clone(), imported);
        Ok(ValidatedImport {
            table: self,
            service,
            is_empty,
        })
    }

    /// Decodes a stored payload, unless `validate` has just decoded the same payload.
    fn decode_or_reuse(&self, service: &ServiceKey, payload: &Bytes) -> Result<ImportedService> {
        let (validated, previous) = {
            let state = self.0.lock();
            (
                state.validated.get(service).cloned(),
                state.imported_service(service).cloned(),
            )
        };
        match validated.filter(|imported| imported.payload == payload) {
            Some(imported) => {
                self.0.lock().validated.remove(service);
                Ok(imported.sharing(payload.clone()))
            }
            None => decode::service_instances(
                service,
                payload.clone(),
                usize::MAX,
                &previous.unwrap_or_default(),
            ),
        }
    }
}

impl ValidatedImport<'_> {
    /// Returns whether the table has received this version of the service from the store.
    pub(crate) fn is_applied(&self) -> bool {
        !self.table.0.lock().validated.contains_key(&self.service)
    }
}

impl Drop for ValidatedImport<'_> {
    fn drop(&mut self) {
        // Bind the value so that it is freed after the lock has been released.
        let _removed = self.table.0.lock().validated.remove(&self.service);
    }
}

impl Catalog for ImportTable {
    fn services(&self, scope: Scope) -> BoxFuture<'_, Result<Watch<Vec<ServiceKey>>>> {
        let state = &mut *self.0.lock();
        let freshness = state.freshness(&scope);
        let imports = state.peers.get(&scope);
        ready(Ok(state
            .names
            .watch(scope, &freshness, || service_names(imports))))
    }

    fn instances(&self, service: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        let scope = service.scope();
        let service = service.lowercased();
        let state = &mut *self.0.lock();
        let freshness = state.freshness(&scope);
        let imports = state.peers.get(&scope);
        let current = imports.and_then(|imports| imports.published(&service));
        let current = || current.map(|it| it.to_vec()).unwrap_or_default();
        ready(Ok(state.instances.watch(service, &freshness, current)))
    }

    fn mesh_instances(&self, service: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        self.instances(service.with_name(service.name.sidecar()))
    }
}

impl Table for ImportTable {
    fn prefix(&self) -> &'static str {
        "import/"
    }

    fn apply(&self, updates: &[&Update], batch: &mut Batch) -> Result<()> {
        let parse = |update: &&Update| {
            let (peering, name) = PeeringKey::parse(&update.key)?;
            let (namespace, name) = name.split_once('/').unwrap_or_default();
            let service = peering.scope().service(namespace.parse()?, name.parse()?);
            let imported =
                update.parse(|record| self.decode_or_reuse(&service, &record.payload))?;
            Ok((service, imported))
        };
        let parsed = updates.iter().map(parse).collect::<Result<Vec<_>>>()?;
        let state = &mut *self.0.lock();
        let mut scopes_with_changed_names = HashSet::new();
        let changed_scopes: HashSet<Scope> =
            parsed.iter().map(|(service, _)| service.scope()).collect();
        for (service, new) in parsed {
            let imports = state.peers.entry(service.scope()).or_default();
            let old = imports.services.remove(&service);
            if old.as_ref().and_then(display_key) != new.as_ref().and_then(display_key) {
                scopes_with_changed_names.insert(service.scope());
            }
            imports.memory_bytes = imports.memory_bytes
                + new.as_ref().map_or(0, |new| new.memory_bytes)
                - old.map_or(0, |old| old.memory_bytes);
            match new {
                Some(new) => _ = imports.services.insert(service.clone(), new),
                None if imports.services.is_empty() => _ = state.peers.remove(&service.scope()),
                None => {}
            }
            state.publish_service(&service, batch);
        }
        state.publish_scopes(changed_scopes, batch);
        for scope in scopes_with_changed_names {
            state
                .names
                .refresh(&scope, batch, || service_names(state.peers.get(&scope)));
        }
        Ok(())
    }
}

impl ImportState {
    /// Updates the instances that readers see for `service`, which is a lowercased key.
    fn publish_service(&mut self, service: &ServiceKey, batch: &mut Batch) {
        let scope = service.scope();
        let entrances = self.tunnel_entrances.get(&scope).map_or(&[][..], |it| it);
        let instances = self.peers.get_mut(&scope).and_then(|imports| {
            imports.update_tunnelled(service, entrances);
            imports.published(service).cloned()
        });
        let shared = || instances.clone().unwrap_or_default();
        self.instances.refresh_shared(service, batch, shared);
        let partition = self.partitions.entry(service.partition.clone());
        partition.or_default().set(service.clone(), instances);
    }

    /// Updates the watches that cover many services, after some services of `scopes` have changed.
    fn publish_scopes(&mut self, scopes: HashSet<Scope>, batch: &mut Batch) {
        for scope in scopes {
            let partition = &scope.partition;
            let imports = self.partitions.get(partition).cloned().unwrap_or_default();
            if imports.is_empty() {
                self.partitions.remove(partition);
            }
            self.partition_topics.refresh(partition, batch, || imports);
            self.scope_instances
                .refresh(&scope, batch, || all_instances(self.peers.get(&scope)));
        }
        self.change_count += 1;
        self.change_topic.refresh(&(), batch, || self.change_count);
    }

    fn imported_service(&self, service: &ServiceKey) -> Option<&ImportedService> {
        self.peers.get(&service.scope())?.services.get(service)
    }

    /// Returns the staleness marker of `scope`, and creates it if none is in use.
    fn freshness(&mut self, scope: &Scope) -> Arc<Freshness> {
        self.freshness
            .get(scope)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| {
                let freshness = Arc::new(Freshness::with_parent(&self.store_freshness));
                self.freshness.retain(|_, other| other.strong_count() > 0);
                self.freshness
                    .insert(scope.clone(), Arc::downgrade(&freshness));
                freshness
            })
    }
}

impl PeerImports {
    /// Returns the instances that readers see for `service`.
    fn published(&self, service: &ServiceKey) -> Option<&Arc<Instances>> {
        let imported = || Some(&self.services.get(service)?.instances);
        self.tunnelled.get(service).or_else(imported)
    }

    fn update_tunnelled(&mut self, service: &ServiceKey, entrances: &[HostPort]) {
        // Only a resource with a sidecar's name can hold sidecars, so no other needs to be searched.
        let is_sidecar = service.name.strip_sidecar_suffix().is_some();
        let imported = self.services.get(service).filter(|_| is_sidecar);
        match imported.and_then(|imported| through_tunnels(&imported.instances, entrances)) {
            Some(sidecars) => self.tunnelled.insert(service.clone(), Arc::new(sidecars)),
            None => self.tunnelled.remove(service),
        };
    }
}

fn all_instances(imports: Option<&PeerImports>) -> Instances {
    let Some(imports) = imports else {
        return Vec::new();
    };
    let services = imports.services.keys();
    let published = services.filter_map(|service| imports.published(service));
    published.flat_map(|it| it.iter().cloned()).collect()
}

fn service_names(imports: Option<&PeerImports>) -> Vec<ServiceKey> {
    let mut names: Vec<_> = imports
        .into_iter()
        .flat_map(|imports| imports.services.values())
        .filter_map(display_key)
        .collect();
    names.sort();
    names
}

/// Returns the service's key in the letter case that the peer uses, or `None` if the resource holds
/// only sidecar proxies.
fn display_key(imported: &ImportedService) -> Option<ServiceKey> {
    imported
        .instances
        .iter()
        .find(|instance| instance.service.kind == ServiceKind::Typical)
        .map(|instance| instance.service.key())
}
