//! The public handle for config entries.

use std::{path::Path, time::Duration};

use super::{Mesh, lint, plan};
use crate::{
    model::{
        ConfigEntry, ConfigKey, ConfigKind,
        config::{EntryBody, change::ConfigChange},
        files::Files,
        policy::{IntoEntries, TypedEntry},
        target::Target,
    },
    policy::plan::Plan,
    runtime::{
        clock,
        error::{Error, ErrorKind, Result, ResultExt, ensure, error},
        watch::Watch,
    },
};

/// How long an edit keeps retrying while other writers change the same entry.
const EDIT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long an edit waits after a `Conflict` for another writer's change to reach its watch. If
/// none arrives, the edit looks for another cause of the conflict. That search reads every entry,
/// which is too costly to do on each lost race.
const CONCURRENT_WRITE_TIMEOUT: Duration = Duration::from_secs(1);

/// Reads and writes config entries. Returned by [`Mesh::config`].
#[derive(Clone, Debug)]
pub struct ConfigHandle(pub(crate) Mesh);

impl ConfigHandle {
    /// Creates or replaces one entry, or several entries together.
    ///
    /// Pass a [builder](crate::model::policy) or a [`ConfigEntry`]. To write several as
    /// [`apply`](Self::apply) does, pass a tuple, an array or a `Vec`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> meshpact::Result<()> {
    /// # let mesh = meshpact::Cluster::builder("east").start().await?;
    /// use meshpact::model::{Protocol, policy::{ServiceDefaults, ServiceIntentions}};
    ///
    /// mesh.config().write(ServiceIntentions::new("db").allow("api")).await?;
    /// mesh.config()
    ///     .write((
    ///         ServiceDefaults::new("api").protocol(Protocol::Http),
    ///         ServiceIntentions::new("api").allow("web"),
    ///     ))
    ///     .await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Fails with `Invalid`, `TooLarge`, `Unsupported` or `Conflict` if a builder's `build` does,
    /// and otherwise as [`apply`](Self::apply) does.
    pub async fn write(&self, entries: impl IntoEntries) -> Result<()> {
        let changes = ConfigChange::put_all(entries)?;
        self.apply(changes).await
    }

    /// Returns the entry `name` as the builder type `T`, or `None` if the entry does not exist.
    ///
    /// Pass a [`Target`] to name a namespace or a partition. Some kinds have only one entry per
    /// partition, and the documentation of their builders gives that entry's name. To follow an
    /// entry as it changes, use [`get`](Self::get), and convert each value with `T::try_from`.
    ///
    /// # Errors
    ///
    /// - `Invalid` if `name` is malformed or names a peer's service.
    /// - `Unsupported` if Consul holds the entry and meshpact cannot use it.
    /// - The errors of [`get`](Self::get).
    pub async fn read<T: TypedEntry>(&self, name: impl Into<Target>) -> Result<Option<T>> {
        let name = name.into();
        ensure!(
            name.peer_name().is_none(),
            Invalid.at("Peer"),
            "a peer's service is configured in that peer"
        );
        let partition = match name.partition_name() {
            Some(partition) => partition.parse().at("Partition")?,
            None => self.0.partition.clone(),
        };
        let key = ConfigKey::new(T::KIND, name.name())?
            .in_namespace(name.namespace_name().unwrap_or("default"))?
            .in_partition(&partition);
        let entry = self.0.parts.config.entry(key).await?.get();
        Option::as_ref(&entry).map(T::try_from).transpose()
    }

    /// Reads an entry, passes it through `change`, and writes the result. The fields that `change`
    /// does not touch are kept.
    ///
    /// `initial` names the entry, and is what `change` starts from if the entry does not exist. The
    /// write is a compare-and-swap, so `change` runs again if another writer gets in between.
    ///
    /// If `change` leaves a `service-intentions` entry without intentions, the entry is deleted.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> meshpact::Result<()> {
    /// # let mesh = meshpact::Cluster::builder("east").start().await?;
    /// use meshpact::model::policy::ServiceIntentions;
    ///
    /// mesh.config()
    ///     .update(ServiceIntentions::new("db"), |db| db.allow("api-v2").remove("api"))
    ///     .await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - `Invalid` if `change` returns an entry with another key.
    /// - `Unsupported` if Consul holds the entry and meshpact cannot use it.
    /// - `Unavailable` if other writers keep changing the entry for 30 s.
    /// - The errors of [`write`](Self::write).
    pub async fn update<T: TypedEntry>(
        &self,
        initial: T,
        mut change: impl FnMut(T) -> T,
    ) -> Result<()> {
        let key = initial.key(&self.0.partition)?;
        self.check_partition(&key)?;
        let expected_key = key.clone();
        self.compare_and_swap(key, move |current| {
            let before = current.map_or_else(|| Ok(initial.clone()), T::try_from)?;
            let after = change(before.located_in(&expected_key.partition));
            if after.is_emptied() && after.key(&expected_key.partition)? == expected_key {
                let key = current.map_or(&expected_key, ConfigEntry::key);
                return Ok(ConfigChange::delete(key.clone()));
            }
            let after = after.into_entry()?;
            let after = after.with_default_partition(&expected_key.partition)?;
            ensure!(
                *after.key() == expected_key,
                Invalid,
                "the update of {expected_key} returned {}",
                after.key()
            );
            Ok(ConfigChange::put(after))
        })
        .await
    }

    /// Writes the entries in a file or directory, which is read as [`Files`] describes. If any
    /// entry is invalid, none is written.
    ///
    /// # Errors
    ///
    /// Fails as [`Files::open`], [`Files::config_entries`] or [`apply`](Self::apply) does.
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
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` or `Conflict` if another entry depends on this one, and otherwise as
    /// [`apply`](Self::apply) does.
    pub async fn delete(&self, key: ConfigKey) -> Result<()> {
        self.apply([ConfigChange::delete(key)]).await
    }

    /// Applies several changes together. If the resulting configuration would be invalid, applies
    /// none. The exception is a Consul agent, which takes one change at a time, so a failure there
    /// leaves the earlier changes applied.
    ///
    /// An entry that names no `Partition` goes into this mesh's partition. Only the mesh of the
    /// default partition can write entries for other partitions.
    ///
    /// # Errors
    ///
    /// - `Invalid` if the entries would not be valid together, or belong to a partition that this
    ///   mesh may not write to.
    /// - `Conflict` if an [`if_index`](ConfigChange::if_index) does not match, or if a change
    ///   clashes with another entry or a registered service.
    /// - `TooLarge` if the changes exceed the store's limits.
    /// - `Unsupported` if the configuration is read-only, or if the host program has replaced the
    ///   part that would read the entry, such as `Intentions`.
    /// - `Denied` if the ACL token may not write an entry.
    /// - `Unavailable` or `TimedOut` if the control plane cannot be reached.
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
    ///
    /// # Errors
    ///
    /// Fails with `Unavailable` or `TimedOut` if the control plane cannot be reached, and with
    /// `Denied` if it refuses the ACL token.
    pub async fn get(&self, key: ConfigKey) -> Result<Watch<Option<ConfigEntry>>> {
        self.0
            .parts
            .config
            .entry(self.with_default_partition(key))
            .await
    }

    /// Watches all the entries of `kind`.
    ///
    /// # Errors
    ///
    /// Fails with `Unavailable` or `TimedOut` if the control plane cannot be reached, and with
    /// `Denied` if it refuses the ACL token.
    pub async fn list(&self, kind: ConfigKind) -> Result<Watch<Vec<ConfigEntry>>> {
        self.0
            .parts
            .config
            .entries(kind, self.0.partition.clone())
            .await
    }

    /// Returns what `changes` would do, without applying them.
    ///
    /// If the backend [cannot list its partitions](crate::parts::Config::partitions), this checks
    /// only the changed partitions, this mesh's partition, and the partitions that their entries
    /// refer to. `apply` may then still reject a change that would break an entry in some other
    /// partition.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> meshpact::Result<()> {
    /// use meshpact::{Cluster, model::policy::ServiceIntentions, parts::ConfigChange};
    ///
    /// let mesh = Cluster::builder("east").start().await?;
    /// let changes = ConfigChange::put_all(ServiceIntentions::new("db").allow("api"))?;
    /// let plan = mesh.config().plan(changes).await?;
    /// assert_eq!(plan.to_string(), "+ service-intentions db is created\n+ api gains access to db\n");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Fails with `Invalid`, `Conflict` or `Unsupported` if [`apply`](Self::apply) would reject the
    /// changes, and otherwise as [`list`](Self::list) does.
    pub async fn plan(&self, changes: impl IntoIterator<Item = ConfigChange>) -> Result<Plan> {
        let changes = self.assign_partitions(changes)?;
        lint::check_subset_names(&self.0, &changes).await?;
        plan::plan(&self.0, &changes).await
    }

    /// Puts each change that names no partition into this mesh's partition. Fails if this mesh may
    /// not write one of the entries, or if an entry would have no effect.
    pub(super) fn assign_partitions(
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
            self.check_partition(&key)?;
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

    /// Fails if `key` is in a partition that this mesh may not write to.
    fn check_partition(&self, key: &ConfigKey) -> Result<()> {
        let own_partition = &self.0.partition;
        ensure!(
            own_partition.is_default() || key.partition == *own_partition,
            Invalid.at("Partition"),
            "{key} belongs to the partition {0}, and cannot be written through the partition \
             {own_partition}; write it through {0}",
            key.partition
        );
        Ok(())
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
        self.compare_and_swap(key.clone(), move |current| {
            let key = current.map_or(&key, ConfigEntry::key).clone();
            let meta = current.map(ConfigEntry::meta).cloned().unwrap_or_default();
            Ok(match edit(current)? {
                Some(body) => ConfigChange::put(ConfigEntry::new(key, meta, body)?),
                None => ConfigChange::delete(key),
            })
        })
        .await
    }

    /// Applies the change that `decide` returns for the current entry at `key`. If another writer
    /// changes the entry in between, starts again from the newer entry.
    async fn compare_and_swap(
        &self,
        key: ConfigKey,
        mut decide: impl FnMut(Option<&ConfigEntry>) -> Result<ConfigChange>,
    ) -> Result<()> {
        let mut watch = self.get(key).await?;
        let attempts = async move {
            loop {
                // Read the current entry and mark it as seen, so that after a conflict `changed`
                // waits for a newer entry.
                let current = watch.wait_for(|_| true).await;
                let current = Option::as_ref(&current);
                current.map_or(Ok(()), ConfigEntry::require_complete)?;
                let index = current.map_or(0, ConfigEntry::modify_index);
                let change = decide(current)?;
                match self.apply([change.clone().if_index(index)]).await {
                    Err(error) if error.kind() == ErrorKind::Conflict => {}
                    outcome => return outcome,
                }
                tokio::select! {
                    _ = watch.changed() => {}
                    error = self.lasting_conflict(change) => return Err(error),
                }
            }
        };
        let operation = "editing an entry that other writers keep changing";
        clock::with_timeout(EDIT_TIMEOUT, operation, attempts).await
    }

    /// Returns the error if `change` conflicts with something other than a concurrent write, such
    /// as another entry, in which case a retry cannot help. Otherwise never returns.
    async fn lasting_conflict(&self, change: ConfigChange) -> Error {
        tokio::time::sleep(CONCURRENT_WRITE_TIMEOUT).await;
        match self.plan([change]).await {
            Err(error) if error.kind() == ErrorKind::Conflict => error,
            _ => std::future::pending().await,
        }
    }
}
