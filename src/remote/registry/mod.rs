//! Registers instances and their checks through the `/v1/agent` API. *The agent* here is whichever
//! server or agent the `Remote` is using, which changes when the `Remote` fails over.
//!
//! An ordinary instance is written once. An instance that stands for a *listener*, which is a port
//! on which this process accepts mesh traffic, is kept up to date instead:
//!
//! - [`heartbeats`] remembers what the catalog should say about each listener.
//! - [`reconciler`] is the task that makes the catalog say so, through the current agent.
//! - [`agent`] has the requests that both kinds of instance need.

mod agent;
mod heartbeats;
mod reconciler;

use self::agent::Agent;
pub(super) use self::heartbeats::Heartbeats;
use super::{RemoteBackend, request::ApiRequest};
use crate::{
    model::{Check, Instance, InstanceKey, Namespace, Partition, ServiceDefinition},
    parts::catalog::Registry,
    runtime::{
        BoxFuture,
        error::{Result, ensure},
    },
};

/// The partition and namespace that a service ID or check ID belongs to.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Tenancy {
    pub(super) partition: Partition,
    pub(super) namespace: Namespace,
}

impl Registry for RemoteBackend {
    fn register(&self, instance: Instance) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            check_registrable(&instance)?;
            let tenancy = Tenancy::of(&instance.key());
            Agent::any(self, &tenancy).register(&instance, None).await
        })
    }

    fn register_listener(&self, instance: Instance) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            check_registrable(&instance)?;
            self.0.heartbeats.register(self, instance).await
        })
    }

    fn deregister(&self, instance: InstanceKey) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            self.deregister_id(&Tenancy::of(&instance), &instance.id)
                .await
        })
    }

    fn set_check(&self, instance: InstanceKey, check: Check) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let tenancy = Tenancy::of(&instance);
            if check.service_id == instance.id
                && let Some(outcome) = self.0.heartbeats.set_check(&tenancy, &check).await
            {
                return outcome;
            }
            // The update fails if the check does not exist yet. Consul reports that in the same way
            // as other failures, so after any failure, register the check and update it again.
            let agent = Agent::any(self, &tenancy);
            if agent.update_check(&check).await.is_err() {
                agent.register_check(&check).await?;
                agent.update_check(&check).await?;
            }
            Ok(())
        })
    }
}

impl RemoteBackend {
    pub(super) async fn register_definition(&self, service: &ServiceDefinition) -> Result<()> {
        self.write(agent::registration_request(service)?)
            .await
            .map(drop)
    }

    /// Deregisters the service `id`. If it is a listener of this process, stops its heartbeats and
    /// removes it from every node on which a failover has left it registered. Succeeds if the agent
    /// has no such service.
    pub(super) async fn deregister_id(&self, tenancy: &Tenancy, id: &str) -> Result<()> {
        match self.0.heartbeats.deregister(tenancy, id).await {
            Some(outcome) => outcome,
            None => Agent::any(self, tenancy).deregister(id).await,
        }
    }
}

impl Tenancy {
    fn of(instance: &InstanceKey) -> Self {
        Self {
            partition: instance.scope.partition.clone(),
            namespace: instance.namespace.clone(),
        }
    }

    /// Adds the partition and the namespace to `request`.
    fn scope(&self, request: ApiRequest) -> ApiRequest {
        request
            .namespace(&self.namespace)
            .partition(&self.partition)
    }
}

/// Refuses an instance that the agent API cannot express.
fn check_registrable(instance: &Instance) -> Result<()> {
    ensure!(
        instance.service.peer.is_none(),
        Invalid.at("Service.PeerName"),
        "only a peering can add a peer's services"
    );
    let are_service_checks = instance
        .checks
        .iter()
        .all(|check| check.service_id == instance.service.id);
    ensure!(
        are_service_checks,
        Unsupported.at("Checks"),
        "every check must name the instance's service ID; node checks cannot be added"
    );
    Ok(())
}
