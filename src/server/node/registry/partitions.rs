//! The agents of a node, which has one for each partition that is used on it.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use super::{LocalRegistry, OWN_SERVICE, checker};
use crate::{
    cluster::catalog::stored::StoredCatalog,
    mesh::dialer::Dialer,
    model::{Node, Partition},
    runtime::{
        error::{Result, ensure},
        lifecycle::Lifecycle,
        watch::Publisher,
    },
    server::node::running_clock::RunningClock,
};

const MAX_PARTITIONS: usize = 1024;

pub(crate) struct LocalRegistries {
    catalog: Arc<StoredCatalog>,
    pub(crate) node: Arc<Node>,
    /// The one partition of a node that is not a server.
    agent_partition: Option<Partition>,
    running: Mutex<HashMap<Partition, Arc<LocalRegistry>>>,
    dialer: Dialer,
    clock: RunningClock,
    lifecycle: Lifecycle,
}

impl LocalRegistries {
    /// Returns once the stored checks have been looked at, so that no lapsed TTL check is served as passing.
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
            dialer: dialer.clone(),
            clock: clock.clone(),
            lifecycle: lifecycle.clone(),
        });
        for registry in registries.start_stored_partitions()? {
            registries
                .catalog
                .replica
                .unless_read_only(registry.update_node_address().await)?;
            registry
                .first_pass_done
                .watch()
                .wait_for(|done| *done)
                .await;
        }
        let restored = registries.clone();
        registries.lifecycle.spawn(async move {
            loop {
                restores.changed().await;
                _ = restored.start_stored_partitions();
            }
        });
        Ok(registries)
    }

    fn start_stored_partitions(&self) -> Result<Vec<Arc<LocalRegistry>>> {
        let partitions = self.catalog.table.partitions_with_node(&self.node.name);
        partitions
            .iter()
            .map(|partition| self.get_or_start_with_limit(partition, usize::MAX))
            .collect()
    }

    /// The agent of `partition`, if one is running.
    pub(crate) fn get(&self, partition: &Partition) -> Option<Arc<LocalRegistry>> {
        self.running.lock().get(partition).cloned()
    }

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

    /// Refuses a change to the server's own entry, or with `None` to its whole node. If the name were
    /// free for another spelling, the server could not register again when it next starts.
    pub(crate) fn check_spared(
        &self,
        partition: &Partition,
        node: &str,
        id: Option<&str>,
    ) -> Result<()> {
        let is_own = partition.is_default()
            && node.eq_ignore_ascii_case(&self.node.name)
            && id.is_none_or(|id| id == OWN_SERVICE);
        ensure!(
            !is_own,
            Invalid,
            "the server's own node and its service {OWN_SERVICE} cannot be replaced or removed"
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
            stagger: Default::default(),
            first_pass_done: Publisher::new(false),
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
