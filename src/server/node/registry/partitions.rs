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
    only: Option<Partition>,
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
        only: Option<Partition>,
        dialer: &Dialer,
        clock: &RunningClock,
        lifecycle: &Lifecycle,
    ) -> Result<Arc<Self>> {
        let mut restores = catalog.replica.restored_at();
        let (catalog, node, dialer, lifecycle) = (
            catalog.clone(),
            node.clone(),
            dialer.clone(),
            lifecycle.clone(),
        );
        let agents = Arc::new(Self {
            catalog,
            node,
            only,
            running: Mutex::default(),
            dialer,
            clock: clock.clone(),
            lifecycle,
        });
        for agent in agents.run_stored_checks()? {
            agents
                .catalog
                .replica
                .unless_read_only(agent.follow_node_address().await)?;
            agent.has_checked_all.watch().wait_for(|done| *done).await;
        }
        let restored = agents.clone();
        agents.lifecycle.spawn(async move {
            loop {
                restores.changed().await;
                _ = restored.run_stored_checks();
            }
        });
        Ok(agents)
    }

    fn run_stored_checks(&self) -> Result<Vec<Arc<LocalRegistry>>> {
        let partitions = self.catalog.table.partitions_with_node(&self.node.name);
        partitions
            .iter()
            .map(|partition| self.within(partition, usize::MAX))
            .collect()
    }

    /// The agent of `partition`, if one is running.
    pub(crate) fn running(&self, partition: &Partition) -> Option<Arc<LocalRegistry>> {
        self.running.lock().get(partition).cloned()
    }

    pub(crate) fn of(&self, partition: &Partition) -> Result<Arc<LocalRegistry>> {
        if let Some(own) = &self.only {
            ensure!(
                own == partition,
                Invalid.at("Partition"),
                "this agent belongs to the partition {own}"
            );
        }
        self.within(partition, MAX_PARTITIONS)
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

    fn within(&self, partition: &Partition, limit: usize) -> Result<Arc<LocalRegistry>> {
        let mut running = self.running.lock();
        if let Some(agent) = running.get(partition) {
            return Ok(agent.clone());
        }
        ensure!(
            running.len() < limit,
            TooLarge,
            "this node is used in {MAX_PARTITIONS} partitions already"
        );
        let agent = Arc::new(LocalRegistry {
            catalog: self.catalog.clone(),
            node: self.node.clone(),
            partition: partition.clone(),
            is_apart: self.only.is_some(),
            dialer: self.dialer.clone(),
            clock: self.clock.clone(),
            states: Default::default(),
            stagger: Default::default(),
            has_checked_all: Publisher::new(false),
            choosing_port: running
                .values()
                .next()
                .map(|other| other.choosing_port.clone())
                .unwrap_or_default(),
            news: tokio::sync::RwLock::new(()),
        });
        self.lifecycle.spawn(checker::run(agent.clone()));
        running.insert(partition.clone(), agent.clone());
        Ok(agent)
    }
}
