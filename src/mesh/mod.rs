//! The traits put together, with a handle on each for everyday use.

mod catalog;
mod config;
mod exports;
mod intentions;
mod lint;
mod peerings;
mod registration;

use std::{any::Any, fmt, ops::Deref, sync::Arc};

pub(crate) use self::registration::{Registration, Registrations};
pub use self::{
    catalog::{CatalogHandle, Query},
    config::ConfigHandle,
    exports::ExportsHandle,
    intentions::{IntentionsHandle, Verdict},
    peerings::PeeringsHandle,
};
use crate::{
    base::{
        error::{Result, ensure},
        lifecycle::Lifecycle,
        limits::Limits,
    },
    catalog::Catalog,
    config::Config,
    exports::Exports,
    identity::Identity,
    intentions::Intentions,
    model::{ConfigKind, Datacenter, Partition, ServiceKey, target::Target},
    peering::Peerings,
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

pub(crate) struct Parts {
    pub(crate) datacenter: Datacenter,
    pub(crate) partition: Partition,
    pub(crate) catalog: Arc<dyn Catalog>,
    pub(crate) config: Arc<dyn Config>,
    pub(crate) identity: Arc<dyn Identity>,
    pub(crate) intentions: Arc<dyn Intentions>,
    pub(crate) exports: Arc<dyn Exports>,
    pub(crate) peerings: Arc<dyn Peerings>,
    /// The kinds of entry that nothing reads, because the host has replaced the part that would.
    pub(crate) unread_kinds: Vec<ConfigKind>,
    pub(crate) limits: Limits,
    pub(crate) lifecycle: Lifecycle,
    pub(crate) registrations: Registrations,
}

impl Mesh {
    pub(crate) fn new(parts: Arc<Parts>, keep_alive: impl Any + Send + Sync) -> Self {
        Self { parts, _keep_alive: Arc::new(keep_alive) }
    }

    /// The cluster's name for itself.
    pub fn datacenter(&self) -> &Datacenter {
        &self.parts.datacenter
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

    /// The key of a service that must be this cluster's own.
    pub(crate) fn local_key(&self, service: &Target) -> Result<ServiceKey> {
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
