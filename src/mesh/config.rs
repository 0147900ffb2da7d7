//! The public handle for config entries.

use std::{path::Path, time::Duration};

use super::{Mesh, lint, plan};
use crate::{
    model::{
        ConfigEntry, ConfigKey, ConfigKind,
        config::{EntryBody, change::ConfigChange},
        files::Files,
    },
    policy::plan::Plan,
    runtime::{
        clock,
        error::{ErrorKind, Result, ensure, error},
        watch::Watch,
    },
};

/// How long an edit keeps retrying while other writers change the same entry.
const EDIT_TIMEOUT: Duration = Duration::from_secs(30);

/// Reads and writes config entries. Returned by [`Mesh::config`].
#[derive(Clone, Debug)]
pub struct ConfigHandle(pub(crate) Mesh);

impl ConfigHandle {
    /// Creates or replaces an entry.
    pub async fn write(&self, entry: ConfigEntry) -> Result<()> {
        self.apply([ConfigChange::put(entry)]).await
    }

    /// Writes the entries in a file or directory, which is read as [`Files`] describes. If any
    /// entry is invalid, none is written.
    pub async fn load(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref().to_owned();
        let entries =
            tokio::task::spawn_blocking(|| Files::open(path)?.config_entries_with_locations())
                .await;
        let entries = entries
            .map_err(|cause| error!(Internal, "reading the files was cut short: {cause}"))??;
        let changes: Vec<_> = entries
            .iter()
            .map(|(entry, _)| ConfigChange::put(entry.clone()))
            .collect();
        self.apply(changes).await.map_err(|error| {
            // A validation error starts with the key of the rejected entry. A remote server's error
            // arrives as text alone, so that prefix is the only way to find the entry's file.
            let text = error.to_string();
            let rejected = entries.iter().find(|(entry, _)| {
                text.strip_prefix(&entry.key().to_string())
                    .is_some_and(|rest| rest.starts_with([':', ' ']))
            });
            match rejected {
                Some((_, location)) => error.context(location),
                None => error,
            }
        })
    }

    /// Deletes an entry, if it exists.
    pub async fn delete(&self, key: ConfigKey) -> Result<()> {
        self.apply([ConfigChange::delete(key)]).await
    }

    /// Applies several changes together. If the resulting configuration would be invalid, applies
    /// none. The exception is a Consul agent, which takes one change at a time, so a failure there
    /// leaves the earlier changes applied.
    ///
    /// An entry that names no `Partition` goes into this mesh's partition. Only the mesh of the
    /// default partition can write entries for other partitions.
    pub async fn apply(&self, changes: impl IntoIterator<Item = ConfigChange>) -> Result<()> {
        let changes = self.assign_partitions(changes)?;
        let writer = self.0.parts.config.writer();
        let writer =
            writer.ok_or_else(|| error!(Unsupported, "this configuration is read-only"))?;
        lint::check_subset_names(&self.0, &changes).await?;
        let written: Vec<ConfigEntry> = changes
            .iter()
            .filter_map(|change| change.entry.clone())
            .collect();
        writer.write(changes).await?;
        for warning in lint::warnings(&self.0, &written).await {
            tracing::warn!("{warning}");
        }
        Ok(())
    }

    /// Watches one entry. The value is `None` while the entry does not exist.
    pub async fn get(&self, key: ConfigKey) -> Result<Watch<Option<ConfigEntry>>> {
        self.0
            .parts
            .config
            .entry(self.with_default_partition(key))
            .await
    }

    /// Watches all the entries of `kind`.
    pub async fn list(&self, kind: ConfigKind) -> Result<Watch<Vec<ConfigEntry>>> {
        self.0
            .parts
            .config
            .entries(kind, self.0.partition.clone())
            .await
    }

    /// Returns what `changes` would do, without applying them. Fails if [`apply`](Self::apply)
    /// would reject them.
    ///
    /// If the backend [cannot list its partitions](crate::parts::Config::partitions), this checks
    /// only the changed partitions, this mesh's partition, and the partitions that their entries
    /// refer to. `apply` may then still reject a change that would break an entry in some other
    /// partition.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> meshpact::Result<()> {
    /// use meshpact::{Cluster, model::ConfigEntry, parts::ConfigChange};
    ///
    /// let entry = ConfigEntry::from_json(
    ///     r#"{"Kind": "service-intentions", "Name": "db", "Sources": [{"Name": "api", "Action": "allow"}]}"#,
    /// )?;
    /// let plan = Cluster::builder("east").start().await?.config().plan([ConfigChange::put(entry)]).await?;
    /// assert_eq!(plan.to_string(), "+ service-intentions db is created\n+ api gains access to db\n");
    /// # Ok(()) }
    /// ```
    pub async fn plan(&self, changes: impl IntoIterator<Item = ConfigChange>) -> Result<Plan> {
        let changes = self.assign_partitions(changes)?;
        lint::check_subset_names(&self.0, &changes).await?;
        plan::plan(&self.0, &changes).await
    }

    /// Puts each change that names no partition into this mesh's partition. Fails if this mesh may
    /// not write one of the entries, or if an entry would have no effect.
    fn assign_partitions(
        &self,
        changes: impl IntoIterator<Item = ConfigChange>,
    ) -> Result<Vec<ConfigChange>> {
        let own_partition = &self.0.partition;
        let assign = |change| {
            let ConfigChange {
                key,
                entry,
                if_index,
            } = change;
            // Assigning the partition can change the entry's key. If the change's key was the
            // entry's key, keep the two equal.
            let key_matches_entry = entry
                .as_ref()
                .is_some_and(|entry: &ConfigEntry| *entry.key() == key);
            let entry = entry
                .map(|entry| entry.with_default_partition(own_partition))
                .transpose()?;
            let key = entry.as_ref().filter(|_| key_matches_entry).map_or_else(
                || self.with_default_partition(key),
                |entry| entry.key().clone(),
            );
            let may_write = own_partition.is_default() || key.partition == *own_partition;
            ensure!(
                may_write,
                Invalid.at("Partition"),
                "{key} belongs to the partition {0}, and cannot be written through the partition {own_partition}; write it through {0}",
                key.partition
            );
            let takes_effect = self.0.reads_entries_of(key.kind());
            ensure!(
                takes_effect,
                Unsupported,
                "{key} would have no effect: this cluster uses the host's own implementation instead of entries of this kind"
            );
            Ok(ConfigChange {
                key,
                entry,
                if_index,
            })
        };
        changes.into_iter().map(assign).collect()
    }

    /// Moves `key` into this mesh's partition, unless it names a partition other than the default.
    fn with_default_partition(&self, key: ConfigKey) -> ConfigKey {
        if key.partition.is_default() {
            key.in_partition(&self.0.partition)
        } else {
            key
        }
    }

    /// Replaces an entry's body with the result of `edit`, or deletes the entry if the result is
    /// `None`. The write is a compare-and-swap, so `edit` runs again if another writer changes the
    /// entry in between.
    pub(crate) async fn edit(
        &self,
        key: ConfigKey,
        edit: impl Fn(Option<&ConfigEntry>) -> Result<Option<EntryBody>>,
    ) -> Result<()> {
        let mut watch = self.get(key.clone()).await?;
        clock::with_timeout(
            EDIT_TIMEOUT,
            "editing an entry that other writers keep changing",
            async {
                loop {
                    // Read the current entry and mark it as seen, so that after a conflict
                    // `changed` waits for a newer entry.
                    let current = watch.wait_for(|_| true).await;
                    let current = Option::as_ref(&current);
                    let meta = current
                        .map(|entry| entry.meta().clone())
                        .unwrap_or_default();
                    let key = current.map_or(&key, ConfigEntry::key).clone();
                    let change = match edit(current)? {
                        Some(body) => ConfigChange::put(ConfigEntry::new(key, meta, body)?),
                        None => ConfigChange::delete(key),
                    };
                    match self
                        .apply([change.if_index(current.map_or(0, ConfigEntry::modify_index))])
                        .await
                    {
                        Err(error) if error.kind() == ErrorKind::Conflict => {
                            _ = watch.changed().await
                        }
                        outcome => return outcome,
                    }
                }
            },
        )
        .await
    }
}
