//! `/v1/connect/intentions`: the sources of `service-intentions` entries, one at a time.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use aws_lc_rs::digest;
use axum::extract::Path;
use http::HeaderValue;
use serde_json::json;

use super::service_selector::ServiceSelector;
use crate::{
    consul_api::{headers::DEFAULT_POLICY_HEADER, json::Intention},
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Partition, Scope, ServiceKey,
        config::{EntryBody, intentions::IntentionSource},
        is_default,
    },
    policy::intentions::policy::{covering_keys, origins},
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
            authorizer::{Authorizer, Object},
            rules::Level,
        },
    },
};

/// An intention named in a path: by its ID, or with `exact` by its two ends.
enum Which {
    Id(String),
    Ends(Box<Intention>, Partition),
}

pub(crate) async fn list(api: Api, params: Params) -> Reply {
    let (config, rights) = (api.mesh.config(), api.rights.clone());
    api.block(
        &params,
        config.list(ConfigKind::ServiceIntentions),
        move |entries| RenderedResponse::json(&in_order(readable(entries, &rights))),
    )
    .await
}

pub(crate) async fn read(api: Api, Path(which): Path<String>, params: Params) -> Reply {
    let (which, config) = (
        Which::parse(&which, &params, api.partition())?,
        api.mesh.config(),
    );
    let rights = api.rights.clone();
    let render = move |entries: &Vec<ConfigEntry>| {
        which
            .find(entries, &rights)
            .map_or_else(RenderedResponse::from, |found| {
                RenderedResponse::json(&found)
            })
    };
    api.block(&params, config.list(ConfigKind::ServiceIntentions), render)
        .await
}

pub(super) async fn create(api: Api, params: Params, body: JsonBody) -> Reply {
    let id = uuid::Uuid::new_v4().to_string();
    replace(
        &api,
        None,
        Some(Intention {
            id: id.clone(),
            ..read_body(&params, &body)?
        }),
    )
    .await?;
    json(&json!({"ID": id}))
}

pub(crate) async fn update(
    api: Api,
    Path(which): Path<String>,
    params: Params,
    body: JsonBody,
) -> Reply {
    let (which, given) = (
        Which::parse(&which, &params, api.partition())?,
        read_body(&params, &body)?,
    );
    let found = which.find(
        &api.mesh
            .config()
            .list(ConfigKind::ServiceIntentions)
            .await?
            .get(),
        &api.rights,
    );
    match which {
        Which::Id(id) => {
            replace(
                &api,
                Some(found?),
                Some(Intention {
                    id: id.clone(),
                    ..given
                }),
            )
            .await?;
            json(&json!({"ID": id}))
        }
        Which::Ends(ends, home) => {
            check_ends_agree(&given, &ends, &home)?;
            let Intention {
                description,
                action,
                permissions,
                meta,
                jwt,
                ..
            } = given;
            let id = found.as_ref().map(|old| old.id.clone()).unwrap_or_default();
            replace(
                &api,
                found.ok(),
                Some(Intention {
                    id,
                    description,
                    action,
                    permissions,
                    meta,
                    jwt,
                    ..*ends
                }),
            )
            .await?;
            json(&true)
        }
    }
}

pub(super) async fn delete(api: Api, Path(which): Path<String>, params: Params) -> Reply {
    let which = Which::parse(&which, &params, api.partition())?;
    let found = which.find(
        &api.mesh
            .config()
            .list(ConfigKind::ServiceIntentions)
            .await?
            .get(),
        &api.rights,
    );
    if found.is_ok() || matches!(which, Which::Id(_)) {
        replace(&api, Some(found?), None).await?;
    }
    json(&true)
}

/// In decision order, with each sameness group spelt out as its members.
pub(super) async fn matching(api: Api, params: Params) -> Reply {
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
    let home = api.partition().clone();
    let destinations = names
        .iter()
        .map(|(_, party)| party.key(&home).ok().filter(|_| !by_source))
        .collect();
    let rights = api.rights.clone();
    let render = move |(entries, groups): &(Vec<ConfigEntry>, Vec<ConfigEntry>)| {
        let seen = entries
            .iter()
            .filter(|entry| !by_source || rights.see_entry(entry.key()));
        let all = in_order(seen.flat_map(|entry| expanded(entry, groups)));
        let matches = names.iter().map(|(name, party)| {
            (
                name,
                all.iter()
                    .filter(|it| party.is_covered_by(it, by_source, &home))
                    .collect::<Vec<_>>(),
            )
        });
        RenderedResponse::json(&matches.collect::<BTreeMap<_, _>>())
    };
    let mut response = api
        .block(&params, relevant_entries(&api, destinations), render)
        .await?;
    let default = api
        .mesh
        .intentions()
        .policy("consul")
        .await?
        .get()
        .default_action()
        .to_string();
    response.headers_mut().extend(
        HeaderValue::try_from(default)
            .ok()
            .map(|default| (DEFAULT_POLICY_HEADER, default)),
    );
    Ok(response)
}

/// The entries that can cover `destinations`, or all of them; and the groups.
async fn relevant_entries(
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
    let (keys, mut entries) = (
        destinations
            .iter()
            .flat_map(covering_keys)
            .collect::<BTreeSet<_>>(),
        Vec::new(),
    );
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

/// A misspelt `SourcePeer` would grant to the local service of that name, so unknown keys are refused.
pub(crate) fn read_body(params: &Params, body: &JsonBody) -> Result<Intention> {
    let given: Intention = body.strict_but(&[
        "Hash",
        "CreatedAt",
        "UpdatedAt",
        "DefaultAddr",
        "DefaultPort",
    ])?;
    params.expect_namespace(&given.destination_namespace.to_string())?;
    Ok(given)
}

/// A body may leave out what the query says, but may not say anything else.
fn check_ends_agree(body: &Intention, query: &Intention, home: &Partition) -> Result<()> {
    fn agrees<T: Default + PartialEq>(field: &str, in_body: &T, in_query: &T) -> Result<()> {
        ensure!(
            is_default(in_body) || in_body == in_query,
            Invalid.at(field),
            "differs from the query"
        );
        Ok(())
    }
    agrees("SourceName", &body.source_name, &query.source_name)?;
    agrees("SourceNS", &body.source_namespace, &query.source_namespace)?;
    agrees("SourcePeer", &body.source_peer, &query.source_peer)?;
    agrees(
        "SourcePartition",
        &body.source_partition.clone().filter(|given| given != home),
        &query.source_partition,
    )?;
    agrees("SourceSamenessGroup", &body.source_sameness_group, &None)?;
    agrees(
        "DestinationName",
        &body.destination_name,
        &query.destination_name,
    )?;
    agrees(
        "DestinationNS",
        &body.destination_namespace,
        &query.destination_namespace,
    )
}

/// Takes `old` out of its entry and puts `new` in, in one write.
async fn replace(api: &Api, old: Option<Intention>, new: Option<Intention>) -> Result<()> {
    new.iter().try_for_each(Intention::check_supported)?;
    let split = |intention: Intention| intention.split(api.partition());
    let (old, new) = (old.map(split).transpose()?, new.map(split).transpose()?);
    let Some((key, _)) = old.as_ref().or(new.as_ref()) else {
        return Ok(());
    };
    api.rights.need(Level::Write, Object::entry(key))?;
    ensure!(
        new.as_ref().is_none_or(|new| new.0 == *key),
        Invalid.at("DestinationName"),
        "cannot be changed; make a new intention"
    );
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
            let duplicate = body
                .sources
                .iter()
                .any(|source| source.identity(key) == new.identity(key));
            ensure!(
                !duplicate,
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

fn in_order(intentions: impl Iterator<Item = Intention>) -> Vec<Intention> {
    let mut intentions: Vec<_> = intentions.collect();
    intentions.sort_by_key(|intention| Reverse(intention.precedence));
    intentions
}

fn readable(entries: &[ConfigEntry], rights: &Authorizer) -> impl Iterator<Item = Intention> {
    entries
        .iter()
        .filter(|entry| rights.see_entry(entry.key()))
        .flat_map(flatten)
}

fn flatten(entry: &ConfigEntry) -> impl Iterator<Item = Intention> {
    entry
        .as_intentions()
        .into_iter()
        .flat_map(|body| &body.sources)
        .map(|source| single(entry, source))
}

fn expanded(entry: &ConfigEntry, groups: &[ConfigEntry]) -> Vec<Intention> {
    let sources = entry
        .as_intentions()
        .into_iter()
        .flat_map(|body| &body.sources);
    let per_origin = sources.flat_map(|source| {
        origins(source, entry.key(), groups)
            .into_iter()
            .map(|Scope { partition, peer }| Intention {
                source_partition: Some(partition)
                    .filter(|partition| partition != entry.key().partition()),
                source_peer: peer,
                source_sameness_group: None,
                ..single(entry, source)
            })
    });
    per_origin.collect()
}

fn single(entry: &ConfigEntry, source: &IntentionSource) -> Intention {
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

/// Older clients act on intentions by ID, so one that was written as part of an entry gets one too.
fn derived_id(key: &ConfigKey, source: &IntentionSource) -> String {
    let ends = RenderedResponse::json(&(key.namespace(), key.name(), source.identity(key))).body;
    let hash = digest::digest(&digest::SHA256, &ends);
    uuid::Uuid::from_bytes(hash.as_ref().first_chunk().copied().unwrap_or_default()).to_string()
}

impl Which {
    fn parse(segment: &str, params: &Params, home: &Partition) -> Result<Self> {
        if segment != "exact" {
            return Ok(Self::Id(segment.into()));
        }
        ensure!(
            params.namespace()?.is_default(),
            Invalid.at("ns"),
            "write it in the names, as namespace/name"
        );
        let (source, destination) = (
            ServiceSelector::of(params, "source")?,
            ServiceSelector::of(params, "destination")?,
        );
        ensure!(
            destination.peer.is_none() && destination.elsewhere(home).is_none(),
            Invalid.at("destination"),
            "intentions protect the services of their own partition only"
        );
        Ok(Self::Ends(
            Box::new(Intention {
                source_partition: source.elsewhere(home),
                source_peer: source.peer,
                source_namespace: source.namespace,
                source_name: Some(source.name),
                destination_namespace: destination.namespace,
                destination_name: Some(destination.name),
                ..Intention::default()
            }),
            home.clone(),
        ))
    }

    fn find(&self, entries: &[ConfigEntry], rights: &Authorizer) -> Result<Intention> {
        let ends = |intention: &Intention, home| {
            intention
                .clone()
                .split(home)
                .ok()
                .map(|(key, source)| (source.identity(&key), key))
        };
        let found = readable(entries, rights).find(|intention| match self {
            Self::Id(id) => intention.id == *id,
            Self::Ends(wanted, home) => {
                intention.source_name == wanted.source_name
                    && ends(intention, home) == ends(wanted, home)
            }
        });
        found.ok_or_else(|| error!(NotFound, "there is no such intention"))
    }
}
