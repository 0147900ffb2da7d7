//! The built-in [`Catalog`] and [`Registry`]. Reads are served from the in-memory table, and writes
//! go through the replica.

use std::sync::Arc;

use tokio::sync::Notify;

use super::{
    member_id::{has_member_id, member_id},
    records,
    records::{NodeRecord, ServiceRecord},
    table::{CatalogTable, InstanceGroup},
    unstored::CheckOwner,
};
use crate::{
    cluster::store::{replica::Replica, writer::Writer},
    model::{
        Check, Instance, InstanceKey, Node, Partition, Scope, ServiceKey, health::upsert,
        instance::Instances,
    },
    parts::catalog::{Catalog, Registry},
    policy::exports::view::ServiceSet,
    runtime::{
        BoxFuture,
        error::{Quoted, Result, ResultExt, ensure, error},
        lifecycle::Lifecycle,
        ready,
        watch::Watch,
    },
};

/// The catalog that is kept in the cluster's store.
pub(crate) struct StoredCatalog {
    pub(crate) table: Arc<CatalogTable>,
    pub(crate) replica: Arc<Replica>,
    /// Wakes the task that retries writing failing health check results, after the store has
    /// refused to write them. The `unstored` module describes those results.
    pub(super) failure_added: Notify,
}

impl Catalog for StoredCatalog {
    fn services(&self, scope: Scope) -> BoxFuture<'_, Result<Watch<Vec<ServiceKey>>>> {
        let services = self.table.watch_service_set(scope);
        ready(Ok(
            services.map(|services| services.keys().cloned().collect())
        ))
    }

    fn service_set(&self, scope: Scope) -> BoxFuture<'_, Result<Watch<ServiceSet>>> {
        ready(Ok(self.table.watch_service_set(scope)))
    }

    fn instances(&self, service: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        ready(Ok(self
            .table
            .watch_group(InstanceGroup::Named(service.lowercased()))))
    }

    fn mesh_instances(&self, service: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        ready(Ok(self
            .table
            .watch_group(InstanceGroup::Mesh(service.lowercased()))))
    }

    fn gateways(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Instances>>> {
        ready(Ok(self
            .table
            .watch_group(InstanceGroup::Gateways(partition))))
    }

    fn registry(&self) -> Option<&dyn Registry> {
        Some(self)
    }
}

impl Registry for StoredCatalog {
    fn register(&self, instance: Instance) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            // Stop retrying any earlier deregistration that the store refused to write.
            self.cancel_removal(&instance.key());
            let outcome = self
                .replica
                .write(|writer| self.put_instance(writer, &instance))
                .await;
            for check in &instance.checks {
                self.track_check_write(
                    &CheckOwner::for_check(check, &instance.key()),
                    check,
                    &outcome,
                );
            }
            outcome
        })
    }

    fn deregister(&self, instance: InstanceKey) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let outcome = self
                .replica
                .write(|writer| self.delete_instance(writer, &instance))
                .await;
            if instance.scope.peer.is_none() {
                self.track_removal(&instance, &outcome);
            }
            outcome
        })
    }

    fn set_check(&self, key: InstanceKey, check: Check) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let plan = |writer: &mut Writer<'_>| {
                let mut instance = self.get_instance(writer, &key)?.ok_or_else(|| {
                    error!(
                        NotFound,
                        "there is no instance {} on the node {}",
                        Quoted(&key.id),
                        Quoted(&key.node)
                    )
                })?;
                upsert(&mut instance.checks, &check);
                self.put_instance(writer, &instance)
            };
            let outcome = self.replica.write(plan).await;
            self.track_check_write(&CheckOwner::for_check(&check, &key), &check, &outcome);
            outcome
        })
    }
}

impl StoredCatalog {
    /// Creates the catalog, and starts the task that retries writing the check failures that the
    /// store has refused.
    pub(crate) fn start(
        table: Arc<CatalogTable>,
        replica: Arc<Replica>,
        lifecycle: &Lifecycle,
    ) -> Arc<Self> {
        let catalog = Arc::new(Self {
            table,
            replica,
            failure_added: Notify::new(),
        });
        lifecycle.spawn(catalog.clone().retry_unstored_failures());
        catalog
    }

    /// Returns whether `instance` is registered.
    pub(crate) fn contains(&self, instance: &InstanceKey) -> bool {
        local_record_key(instance).is_ok_and(|key| self.table.instance(&key).is_some())
    }

    /// Reads an instance and its node as part of a write.
    pub(crate) fn get_instance(
        &self,
        writer: &mut Writer<'_>,
        key: &InstanceKey,
    ) -> Result<Option<Instance>> {
        let service = writer.get::<ServiceRecord>(&local_record_key(key)?)?;
        let node = writer.get::<NodeRecord>(&records::node_key(&key.scope.partition, &key.node))?;
        Ok(node.zip(service).map(|(node, service)| node.join(service)))
    }

    pub(crate) fn delete_instance(&self, writer: &mut Writer<'_>, key: &InstanceKey) -> Result<()> {
        writer.delete(&local_record_key(key)?)
    }

    /// Validates and writes an instance. Also writes its node, and merges the node checks that the
    /// instance lists into the node's stored checks.
    pub(crate) fn put_instance(&self, writer: &mut Writer<'_>, instance: &Instance) -> Result<()> {
        instance.validate()?;
        instance.service.validate_local().at("Service")?;
        let key = records::service_key(&instance.key());
        for service in [Some(instance.service.key()), instance.mesh_service()]
            .into_iter()
            .flatten()
        {
            self.check_name_case(writer, &service, &key)
                .at("Service.Service")?;
        }
        let node_checks = instance
            .checks
            .iter()
            .filter(|check| check.service_id.is_empty());
        self.put_node(
            writer,
            &instance.service.partition,
            &instance.node,
            node_checks,
        )?;
        writer.put(&key, &ServiceRecord::from_instance(instance))
    }

    /// Writes `node`, and merges `new_checks` into its stored node checks. If one of `new_checks`
    /// is a service check, any node check with the same ID is removed instead.
    pub(crate) fn put_node<'a>(
        &self,
        writer: &mut Writer<'_>,
        partition: &Partition,
        node: &Arc<Node>,
        new_checks: impl Iterator<Item = &'a Check>,
    ) -> Result<()> {
        let key = records::node_key(partition, &node.name);
        let old = writer.get::<NodeRecord>(&key)?;
        // Node IDs must be unique: a Consul peer treats two nodes with the same ID as a rename, and
        // deletes the first node. A server's node can be in several partitions, which have other peers.
        let is_new_id = old.as_ref().is_none_or(|old| old.node.id != node.id);
        if is_new_id && has_member_id(node) {
            ensure!(
                node.id == member_id(&node.datacenter, &node.name),
                Conflict.at("Node.ID"),
                "is reserved for the node of a server or an agent"
            );
        } else if is_new_id && !node.id.is_empty() {
            writer.exclusive(&guard_subject(&node.id));
            let (prefix, _) = records::split_key(&key);
            if let Some(other_node) = self.table.other_node_with_id(&node.id, prefix) {
                return Err(error!(
                    Conflict,
                    "the node {} already has this ID",
                    Quoted(&other_node)
                )
                .at("Node.ID"));
            }
        }
        let mut checks = old.map(|old| old.checks).unwrap_or_default();
        for check in new_checks {
            if check.service_id.is_empty() {
                upsert(&mut checks, check);
            } else {
                checks.retain(|node_check| node_check.id != check.id);
            }
        }
        writer.put(
            &key,
            &NodeRecord {
                node: node.clone(),
                checks,
            },
        )
    }

    /// Fails if another instance has registered the name of `service` in a different case. TLS
    /// server names are case-insensitive, so a gateway could not tell `Web` from `web`.
    fn check_name_case(
        &self,
        writer: &mut Writer<'_>,
        service: &ServiceKey,
        record_key: &str,
    ) -> Result<()> {
        match self.table.registered_spelling(service, record_key) {
            Some(other) => {
                ensure!(
                    other == service.name,
                    Conflict,
                    "{:?} differs only in case from the registered {other:?}",
                    service.name
                );
            }
            // This is the first instance with the name, so make this write conflict with any
            // concurrent write that also adds a first instance, perhaps in another letter case.
            None if writer.record(record_key).is_none() => {
                writer.exclusive(&guard_subject(service.name.as_str()))
            }
            None => {}
        }
        Ok(())
    }
}

/// Returns the subject for [`Writer::exclusive`] that protects the uniqueness of `name`. Names are
/// hashed case-insensitively into 256 subjects, so that unrelated writes rarely conflict.
fn guard_subject(name: &str) -> String {
    let hash = name.bytes().fold(0_u8, |hash, byte| {
        hash.wrapping_mul(31)
            .wrapping_add(byte.to_ascii_lowercase())
    });
    format!("catalog/{hash:02x}")
}

/// Returns the record key of `instance`. Fails for an instance that was imported from a peer.
fn local_record_key(instance: &InstanceKey) -> Result<String> {
    ensure!(
        instance.scope.peer.is_none(),
        Invalid.at("PeerName"),
        "only a peering can change a peer's services"
    );
    Ok(records::service_key(instance))
}
