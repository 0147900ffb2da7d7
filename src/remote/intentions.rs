//! Intentions, fetched per destination and decided here.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use serde::Deserialize;

use super::{RemoteBackend, call::ApiRequest, poll::USUAL_WAIT, reply::ApiResponse};
use crate::{
    consul_api::{
        headers::{DEFAULT_POLICY_HEADER, INDEX_HEADER},
        json,
        json::{Intention, IntentionSources},
    },
    mesh::refusals::AffectedProxies,
    model::{
        Action, ConfigEntry, ConfigKey, Partition, ServiceKey,
        config::{
            EntryBody,
            intentions::{IntentionSource, ServiceIntentions},
        },
        document::{Document, UnknownKeys},
    },
    parts::intentions::Intentions,
    policy::intentions::policy::Policy,
    runtime::{
        BoxFuture,
        error::{Result, ResultExt},
        watch::Watch,
    },
};

/// Consul wakes no query when its default policy changes or a token is deleted, so the query is repeated this often.
const CONSUL_REFRESH: Duration = Duration::from_secs(15);

impl Intentions for RemoteBackend {
    /// One query for all that covers the destination, so that a write of several entries is seen whole.
    fn policy(&self, destination: ServiceKey) -> BoxFuture<'_, Result<Watch<Policy>>> {
        let name = match destination.namespace.is_default() {
            true => destination.name.to_string(),
            false => format!("{}/{}", destination.namespace, destination.name),
        };
        let dependents = AffectedProxies::Service(destination.clone());
        let matching = ApiRequest::get("/v1/connect/intentions/match")
            .param("by", "destination")
            .param("name", &name)
            .partition(&destination.partition)
            .deciding_access_for(dependents.clone());
        let wait = if self.0.is_meshpact {
            USUAL_WAIT
        } else {
            CONSUL_REFRESH
        };
        Box::pin(async move {
            let api = self.clone();
            if self.gives_an_index(&matching).await? {
                let compile = move |reply| api.clone().compile(destination.clone(), reply);
                return self.watch_with(matching, wait, compile).await;
            }
            // The list has an index, and so says when to ask again. It is no substitute, since ACLs may
            // filter a wildcard out of it. Consul ignores `name`, which keeps destinations' watches apart.
            let list = ApiRequest::get("/v1/connect/intentions")
                .param("name", name)
                .deciding_access_for(dependents);
            self.watch_with(list, wait, move |listed| {
                let (api, destination, matching) =
                    (api.clone(), destination.clone(), matching.clone());
                async move {
                    listed.ok()?;
                    let reply = api.0.client.read(&matching).await?;
                    api.compile(destination, reply).await
                }
            })
            .await
        })
    }
}

impl RemoteBackend {
    /// Consul 1.7 gives none for a match, and polling would leave a new deny unenforced for seconds.
    async fn gives_an_index(&self, call: &ApiRequest) -> Result<bool> {
        if self.0.is_meshpact {
            return Ok(true);
        }
        let reply = self
            .0
            .client
            .read(call)
            .await?
            .ok()
            .context(format_args!("cannot read {call}"))?;
        Ok(reply.header(INDEX_HEADER).is_some())
    }

    async fn compile(self, destination: ServiceKey, reply: ApiResponse) -> Result<Policy> {
        let stated = reply
            .header(DEFAULT_POLICY_HEADER)
            .map(|policy| policy == "allow");
        let document = reply.document()?;
        let (mut sources, mut seen) = (
            BTreeMap::<ConfigKey, IntentionSources>::new(),
            HashSet::new(),
        );
        for item in document.values().flat_map(Document::items) {
            let Some((key, source)) = read_intention(item, &destination.partition) else {
                continue;
            };
            // Its members are unknown here, so no caller could be shown to be outside it.
            if source.sameness_group.is_some() {
                tracing::warn!(
                    "denying every call to {destination}: one of its intentions names a sameness group"
                );
                return Ok(Policy::new(&destination, Action::Deny, []));
            }
            if seen.insert((key.clone(), source.identity(&key))) {
                sources.entry(key).or_default().push(Arc::new(source));
            }
        }
        let is_everyone = |it: &Arc<IntentionSource>| {
            it.name.is_any() && it.peer.is_none() && it.partition.is_none()
        };
        let covers_everyone = sources
            .iter()
            .any(|(key, sources)| key.name.is_any() && sources.iter().any(is_everyone));
        let allows = match stated {
            Some(allows) => allows,
            None => !covers_everyone && self.allows_strangers().await,
        };
        let entries = sources
            .into_iter()
            .map(|(key, sources)| entry(key, sources))
            .collect::<Result<Vec<_>>>()?;
        Ok(Policy::new(
            &destination,
            if allows { Action::Allow } else { Action::Deny },
            &entries,
        ))
    }

    /// Consul does not state its default policy, but shows it for a pair that no intention can name.
    /// While it cannot be asked its last answer stands. Any other doubt means deny.
    async fn allows_strangers(&self) -> bool {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Verdict {
            allowed: bool,
        }
        let stranger = uuid::Uuid::new_v4();
        let call = ApiRequest::get("/v1/connect/intentions/check")
            .param("source", stranger)
            .param("destination", stranger);
        let allows = match self
            .0
            .client
            .read(&call)
            .await
            .and_then(ApiResponse::read::<Verdict>)
        {
            Ok(verdict) => verdict.allowed,
            Err(error) if error.is_transient() => {
                return self.0.default_allows.load(Relaxed);
            }
            Err(error) => {
                tracing::warn!(%error, "cannot learn the default intention policy, and so taking it as deny");
                false
            }
        };
        self.0.default_allows.store(allows, Relaxed);
        allows
    }
}

/// An intention that we cannot enforce as it is written denies. `None` if it can match no caller.
fn read_intention(item: &Document, partition: &Partition) -> Option<(ConfigKey, IntentionSource)> {
    let as_written = item
        .read::<Intention>(UnknownKeys::Ignore)
        .and_then(|intention| {
            intention.check_supported()?;
            let (key, source) = intention.split(partition)?;
            let source = IntentionSource::enforced_part(source);
            entry(key.clone(), vec![Arc::new(source.clone())]).map(|_| (key, source))
        });
    as_written
        .inspect_err(
            |error| tracing::warn!(%error, "an intention cannot be enforced, and so denies"),
        )
        .ok()
        .or_else(|| {
            let mut bare = item.clone();
            _ = (bare.remove("Permissions"), bare.remove("Action"));
            let (key, source) = Intention {
                action: Some(Action::Deny),
                ..json::read_or_skip(&bare)?
            }
            .split(partition)
            .ok()?;
            let source = source.enforced_part();
            entry(key.clone(), vec![Arc::new(source.clone())])
                .ok()
                .map(|_| (key, source))
        })
}

fn entry(key: ConfigKey, sources: IntentionSources) -> Result<ConfigEntry> {
    ConfigEntry::new(
        key,
        BTreeMap::new(),
        EntryBody::Intentions(ServiceIntentions::new(sources)),
    )
}

impl IntentionSource {
    /// Without the notes for people, which Consul's rules allow more of than ours.
    fn enforced_part(mut self) -> Self {
        (self.description, self.legacy_id, self.legacy_meta) = Default::default();
        self
    }
}
