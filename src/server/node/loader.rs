//! Makes a node follow its files, at startup and at each reload.
//!
//! The store remembers what came from the files, so that a later load can remove exactly that:
//!
//! ```text
//! files/<node>   the services, checks and tokens that the node has loaded
//! ```

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    api::role::NodeRole,
    auth::node_tokens::TokenUse,
    config::{Definitions, Hooks},
    registry::{
        from_files::{FileRegistrations, Registered},
        partitions::LocalRegistries,
    },
};
use crate::{
    cluster::store::{record::key_segment, replica::Replica, writer::Writer},
    model::is_default,
    runtime::error::{Error, Quoted, Result, error},
};

/// Loads the files of one server or agent.
pub(crate) struct Loader {
    pub(super) role: Arc<dyn NodeRole>,
    pub(super) hooks: Hooks,
    registries: Arc<LocalRegistries>,
    replica: Arc<Replica>,
    /// Lets one reload run at a time, so that the files that were read last are applied last.
    reloading: tokio::sync::Mutex<()>,
}

/// What the node has loaded. The names of the fields are part of the stored format.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Loaded {
    registered: Registered,
    has_default_token: bool,
    has_dns_token: bool,
}

impl Loader {
    /// Applies the `definitions` with which the node starts, except for their config entries. If
    /// the store refuses writes, logs an error and leaves the node as it is.
    pub(crate) async fn start(
        role: Arc<dyn NodeRole>,
        hooks: Hooks,
        registries: &Arc<LocalRegistries>,
        replica: &Arc<Replica>,
        definitions: &Definitions,
    ) -> Result<Arc<Self>> {
        let loader = Self {
            role,
            hooks,
            registries: registries.clone(),
            replica: replica.clone(),
            reloading: Default::default(),
        };
        let registrations = loader.plan(definitions)?;
        if let Err(error) = loader.apply(registrations, definitions).await {
            replica.ignore_if_read_only(Err(error))?;
            tracing::error!(
                "the store is refusing writes, so the changes in this node's files have not been \
                 applied; reload them once the store has room"
            );
        }
        Ok(Arc::new(loader))
    }

    /// Reads the files again and applies them. The work goes on even if this future is dropped, so
    /// a client that disconnects cannot leave the files half applied.
    pub(super) async fn reload(self: &Arc<Self>) -> Result<()> {
        let loader = self.clone();
        let reloading = tokio::spawn(async move {
            let outcome = loader.read_and_apply().await;
            match &outcome {
                Ok(()) => tracing::info!("reloaded the configuration"),
                Err(error) => tracing::error!(%error, "cannot reload the configuration"),
            }
            outcome
        });
        reloading.await.map_err(cut_short)?
    }

    async fn read_and_apply(&self) -> Result<()> {
        let read = self.hooks.read_config.clone();
        let read = read.ok_or_else(|| error!(Unsupported, "this node has no files to reload"))?;
        let _one_at_a_time = self.reloading.lock().await;
        let reading = tokio::task::spawn_blocking(move || read()?.validate());
        let definitions = reading.await.map_err(cut_short)??;
        let registrations = self.plan(&definitions)?;
        // The entries can still be refused, so they are written before anything else is changed.
        self.role.seed_entries(&definitions.entries).await?;
        self.apply(registrations, &definitions).await?;
        let refused = self.role.sync_after_reload().await;
        let registered = self.loaded()?.registered;
        match refused.iter().find(|(id, _)| registered.has_service_id(id)) {
            Some((id, reason)) => Err(error!(
                Denied,
                "the files are applied, but the servers will not list the service {}: {reason}; give \
                 it a token with its service identity",
                Quoted(id)
            )),
            None => Ok(()),
        }
    }

    /// Works out the registrations, and fails if any of them would be refused.
    fn plan(&self, definitions: &Definitions) -> Result<FileRegistrations> {
        let partition = self.role.home_partition();
        let previous = self.loaded()?.registered;
        FileRegistrations::plan(&self.registries, &partition, definitions, previous)
    }

    async fn apply(&self, registrations: FileRegistrations, files: &Definitions) -> Result<()> {
        registrations.publish_scripts(&self.registries);
        let previous = self.loaded()?;
        let wanted = Loaded {
            registered: registrations.wanted().clone(),
            has_default_token: files.default_token.is_some(),
            has_dns_token: files.dns_token.is_some(),
        };
        // Until everything is applied, remember both the old and the new, so that nothing is left
        // behind if the process dies in between.
        let both = Loaded {
            registered: previous.registered.union(&wanted.registered),
            has_default_token: previous.has_default_token || wanted.has_default_token,
            has_dns_token: previous.has_dns_token || wanted.has_dns_token,
        };
        self.remember(&both).await?;
        for (token_use, secret, is_from_files) in [
            (
                TokenUse::Default,
                &files.default_token,
                both.has_default_token,
            ),
            (TokenUse::Dns, &files.dns_token, both.has_dns_token),
        ] {
            if is_from_files {
                self.role
                    .store_node_token(token_use, secret.clone())
                    .await?;
            }
        }
        registrations.apply(&self.registries).await?;
        self.remember(&wanted).await
    }

    fn loaded(&self) -> Result<Loaded> {
        let record = self.replica.record(&self.key());
        record.map_or_else(|| Ok(Loaded::default()), |record| record.json())
    }

    async fn remember(&self, loaded: &Loaded) -> Result<()> {
        if self.loaded()? == *loaded {
            return Ok(());
        }
        let write = |writer: &mut Writer<'_>| {
            if is_default(loaded) {
                writer.delete(&self.key())
            } else {
                writer.put(&self.key(), loaded)
            }
        };
        self.replica.write(write).await
    }

    fn key(&self) -> String {
        let node = self.registries.node.name.to_ascii_lowercase();
        format!("files/{}", key_segment(&node))
    }
}

fn cut_short(cause: tokio::task::JoinError) -> Error {
    error!(Internal, "the reload was cut short: {cause}")
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").finish_non_exhaustive()
    }
}
