//! The handlers that read `/v1/catalog` and `/v1/health`.
//!
//! If the host program has replaced or wrapped the `Catalog` or `Peerings` part, the store's tables
//! may not hold the whole catalog. The handlers that list nodes or service names then read an
//! *inventory*, which keeps a watch open on every service.

use std::{collections::BTreeMap, future::ready};

use axum::extract::Path;
use serde_json::json;

use super::ServerApi;
use crate::{
    cluster::catalog::nodes::NodeView,
    consul_api::json::ServiceListing,
    model::{
        Health, Namespace, Scope, Service, ServiceKey, filter::listings::Listing,
        instance::Instances,
    },
    runtime::error::{Quoted, error},
    server::node::api::{
        Api,
        blocking::with_index_headers,
        render::CheckItem,
        reply::{ErrorResponse, RenderedResponse, Reply},
        request::Params,
        selection::{InstanceFilter, by_service},
    },
};

/// The index of the empty list of services of a peer that does not exist. It is below the index of
/// any list that an inventory gives.
const UNKNOWN_PEER_INDEX: u64 = 1;

/// Runs a blocking query for the instances of the service `name`. With `mesh_only`, lists the
/// instances that accept mesh traffic for the service instead.
pub(crate) async fn instances(
    api: &Api,
    params: &Params,
    name: &str,
    mesh_only: bool,
    listing: Listing,
) -> Reply {
    let service = params.service_key(name)?;
    let filter = InstanceFilter::from_request(api, params, listing)?;
    let catalog = api.mesh.catalog_part();
    let open = async {
        if mesh_only {
            catalog.mesh_instances(service)
        } else {
            catalog.instances(service)
        }
        .await
    };
    api.blocking_query(params, open, move |all| {
        filter.render_instances(all, listing)
    })
    .await
}

// Defines `service`, `connect`, `service_health`, `connect_health` and `service_checks`, which all
// call `instances`.
by_service!(Api);

/// Runs a blocking query over the nodes that `?node-meta` selects. `render` must leave out whatever
/// the token may not see.
async fn query_all_nodes(
    api: &ServerApi,
    params: &Params,
    listing: Listing,
    render: impl Fn(&InstanceFilter, Vec<NodeView>) -> RenderedResponse + Send + Sync + 'static,
) -> Reply {
    let filter = InstanceFilter::from_request(api, params, listing)?;
    let table = api.catalog.table.clone();
    let partition = api.partition().clone();
    let inventory = api.local_inventory().await?;
    let changes = match &inventory {
        Some(inventory) => inventory.watch_version(),
        None => table.watch_change_count(),
    };
    api.blocking_query(params, ready(Ok(changes)), move |_| {
        let mut nodes = match &inventory {
            Some(inventory) => inventory.nodes(),
            None => table.nodes(&partition),
        };
        nodes.retain(|view| filter.matches_node(&view.node));
        render(&filter, nodes)
    })
    .await
}

pub(crate) async fn nodes(api: ServerApi, params: Params) -> Reply {
    let partition = api.partition().clone();
    query_all_nodes(&api, &params, Listing::Nodes, move |filter, nodes| {
        filter.render_nodes(&partition, nodes.iter().map(|view| &view.node))
    })
    .await
}

/// Lists the checks whose status is `state`, or all checks if `state` is `any`.
pub(super) async fn checks_in_state(
    api: ServerApi,
    Path(state): Path<String>,
    params: Params,
) -> Reply {
    let status_filter = [Health::Passing, Health::Warning, Health::Critical]
        .into_iter()
        .find(|health| health.to_string() == state);
    if status_filter.is_none() && state != "any" {
        return Err(error!(
            Invalid,
            "{} is not any, passing, warning or critical",
            Quoted(&state)
        )
        .into());
    }
    let partition = api.partition().clone();
    query_all_nodes(&api, &params, Listing::Checks, move |filter, nodes| {
        let nodes: Vec<_> = nodes
            .into_iter()
            .filter_map(|view| filter.authorizer.filter_node_view(&partition, view))
            .collect();
        let checks = nodes.iter().flat_map(CheckItem::all_on_node);
        filter.render_list(
            checks.filter(|check| status_filter.is_none_or(|status| check.status == status)),
        )
    })
    .await
}

/// Lists the names of the local services, or with `?peer` of the services imported from that peer.
pub(crate) async fn services(api: ServerApi, params: Params) -> Reply {
    let scope = params.scope()?;
    let namespace = params.namespace()?;
    if scope.peer.is_none() {
        return query_all_nodes(&api, &params, Listing::Catalog, move |filter, nodes| {
            filter.render_service_names(&namespace, nodes.iter().flat_map(|view| &view.instances))
        })
        .await;
    }
    let filter = InstanceFilter::from_request(&api, &params, Listing::Catalog)?;
    if api.server.needs_inventory(&scope, &api.authorizer)
        && !wait_for_peer(&api, &params, &scope).await?
    {
        let no_services = RenderedResponse::json(&json!({}));
        return Ok(with_index_headers(no_services, UNKNOWN_PEER_INDEX));
    }
    if let Some(inventory) = api.server.inventory(scope.clone(), &api.authorizer).await? {
        let changes = ready(Ok(inventory.watch_version()));
        let render =
            move |_: &u64| filter.render_service_names(&namespace, inventory.instances().iter());
        return api.blocking_query(&params, changes, render).await;
    }
    let open = async { Ok(api.server.cluster.stored.imports.watch_all(scope)) };
    api.blocking_query(&params, open, move |all: &Instances| {
        filter.render_service_names(&namespace, all.iter())
    })
    .await
}

/// Returns whether the peer of `scope` exists.
///
/// A request whose `?index=` is `UNKNOWN_PEER_INDEX` has already been told that there is no such
/// peer, so it first waits for the peer to appear, as a blocking query does. Unlike an inventory,
/// this wait leaves no watch open after the request.
async fn wait_for_peer(api: &Api, params: &Params, scope: &Scope) -> Result<bool, ErrorResponse> {
    let peer = scope.peer.clone();
    let peerings = api.mesh.peerings().list().await?;
    let exists = peerings.map(move |all| all.iter().any(|one| Some(&one.name) == peer.as_ref()));
    let may_wait =
        params.text("index").and_then(|index| index.parse().ok()) == Some(UNKNOWN_PEER_INDEX);
    api.wait_for_change(
        params,
        exists.clone(),
        || *exists.get(),
        |exists| *exists || !may_wait,
    )
    .await
}

/// Lists the services of every namespace, other than sidecar proxies and gateways.
pub(crate) async fn ordinary_services(api: Api, params: Params) -> Reply {
    let listing = |key: &ServiceKey| ServiceListing {
        namespace: key.namespace.clone(),
        name: key.name.clone(),
    };
    let authorizer = api.authorizer.clone();
    api.blocking_query(
        &params,
        api.mesh.catalog_part().services(params.scope()?),
        move |keys| {
            RenderedResponse::list(
                keys.iter()
                    .filter(|key| authorizer.can_see_service(key))
                    .map(listing),
            )
        },
    )
    .await
}

/// Returns the node `name` with its services in the request's namespace. Responds with `null` if
/// there is no such node, or if the token may not see it.
pub(crate) async fn node(api: ServerApi, Path(name): Path<String>, params: Params) -> Reply {
    node_with_services(
        &api,
        &params,
        &name,
        Some(params.namespace()?),
        |services| json!(BTreeMap::from_iter(services.iter().map(|it| (&it.id, it)))),
    )
    .await
}

/// Like [`node`], but gives the services as a list. With `?ns=*`, it lists every namespace.
pub(crate) async fn node_services(
    api: ServerApi,
    Path(name): Path<String>,
    params: Params,
) -> Reply {
    let is_for_all = params.text("ns") == Some("*");
    let namespace = if is_for_all {
        None
    } else {
        Some(params.namespace()?)
    };
    node_with_services(&api, &params, &name, namespace, |services| json!(services)).await
}

async fn node_with_services(
    api: &ServerApi,
    params: &Params,
    name: &str,
    namespace: Option<Namespace>,
    render_services: fn(&[&Service]) -> serde_json::Value,
) -> Reply {
    let render = move |filter: &InstanceFilter, view: Option<NodeView>| {
        RenderedResponse::json(&view.as_ref().map(|view| {
            let services: Vec<_> = view
                .instances
                .iter()
                .map(|instance| &instance.service)
                .filter(|service| {
                    namespace.as_ref().is_none_or(|it| service.namespace == *it)
                        && filter.expression.matches(service)
                })
                .collect();
            json!({"Node": view.node, "Services": render_services(&services)})
        }))
    };
    query_node(api, params, name, Listing::Services, render).await
}

/// Lists the checks of the node `name` and of the services on it.
pub(crate) async fn node_checks(api: ServerApi, Path(name): Path<String>, params: Params) -> Reply {
    query_node(&api, &params, &name, Listing::Checks, |filter, view| {
        filter.render_list(view.iter().flat_map(CheckItem::all_on_node))
    })
    .await
}

/// Runs a blocking query for one node. `render` gets only the part that the token may see.
async fn query_node(
    api: &ServerApi,
    params: &Params,
    name: &str,
    listing: Listing,
    render: impl Fn(&InstanceFilter, Option<NodeView>) -> RenderedResponse + Send + Sync + 'static,
) -> Reply {
    let filter = InstanceFilter::from_request(api, params, listing)?;
    let partition = api.partition().clone();
    let render = move |view: Option<NodeView>| {
        let visible = view.and_then(|view| filter.authorizer.filter_node_view(&partition, view));
        render(&filter, visible)
    };
    if let Some(inventory) = api.local_inventory().await? {
        let changes = ready(Ok(inventory.watch_version()));
        let name = name.to_owned();
        return api
            .blocking_query(params, changes, move |_| render(inventory.node(&name)))
            .await;
    }
    let open = async { Ok(api.catalog.watch_node(api.partition(), name)) };
    api.blocking_query(params, open, move |view| render(view.clone()))
        .await
}
