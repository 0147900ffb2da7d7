//! Compares the stored config entries with a desired set of entries, such as the files in a
//! repository, and exports the stored entries as such a set.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::try_join_all;

use super::config::ConfigHandle;
use crate::{
    model::{ConfigEntry, ConfigKey, ConfigKind, Partition, config::change::ConfigChange},
    runtime::error::Result,
};

impl ConfigHandle {
    /// Returns every entry of this mesh's partition that the ACL token may read, ordered by key.
    ///
    /// # Errors
    ///
    /// Fails with `Unsupported` if Consul holds an entry with a part that meshpact would drop, and
    /// otherwise as [`list`](Self::list) does.
    pub async fn export(&self) -> Result<Vec<ConfigEntry>> {
        let stored = self.stored_in([self.0.partition.clone()].into()).await?;
        let complete = |entry: ConfigEntry| entry.require_complete().map(|()| entry);
        stored.into_values().map(complete).collect()
    }

    /// Returns the changes that make the stored entries equal to `desired`: a write for each entry
    /// that differs, and a deletion for each stored entry that `desired` lacks. The deletions cover
    /// this mesh's partition, and the partitions that `desired` has entries for.
    ///
    /// Each change is [conditional](ConfigChange::if_index), so [`apply`](Self::apply) fails if
    /// someone changes one of those entries in between.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> meshpact::Result<()> {
    /// # let mesh = meshpact::Cluster::builder("east").start().await?;
    /// mesh.intentions().allow("api", "db").await?;
    /// let changes = mesh.config().changes_to_match(Vec::new()).await?;
    /// mesh.config().apply(changes).await?;
    /// assert!(mesh.config().export().await?.is_empty());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if this mesh may not write to an entry's partition, with `Unsupported`
    /// if an entry would have no effect, and otherwise as [`list`](Self::list) does.
    pub async fn changes_to_match(&self, desired: Vec<ConfigEntry>) -> Result<Vec<ConfigChange>> {
        let writes = self.assign_partitions(desired.into_iter().map(ConfigChange::put))?;
        let partitions = writes.iter().map(|write| &write.key.partition);
        let partitions = partitions.chain([&self.0.partition]).cloned().collect();
        let mut stored = self.stored_in(partitions).await?;
        let mut changes = Vec::new();
        for write in writes {
            let old = stored.remove(&write.key);
            let index = old.as_ref().map_or(0, ConfigEntry::modify_index);
            let without_indexes = |entry: ConfigEntry| entry.with_indexes(0, 0);
            if old.map(without_indexes) != write.entry.clone().map(without_indexes) {
                changes.push(write.if_index(index));
            }
        }
        for (key, entry) in stored {
            changes.push(ConfigChange::delete(key).if_index(entry.modify_index()));
        }
        Ok(changes)
    }

    async fn stored_in(
        &self,
        partitions: BTreeSet<Partition>,
    ) -> Result<BTreeMap<ConfigKey, ConfigEntry>> {
        let mut lists = Vec::new();
        for partition in partitions {
            let kinds = ConfigKind::ALL.into_iter();
            for kind in kinds.filter(|kind| self.0.reads_entries_of(*kind)) {
                lists.push(self.0.parts.config.entries(kind, partition.clone()));
            }
        }
        let lists = try_join_all(lists).await?;
        let entries = lists.iter().flat_map(|list| Vec::clone(&list.get()));
        Ok(entries.map(|entry| (entry.key().clone(), entry)).collect())
    }
}
