//! This server's own place among the members and in the catalog.

use std::sync::Arc;

use super::{Members, liveness};
use crate::{
    cluster::store::writer::Writer,
    model::{Check, Health, Instance, Node, Service, health::upsert},
    runtime::{backoff::Backoff, error::Result},
    server::node::{
        protocol::{HEARTBEAT, LIVENESS_CHECK},
        registry::OWN_SERVICE,
    },
};

impl Members {
    /// Renews the lease, and puts back whatever a lapse or a restore has taken away. A server that stops lets
    /// its lease run out, so that a restart does not turn its services critical.
    pub(crate) async fn attend(&self, node: &Arc<Node>) -> Result<()> {
        let (own, are_several) = (&self.own, self.servers.are_several());
        let here = self.catalog.node(&own.partition, &own.name);
        let is_listed = here
            .instance(&Default::default(), OWN_SERVICE)
            .is_some_and(|it| it.node == *node)
            && here
                .check(LIVENESS_CHECK)
                .map_or(!are_several, |(it, _)| it.status == Health::Passing);
        let is_member = self.roll.member(&own.partition, &own.name).as_ref() == Some(own);
        if is_listed && is_member && (!are_several || self.renew(own).await?) {
            return Ok(());
        }
        let mut entry = Instance::on_node(
            Node::clone(node),
            Service {
                port: own.port,
                ..Service::new(OWN_SERVICE.parse()?)
            },
        );
        entry
            .checks
            .extend(are_several.then(|| liveness(Health::Passing)));
        self.admit(own, |writer| self.catalog.put_instance(writer, &entry))
            .await?;
        for partition in self.partitions_of(own) {
            let revive = |checks: &mut Vec<Check>| {
                if checks.iter().any(|check| check.id == LIVENESS_CHECK) {
                    upsert(checks, &liveness(Health::Passing));
                }
            };
            let plan = |writer: &mut Writer<'_>| {
                self.catalog
                    .edit_checks(writer, (&partition, &own.name), None, revive)
            };
            self.catalog.replica.write(plan).await?;
        }
        Ok(())
    }

    pub(super) async fn keep_attending(self: Arc<Self>, node: Arc<Node>, mut is_settled: bool) {
        let mut restores = self.catalog.replica.restored_at();
        let mut backoff = Backoff::NEARBY;
        loop {
            // One of several servers has a lease to renew, so it keeps to the heartbeat interval
            // even after a failure.
            let are_several = self.servers.are_several();
            tokio::select! {
                _ = restores.changed() => {}
                () = tokio::time::sleep(HEARTBEAT), if are_several => {}
                () = backoff.wait(), if !are_several && !is_settled => {}
            }
            let attended = match self.withdraw_if_failures_are_unstored().await {
                Ok(()) => self.attend(&node).await,
                withdrawn => withdrawn,
            };
            is_settled = attended
                .inspect_err(|error| tracing::debug!(%error, "cannot renew this node"))
                .is_ok();
            if is_settled {
                backoff.reset();
            }
        }
    }

    /// Fails, and gives up the node's lease, while a check on this node is failing and the store cannot take that.
    /// The other servers learn of this node only from the store, and would go on showing the check as passing.
    async fn withdraw_if_failures_are_unstored(&self) -> Result<()> {
        let has_failures = |partition| {
            self.catalog
                .has_unstored_failures(partition, &self.own.name)
        };
        if !self.servers.are_several() || !self.partitions_of(&self.own).iter().any(has_failures) {
            return Ok(());
        }
        let replica = &self.catalog.replica;
        let outcome = replica.probe_writes().await;
        if let (Err(_), Some(lease)) = (&outcome, self.roll.lease(&self.own)) {
            replica.store.revoke_lease(lease).await?;
        }
        outcome
    }
}
