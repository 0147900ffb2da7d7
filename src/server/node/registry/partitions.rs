//! Keeps one [`LocalRegistry`] for each partition in which this node is used.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use super::{LocalRegistry, SERVER_SERVICE, checker, script::Scripts};
use crate::{
    cluster::catalog::stored::StoredCatalog,
    mesh::dialer::Dialer,
    model::{Health, Node, Partition},
    runtime::{
        error::{Result, ensure},
        lifecycle::Lifecycle,
        watch::Publisher,
    },
    server::node::running_clock::RunningClock,
};

/// The most registries that requests can start. Each one runs a checker task.
const MAX_PARTITIONS: usize = 1024;

/// The registries of this node, by partition. Each is started on first use.
pub(crate) struct LocalRegistries {
    catalog: Arc<StoredCatalog>,
    pub(crate) node: Arc<Node>,
    /// The only partition that an agent serves. `None` on a server, which serves all partitions.
    agent_partition: Option<Partition>,
    running: Mutex<HashMap<Partition, Arc<LocalRegistry>>>,
    /// The commands of the script checks, or `None` until the node has loaded its files.
    pub(super) scripts: Publisher<Option<Scripts>>,
    dialer: Dialer,
    clock: RunningClock,
    lifecycle: Lifecycle,
}

impl LocalRegistries {
    /// Starts a registry for each partition in which the catalog has this node. Returns once the
    /// stored checks have been evaluated, so that an expired TTL check is never served as passing.
    pub(crate) async fn start(
        catalog: &Arc<StoredCatalog>,
        node: &Arc<Node>,
        agent_partition: Option<Partition>,
        dialer: &Dialer,
        clock: &RunningClock,
        lifecycle: &Lifecycle,
    ) -> Result<Arc<Self>> {
        let mut restores = catalog.replica.restored_at();
        let registries = Arc::new(Self {
            catalog: catalog.clone(),
            node: node.clone(),
            agent_partition,
            running: Mutex::default(),
            scripts: Publisher::new(None),
            dialer: dialer.clone(),
            clock: clock.clone(),
            lifecycle: lifecycle.clone(),
        });
        for registry in registries.start_stored_partitions()? {
            registries
                .catalog
                .replica
                .ignore_if_read_only(registry.update_node_address().await)?;
            registry
                .first_pass_done
                .watch()
                .wait_for(|done| *done)
                .await;
        }
        // A snapshot restore can add this node to further partitions.
        let task_registries = registries.clone();
        registries.lifecycle.spawn(async move {
            loop {
                restores.changed().await;
                _ = task_registries.start_stored_partitions();
            }
        });
        Ok(registries)
    }

    /// Returns the registry of each partition in which the catalog has this node, and starts those
    /// that are not running.
    fn start_stored_partitions(&self) -> Result<Vec<Arc<LocalRegistry>>> {
        let partitions = self.catalog.table.partitions_with_node(&self.node.name);
        partitions
            .iter()
            .map(|partition| self.get_or_start_with_limit(partition, usize::MAX))
            .collect()
    }

    /// Returns the status of each check that this node runs, in all partitions.
    pub(crate) fn check_statuses(&self) -> Vec<Health> {
        let partitions: Vec<_> = self.running.lock().keys().cloned().collect();
        let mut statuses = Vec::new();
        for partition in partitions {
            let view = self.catalog.watch_node(&partition, &self.node.name).get();
            let checks = view.iter().flat_map(|view| view.checks());
            let defined = checks.filter(|(check, _)| check.definition.is_some());
            statuses.extend(defined.map(|(check, _)| check.status));
        }
        statuses
    }

    /// Returns the registry of `partition` if it is running.
    pub(crate) fn get(&self, partition: &Partition) -> Option<Arc<LocalRegistry>> {
        self.running.lock().get(partition).cloned()
    }

    /// Returns the registry of `partition`, and starts it if necessary. Fails on an agent of a
    /// different partition.
    pub(crate) fn get_or_start(&self, partition: &Partition) -> Result<Arc<LocalRegistry>> {
        if let Some(agent_partition) = &self.agent_partition {
            ensure!(
                agent_partition == partition,
                Invalid.at("Partition"),
                "this agent belongs to the partition {agent_partition}"
            );
        }
        self.get_or_start_with_limit(partition, MAX_PARTITIONS)
    }

    /// Fails if a change to the service `id` on `node` would replace or remove the server's own
    /// catalog entry. An `id` of `None` means a change to the whole node.
    ///
    /// If the entry were removed, someone could register the node's name in a different letter
    /// case, and the server could not register itself at its next start.
    pub(crate) fn ensure_not_server_entry(
        &self,
        partition: &Partition,
        node: &str,
        id: Option<&str>,
    ) -> Result<()> {
        let is_server_entry = partition.is_default()
            && node.eq_ignore_ascii_case(&self.node.name)
            && id.is_none_or(|id| id == SERVER_SERVICE);
        ensure!(
            !is_server_entry,
            Invalid,
            "the server's own node and its service {SERVER_SERVICE} cannot be replaced or removed"
        );
        Ok(())
    }

    fn get_or_start_with_limit(
        &self,
        partition: &Partition,
        limit: usize,
    ) -> Result<Arc<LocalRegistry>> {
        let mut running = self.running.lock();
        if let Some(registry) = running.get(partition) {
            return Ok(registry.clone());
        }
        ensure!(
            running.len() < limit,
            TooLarge,
            "this node is used in {MAX_PARTITIONS} partitions already"
        );
        let registry = Arc::new(LocalRegistry {
            catalog: self.catalog.clone(),
            node: self.node.clone(),
            partition: partition.clone(),
            is_agent: self.agent_partition.is_some(),
            dialer: self.dialer.clone(),
            clock: self.clock.clone(),
            states: Default::default(),
            scripts: self.scripts.watch(),
            stagger: Default::default(),
            first_pass_done: Publisher::new(false),
            // All registries share one lock, because the ports belong to the machine.
            port_allocation_lock: running
                .values()
                .next()
                .map(|other| other.port_allocation_lock.clone())
                .unwrap_or_default(),
            check_update_lock: tokio::sync::RwLock::new(()),
        });
        self.lifecycle.spawn(checker::run(registry.clone()));
        running.insert(partition.clone(), registry.clone());
        Ok(registry)
    }
}
