//! Reports that the ACL token is denied a `service-intentions` entry, even if the host program's
//! wrapper of a [`Config`] would show the entry as missing.

#![warn(clippy::missing_trait_methods)]

use std::sync::Arc;

use crate::{
    model::{ConfigEntry, ConfigKey, ConfigKind, Partition, ServiceKey},
    parts::config::{Config, ConfigWriter},
    policy::config_snapshot::EntryMap,
    runtime::{BoxFuture, error::Result, watch::Watch},
};

/// A host's `wrapper`, together with the config that it wraps.
///
/// A wrapper that implements only [`Config::entries`] looks each entry up in a list, and a list
/// leaves out what the ACL token may not read. So an entry of intentions is also watched in
/// `inner`, which reports the refusal.
pub(super) struct WrappedConfig<P> {
    pub(super) wrapper: P,
    pub(super) inner: Arc<dyn Config>,
}

impl<P: Config> Config for WrappedConfig<P> {
    fn entries(
        &self,
        kind: ConfigKind,
        partition: Partition,
    ) -> BoxFuture<'_, Result<Watch<Vec<ConfigEntry>>>> {
        self.wrapper.entries(kind, partition)
    }

    fn entry_map(
        &self,
        kind: ConfigKind,
        partition: Partition,
    ) -> BoxFuture<'_, Result<Watch<EntryMap>>> {
        self.wrapper.entry_map(kind, partition)
    }

    fn entry(&self, key: ConfigKey) -> BoxFuture<'_, Result<Watch<Option<ConfigEntry>>>> {
        if key.kind() != ConfigKind::ServiceIntentions {
            return self.wrapper.entry(key);
        }
        Box::pin(async move {
            let unwrapped = self.inner.entry(key.clone()).await?;
            let entry = self.wrapper.entry(key).await?;
            // `combine` would not report a write that changes only the entry's index.
            Ok(Watch::derive_always((entry, unwrapped), |(entry, _)| {
                Option::clone(&entry)
            }))
        })
    }

    fn routed_from(
        &self,
        service: ServiceKey,
    ) -> BoxFuture<'_, Result<Option<Watch<Vec<ServiceKey>>>>> {
        self.wrapper.routed_from(service)
    }

    fn partitions(&self) -> BoxFuture<'_, Result<Option<Watch<Vec<Partition>>>>> {
        self.wrapper.partitions()
    }

    fn writer(&self) -> Option<&dyn ConfigWriter> {
        self.wrapper.writer()
    }
}
