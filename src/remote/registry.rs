//! Registers instances and their checks with the agent, and sends heartbeats for the listeners of
//! this process.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::Mutex as AsyncMutex;

use super::{RemoteBackend, request::ApiRequest};
use crate::{
    model::{
        Check, Health, Instance, InstanceKey, Namespace, Partition, Period, ServiceDefinition,
        check::CheckDefinition, health::upsert,
    },
    parts::catalog::Registry,
    runtime::{
        BoxFuture,
        backoff::Backoff,
        error::{ErrorKind, Result, ensure},
    },
};

/// A TTL that never runs out in practice. The agent API has no kind of check whose status the
/// client simply sets, so a TTL check with this TTL is used instead.
const UNLIMITED_TTL: Duration = Duration::from_secs(10 * 365 * 86_400);
/// The TTL of a listener's liveness check. If this process dies, its listeners become critical
/// after this time. The agent then removes the listeners after [`DEREGISTER_CRITICAL_AFTER`].
const LISTENER_TTL: Duration = Duration::from_secs(30);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
/// The delay between heartbeats, as a [`Backoff`] so that it has jitter. The delay does not grow
/// after a failure, because several attempts must fit into one [`LISTENER_TTL`].
const HEARTBEAT_BACKOFF: Backoff = Backoff::new(HEARTBEAT_INTERVAL, HEARTBEAT_INTERVAL);
const DEREGISTER_CRITICAL_AFTER: Duration = Duration::from_secs(600);

/// The listeners for which this process sends heartbeats, by tenancy and service ID.
#[derive(Default)]
pub(super) struct Heartbeats(Mutex<HashMap<(Tenancy, String), SharedInstance>>);

/// The partition and namespace that a service ID or check ID belongs to.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Tenancy {
    pub(super) partition: Partition,
    pub(super) namespace: Namespace,
}

/// An instance that is shared with its heartbeat task. It becomes `None` when the instance is
/// deregistered. The task holds the lock during each heartbeat, so a heartbeat that is in flight
/// cannot register the instance again after its deregistration.
type SharedInstance = Arc<AsyncMutex<Option<Instance>>>;

impl Registry for RemoteBackend {
    fn register(&self, instance: Instance) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move { self.register_instance(&instance, None).await })
    }

    fn register_listener(&self, instance: Instance) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let mut liveness_check = CheckDefinition::ttl(
                &format!("service:{}:alive", instance.service.id),
                LISTENER_TTL,
                Health::Passing,
            );
            liveness_check.deregister_critical_service_after = Period(DEREGISTER_CRITICAL_AFTER);
            let id = (tenancy_of(&instance), instance.service.id.clone());
            self.stop_heartbeat(&id).await;
            self.register_instance(&instance, Some(&liveness_check))
                .await?;
            let shared_instance = Arc::new(AsyncMutex::new(Some(instance)));
            self.0
                .heartbeats
                .0
                .lock()
                .insert(id, shared_instance.clone());
            self.0.lifecycle.spawn(
                self.clone()
                    .send_heartbeats(shared_instance, liveness_check),
            );
            Ok(())
        })
    }

    fn deregister(&self, instance: InstanceKey) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let tenancy = Tenancy {
                partition: instance.scope.partition,
                namespace: instance.namespace,
            };
            self.deregister_id(&tenancy, &instance.id).await
        })
    }

    fn set_check(&self, instance: InstanceKey, check: Check) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let tenancy = Tenancy {
                partition: instance.scope.partition,
                namespace: instance.namespace,
            };
            // The update fails if the check does not exist yet. Consul reports that in the same way
            // as other failures, so after any failure, register the check and update it again.
            if self.update_check(&tenancy, &check).await.is_err() {
                let definition = CheckDefinition::ttl(&check.id, UNLIMITED_TTL, check.status);
                let body = json!({
                    "ID": check.id,
                    "Name": check.name,
                    "ServiceID": check.service_id,
                    "TTL": definition.ttl,
                    "Status": check.status,
                });
                self.write(
                    ApiRequest::put("/v1/agent/check/register")
                        .namespace(&tenancy.namespace)
                        .partition(&tenancy.partition)
                        .json(&body)?,
                )
                .await?;
                self.update_check(&tenancy, &check).await?;
            }
            // Update the heartbeat task's copy too, so that it does not restore the old status if
            // it has to register the instance again.
            let shared_instance = self
                .0
                .heartbeats
                .0
                .lock()
                .get(&(tenancy, instance.id))
                .cloned();
            if let Some(shared_instance) = shared_instance
                && let Some(instance) = &mut *shared_instance.lock().await
            {
                upsert(&mut instance.checks, &check);
            }
            Ok(())
        })
    }
}

impl RemoteBackend {
    pub(super) async fn register_definition(&self, service: &ServiceDefinition) -> Result<()> {
        self.write(
            ApiRequest::put("/v1/agent/service/register")
                .param("replace-existing-checks", true)
                .partition(service.partition())
                .json(service)?,
        )
        .await
        .map(drop)
    }

    /// Stops the heartbeats of the service `id`, and deregisters it. Succeeds if the agent has no
    /// such service.
    pub(super) async fn deregister_id(&self, tenancy: &Tenancy, id: &str) -> Result<()> {
        self.stop_heartbeat(&(tenancy.clone(), id.into())).await;
        match self
            .write(
                ApiRequest::put("/v1/agent/service/deregister")
                    .segment(id)
                    .namespace(&tenancy.namespace)
                    .partition(&tenancy.partition),
            )
            .await
        {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    /// Registers `instance` on the agent's own node, with the instance's address. `liveness_check`
    /// is the additional TTL check of a listener.
    async fn register_instance(
        &self,
        instance: &Instance,
        liveness_check: Option<&CheckDefinition>,
    ) -> Result<()> {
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
        let checks = instance
            .checks
            .iter()
            .map(|check| CheckDefinition::ttl(&check.id, UNLIMITED_TTL, check.status));
        self.register_definition(&ServiceDefinition::from_instance(
            instance,
            checks.chain(liveness_check.cloned()).collect(),
        )?)
        .await?;
        // When a service is registered again, the agent keeps the old status of each check. So set
        // each status explicitly.
        let liveness_check = liveness_check
            .map(|liveness_check| liveness_check.to_check("", &instance.service.id))
            .transpose()?;
        for check in instance.checks.iter().chain(&liveness_check) {
            self.update_check(&tenancy_of(instance), check).await?;
        }
        Ok(())
    }

    async fn update_check(&self, tenancy: &Tenancy, check: &Check) -> Result<()> {
        let request = ApiRequest::put("/v1/agent/check/update")
            .segment(&check.id)
            .namespace(&tenancy.namespace)
            .partition(&tenancy.partition)
            .timeout(HEARTBEAT_INTERVAL);
        self.0
            .client
            .send(&request.json(&json!({"Status": check.status, "Output": check.output}))?)
            .await?
            .error_for_status()
            .map(drop)
    }

    /// Sends heartbeats, each of which sets `liveness_check` to passing, until the instance is
    /// deregistered. If a heartbeat fails, registers the instance again, in case the agent has
    /// restarted and lost the registration.
    async fn send_heartbeats(
        self,
        shared_instance: SharedInstance,
        liveness_check: CheckDefinition,
    ) {
        let passing = Check {
            id: liveness_check.id.clone(),
            status: Health::Passing,
            ..Check::default()
        };
        let mut backoff = HEARTBEAT_BACKOFF;
        loop {
            backoff.wait().await;
            let guard = shared_instance.lock().await;
            let Some(instance) = &*guard else { return };
            if self
                .update_check(&tenancy_of(instance), &passing)
                .await
                .is_err()
                && let Err(error) = self
                    .register_instance(instance, Some(&liveness_check))
                    .await
            {
                tracing::warn!(
                    %error,
                    "cannot renew the registration of {}",
                    instance.service.name
                );
            }
        }
    }

    /// Makes the heartbeat task of the listener `id` exit. Waits for a heartbeat that is in flight.
    async fn stop_heartbeat(&self, id: &(Tenancy, String)) {
        let shared_instance = self.0.heartbeats.0.lock().remove(id);
        if let Some(shared_instance) = shared_instance {
            *shared_instance.lock().await = None;
        }
    }
}

fn tenancy_of(instance: &Instance) -> Tenancy {
    Tenancy {
        partition: instance.service.partition.clone(),
        namespace: instance.service.namespace.clone(),
    }
}
