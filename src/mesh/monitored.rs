//! Wraps the parts that control access, to notice when the control plane refuses this process's ACL
//! token for one of their watches. The proxies that depend on that watch then reject all callers
//! after a grace period. [`refusals`](super::refusals) explains why.

#![warn(clippy::missing_trait_methods)]

use std::sync::Arc;

use super::refusals::{AffectedProxies, Refusals};
use crate::{
    model::{ConfigEntry, ConfigKey, ConfigKind, Partition, ServiceKey, peering::status::Peering},
    parts::{
        config::{Config, ConfigWriter},
        exports::Exports,
        identity::{CertificateRequest, Identity, IssuedCertificate, Rotation},
        intentions::Intentions,
        peerings::{PeeringWriter, Peerings},
    },
    policy::{config_snapshot::EntryMap, exports::set::ExportSet, intentions::policy::Policy},
    runtime::{BoxFuture, error::Result, lifecycle::Lifecycle, watch::Watch},
    tls::bundle::{PeerBundle, TrustBundle},
};

/// The kinds of entry, other than intentions, that affect which callers are accepted.
pub(crate) const ACCESS_CONTROL_KINDS: [ConfigKind; 4] = [
    ConfigKind::ExportedServices,
    ConfigKind::SamenessGroup,
    ConfigKind::GatewayNetworks,
    ConfigKind::Mesh,
];

type OpenWatch<'a, T> = BoxFuture<'a, Result<Watch<T>>>;

/// A part whose refusals are recorded in `refusals`.
pub(super) struct Monitored<T: ?Sized> {
    part: Arc<T>,
    refusals: Refusals,
    lifecycle: Lifecycle,
}

impl<T: ?Sized + Send + Sync> Monitored<T> {
    pub(super) fn new(part: Arc<T>, refusals: &Refusals, lifecycle: &Lifecycle) -> Self {
        Self {
            part,
            refusals: refusals.clone(),
            lifecycle: lifecycle.clone(),
        }
    }

    fn monitor<'a, V: Send + Sync + 'static>(
        &'a self,
        affected: AffectedProxies,
        opening: OpenWatch<'a, V>,
    ) -> OpenWatch<'a, V> {
        Box::pin(async move {
            let watch = opening.await?;
            Ok(self.refusals.monitor(watch, affected, &self.lifecycle))
        })
    }
}

impl Config for Monitored<dyn Config> {
    fn entries(&self, kind: ConfigKind, partition: Partition) -> OpenWatch<'_, Vec<ConfigEntry>> {
        if !ACCESS_CONTROL_KINDS.contains(&kind) {
            return self.part.entries(kind, partition);
        }
        let affected = AffectedProxies::Partition(partition.clone());
        self.monitor(affected, self.part.entries(kind, partition))
    }

    fn entry_map(&self, kind: ConfigKind, partition: Partition) -> OpenWatch<'_, EntryMap> {
        if !ACCESS_CONTROL_KINDS.contains(&kind) {
            return self.part.entry_map(kind, partition);
        }
        let affected = AffectedProxies::Partition(partition.clone());
        self.monitor(affected, self.part.entry_map(kind, partition))
    }

    fn entry(&self, key: ConfigKey) -> OpenWatch<'_, Option<ConfigEntry>> {
        if !ACCESS_CONTROL_KINDS.contains(&key.kind()) {
            return self.part.entry(key);
        }
        let affected = AffectedProxies::Partition(key.partition.clone());
        self.monitor(affected, self.part.entry(key))
    }

    fn routed_from(
        &self,
        service: ServiceKey,
    ) -> BoxFuture<'_, Result<Option<Watch<Vec<ServiceKey>>>>> {
        self.part.routed_from(service)
    }

    fn partitions(&self) -> BoxFuture<'_, Result<Option<Watch<Vec<Partition>>>>> {
        self.part.partitions()
    }

    fn writer(&self) -> Option<&dyn ConfigWriter> {
        self.part.writer()
    }
}

impl Identity for Monitored<dyn Identity> {
    fn roots(&self) -> OpenWatch<'_, TrustBundle> {
        self.monitor(AffectedProxies::All, self.part.roots())
    }

    fn issue(&self, request: CertificateRequest) -> BoxFuture<'_, Result<IssuedCertificate>> {
        self.part.issue(request)
    }

    fn rotate(&self, rotation: Rotation) -> BoxFuture<'_, Result<()>> {
        self.part.rotate(rotation)
    }
}

impl Intentions for Monitored<dyn Intentions> {
    fn policy(&self, destination: ServiceKey) -> OpenWatch<'_, Policy> {
        let affected = AffectedProxies::Service(destination.clone());
        self.monitor(affected, self.part.policy(destination))
    }
}

impl Exports for Monitored<dyn Exports> {
    fn exports(&self, partition: Partition) -> OpenWatch<'_, ExportSet> {
        let affected = AffectedProxies::Partition(partition.clone());
        self.monitor(affected, self.part.exports(partition))
    }
}

impl Peerings for Monitored<dyn Peerings> {
    fn list(&self, partition: Partition) -> OpenWatch<'_, Vec<Peering>> {
        self.part.list(partition)
    }

    fn bundles(&self, partition: Partition) -> OpenWatch<'_, Vec<PeerBundle>> {
        let affected = AffectedProxies::Partition(partition.clone());
        self.monitor(affected, self.part.bundles(partition))
    }

    fn writer(&self) -> Option<&dyn PeeringWriter> {
        self.part.writer()
    }
}
