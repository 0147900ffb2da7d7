//! The catalog's records in memory, indexed for every kind of lookup and watch.
//!
//! An instance is identified by its *record key* in the store. A node is identified by the *key
//! prefix* that all of its records share, which is `catalog/<partition>/<node>/`.

use std::{
    collections::{BTreeMap, HashMap, HashSet, btree_map},
    ops::Bound,
    sync::Arc,
};

use parking_lot::Mutex;

use super::{
    by_node::{NodeChanges, NodeIndex},
    nodes::NodeView,
    records,
    records::{NodeRecord, ServiceRecord},
    unstored::UnstoredFailures,
};
use crate::{
    cluster::store::{
        record::Record,
        replica::{Table, Update},
    },
    model::{
        Instance, Node, Partition, Scope, ServiceKey, ServiceKind, ServiceName, instance::Instances,
    },
    policy::exports::view::ServiceSet,
    runtime::{
        error::Result,
        persistent_map::PersistentMap,
        watch::{Batch, Freshness, Topics, Watch},
    },
};

/// The in-memory catalog. The `Replica`, this process's copy of the store, keeps it current.
pub(crate) struct CatalogTable {
    state: Mutex<CatalogState>,
    freshness: Arc<Freshness>,
}

/// A set of instances that can be watched. The service keys are lowercased.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum InstanceGroup {
    /// The instances that are registered under a service's name.
    Named(ServiceKey),
    /// The instances that accept mesh traffic for a service.
    Mesh(ServiceKey),
    /// The mesh gateways of a partition.
    Gateways(Partition),
    /// The instances on the node that has this key prefix.
    Node(String),
    /// The instance that has this record key.
    Single(Arc<str>),
}

/// Instances by record key.
type InstanceMap = BTreeMap<Arc<str>, Arc<Instance>>;

/// The index, and the open watches on it.
#[derive(Default)]
struct CatalogState {
    index: Index,
    /// The watches on groups of instances.
    groups: Topics<InstanceGroup, Instances>,
    /// The watches on the service names in each scope.
    service_sets: Topics<Scope, ServiceSet>,
    partitions: Topics<Partition, PartitionCatalog>,
    /// The watches on node records, by node prefix.
    nodes: Topics<String, Option<NodeRecord>>,
    /// The number of transactions that have changed the catalog. Readers of the whole catalog watch
    /// this number to learn when to read again.
    change_count: u64,
    change_count_topic: Topics<(), u64>,
    /// The results of failed health checks that the store has refused to write. They are merged
    /// into the index, so that readers still see those checks fail.
    unstored: UnstoredFailures,
}

/// The catalog's nodes and instances, with the lookup maps that are derived from them.
#[derive(Default)]
struct Index {
    /// The nodes by key prefix.
    nodes: HashMap<String, NodeRecord>,
    /// Maps each lowercased node ID to the key prefix of its node.
    node_ids: HashMap<String, String>,
    instances: InstanceMap,
    groups: HashMap<InstanceGroup, InstanceMap>,
    /// The number of instances of each ordinary service, which excludes proxies and gateways.
    instance_counts: BTreeMap<ServiceKey, usize>,
    /// The services in `instance_counts`, by scope.
    service_sets: HashMap<Scope, ServiceSet>,
    partitions: HashMap<Partition, PartitionCatalog>,
    node_index: NodeIndex,
}

/// The watches whose values a transaction may have changed.
#[derive(Default)]
struct ChangedKeys {
    groups: HashSet<InstanceGroup>,
    scopes: HashSet<Scope>,
    partitions: HashSet<Partition>,
}

/// The nodes and instances of one partition, by their keys in the store.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct PartitionCatalog {
    pub(crate) nodes: PersistentMap<Arc<str>, Arc<Node>>,
    pub(crate) instances: PersistentMap<Arc<str>, Arc<Instance>>,
}

impl CatalogTable {
    pub(crate) fn new(freshness: &Arc<Freshness>) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::default(),
            freshness: freshness.clone(),
        })
    }

    pub(super) fn watch_group(&self, group: InstanceGroup) -> Watch<Instances> {
        let CatalogState { index, groups, .. } = &mut *self.state.lock();
        groups.watch(group.clone(), &self.freshness, || {
            index.instances_in(&group)
        })
    }

    /// Watches the names of the services in `scope`, other than proxies and gateways.
    pub(super) fn watch_service_set(&self, scope: Scope) -> Watch<ServiceSet> {
        let state = &mut *self.state.lock();
        let current = state.index.service_sets.get(&scope).cloned();
        let freshness = &self.freshness;
        state
            .service_sets
            .watch(scope, freshness, || current.unwrap_or_default())
    }

    /// Watches all the nodes and instances of `partition`.
    pub(crate) fn watch_partition(&self, partition: &Partition) -> Watch<PartitionCatalog> {
        let state = &mut *self.state.lock();
        let current = state.index.partitions.get(partition).cloned();
        let freshness = &self.freshness;
        state
            .partitions
            .watch(partition.clone(), freshness, || current.unwrap_or_default())
    }

    /// Runs `access` on the check failures that the store has refused to write, under the table's
    /// lock.
    pub(super) fn with_unstored<T>(&self, access: impl FnOnce(&mut UnstoredFailures) -> T) -> T {
        access(&mut self.state.lock().unstored)
    }

    /// Returns the name of `service` with the capitalization under which it is already registered,
    /// or `None` if it is not registered. Ignores the instance whose record key is `except_key`.
    pub(super) fn registered_spelling(
        &self,
        service: &ServiceKey,
        except_key: &str,
    ) -> Option<ServiceName> {
        let state = self.state.lock();
        let other_instance = |group| {
            let instances = state.index.groups.get(&group)?;
            let (_, instance) = instances
                .iter()
                .find(|(key, _)| key.as_ref() != except_key)?;
            Some(instance)
        };
        if let Some(instance) = other_instance(InstanceGroup::Named(service.lowercased())) {
            return Some(instance.service.name.clone());
        }
        let mesh_instance = other_instance(InstanceGroup::Mesh(service.lowercased()))?;
        Some(mesh_instance.mesh_service()?.name)
    }

    /// Returns the name of the node that has the ID `id`, unless that node's key prefix is
    /// `except_prefix`.
    pub(super) fn other_node_with_id(&self, id: &str, except_prefix: &str) -> Option<String> {
        let index = &self.state.lock().index;
        let prefix = index
            .node_ids
            .get(&id.to_ascii_lowercase())
            .filter(|prefix| *prefix != except_prefix)?;
        Some(index.nodes.get(prefix)?.node.name.clone())
    }

    pub(super) fn watch_node_record(&self, prefix: &str) -> Watch<Option<NodeRecord>> {
        let CatalogState { index, nodes, .. } = &mut *self.state.lock();
        nodes.watch(prefix.into(), &self.freshness, || {
            index.nodes.get(prefix).cloned()
        })
    }

    pub(super) fn node_record(&self, prefix: &str) -> Option<NodeRecord> {
        self.state.lock().index.nodes.get(prefix).cloned()
    }

    pub(crate) fn instance(&self, key: &str) -> Option<Arc<Instance>> {
        self.state.lock().index.instances.get(key).cloned()
    }

    /// Returns the instances on the node at `prefix` that have a service check with the ID `id`.
    pub(super) fn instances_with_check(&self, prefix: &str, id: &str) -> Instances {
        let index = &self.state.lock().index;
        let keys = index
            .node_index
            .check_candidates(prefix, id)
            .filter(|key| key.starts_with(prefix));
        let instances = keys.filter_map(|key| index.instances.get(key));
        instances
            .filter(|instance| instance.service_checks().any(|check| check.id == id))
            .cloned()
            .collect()
    }

    pub(super) fn subscribe_to_node(&self, prefix: &str) -> Arc<NodeChanges> {
        let index = &mut self.state.lock().index;
        let instances = index.instances_in(&InstanceGroup::Node(prefix.into()));
        index.node_index.subscribe(prefix, &instances)
    }

    /// Watches a counter that rises whenever anything in the catalog changes.
    pub(crate) fn watch_change_count(&self) -> Watch<u64> {
        let CatalogState {
            change_count,
            change_count_topic,
            ..
        } = &mut *self.state.lock();
        change_count_topic.watch((), &self.freshness, || *change_count)
    }

    /// Returns every node in `partition` with its checks and instances, sorted by name.
    pub(crate) fn nodes(&self, partition: &Partition) -> Vec<NodeView> {
        let index = &self.state.lock().index;
        let partition_prefix = format!("{}{partition}/", records::PREFIX);
        let sorted: BTreeMap<_, _> = index
            .nodes
            .iter()
            .filter(|(prefix, _)| prefix.starts_with(&partition_prefix))
            .collect();
        sorted
            .into_iter()
            .map(|(prefix, node)| {
                NodeView::new(
                    node,
                    index.instances_in(&InstanceGroup::Node(prefix.clone())),
                )
            })
            .collect()
    }

    /// Returns the services that have a sidecar or a Connect-native instance, in no order.
    pub(crate) fn mesh_services(&self) -> Vec<ServiceKey> {
        let groups = &self.state.lock().index.groups;
        groups
            .iter()
            .filter(|(group, _)| matches!(group, InstanceGroup::Mesh(_)))
            .filter_map(|(_, instances)| instances.values().next()?.mesh_service())
            .collect()
    }

    /// Returns the partitions that have a node called `name`.
    pub(crate) fn partitions_with_node(&self, name: &str) -> Vec<Partition> {
        let index = &self.state.lock().index;
        let has_node = |partition: &&Partition| {
            index
                .nodes
                .contains_key(&records::node_prefix(partition, name))
        };
        index.partitions.keys().filter(has_node).cloned().collect()
    }
}

impl Table for CatalogTable {
    fn prefix(&self) -> &'static str {
        records::PREFIX
    }

    fn apply(&self, updates: &[&Update], batch: &mut Batch) -> Result<()> {
        // Parse everything first, so that nothing changes if a record is damaged.
        let mut nodes = Vec::new();
        let mut services = Vec::new();
        for update in updates {
            let (prefix, _) = records::split_key(&update.key);
            if records::is_node_key(&update.key) {
                nodes.push((prefix, update, update.parse(Record::json::<NodeRecord>)?));
            } else {
                services.push((prefix, update, update.parse(Record::json::<ServiceRecord>)?));
            }
        }
        let CatalogState {
            index,
            groups,
            service_sets,
            partitions,
            nodes: node_topics,
            change_count,
            change_count_topic,
            unstored,
        } = &mut *self.state.lock();
        let mut changed = ChangedKeys::default();
        for (prefix, update, mut node) in nodes {
            unstored.merge_into_checks(update, node.as_mut().map(|node| &mut node.checks));
            node_topics.refresh(&prefix.into(), batch, || node.clone());
            index.set_node(prefix, node, &mut changed);
        }
        for (prefix, update, mut service) in services {
            unstored.merge_into_checks(update, service.as_mut().map(|service| &mut service.checks));
            let instance = service.and_then(|service| Some(index.nodes.get(prefix)?.join(service)));
            index.set_instance(&update.key, instance, &mut changed);
        }
        for group in changed.groups {
            groups.refresh(&group, batch, || index.instances_in(&group));
        }
        for scope in changed.scopes {
            let services = index.service_sets.get(&scope).cloned().unwrap_or_default();
            if services.is_empty() {
                index.service_sets.remove(&scope);
            }
            service_sets.refresh(&scope, batch, || services);
        }
        for partition in changed.partitions {
            let catalog = index
                .partitions
                .get(&partition)
                .cloned()
                .unwrap_or_default();
            if catalog.nodes.is_empty() {
                index.partitions.remove(&partition);
            }
            partitions.refresh(&partition, batch, || catalog);
        }
        *change_count += 1;
        change_count_topic.refresh(&(), batch, || *change_count);
        Ok(())
    }
}

impl Index {
    fn instances_in(&self, group: &InstanceGroup) -> Instances {
        match group {
            InstanceGroup::Single(key) => self.instances.get(key).into_iter().cloned().collect(),
            _ => self
                .groups
                .get(group)
                .into_iter()
                .flat_map(InstanceMap::values)
                .cloned()
                .collect(),
        }
    }

    /// Returns the catalog of the partition that the record `key` belongs to, and notes that it is
    /// about to change.
    fn partition_of(
        &mut self,
        key: &str,
        changed: &mut ChangedKeys,
    ) -> Option<&mut PartitionCatalog> {
        let partition = records::partition_of(key)?;
        changed.partitions.insert(partition.clone());
        Some(self.partitions.entry(partition).or_default())
    }

    /// Replaces or removes the node at `prefix`. Each instance embeds its node, so the node's
    /// instances are rebuilt or removed too.
    fn set_node(&mut self, prefix: &str, node: Option<NodeRecord>, changed: &mut ChangedKeys) {
        self.node_index.node_changed(prefix);
        if let Some(catalog) = self.partition_of(prefix, changed) {
            let node = node.as_ref().map(|record| record.node.clone());
            catalog.nodes.set(prefix.into(), node);
        }
        if let Some(old) = self.nodes.remove(prefix) {
            // Within one commit or reload, another node may have taken over the ID already.
            let id = old.node.id.to_ascii_lowercase();
            if self
                .node_ids
                .get(&id)
                .is_some_and(|holder| holder == prefix)
            {
                self.node_ids.remove(&id);
            }
        }
        let rebuilt_instances: Vec<_> = self
            .instances
            .range::<str, _>((Bound::Included(prefix), Bound::Unbounded))
            .take_while(|(key, _)| key.starts_with(prefix))
            .map(|(key, instance)| {
                (
                    key.clone(),
                    node.as_ref()
                        .map(|node| node.join(ServiceRecord::from_instance(instance))),
                )
            })
            .collect();
        for (key, instance) in rebuilt_instances {
            self.set_instance(&key, instance, changed);
        }
        if let Some(record) = node {
            if !record.node.id.is_empty() {
                self.node_ids
                    .insert(record.node.id.to_ascii_lowercase(), prefix.into());
            }
            self.nodes.insert(prefix.into(), record);
        }
    }

    /// Replaces or removes the instance at `key` in every index.
    fn set_instance(&mut self, key: &Arc<str>, new: Option<Instance>, changed: &mut ChangedKeys) {
        let new = new.map(Arc::new);
        let old = self.instances.remove(key);
        if let Some(catalog) = self.partition_of(key, changed) {
            catalog.instances.set(key.clone(), new.clone());
        }
        self.node_index
            .instance_changed(key, old.as_deref(), new.as_deref());
        changed.groups.insert(InstanceGroup::Single(key.clone()));
        for group in old.iter().flat_map(|old| groups_of(old)) {
            if let Some(instances) = self.groups.get_mut(&group) {
                instances.remove(key);
                if instances.is_empty() {
                    self.groups.remove(&group);
                }
            }
            changed.groups.insert(group);
        }
        if let Some(new) = &new {
            self.instances.insert(key.clone(), new.clone());
            for group in groups_of(new) {
                self.groups
                    .entry(group.clone())
                    .or_default()
                    .insert(key.clone(), new.clone());
                changed.groups.insert(group);
            }
        }
        // Count the new instance before the old instance is subtracted, so that replacing an
        // instance does not change the list of service names.
        let is_ordinary = |instance: &Arc<Instance>| instance.service.kind == ServiceKind::Typical;
        if let Some(new) = new.filter(is_ordinary) {
            self.adjust_instance_count(new.service.key(), 1, changed);
        }
        if let Some(old) = old.filter(is_ordinary) {
            self.adjust_instance_count(old.service.key(), -1, changed);
        }
    }

    /// Adds `delta` to the number of instances of `service`. Marks the service's scope as changed
    /// if the service appears or disappears.
    fn adjust_instance_count(
        &mut self,
        service: ServiceKey,
        delta: isize,
        changed: &mut ChangedKeys,
    ) {
        let scope = service.scope();
        let services = self.service_sets.entry(scope.clone()).or_default();
        match self.instance_counts.entry(service) {
            btree_map::Entry::Vacant(entry) => {
                services.insert(entry.key().clone(), ());
                entry.insert(1);
            }
            btree_map::Entry::Occupied(mut entry) => {
                let count = entry.get().saturating_add_signed(delta);
                if count > 0 {
                    entry.insert(count);
                    return;
                }
                services.remove(entry.key());
                entry.remove();
            }
        }
        changed.scopes.insert(scope);
    }
}

/// Returns the groups that `instance` belongs to, other than its `Single` group.
fn groups_of(instance: &Instance) -> impl Iterator<Item = InstanceGroup> + use<> {
    let service = &instance.service;
    let mesh = instance
        .mesh_service()
        .map(|service| InstanceGroup::Mesh(service.lowercased()));
    let gateway = (service.kind == ServiceKind::MeshGateway)
        .then(|| InstanceGroup::Gateways(service.partition.clone()));
    let node = InstanceGroup::Node(records::node_prefix(
        &service.partition,
        &instance.node.name,
    ));
    [
        Some(InstanceGroup::Named(service.key().lowercased())),
        Some(node),
        mesh,
        gateway,
    ]
    .into_iter()
    .flatten()
}
