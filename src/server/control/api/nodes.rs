//! What agents ask of a server.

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
            reply::{RenderedResponse, Reply, done, json, turned_away},
            request::{Params, RawBody},
        },
        auth::resolved_token::ResolvedToken,
        protocol::{CatalogSnapshot, NodeState},
    },
};

/// With `?dns`, those of an agent's DNS while that agent has no token for it.
pub(crate) async fn resolve_token(api: ServerApi, bearer: Bearer, params: Params) -> Reply {
    // So that an agent does not go by a policy that has just been changed through another server.
    _ = api.catalog.replica.sync().await;
    let server = &api.server;
    let secret = match &server.acls {
        Some(acls) if params.has("dns") => acls.cluster_dns_token(),
        _ => api.server.effective_secret(&bearer),
    };
    let (authorizer, expiry) = server.resolve_token(secret.as_ref())?;
    json(&ResolvedToken::of(&authorizer, expiry))
}

pub(crate) async fn heartbeat(api: ServerApi, Path(name): Path<String>, params: Params) -> Reply {
    let members = &api.server.members;
    tokio::select! {
        biased;
        error = api.catalog.replica.lost() => Ok(turned_away(error)),
        response = members.heartbeat(api.partition(), &name, params.required("id")?) => {
            json(&response?)
        }
    }
}

pub(super) async fn sync_node(
    api: ServerApi,
    Path(name): Path<String>,
    RawBody(body): RawBody,
) -> Reply {
    // serde's own words could quote a token.
    let state: NodeState = serde_json::from_slice(&body).map_err(|cause| {
        error!(
            Invalid,
            "the body is not a node's state, at byte {}",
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
            .sync_node(api.partition(), node, state, &api.rights, resolve_token)
            .await?,
    )
}

pub(super) async fn leave(api: ServerApi, Path(name): Path<String>, params: Params) -> Reply {
    done(
        api.server
            .members
            .remove(
                api.partition(),
                &name,
                Some(params.required("id")?),
                &api.rights,
            )
            .await,
    )
}

/// Every node and instance that the token may see, imports included. It is rendered for each caller and not
/// remembered, since each agent has a token of its own.
pub(crate) async fn catalog_snapshot(api: ServerApi, params: Params) -> Reply {
    let cluster = &api.server.cluster;
    let partition = api.partition();
    let changes = api
        .catalog
        .table
        .watch_everything()
        .combine(&cluster.stored.imports.watch_changes(), |a, b| (*a, *b));
    let version = || {
        format!(
            "{}-{:?}-{}",
            cluster.servers.id(),
            changes.get(),
            api.rights.fingerprint()
        )
    };
    let has_changed = |version: &String| Some(version.as_str()) != params.text("hash");
    let current = api
        .park(&params, changes.clone(), version, has_changed)
        .await?;
    if !has_changed(&current) {
        return Ok(StatusCode::NOT_MODIFIED.into_response());
    }
    let peerings = api.mesh.peerings().list().await?.get();
    let mut snapshot = api.catalog.replica.settled(|index| {
        // Copying holds up the replica, which a stranger must not be able to do.
        if api.rights.are_none() {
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
        .retain(|node| api.rights.see_node(partition, &node.name));
    snapshot
        .instances
        .retain(|instance| api.rights.see_instance(instance));
    Ok((
        [(HASH_HEADER, current)],
        RenderedResponse::json(&snapshot.without_definitions()),
    )
        .into_response())
}
