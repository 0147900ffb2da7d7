//! Config entries, for everyday use.

use std::{path::Path, time::Duration};

use super::{Mesh, lint};
use crate::{
    base::{
        clock,
        error::{ErrorKind, Result, ensure, error},
        watch::Watch,
    },
    config::ConfigChange,
    files::Files,
    model::{ConfigEntry, ConfigKey, ConfigKind, config::Body},
};

/// Reads and writes config entries. From [`Mesh::config`].
#[derive(Clone, Debug)]
pub struct ConfigHandle(pub(super) Mesh);

impl ConfigHandle {
    /// Creates or replaces an entry.
    pub async fn write(&self, entry: ConfigEntry) -> Result<()> {
        self.apply([ConfigChange::put(entry)]).await
    }

    /// Writes the entries of a file or directory, as [`Files`] reads them. If any is
    /// invalid, none is written.
    pub async fn load(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref().to_owned();
        let entries = tokio::task::spawn_blocking(|| Files::open(path)?.placed_config_entries()).await;
        let entries =
            entries.map_err(|cause| error!(Internal, "reading the files was cut short: {cause}"))??;
        let changes: Vec<_> = entries.iter().map(|(entry, _)| ConfigChange::put(entry.clone())).collect();
        self.apply(changes).await.map_err(|error| {
            // A refusal starts with the key of the entry at fault.
            let text = error.to_string();
            let at_fault = entries.iter().find(|(entry, _)| {
                text.strip_prefix(&entry.key().to_string()).is_some_and(|rest| rest.starts_with([':', ' ']))
            });
            match at_fault {
                Some((_, place)) => error.context(place),
                None => error,
            }
        })
    }

    /// Deletes an entry, if it exists.
    pub async fn delete(&self, key: ConfigKey) -> Result<()> {
        self.apply([ConfigChange::delete(key)]).await
    }

    /// Makes several changes, or none if the state that they lead to is invalid.
    pub async fn apply(&self, changes: impl IntoIterator<Item = ConfigChange>) -> Result<()> {
        let (parts, changes) = (&self.0.parts, Vec::from_iter(changes));
        let writer =
            parts.config.writer().ok_or_else(|| error!(Unsupported, "this configuration is read-only"))?;
        for ConfigChange { key, entry, .. } in &changes {
            if entry.is_some() && key.partition != parts.partition {
                let (theirs, ours) = (&key.partition, &parts.partition);
                let error = error!(
                    Unsupported,
                    "an entry for {theirs} would have no effect: this mesh is the partition {ours}"
                );
                return Err(error.at("Partition").context(key));
            }
            let read = !parts.unread_kinds.contains(&key.kind());
            ensure!(
                read,
                Unsupported,
                "{key} would have no effect: this cluster was given the host's own instead"
            );
        }
        let written: Vec<ConfigEntry> = changes.iter().filter_map(|change| change.entry.clone()).collect();
        writer.write(changes).await?;
        lint::warnings(&self.0, &written).await.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(())
    }

    /// One entry, or `None` while it does not exist.
    pub async fn get(&self, key: ConfigKey) -> Result<Watch<Option<ConfigEntry>>> {
        self.0.parts.config.entry(key).await
    }

    /// Every entry of `kind`.
    pub async fn list(&self, kind: ConfigKind) -> Result<Watch<Vec<ConfigEntry>>> {
        self.0.parts.config.entries(kind, self.0.parts.partition.clone()).await
    }

    /// Replaces an entry's body with what `edit` makes of it, or deletes it for `None`. Starts over if
    /// someone else writes the entry meanwhile.
    pub(crate) async fn edit(
        &self,
        key: ConfigKey,
        edit: impl Fn(Option<&ConfigEntry>) -> Result<Option<Body>>,
    ) -> Result<()> {
        let mut watch = self.get(key.clone()).await?;
        clock::within(Duration::from_secs(30), "changing an entry that others keep changing", async {
            loop {
                let current = watch.wait_for(|_| true).await;
                let current = Option::as_ref(&current);
                let meta = current.map(|entry| entry.meta().clone()).unwrap_or_default();
                let key = current.map_or(&key, ConfigEntry::key).clone();
                let change = match edit(current)? {
                    Some(body) => ConfigChange::put(ConfigEntry::new(key, meta, body)?),
                    None => ConfigChange::delete(key),
                };
                match self.apply([change.if_index(current.map_or(0, ConfigEntry::modify_index))]).await {
                    Err(error) if error.kind() == ErrorKind::Conflict => _ = watch.changed().await,
                    outcome => return outcome,
                }
            }
        })
        .await
    }
}
