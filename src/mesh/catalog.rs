//! The public handle for the catalog, and the queries that it takes.

use super::Mesh;
use crate::{
    model::{
        Check, Health, Instance, InstanceKey, Scope, ServiceKey, instance::Instances,
        target::Target,
    },
    parts::catalog::Registry,
    runtime::{
        error::{Result, ResultExt, error},
        watch::Watch,
    },
};

/// Registers instances and looks them up. Returned by [`Mesh::catalog`].
///
/// ```
/// # #[tokio::main] async fn main() -> meshpact::Result<()> {
/// use meshpact::{Cluster, Query, model::Instance};
///
/// let cluster = Cluster::builder("east").start().await?;
/// cluster.catalog().register(Instance::new("db", "10.0.0.7:5432")?.with_tag("primary")).await?;
/// let primaries = cluster.catalog().instances(Query::new("db").tag("primary").healthy()).await?;
/// assert_eq!(primaries.get().len(), 1);
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Each method also passes on the errors of the mesh's [`Catalog`](crate::parts::Catalog). A
/// `Remote` gives `Denied` if its ACL token lacks a permission, and `Unavailable` or `TimedOut` if
/// no server responds. A write to a `Cluster` gives `Unavailable` or `TimedOut` if its store does
/// not respond.
#[derive(Clone, Debug)]
pub struct CatalogHandle(pub(crate) Mesh);

/// Selects the instances to look up. A service name or a [`Target`] converts into a `Query`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Query {
    service: Target,
    tags: Vec<String>,
    healthy_only: bool,
    mesh_endpoints: bool,
}

impl CatalogHandle {
    /// Adds or replaces an instance, and returns the key with which to deregister it. If the
    /// instance's partition is `default`, it is registered in this mesh's partition.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` or `TooLarge` if the instance breaks a rule of the catalog, and with
    /// `Unsupported` if the catalog is read-only.
    pub async fn register(&self, mut instance: Instance) -> Result<InstanceKey> {
        instance.service.partition = self
            .0
            .for_partition_or_own(&instance.service.partition)
            .partition
            .clone();
        let key = instance.key();
        self.registry()?.register(instance).await?;
        Ok(key)
    }

    /// Removes an instance. Does nothing if the instance is not registered.
    ///
    /// # Errors
    ///
    /// Fails with `Unsupported` if the catalog is read-only.
    pub async fn deregister(&self, instance: &InstanceKey) -> Result<()> {
        self.registry()?.deregister(instance.clone()).await
    }

    /// Sets the status of the check that [`Instance::with_health`] adds.
    ///
    /// # Errors
    ///
    /// Fails as [`set_check`](Self::set_check) does.
    pub async fn set_health(&self, instance: &InstanceKey, health: Health) -> Result<()> {
        self.set_check(instance, Check::for_service(&instance.id, health))
            .await
    }

    /// Adds or replaces one check of an instance. If the check names no service, it applies to the
    /// instance's node.
    ///
    /// # Errors
    ///
    /// Fails with `NotFound` if the instance is not registered, `Invalid` if the check is
    /// malformed, and `Unsupported` if the catalog is read-only.
    pub async fn set_check(&self, instance: &InstanceKey, check: Check) -> Result<()> {
        self.registry()?.set_check(instance.clone(), check).await
    }

    /// Watches the instances that match `query`. Names and tags are compared case-insensitively.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if the query has an invalid name.
    pub async fn instances(&self, query: impl Into<Query>) -> Result<Watch<Instances>> {
        let query = query.into();
        let parts = &self.0.parts;
        let key = query.service.key(&self.0.partition)?;
        let instances = if query.mesh_endpoints {
            parts.catalog.mesh_instances(key)
        } else {
            parts.catalog.instances(key)
        }
        .await?;
        if query.tags.is_empty() && !query.healthy_only {
            return Ok(instances);
        }
        Ok(instances.map(move |instances| {
            instances
                .iter()
                .filter(|instance| query.matches(instance))
                .cloned()
                .collect()
        }))
    }

    /// Watches the list of local services that have instances.
    ///
    /// # Errors
    ///
    /// Fails only with [the catalog's own errors](Self#errors).
    pub async fn services(&self) -> Result<Watch<Vec<ServiceKey>>> {
        self.0
            .parts
            .catalog
            .services(Scope::new(self.0.partition.clone(), None))
            .await
    }

    /// Watches the list of services that are imported from `peer` and have instances.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if `peer` is not a valid peer name.
    pub async fn imported_services(&self, peer: &str) -> Result<Watch<Vec<ServiceKey>>> {
        let scope = Scope::new(self.0.partition.clone(), Some(peer.parse().at("Peer")?));
        self.0.parts.catalog.services(scope).await
    }

    fn registry(&self) -> Result<&dyn Registry> {
        self.0
            .parts
            .catalog
            .registry()
            .ok_or_else(|| error!(Unsupported, "this catalog is read-only"))
    }
}

impl Query {
    /// Selects every instance of `service`, healthy or not.
    pub fn new(service: impl Into<Target>) -> Self {
        Self {
            service: service.into(),
            tags: Vec::new(),
            healthy_only: false,
            mesh_endpoints: false,
        }
    }

    /// Selects only the instances that have `tag`. If this is called several times, an instance
    /// must have all the tags.
    pub fn tag(mut self, tag: &str) -> Self {
        self.tags.push(tag.into());
        self
    }

    /// Selects only the instances that have no critical check.
    pub fn healthy(self) -> Self {
        Self {
            healthy_only: true,
            ..self
        }
    }

    /// Selects the instances that accept mTLS for the service, instead of the service's own
    /// instances. For a local service, this selects its sidecar proxies and the instances that
    /// terminate mTLS themselves. For an imported service, it selects the peer's gateways.
    pub fn mesh(self) -> Self {
        Self {
            mesh_endpoints: true,
            ..self
        }
    }

    fn matches(&self, instance: &Instance) -> bool {
        let has_tag = |tag: &String| instance.service.has_tag(tag);
        self.tags.iter().all(has_tag)
            && !(self.healthy_only && instance.health() == Health::Critical)
    }
}

impl<T: Into<Target>> From<T> for Query {
    fn from(service: T) -> Self {
        Self::new(service)
    }
}
