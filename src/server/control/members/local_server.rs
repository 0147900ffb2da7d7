//! Keeps this server registered, both in the catalog and in the list of *members*, which are the
//! cluster's servers and agents.

use std::sync::Arc;

use super::{Members, liveness_check};
use crate::{
    cluster::store::writer::Writer,
    model::{Check, Health, Instance, Node, Service, health::upsert},
    runtime::{backoff::Backoff, error::Result},
    server::node::{
        protocol::{HEARTBEAT_INTERVAL, LIVENESS_CHECK},
        registry::SERVER_SERVICE,
    },
};

impl Members {
    /// Renews this server's lease, and rewrites any of its records that an expired lease or a
    /// snapshot restore has changed.
    ///
    /// A server that shuts down does not revoke its lease but lets it expire, so that a quick
    /// restart does not make its services critical.
    pub(crate) async fn register_local_server(&self, node: &Arc<Node>) -> Result<()> {
        let local = &self.local;
        let is_store_shared = self.election.is_store_shared();
        let live_node = self.catalog.node(&local.partition, &local.name);
        // Look for the server's instance in the default namespace.
        let is_in_catalog = live_node
            .instance(&Default::default(), SERVER_SERVICE)
            .is_some_and(|instance| instance.node == *node)
            && live_node
                .check(LIVENESS_CHECK)
                .is_some_and(|(check, _)| check.status == Health::Passing);
        let is_member = self.table.member(&local.partition, &local.name).as_ref() == Some(local);
        if is_in_catalog && is_member && (!is_store_shared || self.renew_lease(local).await?) {
            return Ok(());
        }
        let mut instance = Instance::on_node(
            Node::clone(node),
            Service {
                port: local.port,
                ..Service::new(SERVER_SERVICE.parse()?)
            },
        );
        instance.checks.push(liveness_check(Health::Passing));
        self.register(local, |writer| self.catalog.put_instance(writer, &instance))
            .await?;
        // This server can have a node in several partitions. Mark the liveness check as passing on
        // each node that has one. `None` selects the node's checks rather than an instance's.
        for partition in self.partitions_of(local) {
            let mark_passing = |checks: &mut Vec<Check>| {
                if checks.iter().any(|check| check.id == LIVENESS_CHECK) {
                    upsert(checks, &liveness_check(Health::Passing));
                }
            };
            let plan = |writer: &mut Writer<'_>| {
                self.catalog
                    .edit_checks(writer, (&partition, &local.name), None, mark_passing)
            };
            self.catalog.replica.write(plan).await?;
        }
        Ok(())
    }

    /// Repeats the registration after each snapshot restore and after a failure, and at every
    /// heartbeat if there can be several servers. Never returns.
    pub(super) async fn keep_local_server_registered(
        self: Arc<Self>,
        node: Arc<Node>,
        mut is_registered: bool,
    ) {
        let mut restores = self.catalog.replica.restored_at();
        let mut backoff = Backoff::NEARBY;
        loop {
            // A server on a shared store has a lease to renew, so it retries at the heartbeat
            // interval instead of backing off.
            let is_store_shared = self.election.is_store_shared();
            tokio::select! {
                _ = restores.changed() => {}
                () = tokio::time::sleep(HEARTBEAT_INTERVAL), if is_store_shared => {}
                () = backoff.wait(), if !is_store_shared && !is_registered => {}
            }
            let outcome = match self.revoke_lease_if_failures_are_unstored().await {
                Ok(()) => self.register_local_server(&node).await,
                Err(error) => Err(error),
            };
            is_registered = outcome
                .inspect_err(
                    |error| tracing::debug!(%error, "cannot renew this server's registration"),
                )
                .is_ok();
            if is_registered {
                backoff.reset();
            }
        }
    }

    /// Revokes this server's lease and returns an error, if a check on this node is failing and the
    /// store refuses to record that failure.
    ///
    /// The other servers learn about this node only from the store, so they would otherwise keep
    /// showing the check as passing. Without the lease, they show the whole node as critical.
    async fn revoke_lease_if_failures_are_unstored(&self) -> Result<()> {
        let has_failures = |partition| {
            self.catalog
                .has_unstored_failures(partition, &self.local.name)
        };
        if !self.election.is_store_shared()
            || !self.partitions_of(&self.local).iter().any(has_failures)
        {
            return Ok(());
        }
        let replica = &self.catalog.replica;
        let outcome = replica.probe_writes().await;
        if let (Err(_), Some(lease)) = (&outcome, self.table.lease(&self.local)) {
            replica.store.revoke_lease(lease).await?;
        }
        outcome
    }
}
