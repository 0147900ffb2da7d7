//! Implements [`Intentions`]: fetches the intentions of each destination and compiles them into a
//! [`Policy`], which is evaluated in this process.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::try_join_all;
use serde::Deserialize;

use super::{
    RemoteBackend, feed::decode, poll::DEFAULT_WAIT, request::ApiRequest, response::ApiResponse,
};
use crate::{
    consul_api::{
        headers::{DEFAULT_POLICY_HEADER, INDEX_HEADER},
        json,
        json::{Intention, IntentionSources},
    },
    feed::topic::{DEFAULT_ACTION, IntentionReach, Topic},
    model::{
        Action, ConfigEntry, ConfigKey, ConfigKind, Partition, ServiceKey,
        config::{
            EntryBody,
            intentions::{IntentionSource, ServiceIntentions},
        },
        document::{Document, UnknownKeys},
    },
    parts::{config::Config, intentions::Intentions},
    policy::intentions::policy::Policy,
    runtime::{
        BoxFuture,
        error::{Result, ResultExt},
        watch::Watch,
    },
};

/// The longest time for which a query for intentions may block on Consul. Consul does not wake a
/// blocking query when its default policy changes or a token is deleted, so only a repeated query
/// detects those changes.
const CONSUL_REFRESH_INTERVAL: Duration = Duration::from_secs(15);

impl Intentions for RemoteBackend {
    fn policy(&self, destination: ServiceKey) -> BoxFuture<'_, Result<Watch<Policy>>> {
        Box::pin(async move {
            if let Some(policy) = self.follow_policy(&destination).await? {
                return Ok(policy);
            }
            let policy = self.poll_policy(destination.clone()).await?;
            if self.0.is_meshpact {
                return Ok(policy);
            }
            self.unless_envoy_checks_callers(policy, destination).await
        })
    }
}

impl RemoteBackend {
    /// Returns `policy`, or a policy that denies everything while Consul has an Envoy extension that may
    /// reject the callers of `destination`. Ignoring the extension would let those callers in.
    async fn unless_envoy_checks_callers(
        &self,
        policy: Watch<Policy>,
        destination: ServiceKey,
    ) -> Result<Watch<Policy>> {
        let own = ConfigKey::for_service(ConfigKind::ServiceDefaults, &destination);
        let shared = ConfigKey::singleton(ConfigKind::ProxyDefaults, &destination.partition)?;
        let defaults = vec![self.entry(own).await?, self.entry(shared).await?];
        Ok(Watch::derive(
            (policy, defaults),
            move |(policy, defaults)| {
                let mut entries = defaults.iter().filter_map(|entry| Option::as_ref(entry));
                let check =
                    entries.find_map(|it| Some((it.key(), it.omissions().access_check.as_ref()?)));
                let Some((key, extension)) = check else {
                    return Policy::clone(&policy);
                };
                tracing::error!(
                    "denying every call to {destination}: {key} has callers checked by the Envoy \
                 extension {extension}, which meshpact cannot run"
                );
                Policy::new(&destination, Action::Deny, [])
            },
        ))
    }

    /// Watches the policy of `destination` with one query for every intention that applies to it, so
    /// that a write of several entries is never seen half applied.
    async fn poll_policy(&self, destination: ServiceKey) -> Result<Watch<Policy>> {
        let name = if destination.namespace.is_default() {
            destination.name.to_string()
        } else {
            format!("{}/{}", destination.namespace, destination.name)
        };
        let match_request = ApiRequest::get("/v1/connect/intentions/match")
            .param("by", "destination")
            .param("name", &name)
            .partition(&destination.partition)
            .for_access_control();
        let wait = self.intentions_wait();
        let backend = self.clone();
        if self.supports_blocking(&match_request).await? {
            let compile_policy = move |response| {
                backend
                    .clone()
                    .compile_policy(destination.clone(), response)
            };
            return self
                .watch_with_wait(match_request, wait, compile_policy)
                .await;
        }
        // The server is a Consul, such as 1.7, whose match endpoint returns no index. The list
        // of all intentions does return one. So block on the list, and repeat the match request
        // whenever the list request returns. The list cannot replace the match, because ACLs
        // may filter a wildcard intention out of the list.
        //
        // The list endpoint ignores the `name` parameter. It is added because watches of the
        // same URL share one query, and each destination needs a query of its own.
        let list_request = ApiRequest::get("/v1/connect/intentions")
            .param("name", name)
            .for_access_control();
        self.watch_with_wait(list_request, wait, move |list_response| {
            let backend = backend.clone();
            let destination = destination.clone();
            let match_request = match_request.clone();
            async move {
                list_response.error_for_status()?;
                let response = backend.0.client.read(&match_request).await?;
                backend.compile_policy(destination, response).await
            }
        })
        .await
    }

    /// Watches the policy of `destination` through the feed, if the server offers that.
    async fn follow_policy(&self, destination: &ServiceKey) -> Result<Option<Watch<Policy>>> {
        let follow = |reach| {
            let partition = destination.partition.clone();
            let mut intentions = decode::filtered_list(move |key, item| {
                if &**key == DEFAULT_ACTION {
                    return Ok(None);
                }
                let intention =
                    read_intention(&Document::from_json(item.json().as_bytes())?, &partition);
                Ok(intention.map(|(entry, source)| (entry, Arc::new(source))))
            });
            self.follow_state(
                Topic::Intentions(destination.clone(), reach),
                move |state| {
                    let Ok(items) = state.items() else {
                        return Ok(None);
                    };
                    let default = items
                        .get(DEFAULT_ACTION)
                        .map(|item| item.decode())
                        .transpose()?;
                    let entries = group_by_entry(intentions(items)?)?;
                    Ok(Some((default.unwrap_or(Action::Deny), entries)))
                },
            )
        };
        let topics = try_join_all(IntentionReach::ALL.map(follow)).await?;
        let Some(topics) = topics.into_iter().collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let create = || Arc::new(combine_topics(destination.clone(), topics));
        let shared = self.0.policies.get_or_create(destination.clone(), create);
        Ok(Some(Watch::clone(&shared).attach(shared)))
    }

    /// Returns the longest time for which a query for intentions may block.
    pub(super) fn intentions_wait(&self) -> Duration {
        if self.0.is_meshpact {
            DEFAULT_WAIT
        } else {
            CONSUL_REFRESH_INTERVAL
        }
    }

    /// Returns whether the response to `request` has an index to block on. Consul 1.7 returns no
    /// index from the match endpoint, and plain polling would leave a new deny intention unenforced
    /// for seconds.
    async fn supports_blocking(&self, request: &ApiRequest) -> Result<bool> {
        if self.0.is_meshpact {
            return Ok(true);
        }
        let response = self
            .0
            .client
            .read(request)
            .await?
            .error_for_status()
            .context(format_args!("cannot read {request}"))?;
        Ok(response.header(INDEX_HEADER).is_some())
    }

    /// Compiles the response of the match endpoint into the policy of `destination`.
    async fn compile_policy(
        self,
        destination: ServiceKey,
        response: ApiResponse,
    ) -> Result<Policy> {
        let declared_default_allows = response
            .header(DEFAULT_POLICY_HEADER)
            .map(|policy| policy == "allow");
        let document = response.document()?;
        let intentions: Vec<_> = document
            .values()
            .flat_map(Document::items)
            .filter_map(|item| read_intention(item, &destination.partition))
            .map(|(key, source)| (key, Arc::new(source)))
            .collect();
        let has_catch_all = intentions.iter().any(|(key, source)| {
            key.name.is_any()
                && source.name.is_any()
                && source.peer.is_none()
                && source.partition.is_none()
        });
        // A meshpact server sends its default policy in a header, but Consul must be probed. If
        // there is a `*` to `*` intention, the probe would match that intention instead of the
        // default, so assume `deny`.
        let default_allows = match declared_default_allows {
            Some(default_allows) => default_allows,
            None => !has_catch_all && self.probe_default_allows().await,
        };
        let default = if default_allows {
            Action::Allow
        } else {
            Action::Deny
        };
        Ok(match group_by_entry(intentions)? {
            Some(entries) => Policy::new(&destination, default, &entries),
            None => deny_all(&destination),
        })
    }

    /// Returns whether Consul's default intention policy is `allow`.
    ///
    /// Consul does not report that policy directly, so this method has Consul check a call from and
    /// to a random service name that no intention can mention. If Consul is unreachable, returns
    /// the result of the last probe. Any other error counts as `deny`.
    async fn probe_default_allows(&self) -> bool {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct CheckResponse {
            allowed: bool,
        }
        let unused_name = uuid::Uuid::new_v4();
        let request = ApiRequest::get("/v1/connect/intentions/check")
            .param("source", unused_name)
            .param("destination", unused_name);
        let default_allows = match self
            .0
            .client
            .read(&request)
            .await
            .and_then(ApiResponse::read::<CheckResponse>)
        {
            Ok(check) => check.allowed,
            Err(error) if error.is_transient() => {
                return self.0.default_allows.load(Relaxed);
            }
            Err(error) => {
                tracing::warn!(
                    %error,
                    "cannot determine the default intention policy; assuming deny"
                );
                false
            }
        };
        self.0.default_allows.store(default_allows, Relaxed);
        default_allows
    }
}

/// One topic's default action and the result of [`group_by_entry`], or `None` while the topic fails.
type TopicIntentions = Option<(Action, Option<Vec<ConfigEntry>>)>;

/// Watches the policy that the topics of `destination` give together.
fn combine_topics(destination: ServiceKey, topics: Vec<Watch<TopicIntentions>>) -> Watch<Policy> {
    let mut policy = Policy::new(&destination, Action::Deny, []);
    Watch::derive(topics, move |topics| {
        // While one topic fails, the others could show half of a write, so the policy stays as it is.
        let working: Option<Vec<_>> = topics.iter().map(|it| Option::as_ref(it)).collect();
        if let Some(topics) = working {
            let default = topics.first().map_or(Action::Deny, |(default, _)| *default);
            let entries: Option<Vec<_>> = topics.iter().map(|(_, it)| it.as_deref()).collect();
            policy = match entries {
                Some(all) => policy
                    .with_default(default)
                    .recompiled(&destination, &all.concat()),
                None => deny_all(&destination),
            };
        }
        policy.clone()
    })
}

/// Groups intentions into the entries that they belong to. Of two intentions with the same source and
/// destination, the first counts. Returns `None` if an intention names a sameness group.
fn group_by_entry(
    intentions: impl IntoIterator<Item = (ConfigKey, Arc<IntentionSource>)>,
) -> Result<Option<Vec<ConfigEntry>>> {
    let mut sources = BTreeMap::<ConfigKey, IntentionSources>::new();
    let mut seen = HashSet::new();
    for (key, source) in intentions {
        if source.sameness_group.is_some() {
            return Ok(None);
        }
        if seen.insert((key.clone(), source.identity(&key))) {
            sources.entry(key).or_default().push(source);
        }
    }
    let entries = sources.into_iter();
    let entries = entries.map(|(key, sources)| intentions_entry(key, sources).map(Some));
    entries.collect()
}

/// Returns the policy of a destination one of whose intentions names a sameness group. The members of
/// the group are not known here, so any caller might be one.
fn deny_all(destination: &ServiceKey) -> Policy {
    tracing::warn!(
        "denying every call to {destination}: one of its intentions names a sameness group"
    );
    Policy::new(destination, Action::Deny, [])
}

/// Reads one intention. An intention that cannot be enforced as written becomes a deny. Returns
/// `None` if the source or destination itself is invalid, in which case the intention can match no
/// caller.
fn read_intention(item: &Document, partition: &Partition) -> Option<(ConfigKey, IntentionSource)> {
    read_as_written(item, partition)
        .inspect_err(|error| {
            tracing::warn!(%error, "treating an intention as a deny because it cannot be enforced");
        })
        .ok()
        .or_else(|| read_as_deny(item, partition))
}

fn read_as_written(item: &Document, partition: &Partition) -> Result<(ConfigKey, IntentionSource)> {
    let intention = item.read::<Intention>(UnknownKeys::Ignore)?;
    intention.check_supported()?;
    split_and_validate(intention, partition)
}

/// Reads only the source and the destination of an intention, and gives it the action `deny`.
fn read_as_deny(item: &Document, partition: &Partition) -> Option<(ConfigKey, IntentionSource)> {
    let mut item = item.clone();
    item.remove("Permissions");
    item.remove("Action");
    let intention = Intention {
        action: Some(Action::Deny),
        ..json::read_or_skip(&item)?
    };
    split_and_validate(intention, partition).ok()
}

/// Splits `intention` into its entry's key and its source, and checks that they would make a valid
/// config entry.
fn split_and_validate(
    intention: Intention,
    partition: &Partition,
) -> Result<(ConfigKey, IntentionSource)> {
    let (key, source) = intention.into_key_and_source(partition)?;
    let source = source.without_metadata();
    intentions_entry(key.clone(), vec![Arc::new(source.clone())])?;
    Ok((key, source))
}

fn intentions_entry(key: ConfigKey, sources: IntentionSources) -> Result<ConfigEntry> {
    ConfigEntry::new(
        key,
        BTreeMap::new(),
        EntryBody::Intentions(ServiceIntentions::new(sources)),
    )
}

impl IntentionSource {
    /// Clears the description, ID and metadata. They do not affect enforcement, and Consul accepts
    /// values for them that meshpact's validation would reject.
    fn without_metadata(mut self) -> Self {
        self.description.clear();
        self.legacy_id.clear();
        self.legacy_meta.clear();
        self
    }
}
