//! The catalog's records, indexed in memory by every way in which they are looked up.

use std::{
    collections::{BTreeMap, HashMap, HashSet, btree_map},
    ops::Bound,
    sync::Arc,
};

use parking_lot::Mutex;

use super::{
    by_node::{ByNode, NodeChanges},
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
        Instance, Partition, Scope, ServiceKey, ServiceKind, ServiceName, instance::Instances,
    },
    runtime::{
        error::Result,
        watch::{Batch, Freshness, Topics, Watch},
    },
};

pub(crate) struct CatalogTable {
    state: Mutex<CatalogState>,
    freshness: Arc<Freshness>,
}

/// A set of instances that can be watched. Service keys are folded.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum InstanceGroup {
    Named(ServiceKey),
    Mesh(ServiceKey),
    Gateways(Partition),
    /// By node prefix.
    Node(String),
    /// The one at this record key.
    One(Arc<str>),
}

/// Instances by record key.
type InstanceRows = BTreeMap<Arc<str>, Arc<Instance>>;

#[derive(Default)]
struct CatalogState {
    index: Index,
    groups: Topics<InstanceGroup, Instances>,
    names: Topics<Scope, Vec<ServiceKey>>,
    nodes: Topics<String, Option<NodeRecord>>,
    /// How many transactions have changed the catalog, for those who read all of it.
    changes: (u64, Topics<(), u64>),
    unstored: UnstoredFailures,
}

#[derive(Default)]
struct Index {
    /// By node prefix.
    nodes: HashMap<String, NodeRecord>,
    /// The node prefix that holds each node ID.
    node_ids: HashMap<String, String>,
    rows: InstanceRows,
    groups: HashMap<InstanceGroup, InstanceRows>,
    /// How many instances each ordinary service has.
    names: BTreeMap<ServiceKey, usize>,
    by_node: ByNode,
}

/// What a transaction may have changed.
#[derive(Default)]
struct ChangedKeys {
    groups: HashSet<InstanceGroup>,
    scopes: HashSet<Scope>,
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
        groups.watch(group.clone(), &self.freshness, || index.members(&group))
    }

    pub(super) fn watch_names(&self, scope: Scope) -> Watch<Vec<ServiceKey>> {
        let CatalogState { index, names, .. } = &mut *self.state.lock();
        names.watch(scope.clone(), &self.freshness, || index.names_in(&scope))
    }

    pub(super) fn with_unstored<T>(&self, access: impl FnOnce(&mut UnstoredFailures) -> T) -> T {
        access(&mut self.state.lock().unstored)
    }

    /// How instances other than the one at `except` spell the name of `service`.
    pub(super) fn spelling(&self, service: &ServiceKey, except: &str) -> Option<ServiceName> {
        let state = self.state.lock();
        let other = |group| {
            Some(
                state
                    .index
                    .groups
                    .get(&group)?
                    .iter()
                    .find(|(key, _)| ***key != *except)?
                    .1,
            )
        };
        let named = other(InstanceGroup::Named(service.folded()))
            .map(|instance| instance.service.name.clone());
        named.or_else(|| {
            Some(
                other(InstanceGroup::Mesh(service.folded()))?
                    .mesh_service()?
                    .name,
            )
        })
    }

    /// The name of the node that has `id`, unless it is the one at `except`.
    pub(super) fn other_node_with_id(&self, id: &str, except: &str) -> Option<String> {
        let index = &self.state.lock().index;
        let prefix = index
            .node_ids
            .get(&id.to_ascii_lowercase())
            .filter(|prefix| *prefix != except)?;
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
        self.state.lock().index.rows.get(key).cloned()
    }

    /// The instances on a node that have a check called `id`.
    pub(super) fn with_check(&self, prefix: &str, id: &str) -> Instances {
        let index = &self.state.lock().index;
        let keys = index
            .by_node
            .may_have_check(prefix, id)
            .filter(|key| key.starts_with(prefix));
        let instances = keys.filter_map(|key| index.rows.get(key));
        instances
            .filter(|it| it.own_checks().any(|check| check.id == id))
            .cloned()
            .collect()
    }

    pub(super) fn follow_node(&self, prefix: &str) -> Arc<NodeChanges> {
        let index = &mut self.state.lock().index;
        let present = index.members(&InstanceGroup::Node(prefix.into()));
        index.by_node.follow(prefix, &present)
    }

    /// Changes whenever anything in the catalog does.
    pub(crate) fn watch_everything(&self) -> Watch<u64> {
        let (count, topic) = &mut self.state.lock().changes;
        topic.watch((), &self.freshness, || *count)
    }

    /// Every node with what is on it, in order of name.
    pub(crate) fn nodes(&self, partition: &Partition) -> Vec<NodeView> {
        let index = &self.state.lock().index;
        let own = format!("{}{partition}/", records::PREFIX);
        let sorted: BTreeMap<_, _> = index
            .nodes
            .iter()
            .filter(|(prefix, _)| prefix.starts_with(&own))
            .collect();
        sorted
            .into_iter()
            .map(|(prefix, node)| {
                NodeView::new(node, index.members(&InstanceGroup::Node(prefix.clone())))
            })
            .collect()
    }

    /// The partitions that have a node called `name`.
    pub(crate) fn partitions_with_node(&self, name: &str) -> Vec<Partition> {
        let nodes = &self.state.lock().index.nodes;
        let named = nodes
            .iter()
            .filter(|(_, record)| record.node.name.eq_ignore_ascii_case(name));
        named
            .filter_map(|(prefix, _)| {
                prefix
                    .strip_prefix(records::PREFIX)?
                    .split('/')
                    .next()?
                    .parse()
                    .ok()
            })
            .collect()
    }
}

impl Table for CatalogTable {
    fn prefix(&self) -> &'static str {
        records::PREFIX
    }

    fn apply(&self, updates: &[&Update], batch: &mut Batch) -> Result<()> {
        let (mut nodes, mut services) = (Vec::new(), Vec::new());
        for update in updates {
            match records::split_key(&update.key) {
                (prefix, "node") => {
                    nodes.push((prefix, update, update.parse(Record::json::<NodeRecord>)?))
                }
                (prefix, _) => {
                    services.push((prefix, update, update.parse(Record::json::<ServiceRecord>)?))
                }
            }
        }
        let CatalogState {
            index,
            groups,
            names,
            nodes: node_topics,
            changes,
            unstored,
        } = &mut *self.state.lock();
        let mut touched = ChangedKeys::default();
        for (prefix, update, mut node) in nodes {
            unstored.overlay(update, node.as_mut().map(|node| &mut node.checks));
            node_topics.refresh(&prefix.into(), batch, || node.clone());
            index.set_node(prefix, node, &mut touched);
        }
        for (prefix, update, mut service) in services {
            unstored.overlay(update, service.as_mut().map(|service| &mut service.checks));
            let instance = service.and_then(|service| Some(index.nodes.get(prefix)?.join(service)));
            index.set_instance(&update.key, instance, &mut touched);
        }
        for group in touched.groups {
            groups.refresh(&group, batch, || index.members(&group));
        }
        for scope in touched.scopes {
            names.refresh(&scope, batch, || index.names_in(&scope));
        }
        changes.0 += 1;
        changes.1.refresh(&(), batch, || changes.0);
        Ok(())
    }
}

impl Index {
    fn members(&self, group: &InstanceGroup) -> Instances {
        match group {
            InstanceGroup::One(key) => self.rows.get(key).into_iter().cloned().collect(),
            _ => self
                .groups
                .get(group)
                .into_iter()
                .flat_map(InstanceRows::values)
                .cloned()
                .collect(),
        }
    }

    fn names_in(&self, scope: &Scope) -> Vec<ServiceKey> {
        self.names
            .keys()
            .filter(|key| key.partition == scope.partition && key.peer == scope.peer)
            .cloned()
            .collect()
    }

    fn set_node(&mut self, prefix: &str, node: Option<NodeRecord>, touched: &mut ChangedKeys) {
        self.by_node.node_changed(prefix);
        if let Some(old) = self.nodes.remove(prefix) {
            self.node_ids.remove(&old.node.id.to_ascii_lowercase());
        }
        let from = self
            .rows
            .range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        let rejoined: Vec<_> = from
            .take_while(|(key, _)| key.starts_with(prefix))
            .map(|(key, instance)| {
                (
                    key.clone(),
                    node.as_ref()
                        .map(|node| node.join(ServiceRecord::of(instance))),
                )
            })
            .collect();
        for (key, instance) in rejoined {
            self.set_instance(&key, instance, touched);
        }
        if let Some(record) = node {
            if !record.node.id.is_empty() {
                self.node_ids
                    .insert(record.node.id.to_ascii_lowercase(), prefix.into());
            }
            self.nodes.insert(prefix.into(), record);
        }
    }

    fn set_instance(&mut self, key: &Arc<str>, new: Option<Instance>, touched: &mut ChangedKeys) {
        let new = new.map(Arc::new);
        let old = self.rows.remove(key);
        self.by_node
            .instance_changed(key, old.as_deref(), new.as_deref());
        touched.groups.insert(InstanceGroup::One(key.clone()));
        for group in old.iter().flat_map(|old| groups_of(old)) {
            if let Some(rows) = self.groups.get_mut(&group) {
                rows.remove(key);
                if rows.is_empty() {
                    self.groups.remove(&group);
                }
            }
            touched.groups.insert(group);
        }
        if let Some(new) = &new {
            self.rows.insert(key.clone(), new.clone());
            for group in groups_of(new) {
                self.groups
                    .entry(group.clone())
                    .or_default()
                    .insert(key.clone(), new.clone());
                touched.groups.insert(group);
            }
        }
        // Counted up before down, so that replacing an instance does not touch the list of names.
        for (instance, step) in [(new, 1), (old, -1)] {
            if let Some(instance) =
                instance.filter(|instance| instance.service.kind == ServiceKind::Typical)
            {
                self.count(instance.service.key(), step, touched);
            }
        }
    }

    fn count(&mut self, service: ServiceKey, step: isize, touched: &mut ChangedKeys) {
        let scope = service.scope();
        match self.names.entry(service) {
            btree_map::Entry::Vacant(entry) => _ = entry.insert(1),
            btree_map::Entry::Occupied(mut entry) => {
                match entry.get().saturating_add_signed(step) {
                    0 => _ = entry.remove(),
                    count => return *entry.get_mut() = count,
                }
            }
        }
        touched.scopes.insert(scope);
    }
}

fn groups_of(instance: &Instance) -> impl Iterator<Item = InstanceGroup> + use<> {
    let service = &instance.service;
    let mesh = instance
        .mesh_service()
        .map(|service| InstanceGroup::Mesh(service.folded()));
    let gateway = (service.kind == ServiceKind::MeshGateway)
        .then(|| InstanceGroup::Gateways(service.partition.clone()));
    let node = InstanceGroup::Node(records::node_prefix(
        &service.partition,
        &instance.node.name,
    ));
    [
        Some(InstanceGroup::Named(service.key().folded())),
        Some(node),
        mesh,
        gateway,
    ]
    .into_iter()
    .flatten()
}
