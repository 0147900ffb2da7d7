//! The traits put together, with a handle on each for everyday use.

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
        catalog::Catalog, collector::Collector, config::Config, exports::Exports,
        identity::Identity, intentions::Intentions, peering_streams::Streams, peerings::Peerings,
    },
    runtime::{
        error::{Result, ResultExt, ensure},
        lifecycle::Lifecycle,
        limits::Limits,
    },
};

/// A mesh as its members see it: catalog, config, intentions, exports, peerings and identity.
///
/// A [`Cluster`](crate::Cluster) is one. Clones are cheap, and keep it running.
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

/// The implementations of the traits, which a backend hands to [`Mesh::new`].
pub(crate) struct Parts {
    pub(crate) catalog: Arc<dyn Catalog>,
    pub(crate) config: Arc<dyn Config>,
    pub(crate) identity: Arc<dyn Identity>,
    pub(crate) intentions: Arc<dyn Intentions>,
    pub(crate) exports: Arc<dyn Exports>,
    pub(crate) peerings: Arc<dyn Peerings>,
    pub(crate) streams: Option<Arc<dyn Streams>>,
    /// `None` with a Consul agent, which accepts no traffic reports.
    pub(crate) collector: Option<Arc<dyn Collector>>,
    /// The kinds of config entry that nothing reads, because the host has replaced the part that would.
    pub(crate) unread_kinds: Vec<ConfigKind>,
}

/// What the tasks and connections of a mesh run under, whichever backend supplies its parts.
pub(crate) struct Environment {
    pub(crate) dialer: Dialer,
    pub(crate) limits: Limits,
    pub(crate) lifecycle: Lifecycle,
    pub(crate) refusals: Refusals,
}

impl Mesh {
    /// Assembles a mesh that keeps nothing alive. See [`owning`](Self::owning).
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

    /// Returns the same mesh, which now holds `owner` until its last clone is dropped.
    pub(crate) fn owning(self, owner: impl Any + Send + Sync) -> Self {
        Self {
            _keep_alive: Arc::new(owner),
            ..self
        }
    }

    /// The cluster's name for itself.
    pub fn datacenter(&self) -> &Datacenter {
        &self.datacenter
    }

    /// The same cluster as its admin partition `name` sees it, with a catalog, config entries, intentions,
    /// exports, peerings and gateways of its own. A partition needs no creating.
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

    /// Registers instances and looks them up.
    pub fn catalog(&self) -> CatalogHandle {
        CatalogHandle(self.clone())
    }

    /// Reads and writes config entries.
    pub fn config(&self) -> ConfigHandle {
        ConfigHandle(self.clone())
    }

    /// Says who may call whom.
    pub fn intentions(&self) -> IntentionsHandle {
        IntentionsHandle(self.clone())
    }

    /// Says which peers get which services.
    pub fn exports(&self) -> ExportsHandle {
        ExportsHandle(self.clone())
    }

    /// Makes, ends and inspects peerings.
    pub fn peerings(&self) -> PeeringsHandle {
        PeeringsHandle(self.clone())
    }

    /// The roots, and the signing of certificates.
    pub fn identity(&self) -> &dyn Identity {
        self.parts.identity.deref()
    }

    pub(crate) fn in_partition(&self, partition: &Partition) -> Self {
        Self {
            partition: partition.clone(),
            ..self.clone()
        }
    }

    /// The mesh of something that is marked as of `partition`, where the default means "unmarked".
    pub(crate) fn holding(&self, partition: &Partition) -> Self {
        if partition.is_default() {
            self.clone()
        } else {
            self.in_partition(partition)
        }
    }

    /// Refuses a service of another partition, whose own handle must be used.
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

    /// The key of a service that must be this partition's own.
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
