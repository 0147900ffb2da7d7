//! An agent's copy of its partition's catalog, indexed by service. No I/O.

use std::{collections::BTreeSet, sync::Arc};

use crate::{
    feed::items::{Items, NODE_PREFIX, node_key},
    model::{Instance, Node, Scope, ServiceKey, ServiceKind, instance::Instances},
    remote::feed::decode,
    runtime::persistent_map::PersistentMap,
};

/// The nodes and instances that the agent's token may read, by their keys in the feed.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct CatalogView {
    /// The index of the servers' catalog at the last change.
    pub(crate) index: u64,
    pub(crate) nodes: PersistentMap<Arc<str>, Arc<Node>>,
    pub(crate) instances: PersistentMap<Arc<str>, Arc<Instance>>,
    pub(super) by_service: PersistentMap<LookupKey, ServiceView>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LookupKey {
    /// The service, with its name in lowercase because lookups are case-insensitive.
    service: ServiceKey,
    /// Whether the lookup is for the endpoints that accept mTLS for the service, such as its sidecars,
    /// rather than for the service's own instances.
    mesh: bool,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct ServiceView {
    instances: PersistentMap<Arc<str>, Arc<Instance>>,
    index: u64,
}

/// The instances of one service.
pub(crate) struct FoundInstances {
    pub(crate) instances: Instances,
    /// An index of the servers' catalog at which the service had these instances.
    pub(crate) index: u64,
}

impl LookupKey {
    pub(super) fn new(service: &ServiceKey, mesh: bool) -> Self {
        Self {
            service: service.lowercased(),
            mesh,
        }
    }

    /// Returns the key of the instance's own service, and of the service for which it accepts mTLS.
    fn all_for(instance: &Instance) -> impl Iterator<Item = Self> + use<> {
        let service = instance.service.key();
        // A peer exports the mesh endpoints of a service under the name of the service's sidecar.
        let mesh_service = match service.peer {
            Some(_) => service
                .name
                .strip_sidecar_suffix()
                .map(|name| service.with_name(name)),
            None => instance.mesh_service(),
        };
        let mesh = mesh_service.map(|service| Self::new(&service, true));
        [Self::new(&service, false)].into_iter().chain(mesh)
    }
}

impl CatalogView {
    /// Applies the differences between `old` and `new`, which the servers sent at `index`.
    pub(super) fn update(&mut self, old: &Items, new: &Items, index: u64) {
        let mut changes = new.changes_since(old).peekable();
        if changes.peek().is_some() || self.index == 0 {
            // A failing check that the store refuses to write changes an instance at the same index.
            self.index = index + u64::from(index == self.index);
        }
        for change in changes {
            let key = change.key;
            if key.starts_with(NODE_PREFIX) {
                self.nodes
                    .set(key.clone(), change.new.and_then(|item| item.decode().ok()));
            } else {
                self.set_instance(key, change.new.and_then(|item| decode::instance(item)));
            }
        }
    }

    fn set_instance(&mut self, key: &Arc<str>, new: Option<Arc<Instance>>) {
        let old = self.instances.get(key).cloned();
        let removals = old
            .iter()
            .flat_map(|old| LookupKey::all_for(old))
            .map(|it| (it, None));
        let additions = new
            .iter()
            .flat_map(|new| LookupKey::all_for(new))
            .map(|it| (it, new.clone()));
        for (lookup, instance) in removals.chain(additions) {
            let mut service = self.by_service.get(&lookup).cloned().unwrap_or_default();
            service.instances.set(key.clone(), instance);
            service.index = self.index;
            self.by_service
                .set(lookup, Some(service).filter(|it| !it.instances.is_empty()));
        }
        self.instances.set(key.clone(), new);
    }

    /// Returns the instances of `service`, or with `mesh` the endpoints that accept mTLS for it.
    pub(crate) fn service(&self, service: &ServiceKey, mesh: bool) -> FoundInstances {
        let found = self.by_service.get(&LookupKey::new(service, mesh));
        FoundInstances {
            instances: found
                .iter()
                .flat_map(|it| it.instances.values())
                .cloned()
                .collect(),
            index: found.map_or(self.index, |service| service.index),
        }
    }

    pub(crate) fn node(&self, name: &str) -> Option<Arc<Node>> {
        self.nodes.get(&node_key(name)).cloned()
    }

    /// Returns the services of `scope`, leaving out proxies and gateways.
    pub(crate) fn services(&self, scope: &Scope) -> BTreeSet<ServiceKey> {
        self.instances
            .values()
            .map(|instance| &instance.service)
            .filter(|service| service.kind == ServiceKind::Typical && service.peer == scope.peer)
            .map(|service| service.key())
            .collect()
    }
}
