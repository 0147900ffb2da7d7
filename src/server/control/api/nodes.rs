//! The handlers for the routes that agents use to synchronise with the servers.

use std::sync::Arc;

use axum::{extract::Path, response::IntoResponse};
use http::StatusCode;
use serde::de::DeserializeOwned;

use super::ServerApi;
use crate::{
    consul_api::headers::HASH_HEADER,
    model::{Partition, Scope, peering::status::Peering},
    runtime::{
        error::{Result, error},
        secret::Secret,
        watch::Watch,
    },
    server::node::member::member_node,
    server::{
        control::inventory::Inventory,
        node::{
            api::{
                bearer::Bearer,
                index::Moment,
                reply::{RenderedResponse, Reply, empty_response, json, retryable_error},
                request::{Params, RawBody},
            },
            auth::resolved_token::ResolvedToken,
            protocol::{CatalogSnapshot, NodeState},
        },
    },
};

/// Returns the permissions of the request's token, so that an agent can enforce them itself. With
/// `?dns`, returns the permissions for the DNS queries of an agent that has no token for DNS.
pub(crate) async fn resolve_token(api: ServerApi, bearer: Bearer, params: Params) -> Reply {
    // Catch up with the store, so that the agent does not get an outdated version of a policy that
    // has just been changed through another server.
    _ = api.catalog.replica.sync().await;
    let server = &api.server;
    let secret = match &server.acls {
        Some(acls) if params.has("dns") => acls.cluster_dns_token(),
        _ => api.server.effective_secret(&bearer),
    };
    let (authorizer, expiry) = server.resolve_token(secret.as_ref())?;
    json(&ResolvedToken::new(&authorizer, expiry))
}

/// Renews an agent's lease. If this server loses contact with the store, the response tells the
/// agent to try another server.
pub(crate) async fn heartbeat(api: ServerApi, Path(name): Path<String>, params: Params) -> Reply {
    let members = &api.server.members;
    tokio::select! {
        biased;
        error = api.catalog.replica.wait_until_cut_off() => Ok(retryable_error(error)),
        response = members.heartbeat(api.partition(), &name, params.required("id")?) => {
            json(&response?)
        }
    }
}

/// Stores the complete state of an agent's node.
pub(super) async fn sync_node(
    api: ServerApi,
    Path(name): Path<String>,
    RawBody(body): RawBody,
) -> Reply {
    let state: NodeState = parse_with_tokens(&body)?;
    let server = &api.server;
    let node = member_node(api.mesh.datacenter(), &name, &state.address, &state.details)?;
    let resolve_token = |token: Option<&Secret>| Ok(server.resolve_token(token)?.0);
    json(
        &server
            .members
            .sync_node(api.partition(), node, state, &api.authorizer, resolve_token)
            .await?,
    )
}

/// Applies the changes to the services on an agent's node.
pub(super) async fn apply_delta(
    api: ServerApi,
    Path(name): Path<String>,
    RawBody(body): RawBody,
) -> Reply {
    let delta = parse_with_tokens(&body)?;
    let server = &api.server;
    let resolve_token = |token: Option<&Secret>| Ok(server.resolve_token(token)?.0);
    let applying = server.members.apply_delta(
        api.partition(),
        &name,
        delta,
        &api.authorizer,
        resolve_token,
    );
    json(&applying.await?)
}

/// Parses a body that contains tokens. serde's error message is left out, because it could quote one.
fn parse_with_tokens<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).map_err(|cause| {
        error!(
            Invalid,
            "the body is not a valid node state; the error is at line {}, column {}",
            cause.line(),
            cause.column()
        )
    })
}

/// Removes an agent that leaves the cluster, along with its node.
pub(super) async fn leave(api: ServerApi, Path(name): Path<String>, params: Params) -> Reply {
    empty_response(
        api.server
            .members
            .remove(
                api.partition(),
                &name,
                Some(params.required("id")?),
                &api.authorizer,
            )
            .await,
    )
}

/// Returns every node and instance that the token may see, including imported instances. Blocks
/// while the result's version equals `?hash`, and responds with 304 if the wait ends without a
/// change.
///
/// The response is not shared through the cache of blocking queries, because each agent has a token
/// of its own.
pub(crate) async fn catalog_snapshot(api: ServerApi, params: Params) -> Reply {
    let cluster = &api.server.cluster;
    let partition = api.partition();
    let peerings = api.mesh.peerings().list().await?;
    let inventories = open_inventories(&api, &peerings.get()).await?;
    let inventory_versions: Vec<_> = inventories
        .iter()
        .map(|inventory| inventory.watch_version())
        .collect();
    let changes = Watch::derive(
        (
            api.catalog.table.watch_change_count(),
            cluster.stored.imports.watch_changes(),
            inventory_versions,
            peerings.clone(),
        ),
        // All inventories take their versions from one counter, so any change raises the highest.
        |(stored, imported, versions, peerings)| {
            let newest = versions.into_iter().max();
            // Include the number of peerings, so that a new peer counts as a change even though its
            // inventory is not among this watch's inputs.
            (
                *stored,
                *imported,
                newest.map(|newest| (*newest, peerings.len())),
            )
        },
    );
    let version = || {
        format!(
            "{}-{:?}-{}",
            cluster.election.id(),
            changes.get(),
            api.authorizer.fingerprint()
        )
    };
    let has_changed = |version: &String| Some(version.as_str()) != params.text("hash");
    let current_version = api
        .wait_for_change(&params, changes.clone(), version, has_changed)
        .await?;
    if !has_changed(&current_version) {
        return Ok(StatusCode::NOT_MODIFIED.into_response());
    }
    let peerings = peerings.get();
    let inventories = open_inventories(&api, &peerings).await?;
    let (now, nodes, imports) = if api.authorizer.denies_all() {
        // The replica cannot apply changes while the catalog is being copied. A client without
        // permissions must not be able to cause that delay.
        let now = api.catalog.replica.read_consistent(Moment::now);
        (now, Vec::new(), Vec::new())
    } else if let Some((local, peers)) = inventories.split_first() {
        let now = api.catalog.replica.read_consistent(Moment::now);
        let imports = peers.iter().flat_map(|peer| peer.instances()).collect();
        (now, local.nodes(), imports)
    } else {
        api.catalog.replica.read_consistent(|index| {
            let imports = peer_scopes(partition, &peerings)
                .flat_map(|scope| Vec::clone(&cluster.stored.imports.watch_all(scope).get()))
                .collect();
            (
                Moment::now(index),
                api.catalog.table.nodes(partition),
                imports,
            )
        })
    };
    let local_instances = nodes.iter().flat_map(|view| view.instances.clone());
    let mut snapshot = CatalogSnapshot {
        index: api.index_source.index_at(now),
        instances: local_instances.chain(imports).collect(),
        nodes: nodes.into_iter().map(|view| view.node).collect(),
    };
    snapshot
        .nodes
        .retain(|node| api.authorizer.can_see_node(partition, &node.name));
    snapshot
        .instances
        .retain(|instance| api.authorizer.can_see_instance(instance));
    Ok((
        [(HASH_HEADER, current_version)],
        RenderedResponse::json(&snapshot.without_definitions()),
    )
        .into_response())
}

/// Returns the inventory of the request's partition, followed by one for each of the `peerings`
/// whose imports the token may see. An *inventory* lists a catalog that the host program has
/// replaced or wrapped. The list is empty if the catalog is the built-in one, or if the token may
/// see nothing in the partition.
async fn open_inventories(api: &ServerApi, peerings: &[Peering]) -> Result<Vec<Arc<Inventory>>> {
    let Some(local) = api.local_inventory().await? else {
        return Ok(Vec::new());
    };
    let mut inventories = vec![local];
    let scopes: Vec<_> = peer_scopes(api.partition(), peerings).collect();
    for scope in scopes {
        inventories.extend(api.server.inventory(scope, &api.authorizer).await?);
    }
    Ok(inventories)
}

fn peer_scopes(partition: &Partition, peerings: &[Peering]) -> impl Iterator<Item = Scope> {
    peerings
        .iter()
        .map(|peering| Scope::new(partition.clone(), Some(peering.name.clone())))
}
