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
        peering::protocol::wire::{decode, decode::Imported},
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
    peers: HashMap<Scope, Imports>,
    /// What is on its way into the store, so that it is not decoded again when it comes out. By folded key.
    arriving: HashMap<ServiceKey, Imported>,
    freshness: HashMap<Scope, Weak<Freshness>>,
    store_freshness: Arc<Freshness>,
    instances: Topics<ServiceKey, Instances>,
    names: Topics<Scope, Vec<ServiceKey>>,
    everything: Topics<Scope, Instances>,
    changes: (u64, Topics<(), u64>),
}

#[derive(Default)]
struct Imports {
    /// By folded key.
    services: BTreeMap<ServiceKey, Imported>,
    weight: usize,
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
    pub(super) fn read_through(&self, store: &Arc<Freshness>) {
        self.0.lock().store_freshness = store.clone();
    }

    /// What the watches of `scope` report their age from.
    pub(super) fn freshness(&self, scope: &Scope) -> Arc<Freshness> {
        self.0.lock().freshness(scope)
    }

    /// Every instance imported into `scope`.
    pub(crate) fn watch_all(&self, scope: Scope) -> Watch<Instances> {
        let state = &mut *self.0.lock();
        let (freshness, imports) = (state.freshness(&scope), state.peers.get(&scope));
        state
            .everything
            .watch(scope, &freshness, || all_instances(imports))
    }

    /// Changes whenever any import does.
    pub(crate) fn watch_changes(&self) -> Watch<u64> {
        let (count, topic) = &mut self.0.lock().changes;
        topic.watch((), &Arc::default(), || *count)
    }

    /// Whether `service` is shown as `payload` describes it.
    pub(crate) fn shows(&self, service: &ServiceKey, payload: &Bytes) -> bool {
        self.0
            .lock()
            .current(&service.folded())
            .is_some_and(|shown| shown.payload == payload)
    }

    /// Fails if `payload` is invalid, or would take the peer's imports over `max_bytes` or their number.
    pub(crate) fn check(
        &self,
        service: &ServiceKey,
        payload: Bytes,
        max_bytes: usize,
    ) -> Result<ValidatedImport<'_>> {
        let service = service.folded();
        let (earlier, count, weight) = {
            let state = self.0.lock();
            let imports = state.peers.get(&service.scope());
            let (count, weight) = imports.map_or((0, 0), |it| (it.services.len(), it.weight));
            (state.current(&service).cloned(), count, weight)
        };
        let (is_new, earlier) = (earlier.is_none(), earlier.unwrap_or_default());
        let room = max_bytes.saturating_sub(weight - earlier.weight);
        let imported = decode::service_instances(&service, payload, room, &earlier)?;
        let is_empty = imported.instances.is_empty();
        let fits = is_empty || !is_new || count < 2 * decode::MAX_SERVICES;
        ensure!(fits, TooLarge, "this peer exports too many services");
        self.0.lock().arriving.insert(service.clone(), imported);
        Ok(ValidatedImport {
            table: self,
            service,
            is_empty,
        })
    }

    fn decoded(&self, service: &ServiceKey, payload: &Bytes) -> Result<Imported> {
        let (arriving, earlier) = {
            let state = self.0.lock();
            (
                state.arriving.get(service).cloned(),
                state.current(service).cloned(),
            )
        };
        match arriving.filter(|it| it.payload == payload) {
            Some(it) => Ok(Imported {
                payload: payload.clone(),
                ..it
            }),
            None => decode::service_instances(
                service,
                payload.clone(),
                usize::MAX,
                &earlier.unwrap_or_default(),
            ),
        }
    }
}

impl Drop for ValidatedImport<'_> {
    fn drop(&mut self) {
        let _freed_unlocked = self.table.0.lock().arriving.remove(&self.service);
    }
}

impl Catalog for ImportTable {
    fn services(&self, scope: Scope) -> BoxFuture<'_, Result<Watch<Vec<ServiceKey>>>> {
        let state = &mut *self.0.lock();
        let freshness = state.freshness(&scope);
        let imports = state.peers.get(&scope);
        ready(Ok(state.names.watch(scope, &freshness, || names(imports))))
    }

    fn instances(&self, service: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        let (state, scope, service) = (&mut *self.0.lock(), service.scope(), service.folded());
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
            let imported = update.parse(|record| self.decoded(&service, &record.payload))?;
            Ok((service, imported))
        };
        let parsed = updates.iter().map(parse).collect::<Result<Vec<_>>>()?;
        let state = &mut *self.0.lock();
        let mut renamed = HashSet::new();
        let touched: HashSet<Scope> = parsed.iter().map(|(service, _)| service.scope()).collect();
        for (service, new) in parsed {
            state
                .instances
                .refresh(&service, batch, || instances_of(new.as_ref()));
            let imports = state.peers.entry(service.scope()).or_default();
            let old = imports.services.remove(&service);
            if old.as_ref().and_then(name) != new.as_ref().and_then(name) {
                renamed.insert(service.scope());
            }
            imports.weight = imports.weight + new.as_ref().map_or(0, |new| new.weight)
                - old.map_or(0, |old| old.weight);
            match new {
                Some(new) => _ = imports.services.insert(service, new),
                None if imports.services.is_empty() => _ = state.peers.remove(&service.scope()),
                None => {}
            }
        }
        for scope in touched {
            state
                .everything
                .refresh(&scope, batch, || all_instances(state.peers.get(&scope)));
        }
        state.changes.0 += 1;
        state.changes.1.refresh(&(), batch, || state.changes.0);
        for scope in renamed {
            state
                .names
                .refresh(&scope, batch, || names(state.peers.get(&scope)));
        }
        Ok(())
    }
}

impl ImportState {
    fn current(&self, service: &ServiceKey) -> Option<&Imported> {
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

fn instances_of(imported: Option<&Imported>) -> Instances {
    imported.map(|it| it.instances.to_vec()).unwrap_or_default()
}

fn all_instances(imports: Option<&Imports>) -> Instances {
    imports
        .into_iter()
        .flat_map(|imports| imports.services.values())
        .flat_map(|imported| &*imported.instances)
        .cloned()
        .collect()
}

fn names(imports: Option<&Imports>) -> Vec<ServiceKey> {
    let mut names: Vec<_> = imports
        .into_iter()
        .flat_map(|imports| imports.services.values())
        .filter_map(name)
        .collect();
    names.sort();
    names
}

/// The key of an ordinary service, spelt as its peer spells it.
fn name(Imported { instances, .. }: &Imported) -> Option<ServiceKey> {
    instances
        .iter()
        .find(|instance| instance.service.kind == ServiceKind::Typical)
        .map(|instance| instance.service.key())
}
