//! Imported services, at `import/<partition>/<peer>/<namespace>/<name>`, stored as they came.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Arc, Weak},
};

use bytes::Bytes;
use parking_lot::Mutex;

use super::record::PeeringKey;
use crate::{
    cluster::{
        peering::protocol::wire::{decode, decode::ImportedService},
        store::replica::{Table, Update},
    },
    model::{Scope, ServiceKey, ServiceKind, instance::Instances},
    parts::catalog::Catalog,
    runtime::{
        BoxFuture,
        error::{Result, ensure},
        ready,
        watch::{Batch, Freshness, Topics, Watch},
    },
};

/// A read-only catalog of what peers export to us.
#[derive(Default)]
pub(crate) struct ImportTable(Mutex<ImportState>);

#[derive(Default)]
struct ImportState {
    peers: HashMap<Scope, PeerImports>,
    /// What is on its way into the store, so that it is not decoded again when it comes out. By folded key.
    validated: HashMap<ServiceKey, ImportedService>,
    freshness: HashMap<Scope, Weak<Freshness>>,
    store_freshness: Arc<Freshness>,
    instances: Topics<ServiceKey, Instances>,
    names: Topics<Scope, Vec<ServiceKey>>,
    scope_instances: Topics<Scope, Instances>,
    change_count: u64,
    change_topic: Topics<(), u64>,
}

#[derive(Default)]
struct PeerImports {
    /// By folded key.
    services: BTreeMap<ServiceKey, ImportedService>,
    memory_bytes: usize,
}

/// A service that may be stored. Keep it until that is done.
pub(crate) struct ValidatedImport<'a> {
    table: &'a ImportTable,
    service: ServiceKey,
    pub(crate) is_empty: bool,
}

impl ImportTable {
    pub(crate) fn record_key(peering: &PeeringKey, service: &ServiceKey) -> String {
        format!(
            "{}{}/{}",
            peering.import_prefix(),
            service.namespace,
            service.name.folded()
        )
    }

    /// Makes the imports stale whenever the store that they are read from is.
    pub(super) fn set_store_freshness(&self, store: &Arc<Freshness>) {
        self.0.lock().store_freshness = store.clone();
    }

    /// What the watches of `scope` report their age from.
    pub(super) fn freshness(&self, scope: &Scope) -> Arc<Freshness> {
        self.0.lock().freshness(scope)
    }

    /// Every instance imported into `scope`.
    pub(crate) fn watch_all(&self, scope: Scope) -> Watch<Instances> {
        let state = &mut *self.0.lock();
        let freshness = state.freshness(&scope);
        let imports = state.peers.get(&scope);
        state
            .scope_instances
            .watch(scope, &freshness, || all_instances(imports))
    }

    /// Changes whenever any import does.
    pub(crate) fn watch_changes(&self) -> Watch<u64> {
        let state = &mut *self.0.lock();
        state
            .change_topic
            .watch((), &Arc::default(), || state.change_count)
    }

    /// Whether `service` is shown as `payload` describes it.
    pub(crate) fn has_payload(&self, service: &ServiceKey, payload: &Bytes) -> bool {
        self.0
            .lock()
            .current(&service.folded())
            .is_some_and(|current| current.payload == payload)
    }

    /// Fails if `payload` is invalid, or would take the peer's imports over `max_bytes` or their number.
    pub(crate) fn validate(
        &self,
        service: &ServiceKey,
        payload: Bytes,
        max_bytes: usize,
    ) -> Result<ValidatedImport<'_>> {
        let service = service.folded();
        let (previous, count, memory_bytes) = {
            let state = self.0.lock();
            let imports = state.peers.get(&service.scope());
            let count = imports.map_or(0, |imports| imports.services.len());
            let memory_bytes = imports.map_or(0, |imports| imports.memory_bytes);
            (state.current(&service).cloned(), count, memory_bytes)
        };
        let is_new = previous.is_none();
        let previous = previous.unwrap_or_default();
        let available_bytes = max_bytes.saturating_sub(memory_bytes - previous.memory_bytes);
        let imported = decode::service_instances(&service, payload, available_bytes, &previous)?;
        let is_empty = imported.instances.is_empty();
        let fits = is_empty || !is_new || count < 2 * decode::MAX_SERVICES;
        ensure!(fits, TooLarge, "this peer exports too many services");
        self.0.lock().validated.insert(service.clone(), imported);
        Ok(ValidatedImport {
            table: self,
            service,
            is_empty,
        })
    }

    fn decode_or_reuse(&self, service: &ServiceKey, payload: &Bytes) -> Result<ImportedService> {
        let (validated, previous) = {
            let state = self.0.lock();
            (
                state.validated.get(service).cloned(),
                state.current(service).cloned(),
            )
        };
        match validated.filter(|imported| imported.payload == payload) {
            Some(imported) => Ok(ImportedService {
                payload: payload.clone(),
                ..imported
            }),
            None => decode::service_instances(
                service,
                payload.clone(),
                usize::MAX,
                &previous.unwrap_or_default(),
            ),
        }
    }
}

impl Drop for ValidatedImport<'_> {
    fn drop(&mut self) {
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
        let service = service.folded();
        let state = &mut *self.0.lock();
        let freshness = state.freshness(&scope);
        let imported = state
            .peers
            .get(&scope)
            .and_then(|imports| imports.services.get(&service));
        ready(Ok(state
            .instances
            .watch(service, &freshness, || instances_of(imported))))
    }

    fn mesh_instances(&self, service: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        self.instances(service.sibling(service.name.sidecar()))
    }
}

impl Table for ImportTable {
    fn prefix(&self) -> &'static str {
        "import/"
    }

    fn apply(&self, updates: &[&Update], batch: &mut Batch) -> Result<()> {
        let parse = |update: &&Update| {
            let (peering, name) = PeeringKey::parse(&update.key)?;
            let service = decode::service_key(&peering.scope(), name)?;
            let imported =
                update.parse(|record| self.decode_or_reuse(&service, &record.payload))?;
            Ok((service, imported))
        };
        let parsed = updates.iter().map(parse).collect::<Result<Vec<_>>>()?;
        let state = &mut *self.0.lock();
        let mut scopes_with_new_names = HashSet::new();
        let changed_scopes: HashSet<Scope> =
            parsed.iter().map(|(service, _)| service.scope()).collect();
        for (service, new) in parsed {
            state
                .instances
                .refresh(&service, batch, || instances_of(new.as_ref()));
            let imports = state.peers.entry(service.scope()).or_default();
            let old = imports.services.remove(&service);
            if old.as_ref().and_then(display_key) != new.as_ref().and_then(display_key) {
                scopes_with_new_names.insert(service.scope());
            }
            imports.memory_bytes = imports.memory_bytes
                + new.as_ref().map_or(0, |new| new.memory_bytes)
                - old.map_or(0, |old| old.memory_bytes);
            match new {
                Some(new) => _ = imports.services.insert(service, new),
                None if imports.services.is_empty() => _ = state.peers.remove(&service.scope()),
                None => {}
            }
        }
        for scope in changed_scopes {
            state
                .scope_instances
                .refresh(&scope, batch, || all_instances(state.peers.get(&scope)));
        }
        state.change_count += 1;
        state
            .change_topic
            .refresh(&(), batch, || state.change_count);
        for scope in scopes_with_new_names {
            state
                .names
                .refresh(&scope, batch, || service_names(state.peers.get(&scope)));
        }
        Ok(())
    }
}

impl ImportState {
    fn current(&self, service: &ServiceKey) -> Option<&ImportedService> {
        self.peers.get(&service.scope())?.services.get(service)
    }

    fn freshness(&mut self, scope: &Scope) -> Arc<Freshness> {
        self.freshness
            .get(scope)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| {
                let freshness = Arc::new(Freshness::through(&self.store_freshness));
                self.freshness.retain(|_, other| other.strong_count() > 0);
                self.freshness
                    .insert(scope.clone(), Arc::downgrade(&freshness));
                freshness
            })
    }
}

fn instances_of(imported: Option<&ImportedService>) -> Instances {
    imported
        .map(|imported| imported.instances.to_vec())
        .unwrap_or_default()
}

fn all_instances(imports: Option<&PeerImports>) -> Instances {
    imports
        .into_iter()
        .flat_map(|imports| imports.services.values())
        .flat_map(|imported| &*imported.instances)
        .cloned()
        .collect()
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

/// The key of an ordinary service, spelt as its peer spells it.
fn display_key(imported: &ImportedService) -> Option<ServiceKey> {
    imported
        .instances
        .iter()
        .find(|instance| instance.service.kind == ServiceKind::Typical)
        .map(|instance| instance.service.key())
}
