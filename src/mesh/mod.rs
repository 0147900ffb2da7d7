//! The traits put together, with a handle on each for everyday use.

mod catalog;
mod config;
mod exports;
mod inquiry;
mod intentions;
mod lint;
mod peerings;
pub(crate) mod refusals;
mod registration;
mod survey;

use std::{any::Any, fmt, ops::Deref, sync::Arc};

pub use self::registration::Registration;
pub(crate) use self::registration::Registrations;
pub use self::{
    catalog::{CatalogHandle, Query},
    config::ConfigHandle,
    exports::ExportsHandle,
    intentions::{IntentionsHandle, Verdict},
    peerings::PeeringsHandle,
};
use crate::{
    base::{
        error::{Result, ResultExt, ensure},
        lifecycle::Lifecycle,
        limits::Limits,
        watch::Watch,
    },
    catalog::Catalog,
    config::Config,
    exports::Exports,
    identity::{Identity, PeerBundle},
    intentions::Intentions,
    model::{ConfigKind, Datacenter, Partition, ServiceKey, TrustDomain, target::Target},
    net::Dialer,
    peering::{Peerings, Streams},
    routing::{Home, Origins},
    telemetry::{Collector, Meters},
};

/// A mesh as its members see it: catalog, config, intentions, exports, peerings and identity.
///
/// A [`Cluster`](crate::Cluster) is one. Clones are cheap, and keep it running.
#[derive(Clone)]
pub struct Mesh {
    pub(crate) parts: Arc<Parts>,
    /// Whatever must live for as long as a handle does.
    _keep_alive: Arc<dyn Any + Send + Sync>,
}

#[derive(Clone)]
pub(crate) struct Parts {
    pub(crate) datacenter: Datacenter,
    pub(crate) partition: Partition,
    pub(crate) catalog: Arc<dyn Catalog>,
    pub(crate) config: Arc<dyn Config>,
    pub(crate) identity: Arc<dyn Identity>,
    pub(crate) intentions: Arc<dyn Intentions>,
    pub(crate) exports: Arc<dyn Exports>,
    pub(crate) peerings: Arc<dyn Peerings>,
    pub(crate) streams: Option<Arc<dyn Streams>>,
    /// `None` with a Consul agent, which takes no reports of traffic.
    pub(crate) collector: Option<Arc<dyn Collector>>,
    pub(crate) dialer: Dialer,
    /// The kinds of entry that nothing reads, because the host has replaced the part that would.
    pub(crate) unread_kinds: Vec<ConfigKind>,
    pub(crate) limits: Limits,
    pub(crate) lifecycle: Lifecycle,
    pub(crate) registrations: Arc<Registrations>,
    pub(crate) refusals: refusals::Refusals,
}

impl Parts {
    pub(crate) fn meters(&self, lifecycle: &Lifecycle) -> Arc<Meters> {
        Meters::start(&self.partition, self.limits.max_edges, self.collector.clone(), lifecycle)
    }

    /// What routes are compiled from.
    pub(crate) fn origins(&self, bundles: &Watch<Vec<PeerBundle>>, lifecycle: &Lifecycle) -> Origins {
        Origins {
            catalog: self.catalog.clone(),
            config: self.config.clone(),
            exports: self.exports.clone(),
            bundles: bundles.clone(),
            lifecycle: lifecycle.clone(),
        }
    }

    pub(crate) fn home(&self, trust_domain: &TrustDomain) -> Home {
        Home {
            trust_domain: trust_domain.clone(),
            datacenter: self.datacenter.clone(),
            partition: self.partition.clone(),
            dialer: self.dialer.clone(),
        }
    }
}

impl Mesh {
    pub(crate) fn new(parts: Arc<Parts>, keep_alive: impl Any + Send + Sync) -> Self {
        Self { parts, _keep_alive: Arc::new(keep_alive) }
    }

    /// The cluster's name for itself.
    pub fn datacenter(&self) -> &Datacenter {
        &self.parts.datacenter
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
        if *partition == self.parts.partition {
            return self.clone();
        }
        let parts = Arc::new(Parts { partition: partition.clone(), ..Parts::clone(&self.parts) });
        Self { parts, _keep_alive: self._keep_alive.clone() }
    }

    /// The mesh of something that is marked as of `partition`, where the default means "unmarked".
    pub(crate) fn holding(&self, partition: &Partition) -> Self {
        if partition.is_default() { self.clone() } else { self.in_partition(partition) }
    }

    /// Refuses a service of another partition, whose own handle must be used.
    pub(crate) fn check_own(&self, service: &Target) -> Result<()> {
        let (own, given) = (&self.parts.partition, service.partition.as_deref());
        let is_own = given.is_none_or(|given| given.eq_ignore_ascii_case(own.as_str()));
        ensure!(
            is_own,
            Invalid.at("Partition"),
            "this mesh is the partition {own}; use `Mesh::partition` for another"
        );
        Ok(())
    }

    /// The key of a service that must be this partition's own.
    pub(crate) fn local_key(&self, service: &Target) -> Result<ServiceKey> {
        self.check_own(service)?;
        let key = service.key(&self.parts.partition)?;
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
        let Parts { datacenter, partition, .. } = &*self.parts;
        f.debug_struct("Mesh")
            .field("datacenter", datacenter)
            .field("partition", partition)
            .finish_non_exhaustive()
    }
}
