//! Config entries, for everyday use.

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

/// Reads and writes config entries. From [`Mesh::config`].
#[derive(Clone, Debug)]
pub struct ConfigHandle(pub(crate) Mesh);

impl ConfigHandle {
    /// Creates or replaces an entry.
    pub async fn write(&self, entry: ConfigEntry) -> Result<()> {
        self.apply([ConfigChange::put(entry)]).await
    }

    /// Writes the entries of a file or directory, as [`Files`] reads them. If any is
    /// invalid, none is written.
    pub async fn load(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref().to_owned();
        let entries =
            tokio::task::spawn_blocking(|| Files::open(path)?.placed_config_entries()).await;
        let entries = entries
            .map_err(|cause| error!(Internal, "reading the files was cut short: {cause}"))??;
        let changes: Vec<_> = entries
            .iter()
            .map(|(entry, _)| ConfigChange::put(entry.clone()))
            .collect();
        self.apply(changes).await.map_err(|error| {
            // A refusal starts with the key of the entry at fault.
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

    /// Makes several changes, or none if the state that they lead to is invalid.
    ///
    /// An entry that names no `Partition` goes into this mesh's. Only the default partition's mesh can
    /// write another's entries.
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

    /// One entry, or `None` while it does not exist.
    pub async fn get(&self, key: ConfigKey) -> Result<Watch<Option<ConfigEntry>>> {
        self.0
            .parts
            .config
            .entry(self.with_default_partition(key))
            .await
    }

    /// Every entry of `kind`.
    pub async fn list(&self, kind: ConfigKind) -> Result<Watch<Vec<ConfigEntry>>> {
        self.0
            .parts
            .config
            .entries(kind, self.0.partition.clone())
            .await
    }

    /// What `changes` would do, without making them. Fails as [`apply`](Self::apply) would.
    ///
    /// Where the [partitions cannot be listed](crate::parts::Config::partitions), it checks the changed ones,
    /// this mesh's, and those that their entries lead to. `apply` can then still refuse for another's sake.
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

    /// `changes`, each in the partition that it is meant for.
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
            let key_matches_entry = entry
                .as_ref()
                .is_some_and(|entry: &ConfigEntry| *entry.key() == key);
            let entry = entry
                .map(|entry| entry.or_in_partition(own_partition))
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
                "{key} would have no effect: this cluster was given the host's own instead"
            );
            Ok(ConfigChange {
                key,
                entry,
                if_index,
            })
        };
        changes.into_iter().map(assign).collect()
    }

    fn with_default_partition(&self, key: ConfigKey) -> ConfigKey {
        if key.partition.is_default() {
            key.in_partition(&self.0.partition)
        } else {
            key
        }
    }

    /// Replaces an entry's body with what `edit` makes of it, or deletes it for `None`. Starts over if
    /// someone else writes the entry meanwhile.
    pub(crate) async fn edit(
        &self,
        key: ConfigKey,
        edit: impl Fn(Option<&ConfigEntry>) -> Result<Option<EntryBody>>,
    ) -> Result<()> {
        let mut watch = self.get(key.clone()).await?;
        clock::within(
            EDIT_TIMEOUT,
            "changing an entry that others keep changing",
            async {
                loop {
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
