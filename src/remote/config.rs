//! Config entries.

use http::Method;

use super::{RemoteBackend, call::ApiRequest};
use crate::{
    consul_api::json::{ConfigChangeJson, EntryName},
    mesh::refusals::AffectedProxies,
    model::{
        ConfigEntry, ConfigKind, Partition,
        config::change::ConfigChange,
        document::{Document, UnknownKeys},
    },
    parts::config::{Config, ConfigWriter},
    runtime::{
        BoxFuture,
        error::{ErrorKind, Result, ResultExt, ensure},
        watch::Watch,
    },
};

/// The kinds of entry, besides intentions, that say who is admitted.
const ACCESS_KINDS: [ConfigKind; 4] = [
    ConfigKind::ExportedServices,
    ConfigKind::SamenessGroup,
    ConfigKind::GatewayNetworks,
    ConfigKind::Mesh,
];

impl Config for RemoteBackend {
    fn entries(
        &self,
        kind: ConfigKind,
        partition: Partition,
    ) -> BoxFuture<'_, Result<Watch<Vec<ConfigEntry>>>> {
        let call = ApiRequest::get("/v1/config")
            .segment(&kind.to_string())
            .partition(&partition);
        let mut call = if self.0.is_meshpact {
            call.param("ns", "*")
        } else {
            call
        };
        if ACCESS_KINDS.contains(&kind) {
            call = call.deciding_access_for(AffectedProxies::Partition(partition));
        }
        Box::pin(self.watch(call, move |reply| {
            match reply.is_unknown_kind() {
                true => Ok(Vec::new()),
                false => reply
                    .document()?
                    .items()
                    .iter()
                    .cloned()
                    .map(|entry| read_entry(kind, entry))
                    .collect(),
            }
        }))
    }

    fn partitions(&self) -> BoxFuture<'_, Result<Option<Watch<Vec<Partition>>>>> {
        Box::pin(async {
            if !self.0.is_meshpact {
                return Ok(None);
            }
            let known = self
                .watch(ApiRequest::get("/v1/meshpact/partitions"), |reply| {
                    reply.read::<Option<Vec<Partition>>>()
                })
                .await?;
            Ok(known
                .get()
                .is_some()
                .then(|| known.map(|all| all.clone().unwrap_or_default())))
        })
    }

    fn writer(&self) -> Option<&dyn ConfigWriter> {
        Some(self)
    }
}

impl ConfigWriter for RemoteBackend {
    fn write(&self, mut changes: Vec<ConfigChange>) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            if self.0.is_meshpact {
                let changes: Vec<ConfigChangeJson> =
                    changes.into_iter().map(ConfigChangeJson::from).collect();
                return self
                    .write(ApiRequest::new(Method::POST, "/v1/meshpact/config").json(&changes)?)
                    .await
                    .map(drop);
            }
            // Consul takes one at a time, so what others depend on is written first and deleted last.
            changes.sort_by_key(|change| {
                let rank = ConfigKind::ALL
                    .iter()
                    .position(|kind| *kind == change.key.kind())
                    .unwrap_or_default();
                if change.entry.is_some() {
                    rank
                } else {
                    usize::MAX - rank
                }
            });
            for (written, change) in changes.iter().enumerate() {
                let outcome = self.write_one(change).await.context(&change.key);
                if written == 0 {
                    outcome
                } else {
                    outcome.context(format_args!("{written} changes were made, and then"))
                }?;
            }
            Ok(())
        })
    }
}

impl RemoteBackend {
    async fn write_one(
        &self,
        ConfigChange {
            key,
            entry,
            if_index,
        }: &ConfigChange,
    ) -> Result<()> {
        let call = match entry {
            Some(entry) => ApiRequest::put("/v1/config").json(entry)?,
            None => {
                let call = ApiRequest::new(Method::DELETE, "/v1/config")
                    .segment(&key.kind().to_string())
                    .segment(key.name());
                if key.namespace() == "default" {
                    call
                } else {
                    call.param("ns", key.namespace())
                }
            }
        };
        let call = call.partition(&key.partition);
        let reply = self
            .send_write(
                if_index
                    .iter()
                    .fold(call, |call, index| call.param("cas", index)),
            )
            .await?;
        let advice = match key.kind() {
            ConfigKind::ServiceIntentions => {
                "; use `consul intention create`, or Consul 1.9 or later"
            }
            _ => "",
        };
        ensure!(
            !reply.is_unknown_kind(),
            Unsupported,
            "this Consul has no entries of that kind{advice}"
        );
        let reply = reply.ok()?;
        ensure!(
            reply.text().trim() != "false",
            Conflict,
            "it has been changed meanwhile"
        );
        Ok(())
    }
}

impl From<ConfigChange> for ConfigChangeJson {
    fn from(
        ConfigChange {
            key,
            entry,
            if_index,
        }: ConfigChange,
    ) -> Self {
        let name = EntryName {
            kind: key.kind(),
            name: key.name().into(),
            namespace: key.namespace,
            partition: key.partition,
        };
        Self {
            delete: entry.is_none().then_some(name),
            write: entry,
            if_index,
        }
    }
}

/// What a Consul's defaults and mesh entries ask of Envoy or of its servers is not asked of us, so a
/// field there that we would refuse to store is dropped, with a warning. Dropping one of a router,
/// splitter or resolver would send calls elsewhere, so those fail the calls instead.
fn read_entry(kind: ConfigKind, mut document: Document) -> Result<ConfigEntry> {
    loop {
        match ConfigEntry::read(&document, UnknownKeys::Ignore) {
            Err(error)
                if error.kind() == ErrorKind::Unsupported
                    && matches!(
                        kind,
                        ConfigKind::ServiceDefaults | ConfigKind::ProxyDefaults | ConfigKind::Mesh
                    )
                    && error.field().is_some_and(|field| document.remove(field)) =>
            {
                tracing::warn!(
                    "a {kind} entry sets {}, which has no effect here",
                    error.field().unwrap_or_default()
                );
            }
            Err(error) if ConfigKind::CHAIN.contains(&kind) => {
                return ConfigEntry::unsupported(&document, error.to_string());
            }
            read => return read,
        }
    }
}
