//! Lists the instances that are registered in the cluster's store beside those of a host's catalog.
//! *Host* here means the host program, which supplies its own `Catalog`, and not a machine.
//!
//! A cluster whose catalog has been replaced still keeps some registrations itself: its own
//! gateway, its servers, and whatever registers through a server's HTTP API. A server runs the
//! checks of those registrations and expires them, which a host's [`Registry`] has no way to do.
//!
//! A stored registration can have the same key as a host's instance. Nothing prevents that, because
//! the ACL check of a registration looks for an existing instance only in the store, and because
//! the host's instance can appear later. Reads and check updates then use the host's instance, and
//! a deregistration removes both.

use std::{collections::BTreeSet, sync::Arc};

use super::stored::StoredCatalog;
use crate::{
    model::{Check, Instance, InstanceKey, Partition, Scope, ServiceKey, instance::Instances},
    parts::catalog::{Catalog, Registry},
    runtime::{
        BoxFuture,
        error::{ErrorKind, Result, error},
        watch::Watch,
    },
};

/// The service name under which other processes look up the mesh gateways.
const GATEWAY_SERVICE: &str = "mesh-gateway";

/// The union of a host's catalog and the built-in one. It is writable if the host's catalog is.
pub(crate) struct MergedCatalog {
    pub(crate) host: Arc<dyn Catalog>,
    pub(crate) stored: Arc<StoredCatalog>,
}

impl Catalog for MergedCatalog {
    fn services(&self, scope: Scope) -> BoxFuture<'_, Result<Watch<Vec<ServiceKey>>>> {
        Box::pin(async move {
            let host = self.host.services(scope.clone()).await?;
            let stored = self.stored.services(scope).await?;
            Ok(host.combine(&stored, |host, stored| {
                let names: BTreeSet<_> = host.iter().chain(stored).collect();
                names.into_iter().cloned().collect()
            }))
        })
    }

    fn instances(&self, service: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        Box::pin(async move {
            let mut host = self.host.instances(service.clone()).await?;
            // A host's catalog may list its gateways only in `gateways`, and not under a service
            // name. Add them here, because the HTTP API can ask for them only by that name.
            if service.peer.is_none()
                && service.namespace.is_default()
                && service.name == GATEWAY_SERVICE
            {
                let gateways = self.host.gateways(service.partition.clone()).await?;
                host = merge(&host, &gateways);
            }
            Ok(merge(&host, &self.stored.instances(service).await?))
        })
    }

    fn mesh_instances(&self, service: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        Box::pin(async move {
            let host = self.host.mesh_instances(service.clone()).await?;
            Ok(merge(&host, &self.stored.mesh_instances(service).await?))
        })
    }

    fn gateways(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Instances>>> {
        Box::pin(async move {
            let host = self.host.gateways(partition.clone()).await?;
            Ok(merge(&host, &self.stored.gateways(partition).await?))
        })
    }

    fn registry(&self) -> Option<&dyn Registry> {
        self.host.registry().map(|_| self as _)
    }
}

impl Registry for MergedCatalog {
    fn register(&self, instance: Instance) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move { self.host_registry()?.register(instance).await })
    }

    fn register_listener(&self, instance: Instance) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move { self.host_registry()?.register_listener(instance).await })
    }

    /// Removes the instance from both catalogs, because a key does not say which one is meant.
    fn deregister(&self, instance: InstanceKey) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let outcome = self.host_registry()?.deregister(instance.clone()).await;
            if self.stored.contains(&instance) {
                self.stored.deregister(instance).await?;
            }
            outcome
        })
    }

    fn set_check(&self, instance: InstanceKey, check: Check) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let host = self.host_registry()?;
            match host.set_check(instance.clone(), check.clone()).await {
                Err(error)
                    if error.kind() == ErrorKind::NotFound && self.stored.contains(&instance) =>
                {
                    self.stored.set_check(instance, check).await
                }
                outcome => outcome,
            }
        })
    }
}

impl MergedCatalog {
    fn host_registry(&self) -> Result<&dyn Registry> {
        self.host
            .registry()
            .ok_or_else(|| error!(Unsupported, "the host's catalog is read-only"))
    }
}

/// Watches the instances of `base`, followed by those of `added` whose keys are not in `base`.
fn merge(base: &Watch<Instances>, added: &Watch<Instances>) -> Watch<Instances> {
    base.combine(added, |base, added| {
        if added.is_empty() {
            return base.clone();
        }
        let base_keys: BTreeSet<_> = base.iter().map(|instance| instance.key()).collect();
        let added = added
            .iter()
            .filter(|instance| !base_keys.contains(&instance.key()));
        base.iter().chain(added).cloned().collect()
    })
}
