//! The catalog, for everyday use.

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

/// Registers instances and looks them up. From [`Mesh::catalog`].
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
#[derive(Clone, Debug)]
pub struct CatalogHandle(pub(crate) Mesh);

/// Which instances to look up. A name or a [`Target`] converts into one.
#[derive(Clone, Debug)]
#[must_use]
pub struct Query {
    service: Target,
    tags: Vec<String>,
    healthy_only: bool,
    mesh_endpoints: bool,
}

impl CatalogHandle {
    /// Adds or replaces an instance, and returns what to deregister it by.
    pub async fn register(&self, mut instance: Instance) -> Result<InstanceKey> {
        instance.service.partition = self
            .0
            .holding(&instance.service.partition)
            .partition
            .clone();
        let key = instance.key();
        self.registry()?.register(instance).await?;
        Ok(key)
    }

    /// Removes an instance, if it is there.
    pub async fn deregister(&self, instance: &InstanceKey) -> Result<()> {
        self.registry()?.deregister(instance.clone()).await
    }

    /// Sets the check that [`Instance::with_health`] adds.
    pub async fn set_health(&self, instance: &InstanceKey, health: Health) -> Result<()> {
        self.set_check(instance, Check::for_service(&instance.id, health))
            .await
    }

    /// Adds or replaces one check of an instance, or of its node if the check names no service.
    pub async fn set_check(&self, instance: &InstanceKey, check: Check) -> Result<()> {
        self.registry()?.set_check(instance.clone(), check).await
    }

    /// The instances that match, now and as they change. Names and tags compare without case.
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

    /// The local services that have instances.
    pub async fn services(&self) -> Result<Watch<Vec<ServiceKey>>> {
        self.0
            .parts
            .catalog
            .services(Scope::new(self.0.partition.clone(), None))
            .await
    }

    /// The services imported from `peer` that have instances.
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
    /// Every instance of `service`, healthy or not.
    pub fn new(service: impl Into<Target>) -> Self {
        Self {
            service: service.into(),
            tags: Vec::new(),
            healthy_only: false,
            mesh_endpoints: false,
        }
    }

    /// Only those with `tag`. Given several times, all are needed.
    pub fn tag(mut self, tag: &str) -> Self {
        self.tags.push(tag.into());
        self
    }

    /// Only those with no critical check.
    pub fn healthy(self) -> Self {
        Self {
            healthy_only: true,
            ..self
        }
    }

    /// The instances that accept mTLS for the service instead: its proxies and native instances, or
    /// for an import its cluster's gateways.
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
