//! The [`Catalog`] trait, which lists the instances of each service, and [`Registry`], through
//! which instances are added and removed.

use crate::{
    model::{Check, Instance, InstanceKey, Partition, Scope, ServiceKey, instance::Instances},
    policy::exports::view::ServiceSet,
    runtime::{BoxFuture, error::Result, ready, watch::Watch},
};

/// A source of service instances: the mesh's service discovery.
///
/// Each read method returns a [`Watch`] that holds the current value. The mesh keeps the watch and
/// does not poll, so publish every later change through the watch's
/// [`Publisher`](crate::parts::Publisher). If the backend becomes unreachable, keep the last value
/// and call [`mark_stale`](crate::parts::Publisher::mark_stale): proxies go on using the last known
/// instances.
///
/// An unknown service is not an error. Its watch is empty until the service has instances.
///
/// A [`Cluster`](crate::Cluster) looks up only local services in a custom catalog, and stores the
/// services that it imports from peers separately. The exception is a cluster that also has a
/// custom [`Peerings`](crate::parts::Peerings). Such a cluster looks up imported services in the
/// custom catalog too.
///
/// A `Server` serves a custom catalog to other processes. The instances that register through the
/// server are kept in the cluster's store, and never reach the custom [`Registry`].
///
/// # Errors
///
/// A read method fails only if it cannot supply a first value: with `Unavailable` if the backend is
/// unreachable, or `Denied` if the backend refuses this process.
pub trait Catalog: Send + Sync + 'static {
    /// Watches the sorted list of services in `scope`, excluding sidecar proxies and gateways.
    fn services(&self, scope: Scope) -> BoxFuture<'_, Result<Watch<Vec<ServiceKey>>>>;

    /// Watches the same services as [`services`](Self::services), as the keys of a map. The mesh
    /// expands wildcard exports through this method, because it can tell cheaply how two maps differ.
    ///
    /// The default implementation compares each new list with the previous one. Override it if the
    /// backend has thousands of services, and knows which of them have changed.
    fn service_set(&self, scope: Scope) -> BoxFuture<'_, Result<Watch<ServiceSet>>> {
        Box::pin(async move {
            let services = self.services(scope).await?;
            Ok(services.to_map(|service| (service.clone(), ())))
        })
    }

    /// Watches the instances that are registered under the name of `service`.
    ///
    /// Include unhealthy instances, with their checks, and keep the order stable. The mesh filters
    /// by health itself.
    fn instances(&self, service: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>>;

    /// Watches the instances that accept mTLS connections for `service`: its sidecar proxies, and
    /// its Connect-native instances, which terminate mTLS themselves.
    ///
    /// The default implementation returns only the Connect-native instances among
    /// [`instances`](Self::instances). Override it if the catalog contains sidecar proxies.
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

    /// Watches the mesh gateways of `partition`.
    ///
    /// The default implementation returns an empty list. A cluster that runs its own gateway adds
    /// that gateway to the list itself.
    fn gateways(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Instances>>> {
        _ = partition;
        ready(Ok(Watch::fixed(Vec::new())))
    }

    /// Returns the catalog's write interface, or `None` (the default) if the catalog is read-only.
    ///
    /// With a read-only catalog, writes through [`CatalogHandle`](crate::CatalogHandle) fail as
    /// `Unsupported`. Workloads can still listen, but they do not register themselves, so whoever
    /// owns the catalog must add the workloads to it.
    fn registry(&self) -> Option<&dyn Registry> {
        None
    }
}

/// The write interface of a [`Catalog`], returned by [`Catalog::registry`].
pub trait Registry: Send + Sync {
    /// Adds or replaces `instance` together with its checks, and adds or updates its node.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` or `TooLarge` if the instance breaks a rule of the catalog, `Denied` if
    /// the backend refuses this process, and `Unavailable` or `TimedOut` if the backend does not
    /// respond.
    fn register(&self, instance: Instance) -> BoxFuture<'_, Result<()>>;

    /// Registers an instance that represents a listener in this process.
    ///
    /// The mesh calls [`deregister`](Self::deregister) when the listener closes, but cannot do so
    /// if the process crashes. If the backend supports it, make the registration expire when the
    /// process dies. The default implementation calls [`register`](Self::register), so the instance
    /// outlives a crash.
    ///
    /// # Errors
    ///
    /// Fails as [`register`](Self::register) does.
    fn register_listener(&self, instance: Instance) -> BoxFuture<'_, Result<()>> {
        self.register(instance)
    }

    /// Removes an instance and its checks. Succeeds if the instance does not exist.
    ///
    /// # Errors
    ///
    /// Fails with `Denied` if the backend refuses this process, and `Unavailable` or `TimedOut` if
    /// the backend does not respond.
    fn deregister(&self, instance: InstanceKey) -> BoxFuture<'_, Result<()>>;

    /// Adds or replaces one check of a registered instance. A check that names no service belongs
    /// to the instance's node instead.
    ///
    /// # Errors
    ///
    /// Fails with `NotFound` if the instance is not registered, and otherwise as
    /// [`register`](Self::register) does.
    fn set_check(&self, instance: InstanceKey, check: Check) -> BoxFuture<'_, Result<()>>;
}
