//! The handlers for config entries, and for the lists of partitions and exported services.

use std::collections::BTreeMap;

use axum::extract::Path;
use serde_json::json;

use super::{ServerApi, host_policy, refusal};
use crate::{
    consul_api::json::ConfigChangeJson,
    mesh::monitored::ACCESS_CONTROL_KINDS,
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Partition, ServiceKey, config::change::ConfigChange,
    },
    policy::config_snapshot::EntryMap,
    runtime::{
        error::{ErrorKind, Result, ensure, error, try_map_items},
        watch::Watch,
    },
    server::node::{
        api::{
            Api,
            reply::{RenderedResponse, Reply, json},
            request::{JsonBody, Params},
        },
        auth::authorizer::Authorizer,
    },
};

/// Lists the entries of one kind in the namespace `?ns`, or in every namespace if that is `*`.
pub(crate) async fn list(api: ServerApi, Path(kind): Path<String>, params: Params) -> Reply {
    let kind = kind.parse()?;
    let namespace = params.text("ns").unwrap_or("default").to_ascii_lowercase();
    let authorizer = api.authorizer.clone();
    query_entries(
        &api,
        &params,
        kind,
        watch_entries(&api, kind),
        move |(entries, groups)| {
            let entries_in_namespace = entries
                .iter()
                .filter(|entry| namespace == "*" || entry.key().namespace() == namespace);
            RenderedResponse::list(
                entries_in_namespace.filter_map(|entry| visible_part(&authorizer, entry, groups)),
            )
        },
    )
    .await
}

pub(crate) async fn read(
    api: ServerApi,
    Path((kind, name)): Path<(String, String)>,
    params: Params,
) -> Reply {
    let key = parse_key(&kind, &name, &params)?;
    let authorizer = api.authorizer.clone();
    query_entries(
        &api,
        &params,
        key.kind(),
        watch_entry(&api, key.clone()),
        move |(entry, groups)| match entry
            .as_ref()
            .and_then(|entry| visible_part(&authorizer, entry, groups))
        {
            Some(entry) => RenderedResponse::json(&entry),
            // `consul services export` looks for the first words.
            None => error!(NotFound, "Config entry not found for {key}").into(),
        },
    )
    .await
}

/// Runs a blocking query for entries of `kind`. `render` also gets the sameness groups from
/// `with_sameness_groups`. While the backend of the `Config` part refuses this server's
/// credentials, a query for a kind that controls access gets a 403. Other kinds are still served.
async fn query_entries<T: Clone + Send + Sync + 'static>(
    api: &Api,
    params: &Params,
    kind: ConfigKind,
    open: impl Future<Output = Result<Watch<T>>>,
    render: impl Fn(&(T, Vec<ConfigEntry>)) -> RenderedResponse + Send + Sync + 'static,
) -> Reply {
    let open = with_sameness_groups(api, open);
    if kind == ConfigKind::ServiceIntentions || ACCESS_CONTROL_KINDS.contains(&kind) {
        refusal::blocking_query(api, params, open, render).await
    } else {
        api.blocking_query(params, open, render).await
    }
}

/// Returns whether the entries of `kind` are derived from an `Exports` part that the host program
/// has replaced or wrapped, rather than read from the cluster's `Config`.
fn is_derived(api: &ServerApi, kind: ConfigKind) -> bool {
    kind == ConfigKind::ExportedServices && api.server.cluster.customized.exports
}

/// Refuses a write to an entry that clients read in derived form. The host program's wrapper around
/// `Exports` may add or hide exports. A client that wrote the derived entry back would store the
/// added exports, and delete the hidden ones.
fn ensure_not_derived(api: &ServerApi, kind: ConfigKind) -> Result<()> {
    ensure!(
        !is_derived(api, kind),
        Unsupported,
        "{kind} is derived from the host's own `Exports`, so only the host can change it"
    );
    Ok(())
}

async fn watch_entries(api: &ServerApi, kind: ConfigKind) -> Result<Watch<Vec<ConfigEntry>>> {
    if !is_derived(api, kind) {
        return api.mesh.config().list(kind).await;
    }
    let entry = host_policy::watch_exports_entry(api).await?;
    Ok(entry.map(|entry| entry.iter().cloned().collect()))
}

pub(super) async fn watch_entry_map(api: &ServerApi, kind: ConfigKind) -> Result<Watch<EntryMap>> {
    if !is_derived(api, kind) {
        return api
            .mesh
            .config_part()
            .entry_map(kind, api.partition().clone())
            .await;
    }
    let entries = watch_entries(api, kind).await?;
    Ok(entries.to_map(|entry| (entry.key().clone(), entry.clone())))
}

pub(super) async fn watch_entry(
    api: &ServerApi,
    key: ConfigKey,
) -> Result<Watch<Option<ConfigEntry>>> {
    if !is_derived(api, key.kind()) {
        return api.mesh.config().get(key).await;
    }
    let entry = host_policy::watch_exports_entry(api).await?;
    Ok(entry.map(move |entry| {
        entry
            .clone()
            .filter(|entry| entry.key().name() == key.name())
    }))
}

/// Pairs the watch that `open` returns with the partition's sameness groups, if the token is a
/// guest. A *guest* is a workload's token from another partition, and the groups decide what is
/// exported to that partition. For any other token, the list of groups is empty.
async fn with_sameness_groups<T: Clone + Send + Sync + 'static>(
    api: &Api,
    open: impl Future<Output = Result<Watch<T>>>,
) -> Result<Watch<(T, Vec<ConfigEntry>)>> {
    let groups = match api.authorizer.guest_partition(api.partition()) {
        Some(_) => api.mesh.config().list(ConfigKind::SamenessGroup).await?,
        None => Watch::fixed(Vec::new()),
    };
    let watch = open.await?;
    // `combine` would not report a write that changes only an entry's index.
    Ok(Watch::derive_always((watch, groups), |(value, groups)| {
        (T::clone(&value), Vec::clone(&groups))
    }))
}

/// Returns the part of `entry` that the token may see, if any. A guest, which is a workload's token
/// from another partition, sees only what concerns its own partition.
fn visible_part(
    authorizer: &Authorizer,
    entry: &ConfigEntry,
    groups: &[ConfigEntry],
) -> Option<ConfigEntry> {
    if !authorizer.can_see_config_entry(entry.key()) {
        return None;
    }
    match authorizer.guest_partition_for_entry(entry.key()) {
        Some(guest) => entry.for_guest(guest, groups),
        None => Some(entry.clone()),
    }
}

/// Writes one entry. Responds with `false` if `?cas` does not match the entry's modify index.
pub(crate) async fn write(api: ServerApi, params: Params, JsonBody(body): JsonBody) -> Reply {
    let entry = ConfigEntry::from_document(&body)?;
    params.check_namespace_matches(entry.key().namespace())?;
    ensure_not_derived(&api, entry.key().kind())?;
    let api = api.api.with_body_partition(entry.key().partition())?;
    json(&apply_change(&api, ConfigChange::put(entry), &params).await?)
}

/// Deletes one entry. With `?cas`, responds with whether the index matched.
pub(super) async fn delete(
    api: ServerApi,
    Path((kind, name)): Path<(String, String)>,
    params: Params,
) -> Reply {
    let key = parse_key(&kind, &name, &params)?;
    ensure_not_derived(&api, key.kind())?;
    let is_applied = apply_change(&api, ConfigChange::delete(key), &params).await?;
    if params.has("cas") {
        json(&is_applied)
    } else {
        json(&json!({}))
    }
}

/// Applies several changes in one transaction.
pub(crate) async fn apply(api: ServerApi, body: JsonBody) -> Reply {
    let changes = parse_changes(&body)?;
    for change in &changes {
        ensure_not_derived(&api, change.key.kind())?;
    }
    for change in &changes {
        note_change(&api, change).await?;
    }
    api.mesh.config().apply(changes).await?;
    json(&true)
}

/// Notes in the audit log how `change` differs from the stored entry.
async fn note_change(api: &Api, change: &ConfigChange) -> Result<()> {
    let mut key = change.key.clone();
    if key.partition().is_default() {
        key = key.in_partition(api.partition());
    }
    let old = api.mesh.config().get(key.clone()).await?.get();
    api.audit
        .note_edit(key, Option::as_ref(&old), change.entry.as_ref());
    Ok(())
}

/// Parses the body of `/v1/meshpact/config`, which is a list of writes and deletions.
pub(crate) fn parse_changes(body: &JsonBody) -> Result<Vec<ConfigChange>> {
    // The list is the whole body and has no field name, so an error names an item as `[index]`.
    try_map_items(
        "",
        body.parse_strict::<Vec<ConfigChangeJson>>()?,
        parse_change,
    )
}

fn parse_change(item: ConfigChangeJson) -> Result<ConfigChange> {
    let change = match (item.write, item.delete) {
        (Some(entry), None) => ConfigChange::put(entry),
        (None, Some(entry)) => ConfigChange::delete(
            ConfigKey::new(entry.kind, &entry.name)?
                .in_namespace(&entry.namespace.to_string())?
                .in_partition(&entry.partition),
        ),
        _ => {
            return Err(error!(
                Invalid,
                "exactly one of Write and Delete is required"
            ));
        }
    };
    Ok(ConfigChange {
        if_index: item.if_index,
        ..change
    })
}

/// Lists the partitions that have config entries. Returns `null` if the host program has supplied a
/// `Config` implementation that cannot list them.
pub(super) async fn partitions(api: Api, params: Params) -> Reply {
    let open = async {
        let partitions = api.mesh.config_part().partitions().await?;
        Ok(partitions.map_or_else(
            || Watch::fixed(None),
            |partitions| partitions.map(|all| Some(all.clone())),
        ))
    };
    let authorizer = api.authorizer.clone();
    api.blocking_query(&params, open, move |partitions| {
        let is_visible = |partition: &&Partition| authorizer.can_see_partition(partition);
        RenderedResponse::json(
            &partitions
                .as_ref()
                .map(|all| all.iter().filter(is_visible).collect::<Vec<_>>()),
        )
    })
    .await
}

/// Lists each exported service with its consumers. Wildcards and sameness groups are expanded.
pub(super) async fn exported_services(api: Api, params: Params) -> Reply {
    let open = async {
        let exports = api.mesh.exports().watch().await?;
        let registered = api.mesh.catalog().services().await?;
        Ok(exports.combine(&registered, |exports, registered| {
            (exports.clone(), registered.clone())
        }))
    };
    let local_partition = api.partition().clone();
    refusal::blocking_query(&api, &params, open, move |(exports, registered)| {
        let mut consumers = BTreeMap::<ServiceKey, BTreeMap<_, Vec<String>>>::new();
        for consumer in exports.audiences(&local_partition) {
            let (list_name, name) = match &consumer.peer {
                Some(peer) => ("Peers", peer.as_str()),
                None => ("Partitions", consumer.partition.as_str()),
            };
            for service in exports.services_exported_to(&consumer, &local_partition, registered) {
                consumers
                    .entry(service)
                    .or_default()
                    .entry(list_name)
                    .or_default()
                    .push(name.into());
            }
        }
        RenderedResponse::list(consumers.into_iter().map(|(service, consumers)| {
            json!({
                "Service": service.name,
                "Namespace": service.namespace,
                "Consumers": consumers,
            })
        }))
    })
    .await
}

/// Applies one change. Returns `false` if `?cas` does not match the entry's modify index.
async fn apply_change(api: &Api, change: ConfigChange, params: &Params) -> Result<bool> {
    let config = api.mesh.config();
    let key = change.key.clone();
    let if_index = params.number("cas")?;
    note_change(api, &change).await?;
    let Err(error) = config.apply([ConfigChange { if_index, ..change }]).await else {
        return Ok(true);
    };
    let index = Option::as_ref(&config.get(key).await?.get()).map_or(0, ConfigEntry::modify_index);
    if error.kind() == ErrorKind::Conflict && if_index.is_some_and(|expected| expected != index) {
        api.audit.note_unapplied();
        Ok(false)
    } else {
        Err(error)
    }
}

/// Builds an entry's key from the path's `kind` and `name` and the query's `?ns`.
pub(crate) fn parse_key(kind: &str, name: &str, params: &Params) -> Result<ConfigKey> {
    ConfigKey::new(kind.parse()?, name)?.in_namespace(params.text("ns").unwrap_or("default"))
}
