//! The handlers for `/v1/connect/intentions`.
//!
//! Intentions are stored in `service-intentions` config entries, with one entry for each
//! destination. This API presents each source in such an entry as a separate intention.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use aws_lc_rs::digest;
use axum::extract::Path;
use http::HeaderValue;
use serde_json::json;

use super::{ServerApi, host_policy, refusal, service_selector::ServiceSelector};
use crate::{
    consul_api::{headers::DEFAULT_POLICY_HEADER, json::Intention},
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Partition, Scope, ServiceKey,
        config::{EntryBody, intentions::IntentionSource},
        is_default,
    },
    policy::intentions::policy::{intention_keys_for, source_scopes},
    runtime::{
        error::{Quoted, Result, ResultExt, ensure, error},
        watch::Watch,
    },
    server::node::{
        api::{
            Api,
            reply::{RenderedResponse, Reply, json},
            request::{JsonBody, Params},
        },
        auth::{
            authorizer::{AclObject, Authorizer},
            rules::Level,
        },
    },
};

/// The intention that a URL refers to.
enum IntentionRef {
    /// The path holds the intention's ID.
    Id(String),
    /// The path ends in `exact`, and the query names the source and the destination. The
    /// `Intention` has only its source and destination fields set, and the `Partition` is the
    /// request's.
    Exact(Box<Intention>, Partition),
}

/// Lists the intentions that the token may read, highest precedence first.
pub(crate) async fn list(api: Api, params: Params) -> Reply {
    ensure_entries_are_enforced(&api)?;
    let config = api.mesh.config();
    let authorizer = api.authorizer.clone();
    refusal::blocking_query(
        &api,
        &params,
        config.list(ConfigKind::ServiceIntentions),
        move |entries| {
            RenderedResponse::json(&sorted_by_precedence(readable_intentions(
                entries,
                &authorizer,
            )))
        },
    )
    .await
}

pub(crate) async fn read(api: Api, Path(reference): Path<String>, params: Params) -> Reply {
    ensure_entries_are_enforced(&api)?;
    let reference = IntentionRef::parse(&reference, &params, api.partition())?;
    let candidates = reference.candidates(&api).await;
    let authorizer = api.authorizer.clone();
    let render = move |entries: &Vec<ConfigEntry>| {
        reference
            .find(entries, &authorizer)
            .map_or_else(RenderedResponse::from, |existing| {
                RenderedResponse::json(&existing)
            })
    };
    refusal::blocking_query(&api, &params, std::future::ready(candidates), render).await
}

/// Creates an intention, and responds with its new ID.
pub(super) async fn create(api: Api, params: Params, body: JsonBody) -> Reply {
    let id = uuid::Uuid::new_v4().to_string();
    replace(
        &api,
        None,
        Some(Intention {
            id: id.clone(),
            ..parse_body(&params, &body)?
        }),
    )
    .await?;
    json(&json!({"ID": id}))
}

/// Replaces an intention. If the path ends in `exact`, creates the intention if it does not exist.
pub(crate) async fn update(
    api: Api,
    Path(reference): Path<String>,
    params: Params,
    body: JsonBody,
) -> Reply {
    let reference = IntentionRef::parse(&reference, &params, api.partition())?;
    let submitted = parse_body(&params, &body)?;
    let entries = reference.candidates(&api).await?.get();
    let existing = reference.find(&entries, &api.authorizer);
    match reference {
        IntentionRef::Id(id) => {
            replace(
                &api,
                Some(existing?),
                Some(Intention {
                    id: id.clone(),
                    ..submitted
                }),
            )
            .await?;
            json(&json!({"ID": id}))
        }
        IntentionRef::Exact(exact, local_partition) => {
            check_body_matches_query(&submitted, &exact, &local_partition)?;
            let Intention {
                description,
                action,
                permissions,
                meta,
                jwt,
                ..
            } = submitted;
            let id = existing
                .as_ref()
                .map(|old| old.id.clone())
                .unwrap_or_default();
            replace(
                &api,
                existing.ok(),
                Some(Intention {
                    id,
                    description,
                    action,
                    permissions,
                    meta,
                    jwt,
                    ..*exact
                }),
            )
            .await?;
            json(&true)
        }
    }
}

/// Deletes an intention. A missing intention is an error only if it was named by ID.
pub(super) async fn delete(api: Api, Path(reference): Path<String>, params: Params) -> Reply {
    let reference = IntentionRef::parse(&reference, &params, api.partition())?;
    let entries = reference.candidates(&api).await?.get();
    let existing = reference.find(&entries, &api.authorizer);
    if existing.is_ok() || matches!(reference, IntentionRef::Id(_)) {
        replace(&api, Some(existing?), None).await?;
    }
    json(&true)
}

/// Lists the intentions that match each `?name`, in the order in which they are evaluated. `?by`
/// says whether the names are sources or destinations. A sameness group is expanded into one
/// intention for each of its members.
pub(super) async fn matching(api: ServerApi, params: Params) -> Reply {
    let by_source = match params.required("by")? {
        "source" => true,
        "destination" => false,
        other => {
            return Err(
                error!(Invalid, "{} is not source or destination", Quoted(other))
                    .at("by")
                    .into(),
            );
        }
    };
    params.required("name")?;
    let names = params
        .all("name")
        .map(|name| Ok((name.to_owned(), ServiceSelector::parse(name).at("name")?)))
        .collect::<Result<Vec<_>>>()?;
    let local_partition = api.partition().clone();
    // This is `None` if the names are sources or include a wildcard, because any entry can match
    // then.
    let destinations: Option<Vec<_>> = names
        .iter()
        .map(|(_, selector)| selector.key(&local_partition).ok().filter(|_| !by_source))
        .collect();
    if let Some(destinations) = &destinations
        && api.server.cluster.customized.intentions
    {
        let by_name = names
            .into_iter()
            .map(|(name, _)| name)
            .zip(destinations.clone())
            .collect();
        return host_policy::matching_intentions(&api, &params, by_name).await;
    }
    ensure_entries_are_enforced(&api)?;
    let authorizer = api.authorizer.clone();
    let render = move |(entries, groups): &(Vec<ConfigEntry>, Vec<ConfigEntry>)| {
        // A match by destination is not filtered, because a proxy must see every intention that
        // denies. The route has already required read access to the intentions of each name.
        let visible = entries
            .iter()
            .filter(|entry| !by_source || authorizer.can_see_config_entry(entry.key()));
        let all =
            sorted_by_precedence(visible.flat_map(|entry| expand_sameness_groups(entry, groups)));
        let matches = names.iter().map(|(name, selector)| {
            (
                name,
                all.iter()
                    .filter(|intention| {
                        selector.is_covered_by(intention, by_source, &local_partition)
                    })
                    .collect::<Vec<_>>(),
            )
        });
        RenderedResponse::json(&matches.collect::<BTreeMap<_, _>>())
    };
    let mut response = refusal::blocking_query(
        &api,
        &params,
        watch_relevant_entries(&api, destinations),
        render,
    )
    .await?;
    // The compiled policy of every service includes the default action, so the service name
    // `consul` below is an arbitrary choice.
    let default_action = api
        .mesh
        .intentions()
        .policy("consul")
        .await?
        .get()
        .default_action()
        .to_string();
    if let Ok(value) = HeaderValue::try_from(default_action) {
        response.headers_mut().insert(DEFAULT_POLICY_HEADER, value);
    }
    Ok(response)
}

/// Fails if the host program has replaced the cluster's `Intentions` part. The intentions cannot be
/// listed then: that trait answers for one destination at a time, and any `service-intentions`
/// entries that are stored have no effect.
fn ensure_entries_are_enforced(api: &Api) -> Result<()> {
    ensure!(
        api.mesh.reads_entries_of(ConfigKind::ServiceIntentions),
        Unsupported,
        "the host's own `Intentions` cannot be listed; ask /v1/connect/intentions/match for one \
         destination"
    );
    Ok(())
}

/// Watches the entries that can apply to `destinations`, or all intention entries if `destinations`
/// is `None`. The second list holds the sameness groups.
async fn watch_relevant_entries(
    api: &Api,
    destinations: Option<Vec<ServiceKey>>,
) -> Result<Watch<(Vec<ConfigEntry>, Vec<ConfigEntry>)>> {
    let config = api.mesh.config();
    let groups = config.list(ConfigKind::SamenessGroup).await?;
    let Some(destinations) = destinations else {
        return Ok(config
            .list(ConfigKind::ServiceIntentions)
            .await?
            .combine(&groups, |all, groups| (all.clone(), groups.clone())));
    };
    let keys = destinations
        .iter()
        .flat_map(intention_keys_for)
        .collect::<BTreeSet<_>>();
    let mut entries = Vec::new();
    for key in keys {
        entries.push(config.get(key).await?);
    }
    Ok(Watch::derive((entries, groups), |(entries, groups)| {
        (
            entries
                .iter()
                .filter_map(|entry| Option::clone(entry))
                .collect(),
            Vec::clone(&groups),
        )
    }))
}

/// Parses an intention. Unknown fields are refused, because a misspelt `SourcePeer` would otherwise
/// grant access to the local service with the same name.
pub(crate) fn parse_body(params: &Params, body: &JsonBody) -> Result<Intention> {
    let submitted: Intention = body.parse_strict_ignoring(&[
        "Hash",
        "CreatedAt",
        "UpdatedAt",
        "DefaultAddr",
        "DefaultPort",
    ])?;
    params.check_namespace_matches(&submitted.destination_namespace.to_string())?;
    ensure!(
        submitted
            .destination_partition
            .as_ref()
            .is_none_or(|it| *it == params.partition),
        Invalid.at("DestinationPartition"),
        "differs from the query"
    );
    Ok(submitted)
}

/// Checks that the body names the same source and destination as the query, or omits them.
fn check_body_matches_query(
    body: &Intention,
    query: &Intention,
    local_partition: &Partition,
) -> Result<()> {
    fn check_field<T: Default + PartialEq>(field: &str, in_body: &T, in_query: &T) -> Result<()> {
        ensure!(
            is_default(in_body) || in_body == in_query,
            Invalid.at(field),
            "differs from the query"
        );
        Ok(())
    }
    check_field("SourceName", &body.source_name, &query.source_name)?;
    check_field("SourceNS", &body.source_namespace, &query.source_namespace)?;
    check_field("SourcePeer", &body.source_peer, &query.source_peer)?;
    check_field(
        "SourcePartition",
        &body
            .source_partition
            .clone()
            .filter(|submitted| submitted != local_partition),
        &query.source_partition,
    )?;
    check_field("SourceSamenessGroup", &body.source_sameness_group, &None)?;
    check_field(
        "DestinationName",
        &body.destination_name,
        &query.destination_name,
    )?;
    check_field(
        "DestinationNS",
        &body.destination_namespace,
        &query.destination_namespace,
    )
}

/// Removes `old` from its config entry and adds `new`, in one write. Deletes the entry if no
/// sources are left.
async fn replace(api: &Api, old: Option<Intention>, new: Option<Intention>) -> Result<()> {
    if let Some(new) = &new {
        new.check_supported()?;
    }
    let to_key_and_source = |intention: Intention| intention.into_key_and_source(api.partition());
    let old = old.map(to_key_and_source).transpose()?;
    let new = new.map(to_key_and_source).transpose()?;
    let Some((key, _)) = old.as_ref().or(new.as_ref()) else {
        return Ok(());
    };
    api.authorizer
        .require(Level::Write, AclObject::config_entry(key))?;
    ensure!(
        new.as_ref().is_none_or(|(new_key, _)| new_key == key),
        Invalid.at("DestinationName"),
        "cannot be changed; make a new intention"
    );
    let [old_source, new_source] = [&old, &new].map(|it| it.as_ref().map(|(_, source)| source));
    if let Some(source) = new_source.or(old_source) {
        let subject = format!("the intention for {} in {key}", source.name);
        api.audit.note_edit(subject, old_source, new_source);
    }
    let edit = |entry: Option<&ConfigEntry>| {
        let mut body = entry
            .and_then(ConfigEntry::as_intentions)
            .cloned()
            .unwrap_or_default();
        body.sources.retain(|source| {
            old.as_ref()
                .is_none_or(|(_, old)| old.identity(key) != source.identity(key))
        });
        if let Some((_, new)) = &new {
            let is_duplicate = body
                .sources
                .iter()
                .any(|source| source.identity(key) == new.identity(key));
            ensure!(
                !is_duplicate,
                Conflict,
                "duplicate intention found: {} => {} exists already",
                new.name,
                key.name()
            );
            body.sources.push(Arc::new(new.clone()));
        }
        Ok((!body.sources.is_empty()).then_some(EntryBody::Intentions(body)))
    };
    api.mesh.config().edit(key.clone(), edit).await.map(drop)
}

/// Sorts intentions by precedence, highest first.
pub(super) fn sorted_by_precedence(intentions: impl Iterator<Item = Intention>) -> Vec<Intention> {
    let mut intentions: Vec<_> = intentions.collect();
    intentions.sort_by_key(|intention| Reverse(intention.precedence));
    intentions
}

/// Returns the intentions in those `entries` that the token may read.
fn readable_intentions(
    entries: &[ConfigEntry],
    authorizer: &Authorizer,
) -> impl Iterator<Item = Intention> {
    entries
        .iter()
        .filter(|entry| authorizer.can_see_config_entry(entry.key()))
        .flat_map(intentions_in)
}

fn intentions_in(entry: &ConfigEntry) -> impl Iterator<Item = Intention> {
    entry
        .as_intentions()
        .into_iter()
        .flat_map(|body| &body.sources)
        .map(|source| to_intention(entry, source))
}

/// Returns the intentions in `entry`, with a separate intention for each member of a sameness
/// group.
pub(super) fn expand_sameness_groups(
    entry: &ConfigEntry,
    groups: &[ConfigEntry],
) -> Vec<Intention> {
    let sources = entry
        .as_intentions()
        .into_iter()
        .flat_map(|body| &body.sources);
    let per_scope = sources.flat_map(|source| {
        source_scopes(source, entry.key(), groups)
            .into_iter()
            .map(|Scope { partition, peer }| Intention {
                source_partition: Some(partition)
                    .filter(|partition| partition != entry.key().partition()),
                source_peer: peer,
                source_sameness_group: None,
                ..to_intention(entry, source)
            })
    });
    per_scope.collect()
}

/// Converts one source of `entry` to the API's form of an intention.
pub(super) fn to_intention(entry: &ConfigEntry, source: &IntentionSource) -> Intention {
    let key = entry.key();
    Intention {
        id: if source.legacy_id.is_empty() {
            derived_id(key, source)
        } else {
            source.legacy_id.clone()
        },
        description: source.description.clone(),
        source_namespace: source.namespace_in(key),
        source_name: Some(source.name.clone()),
        source_partition: source.partition.clone(),
        source_peer: source.peer.clone(),
        source_sameness_group: source.sameness_group.clone(),
        destination_namespace: key.namespace.clone(),
        destination_name: Some(key.name.clone()),
        destination_partition: None,
        source_type: "consul".into(),
        action: source.action,
        permissions: source.permissions.clone(),
        meta: source.legacy_meta.clone(),
        precedence: source.precedence,
        create_index: entry.create_index(),
        modify_index: entry.modify_index(),
        jwt: serde_json::Value::Null,
    }
}

/// Derives a stable ID from an intention's source and destination. Older clients refer to
/// intentions by ID, so an intention that was written as part of a config entry needs an ID too.
fn derived_id(key: &ConfigKey, source: &IntentionSource) -> String {
    let identity =
        RenderedResponse::json(&(key.namespace(), key.name(), source.identity(key))).body;
    let hash = digest::digest(&digest::SHA256, &identity);
    uuid::Uuid::from_bytes(hash.as_ref().first_chunk().copied().unwrap_or_default()).to_string()
}

impl IntentionRef {
    /// Parses the last `segment` of the path and, if that is `exact`, the query's `?source` and
    /// `?destination`.
    fn parse(segment: &str, params: &Params, local_partition: &Partition) -> Result<Self> {
        if segment != "exact" {
            return Ok(Self::Id(segment.into()));
        }
        ensure!(
            params.namespace()?.is_default(),
            Invalid.at("ns"),
            "is not supported here; write the source and destination as namespace/name"
        );
        let source = ServiceSelector::from_param(params, "source")?;
        let destination = ServiceSelector::from_param(params, "destination")?;
        ensure!(
            destination.peer.is_none() && destination.other_partition(local_partition).is_none(),
            Invalid.at("destination"),
            "intentions protect the services of their own partition only"
        );
        Ok(Self::Exact(
            Box::new(Intention {
                source_partition: source.other_partition(local_partition),
                source_peer: source.peer,
                source_namespace: source.namespace,
                source_name: Some(source.name),
                destination_namespace: destination.namespace,
                destination_name: Some(destination.name),
                ..Intention::default()
            }),
            local_partition.clone(),
        ))
    }

    /// Watches the entries that can hold the intention. An ID does not say which entry that is.
    async fn candidates(&self, api: &Api) -> Result<Watch<Vec<ConfigEntry>>> {
        let config = api.mesh.config();
        let Self::Exact(exact, local_partition) = self else {
            return config.list(ConfigKind::ServiceIntentions).await;
        };
        let Ok((key, _)) = exact.clone().into_key_and_source(local_partition) else {
            return Ok(Watch::fixed(Vec::new()));
        };
        let entry = config.get(key).await?;
        Ok(entry.map(|entry| entry.iter().cloned().collect()))
    }

    /// Finds the intention among the entries that the token may read.
    fn find(&self, entries: &[ConfigEntry], authorizer: &Authorizer) -> Result<Intention> {
        let identity = |intention: &Intention, local_partition| {
            intention
                .clone()
                .into_key_and_source(local_partition)
                .ok()
                .map(|(key, source)| (source.identity(&key), key))
        };
        let existing = readable_intentions(entries, authorizer).find(|intention| match self {
            Self::Id(id) => intention.id == *id,
            Self::Exact(exact, local_partition) => {
                intention.source_name == exact.source_name
                    && identity(intention, local_partition) == identity(exact, local_partition)
            }
        });
        existing.ok_or_else(|| error!(NotFound, "there is no such intention"))
    }
}
