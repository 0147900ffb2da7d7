//! The default [`Intentions`] and [`Exports`], which are derived from the entries of a [`Config`].

use std::sync::Arc;

use crate::{
    model::{Action, ConfigEntry, ConfigKey, ConfigKind, Partition, ServiceKey},
    parts::{config::Config, exports::Exports, intentions::Intentions},
    policy::{
        config_index::groups_used_by,
        config_snapshot::EntryMap,
        exports::set::ExportSet,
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
            let groups = self
                .0
                .entry_map(ConfigKind::SamenessGroup, partition)
                .await?;
            Ok(with_used_groups(&entry, &groups).map(|(entry, groups)| {
                entry
                    .as_ref()
                    .map(|entry| ExportSet::from_entry(entry, groups))
                    .unwrap_or_default()
            }))
        })
    }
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
                .entry_map(ConfigKind::SamenessGroup, partition.clone())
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
                    let mut all_entries: Vec<_> = entries
                        .iter()
                        .filter_map(|entry| Option::<ConfigEntry>::clone(entry))
                        .collect();
                    all_entries.extend(groups_used_by(&all_entries, &groups));
                    policy = policy.recompiled(&destination, &all_entries);
                    policy.clone()
                },
            ))
        })
    }
}

/// Pairs an entry with the sameness groups that it refers to, so that a change to any other group
/// goes no further.
pub(crate) fn with_used_groups(
    entry: &Watch<Option<ConfigEntry>>,
    groups: &Watch<EntryMap>,
) -> Watch<(Option<ConfigEntry>, Vec<ConfigEntry>)> {
    entry.combine(groups, |entry, groups| {
        (entry.clone(), groups_used_by(entry, groups))
    })
}
