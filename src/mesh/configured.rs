//! The default [`Intentions`] and [`Exports`], which are derived from the entries of a [`Config`].

use std::sync::Arc;

use crate::{
    model::{Action, ConfigEntry, ConfigKey, ConfigKind, Partition, ServiceKey},
    parts::{config::Config, exports::Exports, intentions::Intentions},
    policy::{
        config_snapshot::ConfigSnapshot,
        exports::{routing::ExportRouting, set::ExportSet},
        intentions::{policy, policy::Policy},
    },
    runtime::{BoxFuture, error::Result, watch::Watch},
};

/// Exports that are read from the `exported-services` entry.
pub(super) struct ConfiguredExports(pub(super) Arc<dyn Config>);

impl Exports for ConfiguredExports {
    fn exports(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<ExportSet>>> {
        Box::pin(async move {
            let entry = self.0.entry(ConfigKey::exports(&partition)?).await?;
            let groups = self.0.entries(ConfigKind::SamenessGroup, partition).await?;
            Ok(entry.combine(&groups, |entry, groups| {
                entry
                    .as_ref()
                    .map(|entry| ExportSet::from_entry(entry, groups))
                    .unwrap_or_default()
            }))
        })
    }
}

/// Watches the exports of `partition`, combined with the partition's routing entries. A router,
/// splitter or resolver can send an exported service's traffic to other services. The resulting set
/// lets those services accept a peer's calls, although they are not exported themselves.
pub(crate) async fn effective_exports(
    exports: &dyn Exports,
    config: &dyn Config,
    partition: &Partition,
) -> Result<Watch<ExportSet>> {
    let routing = ConfigSnapshot::watch(config, partition)
        .await?
        .map(|snapshot| Arc::new(ExportRouting::new(snapshot)));
    Ok(exports
        .exports(partition.clone())
        .await?
        .combine(&routing, ExportSet::with_routing))
}

/// Intentions that are read from `service-intentions` entries.
pub(super) struct ConfiguredIntentions {
    pub(super) config: Arc<dyn Config>,
    /// The action that applies when no intention matches.
    pub(super) default: Action,
}

impl Intentions for ConfiguredIntentions {
    fn policy(&self, destination: ServiceKey) -> BoxFuture<'_, Result<Watch<Policy>>> {
        Box::pin(async move {
            let partition = &destination.partition;
            let groups = self
                .config
                .entries(ConfigKind::SamenessGroup, partition.clone())
                .await?;
            // The `mesh` entry says how requests are normalised before intentions match them.
            let mut entries = vec![self.config.entry(ConfigKey::mesh(partition)?).await?];
            for key in policy::intention_keys_for(&destination) {
                entries.push(self.config.entry(key).await?);
            }
            let mut policy = Policy::new(&destination, self.default, []);
            // Derive the policy from all the entries in one step, so that a write of several
            // entries is never seen half applied.
            Ok(Watch::derive(
                (entries, groups),
                move |(entries, groups)| {
                    let existing = entries
                        .iter()
                        .filter_map(|entry| Option::<ConfigEntry>::clone(entry));
                    let all_entries: Vec<_> = existing.chain(groups.iter().cloned()).collect();
                    policy = policy.recompiled(&destination, &all_entries);
                    policy.clone()
                },
            ))
        })
    }
}

impl ConfigSnapshot {
    /// Watches the entries of `partition` from which discovery chains are compiled.
    pub(crate) async fn watch(config: &dyn Config, partition: &Partition) -> Result<Watch<Self>> {
        let kinds = [
            ConfigKind::ProxyDefaults,
            ConfigKind::ServiceDefaults,
            ConfigKind::SamenessGroup,
        ];
        let lists = kinds
            .into_iter()
            .chain(ConfigKind::DISCOVERY_CHAIN)
            .map(|kind| config.entries(kind, partition.clone()));
        let lists = futures_util::future::try_join_all(lists).await?;
        Ok(Watch::derive(lists, |lists| {
            lists.iter().flat_map(|list| Vec::clone(list)).collect()
        }))
    }
}
