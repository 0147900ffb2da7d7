//! [`Mesh`] combines one implementation of each trait in [`parts`](crate::parts), and offers a
//! convenient handle for each. The code that supplies those implementations is called the
//! *backend*: either an in-process `Cluster` or a `Remote`.
//!
//! - [`catalog`], [`config`], [`intentions`], [`exports`] and [`peerings`] are the public handles.
//!   [`lint`] and [`plan`] check and preview config changes.
//! - [`configured`] has the default `Intentions` and `Exports`, which read config entries.
//! - [`accessors`] is how the data plane and the server reach the parts.
//! - [`dialer`], [`registration`], [`renewal`] and [`refusals`] provide what workloads need with
//!   either backend. In that order, they open connections, keep a listener in the catalog, keep a
//!   certificate valid, and track whether the control plane still accepts the ACL token.

mod accessors;
pub(crate) mod catalog;
pub(crate) mod config;
pub(crate) mod configured;
pub(crate) mod dialer;
pub(crate) mod exports;
pub(crate) mod intentions;
mod lint;
pub(crate) mod peerings;
mod plan;
pub(crate) mod refusals;
pub(crate) mod registration;
pub(crate) mod renewal;

use std::{any::Any, fmt, ops::Deref, sync::Arc};

use self::{
    catalog::CatalogHandle, config::ConfigHandle, dialer::Dialer, exports::ExportsHandle,
    intentions::IntentionsHandle, peerings::PeeringsHandle, refusals::Refusals,
    registration::Registrations,
};
use crate::{
    model::{ConfigKind, Datacenter, Partition, ServiceKey, target::Target},
    parts::{
        catalog::Catalog, collector::TrafficCollector, config::Config, exports::Exports,
        identity::Identity, intentions::Intentions, peering_streams::PeeringStreamRoutes,
        peerings::Peerings,
    },
    runtime::{
        error::{Result, ResultExt, ensure},
        lifecycle::Lifecycle,
        limits::Limits,
    },
};

/// The interface to a mesh: its catalog, config entries, intentions, exports, peerings and
/// identity.
///
/// A [`Cluster`](crate::Cluster) dereferences to a `Mesh`. Clones are cheap, and the mesh keeps
/// running for as long as any clone exists.
#[derive(Clone)]
pub struct Mesh {
    datacenter: Datacenter,
    partition: Partition,
    parts: Arc<Parts>,
    environment: Arc<Environment>,
    registrations: Arc<Registrations>,
    /// Keeps the backend's tasks running for as long as any clone of this mesh exists.
    _keep_alive: Arc<dyn Any + Send + Sync>,
}

/// The implementations of the traits, which a backend passes to [`Mesh::new`].
pub(crate) struct Parts {
    pub(crate) catalog: Arc<dyn Catalog>,
    pub(crate) config: Arc<dyn Config>,
    pub(crate) identity: Arc<dyn Identity>,
    pub(crate) intentions: Arc<dyn Intentions>,
    pub(crate) exports: Arc<dyn Exports>,
    pub(crate) peerings: Arc<dyn Peerings>,
    /// The routes for relaying peering streams through a gateway, or `None` if the backend cannot
    /// supply them.
    pub(crate) streams: Option<Arc<dyn PeeringStreamRoutes>>,
    /// The receiver of traffic reports. It is `None` with a Consul agent, which accepts no such
    /// reports.
    pub(crate) collector: Option<Arc<dyn TrafficCollector>>,
    /// The kinds of config entry that have no effect, because the host application has replaced the
    /// part that would read them.
    pub(crate) ignored_kinds: Vec<ConfigKind>,
}

/// The runtime services and limits that a mesh's tasks and connections use, whichever backend
/// supplies its parts.
pub(crate) struct Environment {
    pub(crate) dialer: Dialer,
    pub(crate) limits: Limits,
    pub(crate) lifecycle: Lifecycle,
    pub(crate) refusals: Refusals,
}

impl Mesh {
    /// Assembles a mesh. The result does not keep its backend running until
    /// [`with_keep_alive`](Self::with_keep_alive) is called.
    pub(crate) fn new(
        datacenter: Datacenter,
        partition: Partition,
        parts: Parts,
        environment: Environment,
    ) -> Self {
        Self {
            datacenter,
            partition,
            parts: Arc::new(parts),
            environment: Arc::new(environment),
            registrations: Arc::default(),
            _keep_alive: Arc::new(()),
        }
    }

    /// Returns the same mesh, changed to keep `owner` alive until the mesh's last clone is dropped.
    pub(crate) fn with_keep_alive(self, owner: impl Any + Send + Sync) -> Self {
        Self {
            _keep_alive: Arc::new(owner),
            ..self
        }
    }

    /// Returns the name of the cluster, which Consul calls its datacenter.
    pub fn datacenter(&self) -> &Datacenter {
        &self.datacenter
    }

    /// Returns the mesh of the admin partition `name` in the same cluster. Each partition has its
    /// own catalog, config entries, intentions, exports, peerings and gateways. A partition does
    /// not need to be created first.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> meshpact::Result<()> {
    /// use meshpact::{Cluster, Consumer, Source};
    ///
    /// let retail = Cluster::builder("east").start().await?.partition("retail")?;
    /// retail.exports().add("stock", Consumer::partition("default")).await?;
    /// retail.intentions().allow(Source::from("web").partition("default"), "stock").await?;
    /// # Ok(()) }
    /// ```
    pub fn partition(&self, name: &str) -> Result<Self> {
        Ok(self.in_partition(&name.parse().at("Partition")?))
    }

    /// Returns the handle that registers instances and looks them up.
    pub fn catalog(&self) -> CatalogHandle {
        CatalogHandle(self.clone())
    }

    /// Returns the handle that reads and writes config entries.
    pub fn config(&self) -> ConfigHandle {
        ConfigHandle(self.clone())
    }

    /// Returns the handle that controls which services may call which.
    pub fn intentions(&self) -> IntentionsHandle {
        IntentionsHandle(self.clone())
    }

    /// Returns the handle that controls which services are exported to peers and other partitions.
    pub fn exports(&self) -> ExportsHandle {
        ExportsHandle(self.clone())
    }

    /// Returns the handle that creates, deletes and inspects peerings.
    pub fn peerings(&self) -> PeeringsHandle {
        PeeringsHandle(self.clone())
    }

    /// Returns the certificate authority, which provides the roots and signs certificates.
    pub fn identity(&self) -> &dyn Identity {
        self.parts.identity.deref()
    }

    /// Returns a clone of this mesh that is bound to `partition`.
    pub(crate) fn in_partition(&self, partition: &Partition) -> Self {
        Self {
            partition: partition.clone(),
            ..self.clone()
        }
    }

    /// Returns the mesh for an object whose partition field is `partition`. The default partition
    /// counts as "not specified", and so selects this mesh.
    pub(crate) fn for_partition_or_own(&self, partition: &Partition) -> Self {
        if partition.is_default() {
            self.clone()
        } else {
            self.in_partition(partition)
        }
    }

    /// Fails if `service` names a partition other than this mesh's.
    pub(crate) fn check_same_partition(&self, service: &Target) -> Result<()> {
        let partition = &self.partition;
        let requested = service.partition.as_deref();
        let is_same =
            requested.is_none_or(|requested| requested.eq_ignore_ascii_case(partition.as_str()));
        ensure!(
            is_same,
            Invalid.at("Partition"),
            "this mesh is the partition {partition}; use `Mesh::partition` for another"
        );
        Ok(())
    }

    /// Returns the key of `service`. Fails if the service belongs to another partition or to a
    /// peer.
    pub(crate) fn local_key(&self, service: &Target) -> Result<ServiceKey> {
        self.check_same_partition(service)?;
        let key = service.key(&self.partition)?;
        ensure!(
            key.peer.is_none(),
            Invalid.at("Peer"),
            "{key} belongs to a peer, and a local service is needed here"
        );
        Ok(key)
    }
}

impl fmt::Debug for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mesh")
            .field("datacenter", &self.datacenter)
            .field("partition", &self.partition)
            .finish_non_exhaustive()
    }
}
