//! The handlers for the routes that agents use to synchronise with the servers.

use axum::{extract::Path, response::IntoResponse};
use http::StatusCode;

use super::ServerApi;
use crate::{
    consul_api::headers::HASH_HEADER,
    model::{Node, Scope},
    runtime::{error::error, secret::Secret},
    server::node::{
        api::{
            bearer::Bearer,
            reply::{RenderedResponse, Reply, empty_response, json, retryable_error},
            request::{Params, RawBody},
        },
        auth::resolved_token::ResolvedToken,
        protocol::{CatalogSnapshot, NodeState},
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
    // Leave out serde's error message, which could quote a token from the body.
    let state: NodeState = serde_json::from_slice(&body).map_err(|cause| {
        error!(
            Invalid,
            "the body is not a valid node state; the error is at line {}, column {}",
            cause.line(),
            cause.column()
        )
    })?;
    let server = &api.server;
    let datacenter = api.mesh.datacenter().to_string();
    let node = Node {
        datacenter,
        ..Node::new(&name, &state.address)
    };
    let resolve_token = |token: Option<&Secret>| {
        let (authorizer, _) = server.resolve_token(token)?;
        Ok(authorizer)
    };
    json(
        &server
            .members
            .sync_node(api.partition(), node, state, &api.authorizer, resolve_token)
            .await?,
    )
}

/// Removes an agent that is shutting down, along with its node.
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
    let changes = api
        .catalog
        .table
        .watch_change_count()
        .combine(&cluster.stored.imports.watch_changes(), |a, b| (*a, *b));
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
    let peerings = api.mesh.peerings().list().await?.get();
    let mut snapshot = api.catalog.replica.read_consistent(|index| {
        // The replica cannot apply changes while the catalog is being copied. A client without
        // permissions must not be able to cause that delay.
        if api.authorizer.denies_all() {
            return CatalogSnapshot {
                index,
                nodes: Vec::new(),
                instances: Vec::new(),
            };
        }
        let nodes = api.catalog.table.nodes(partition);
        let scopes = peerings
            .iter()
            .map(|peering| Scope::new(partition.clone(), Some(peering.name.clone())));
        let imports =
            scopes.flat_map(|scope| Vec::clone(&cluster.stored.imports.watch_all(scope).get()));
        let instances = nodes
            .iter()
            .flat_map(|view| view.instances.clone())
            .chain(imports)
            .collect();
        CatalogSnapshot {
            index,
            nodes: nodes.into_iter().map(|view| view.node).collect(),
            instances,
        }
    });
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
