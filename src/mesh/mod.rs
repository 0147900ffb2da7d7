//! [`Mesh`] combines one implementation of each trait in [`parts`](crate::parts), and offers a
//! convenient handle for each. The code that supplies those implementations is called the
//! *backend*: an in-process `Cluster`, a `Remote`, or the host program.
//!
//! - [`builder`] assembles a mesh, and keeps each part in a [`slot`] until then.
//! - [`catalog`], [`config`], [`intentions`], [`exports`] and [`peerings`] are the public handles.
//!   [`lint`] and [`plan`] check and preview config changes.
//! - [`configured`] has the default `Intentions` and `Exports`, which read config entries.
//!   [`empty`] is the default `Config` and `Peerings`. [`effective_exports`] combines the exports
//!   with the routing entries and the catalog.
//! - [`accessors`] is how the data plane and the server reach the parts.
//! - [`dialer`], [`registration`], [`renewal`] and [`refusals`] provide what workloads need with
//!   any backend. In that order, they open connections, keep a listener in the catalog, keep a
//!   certificate valid, and track whether the control plane still accepts the ACL token.
//!   [`monitored`] reports to `refusals` which watches the control plane refuses. [`issuer`] gets
//!   each certificate for `renewal`, perhaps for a [`host_key`]. The dialer may reach peers through
//!   an [`http_proxy`].

mod accessors;
pub(crate) mod builder;
pub(crate) mod catalog;
pub(crate) mod config;
pub(crate) mod configured;
pub(crate) mod dialer;
pub(crate) mod effective_exports;
mod empty;
pub(crate) mod exports;
mod host_key;
pub(crate) mod http_proxy;
pub(crate) mod intentions;
pub(crate) mod issuer;
mod lint;
pub(crate) mod monitored;
pub(crate) mod peerings;
mod plan;
mod reconcile;
pub(crate) mod refusals;
pub(crate) mod registration;
pub(crate) mod renewal;
mod slot;
mod wrapped_config;

use std::{any::Any, fmt, ops::Deref, sync::Arc};

use self::{
    catalog::CatalogHandle, config::ConfigHandle, dialer::Dialer,
    effective_exports::EffectiveExports, exports::ExportsHandle, intentions::IntentionsHandle,
    peerings::PeeringsHandle, refusals::Refusals, registration::Registrations,
};
use crate::{
    model::{Action, Datacenter, Partition, ServiceKey, target::Target},
    parts::{
        catalog::Catalog, collector::TrafficCollector, config::Config, exports::Exports,
        forwarding::WithOwner, identity::Identity, intentions::Intentions, keys::KeySource,
        peering_streams::PeeringStreamRoutes, peerings::Peerings,
    },
    runtime::{
        budget::Budget,
        error::{Result, ResultExt, ensure},
        lifecycle::Lifecycle,
        limits::Limits,
    },
};

/// The interface to a mesh: its catalog, config entries, intentions, exports, peerings and
/// identity.
///
/// A [`Cluster`](crate::Cluster) and a `Remote` dereference to a `Mesh`, and [`Mesh::builder`]
/// assembles one from any mix of parts. Clones are cheap, and the mesh keeps running for as long as
/// any clone exists.
#[derive(Clone)]
pub struct Mesh {
    datacenter: Datacenter,
    partition: Partition,
    parts: Arc<Parts>,
    environment: Arc<Environment>,
    effective_exports: Arc<EffectiveExports>,
    registrations: Arc<Registrations>,
    /// Keeps the backend's tasks running for as long as any clone of this mesh exists.
    keep_alive: Arc<dyn Any + Send + Sync>,
}

/// The parts of a mesh, returned by [`Mesh::parts`]. Each one can be passed to a builder, and keeps
/// the mesh that it came from running.
#[derive(Clone)]
#[non_exhaustive]
pub struct Parts {
    /// The instances of local and imported services.
    pub catalog: Arc<dyn Catalog>,
    /// The config entries.
    pub config: Arc<dyn Config>,
    /// The certificate authority.
    pub identity: Arc<dyn Identity>,
    /// The rules for who may call each service.
    pub intentions: Arc<dyn Intentions>,
    /// The services that each peer or partition may see.
    pub exports: Arc<dyn Exports>,
    /// The peers and their roots.
    pub peerings: Arc<dyn Peerings>,
    /// The routes for relaying peering streams through a gateway, or `None` if the backend cannot
    /// supply them.
    pub stream_routes: Option<Arc<dyn PeeringStreamRoutes>>,
    /// The receiver of traffic reports. It is `None` with a Consul agent, which accepts no such
    /// reports.
    pub traffic_collector: Option<Arc<dyn TrafficCollector>>,
}

/// A mesh's settings, and the runtime services that its tasks and connections use.
struct Environment {
    intentions_origin: Origin,
    exports_origin: Origin,
    /// The default policy of intentions that are [derived](Origin::Derived).
    default_policy: Action,
    dialer: Dialer,
    key_source: Option<Arc<dyn KeySource>>,
    limits: Limits,
    caller_budget: Budget,
    own_budget: Budget,
    lifecycle: Lifecycle,
    refusals: Refusals,
}

/// How a mesh's intentions or exports relate to its config entries.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    /// The mesh computes the part from its own `Config`.
    Derived,
    /// The part was derived and then wrapped. Deriving it again would lose its wrappers, so a mesh
    /// that is built from this one inherits the part, which keeps reading the original `Config`.
    DerivedThenWrapped,
    /// The part was supplied, but writing the config entries still changes it.
    BackedByConfig,
    /// The config entries have no effect on the part.
    Independent,
}

impl Mesh {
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
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if `name` is not a valid partition name.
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

    /// Returns the mesh's parts, to use some of them in another mesh or cluster. To change a few
    /// parts and keep the rest, [`to_builder`](Self::to_builder) is shorter.
    pub fn parts(&self) -> Parts {
        let parts = &*self.parts;
        Parts {
            catalog: self.share(&parts.catalog),
            config: self.share(&parts.config),
            identity: self.share(&parts.identity),
            intentions: self.share(&parts.intentions),
            exports: self.share(&parts.exports),
            peerings: self.share(&parts.peerings),
            stream_routes: parts
                .stream_routes
                .as_ref()
                .map(|part| self.share(part) as _),
            traffic_collector: parts
                .traffic_collector
                .as_ref()
                .map(|part| self.share(part) as _),
        }
    }

    /// Returns a handle to `part` that keeps this mesh running.
    fn share<T: ?Sized>(&self, part: &Arc<T>) -> Arc<WithOwner<T>> {
        Arc::new(WithOwner::new(part, &self.keep_alive))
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

impl fmt::Debug for Parts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Parts").finish_non_exhaustive()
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
