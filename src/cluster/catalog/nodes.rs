//! The catalog by node, as agents and Consul's HTTP API see it.

use std::sync::Arc;

use super::{
    by_node::NodeChanges,
    records,
    records::{NodeRecord, ServiceRecord},
    stored::StoredCatalog,
    table::{CatalogTable, InstanceGroup},
};
use crate::{
    cluster::store::writer::Writer,
    model::{
        Check, Health, Instance, InstanceKey, Namespace, Node, Partition, Service,
        instance::Instances,
    },
    runtime::{error::Result, watch::Watch},
};

/// A node with all that is on it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct NodeView {
    pub(crate) node: Arc<Node>,
    pub(crate) node_checks: Vec<Check>,
    pub(crate) instances: Instances,
}

/// A node in which things are looked up as they are now, at a cost that does not grow with the others there.
pub(crate) struct LiveNode<'a> {
    table: &'a CatalogTable,
    prefix: String,
}

impl LiveNode<'_> {
    /// `None` if it is not registered.
    pub(crate) fn get(&self) -> Option<Arc<Node>> {
        self.table
            .node_record(&self.prefix)
            .map(|record| record.node)
    }

    pub(crate) fn node_checks(&self) -> Vec<Check> {
        self.table
            .node_record(&self.prefix)
            .map(|record| record.checks)
            .unwrap_or_default()
    }

    pub(crate) fn instance(&self, namespace: &Namespace, id: &str) -> Option<Arc<Instance>> {
        self.table
            .instance(&records::service_key_under(&self.prefix, namespace, id))
    }

    /// A check, with its instance unless it is the node's own.
    pub(crate) fn check(&self, id: &str) -> Option<(Check, Option<Arc<Instance>>)> {
        if let Some(node_check) = self.node_checks().into_iter().find(|check| check.id == id) {
            return Some((node_check, None));
        }
        let owner = self.with_check(id).into_iter().next()?;
        let check = owner.own_checks().find(|check| check.id == id)?.clone();
        Some((check, Some(owner)))
    }

    pub(crate) fn with_check(&self, id: &str) -> Instances {
        self.table.with_check(&self.prefix, id)
    }

    /// Empty while there is no such instance.
    pub(crate) fn watch_instance(&self, namespace: &Namespace, id: &str) -> Watch<Instances> {
        self.table.watch_group(InstanceGroup::Single(
            records::service_key_under(&self.prefix, namespace, id).into(),
        ))
    }

    /// The worst of the node's own checks, or `None` while the node is not registered.
    pub(crate) fn watch_health(&self) -> Watch<Option<Health>> {
        let record = self.table.watch_node_record(&self.prefix);
        record.map(|record| {
            record
                .as_ref()
                .map(|record| Health::worst_of(&record.checks))
        })
    }

    pub(crate) fn changes(&self) -> Arc<NodeChanges> {
        self.table.subscribe_to_node(&self.prefix)
    }
}

impl NodeView {
    pub(crate) fn new(record: &NodeRecord, instances: Instances) -> Self {
        Self {
            node: record.node.clone(),
            node_checks: record.checks.clone(),
            instances,
        }
    }

    /// Every check once, with its instance unless it is the node's own.
    pub(crate) fn checks(&self) -> impl Iterator<Item = (&Check, Option<&Instance>)> {
        let service_checks = self.instances.iter().flat_map(|instance| {
            instance
                .own_checks()
                .map(move |check| (check, Some(&**instance)))
        });
        self.node_checks
            .iter()
            .map(|check| (check, None))
            .chain(service_checks)
    }
}

impl StoredCatalog {
    pub(crate) fn node(&self, partition: &Partition, name: &str) -> LiveNode<'_> {
        LiveNode {
            table: &self.table,
            prefix: records::node_prefix(partition, name),
        }
    }

    pub(crate) fn watch_node(&self, partition: &Partition, name: &str) -> Watch<Option<NodeView>> {
        let prefix = records::node_prefix(partition, name);
        let record = self.table.watch_node_record(&prefix);
        record.combine(
            &self.table.watch_group(InstanceGroup::Node(prefix)),
            |record, instances| {
                record
                    .as_ref()
                    .map(|record| NodeView::new(record, instances.clone()))
            },
        )
    }

    pub(crate) fn get_node(
        &self,
        writer: &mut Writer<'_>,
        partition: &Partition,
        name: &str,
    ) -> Result<Option<Arc<Node>>> {
        Ok(writer
            .get::<NodeRecord>(&records::node_key(partition, name))?
            .map(|record| record.node))
    }

    /// Changes the checks of the instance `owner`, or with `None` those of the node itself. `None` if
    /// there is no such instance or node.
    pub(crate) fn edit_checks(
        &self,
        writer: &mut Writer<'_>,
        (partition, node): (&Partition, &str),
        owner: Option<&InstanceKey>,
        edit: impl FnOnce(&mut Vec<Check>),
    ) -> Result<Option<()>> {
        let Some(owner) = owner else {
            let key = records::node_key(partition, node);
            let Some(mut record) = writer.get::<NodeRecord>(&key)? else {
                return Ok(None);
            };
            edit(&mut record.checks);
            return writer.put(&key, &record).map(Some);
        };
        let Some(mut instance) = self.get_instance(writer, owner)? else {
            return Ok(None);
        };
        instance.checks.retain(|check| !check.service_id.is_empty());
        edit(&mut instance.checks);
        self.put_instance(writer, &instance).map(Some)
    }

    /// The stored services that `writer` changes, and whether it changes the checks of a stored node.
    pub(crate) fn overwritten(&self, writer: &Writer<'_>) -> Result<(Vec<Service>, bool)> {
        let mut services = Vec::new();
        let mut changes_node_checks = false;
        for (key, old, new) in writer
            .replaced()
            .filter(|(key, ..)| key.starts_with(records::PREFIX))
        {
            if records::is_node_key(key) {
                let new = new.and_then(|new| serde_json::from_slice::<NodeRecord>(new).ok());
                changes_node_checks |=
                    Some(old.json::<NodeRecord>()?.checks) != new.map(|new| new.checks);
            } else {
                services.push(old.json::<ServiceRecord>()?.service);
            }
        }
        Ok((services, changes_node_checks))
    }

    /// Gives the node exactly these checks of its own.
    pub(crate) fn replace_node(
        &self,
        writer: &mut Writer<'_>,
        partition: &Partition,
        node: &Arc<Node>,
        checks: &[Check],
    ) -> Result<()> {
        writer.put(
            &records::node_key(partition, &node.name),
            &NodeRecord {
                node: node.clone(),
                checks: checks.into(),
            },
        )
    }

    pub(crate) fn delete_node(&self, writer: &mut Writer<'_>, partition: &Partition, name: &str) {
        writer.clear(&records::node_prefix(partition, name));
    }
}
