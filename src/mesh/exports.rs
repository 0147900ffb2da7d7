//! The public handle for exported services.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, Ordering},
};

use super::Mesh;
use crate::{
    model::{
        ConfigEntry, ConfigKey, ConfigKind, PeerName,
        config::{EntryBody, exports::ExportedService},
        target::{Consumer, Target},
    },
    policy::exports::set::ExportSet,
    runtime::{
        error::{Result, error},
        watch::Watch,
    },
};

/// Controls which services are exported to which peers and partitions. Returned by
/// [`Mesh::exports`].
///
/// These methods edit the `exported-services` entry. An export lets a peer discover a service and
/// reach it. Intentions still decide which of the peer's services may call it.
#[derive(Clone, Debug)]
pub struct ExportsHandle(pub(crate) Mesh);

impl ExportsHandle {
    /// Exports `service` to `consumer`. The name `*` exports every local service other than sidecar
    /// proxies and gateways.
    ///
    /// # Errors
    ///
    /// - `Invalid` if a name is malformed, or if `service` is not a local service that can be
    ///   exported.
    /// - The errors of [`ConfigHandle::apply`](crate::ConfigHandle::apply).
    pub async fn add(&self, service: impl Into<Target>, consumer: Consumer) -> Result<()> {
        let service = service.into();
        self.0.check_same_partition(&service)?;
        let item = ExportSet::exported_service(&service, &consumer)?;
        let edit = |entry: Option<&ConfigEntry>| {
            let mut body = entry
                .and_then(ConfigEntry::as_exports)
                .cloned()
                .unwrap_or_default();
            match body
                .services
                .iter_mut()
                .find(|existing| same_service(existing, &item))
            {
                Some(existing)
                    if item
                        .consumers
                        .iter()
                        .all(|consumer| existing.consumers.contains(consumer)) => {}
                Some(existing) => existing.consumers.extend_from_slice(&item.consumers),
                None => body.services.push(item.clone()),
            }
            Ok(Some(EntryBody::Exports(body)))
        };
        self.0
            .config()
            .edit(ConfigKey::exports(&self.0.partition)?, edit)
            .await
    }

    /// Undoes [`add`](Self::add), and closes the consumer's open connections to the service.
    ///
    /// Returns whether the export existed.
    ///
    /// # Errors
    ///
    /// - `Invalid` if a name is malformed, or if `service` is not a local service.
    /// - `Conflict` if a wildcard or a sameness group would still export the service to `consumer`.
    /// - The errors of [`ConfigHandle::apply`](crate::ConfigHandle::apply).
    pub async fn remove(&self, service: impl Into<Target>, consumer: Consumer) -> Result<bool> {
        let service = service.into();
        let key = ConfigKey::exports(&self.0.partition)?;
        let item = ExportSet::exported_service(&service, &consumer)?;
        self.0.check_same_partition(&service)?;
        // A wildcard is not a valid service key, so it gives `None`.
        let service_key = self.0.local_key(&service).ok();
        let consumer = consumer.parse()?;
        // `audiences` lists the peer or partition that must lose access. It is empty if the
        // consumer is a sameness group, because no groups are passed to `expand`. So removing a
        // group succeeds even if another rule still exports the service to the group's members.
        let audiences = consumer.expand(&key.partition, &[]);
        let groups = self.0.config().list(ConfigKind::SamenessGroup).await?;
        let removed = AtomicBool::new(false);
        let edit = |entry: Option<&ConfigEntry>| {
            let mut body = entry
                .and_then(ConfigEntry::as_exports)
                .cloned()
                .unwrap_or_default();
            let before = body.clone();
            for existing in body
                .services
                .iter_mut()
                .filter(|existing| same_service(existing, &item))
            {
                existing
                    .consumers
                    .retain(|consumer| !item.consumers.contains(consumer));
            }
            body.services
                .retain(|existing| !existing.consumers.is_empty());
            removed.store(body != before, Ordering::Relaxed);
            let remaining = ConfigEntry::new(
                key.clone(),
                BTreeMap::new(),
                EntryBody::Exports(body.clone()),
            )?;
            let remaining = ExportSet::from_entry(&remaining, &groups.get());
            if let Some(audience) = audiences.iter().find(|audience| {
                service_key
                    .as_ref()
                    .is_some_and(|service_key| remaining.is_exported_to(service_key, audience))
            }) {
                let name = &service.name;
                let audience = audience
                    .peer
                    .as_ref()
                    .map_or(audience.partition.as_str(), PeerName::as_str);
                return Err(error!(
                    Conflict,
                    "a wildcard or a sameness group exports {name} to {audience}; remove that instead"
                ));
            }
            Ok((!body.services.is_empty()).then_some(EntryBody::Exports(body)))
        };
        self.0.config().edit(key.clone(), edit).await?;
        Ok(removed.into_inner())
    }

    /// Watches the exports that are in effect: those of the `exported-services` entry, or of a
    /// custom `Exports` part if the mesh has one.
    ///
    /// # Errors
    ///
    /// Fails with `Unavailable` or `TimedOut` if the control plane cannot be reached, and with
    /// `Denied` if it refuses the ACL token.
    pub async fn watch(&self) -> Result<Watch<ExportSet>> {
        let exports = self.0.effective_exports.unshared();
        exports.watch(&self.0.partition).await
    }
}

fn same_service(first: &ExportedService, second: &ExportedService) -> bool {
    first.name == second.name && first.namespace == second.namespace
}
