//! Node-level reads and writes of the catalog, for agents and for Consul's HTTP API.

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

/// A copy of a node, with its checks and its service instances.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct NodeView {
    pub(crate) node: Arc<Node>,
    pub(crate) node_checks: Vec<Check>,
    pub(crate) instances: Instances,
}

/// A handle for lookups on one node. Each lookup reads the current catalog, at a cost that does not
/// grow with the number of services on the node.
pub(crate) struct NodeHandle<'a> {
    table: &'a CatalogTable,
    /// The prefix that the keys of the node's record and of its instances' records share.
    prefix: String,
}

impl NodeHandle<'_> {
    /// Returns the node, or `None` if it is not registered.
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

    /// Finds the check `id`. Also returns the check's instance, unless it is a node check.
    pub(crate) fn check(&self, id: &str) -> Option<(Check, Option<Arc<Instance>>)> {
        if let Some(node_check) = self.node_checks().into_iter().find(|check| check.id == id) {
            return Some((node_check, None));
        }
        let owner = self.instances_with_check(id).into_iter().next()?;
        let check = owner.service_checks().find(|check| check.id == id)?.clone();
        Some((check, Some(owner)))
    }

    /// Returns the instances on this node that have a service check with the ID `id`.
    pub(crate) fn instances_with_check(&self, id: &str) -> Instances {
        self.table.instances_with_check(&self.prefix, id)
    }

    /// Watches one instance, as a list with one element. The list is empty while there is no such
    /// instance.
    pub(crate) fn watch_instance(&self, namespace: &Namespace, id: &str) -> Watch<Instances> {
        self.table.watch_group(InstanceGroup::Single(
            records::service_key_under(&self.prefix, namespace, id).into(),
        ))
    }

    /// Watches the worst status among the node checks. The value is `None` while the node is not
    /// registered.
    pub(crate) fn watch_health(&self) -> Watch<Option<Health>> {
        let record = self.table.watch_node_record(&self.prefix);
        record.map(|record| {
            record
                .as_ref()
                .map(|record| Health::worst_of(&record.checks))
        })
    }

    /// Subscribes to the changes to this node and its instances.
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

    /// Returns every check once, each with its instance unless it is a node check.
    pub(crate) fn checks(&self) -> impl Iterator<Item = (&Check, Option<&Instance>)> {
        let service_checks = self.instances.iter().flat_map(|instance| {
            instance
                .service_checks()
                .map(move |check| (check, Some(&**instance)))
        });
        self.node_checks
            .iter()
            .map(|check| (check, None))
            .chain(service_checks)
    }
}

impl StoredCatalog {
    /// Returns a handle for lookups on the node `name`, which need not be registered.
    pub(crate) fn node(&self, partition: &Partition, name: &str) -> NodeHandle<'_> {
        NodeHandle {
            table: &self.table,
            prefix: records::node_prefix(partition, name),
        }
    }

    /// Watches a node and everything on it. The value is `None` while the node is not registered.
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

    /// Reads a node as part of a write.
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

    /// Edits the service checks of the instance `owner`, or the node checks if `owner` is `None`.
    /// Returns `Some(())` after the edit, or `None` if there is no such instance or node.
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
        // An instance also lists the checks of its node, which `edit` must not see.
        instance.checks.retain(|check| !check.service_id.is_empty());
        edit(&mut instance.checks);
        self.put_instance(writer, &instance).map(Some)
    }

    /// Returns the stored services that `writer` replaces or deletes, and a flag that is `true` if
    /// `writer` changes the checks of a stored node. The caller uses both to authorize the write.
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

    /// Writes `node`, and replaces all of its node checks with `checks`.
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

    /// Deletes a node and all of its instances.
    pub(crate) fn delete_node(&self, writer: &mut Writer<'_>, partition: &Partition, name: &str) {
        writer.delete_prefix(&records::node_prefix(partition, name));
    }
}
