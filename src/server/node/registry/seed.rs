//! Registers the services from the files that a server or agent is started with.

use super::partitions::LocalRegistries;
use crate::{
    cluster::store::replica::Replica,
    model::{Partition, ServiceDefinition},
    runtime::error::Result,
    server::node::auth::authorizer::Authorizer,
};

/// Registers each of `services` that is not registered yet. If the store is read-only, logs an
/// error and continues.
pub(crate) async fn register_missing(
    registries: &LocalRegistries,
    replica: &Replica,
    default_partition: &Partition,
    services: &[ServiceDefinition],
) -> Result<()> {
    for service in services {
        let registry = registries.get_or_start(
            service
                .clone()
                .with_default_partition(default_partition)
                .partition(),
        )?;
        if registry.has_service(service.namespace(), service.id()) {
            tracing::info!(
                "the service {} is registered already, and is left as it is",
                service.id()
            );
        } else if let Err(error) = registry
            // A file has no ACL token (`None`), and its checks replace any existing ones (`true`).
            .register(&Authorizer::ALLOW_ALL, None, service, true)
            .await
        {
            replica.ignore_if_read_only(Err(error))?;
            tracing::error!(
                "the store is refusing writes, so the service {} is not registered",
                service.id()
            );
        }
    }
    Ok(())
}
