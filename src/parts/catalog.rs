//! The [`Catalog`] trait, which says which instances of each service exist.

use crate::{
    model::{Check, Instance, InstanceKey, Partition, Scope, ServiceKey, instance::Instances},
    runtime::{BoxFuture, error::Result, ready, watch::Watch},
};

/// Where instances come from.
///
/// A name that is unknown is not an error: its watch is empty until it has instances. A cluster asks
/// a host's catalog only for local services, and keeps what it imports itself.
pub trait Catalog: Send + Sync + 'static {
    /// The ordinary services in `scope` (no proxies or gateways), sorted.
    fn services(&self, scope: Scope) -> BoxFuture<'_, Result<Watch<Vec<ServiceKey>>>>;

    /// The instances that are registered under the name of `service`.
    fn instances(&self, service: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>>;

    /// The instances that accept mTLS for `service`: its proxies and its native instances. By
    /// default, the native ones among [`instances`](Self::instances).
    fn mesh_instances(&self, service: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        Box::pin(async move {
            let instances = self.instances(service).await?;
            Ok(instances.map(|instances| {
                instances
                    .iter()
                    .filter(|instance| instance.service.connect.native)
                    .cloned()
                    .collect()
            }))
        })
    }

    /// The mesh gateways of `partition`. By default none; a cluster adds the one that it runs.
    fn gateways(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Instances>>> {
        _ = partition;
        ready(Ok(Watch::fixed(Vec::new())))
    }

    /// The way to add instances, or `None`, the default, if the catalog is read-only.
    fn registry(&self) -> Option<&dyn Registry> {
        None
    }
}

/// The writing half of [`Catalog`].
pub trait Registry: Send + Sync {
    /// Adds or replaces an instance with its checks, and adds or updates its node.
    fn register(&self, instance: Instance) -> BoxFuture<'_, Result<()>>;

    /// [`register`](Self::register) for a listener of this process. A registry that can should let the
    /// instance lapse if the process dies; by default it stays.
    fn register_listener(&self, instance: Instance) -> BoxFuture<'_, Result<()>> {
        self.register(instance)
    }

    /// Removes an instance with its checks, if it is there.
    fn deregister(&self, instance: InstanceKey) -> BoxFuture<'_, Result<()>>;

    /// Adds or replaces one check of a registered instance, or of its node if the check names no
    /// service.
    fn set_check(&self, instance: InstanceKey, check: Check) -> BoxFuture<'_, Result<()>>;
}
