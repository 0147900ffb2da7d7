//! The catalog by node, as agents and Consul's HTTP API see it.

use std::sync::Arc;

use super::{
    Instances, StoredCatalog,
    records::{self, NodeRecord, ServiceRecord},
    table::Group,
};
use crate::{
    base::{error::Result, watch::Watch},
    model::{Check, Instance, InstanceKey, Namespace, Node, Partition, Service},
    store::Writer,
};

/// A node with all that is on it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct NodeView {
    pub(crate) node: Arc<Node>,
    pub(crate) node_checks: Vec<Check>,
    pub(crate) instances: Instances,
}

impl NodeView {
    pub(super) fn new(record: &NodeRecord, instances: Instances) -> Self {
        Self { node: record.node.clone(), node_checks: record.checks.clone(), instances }
    }

    pub(crate) fn instance(&self, namespace: &Namespace, id: &str) -> Option<&Arc<Instance>> {
        self.instances.iter().find(|it| it.service.namespace == *namespace && it.service.id == id)
    }

    pub(crate) fn check(&self, id: &str) -> Option<(&Check, Option<&Instance>)> {
        self.checks().find(|(check, _)| check.id == id)
    }

    /// Every check once, with its instance unless it is the node's own.
    pub(crate) fn checks(&self) -> impl Iterator<Item = (&Check, Option<&Instance>)> {
        let of_services = self.instances.iter().flat_map(|instance| {
            instance
                .checks
                .iter()
                .filter(|check| !check.service_id.is_empty())
                .map(move |check| (check, Some(&**instance)))
        });
        self.node_checks.iter().map(|check| (check, None)).chain(of_services)
    }
}

impl StoredCatalog {
    pub(crate) fn watch_node(&self, partition: &Partition, name: &str) -> Watch<Option<NodeView>> {
        let prefix = records::node_prefix(partition, name);
        let record = self.table.watch_node_record(&prefix);
        record.combine(&self.table.watch_group(Group::Node(prefix)), |record, instances| {
            record.as_ref().map(|record| NodeView::new(record, instances.clone()))
        })
    }

    pub(crate) fn get_node(
        &self,
        writer: &mut Writer<'_>,
        partition: &Partition,
        name: &str,
    ) -> Result<Option<Arc<Node>>> {
        Ok(writer.get::<NodeRecord>(&records::node_key(partition, name))?.map(|record| record.node))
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
            let Some(mut record) = writer.get::<NodeRecord>(&key)? else { return Ok(None) };
            edit(&mut record.checks);
            return writer.put(&key, &record).map(Some);
        };
        let Some(mut instance) = self.get_instance(writer, owner)? else { return Ok(None) };
        instance.checks.retain(|check| !check.service_id.is_empty());
        edit(&mut instance.checks);
        self.put_instance(writer, &instance).map(Some)
    }

    /// The stored services that `writer` changes, and whether it changes the checks of a stored node.
    pub(crate) fn overwritten(&self, writer: &Writer<'_>) -> Result<(Vec<Service>, bool)> {
        let (mut services, mut node_checks) = (Vec::new(), false);
        for (key, old, new) in writer.replaced().filter(|(key, ..)| key.starts_with(records::PREFIX)) {
            if records::split_key(key).1 == "node" {
                let new = new.and_then(|new| serde_json::from_slice::<NodeRecord>(new).ok());
                node_checks |= Some(old.json::<NodeRecord>()?.checks) != new.map(|new| new.checks);
            } else {
                services.push(old.json::<ServiceRecord>()?.service);
            }
        }
        Ok((services, node_checks))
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
            &NodeRecord { node: node.clone(), checks: checks.into() },
        )
    }

    pub(crate) fn delete_node(&self, writer: &mut Writer<'_>, partition: &Partition, name: &str) {
        writer.clear(&records::node_prefix(partition, name));
    }
}
