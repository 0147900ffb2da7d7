//! Reading `/v1/catalog` and `/v1/health`.

use std::{collections::BTreeMap, future::ready};

use axum::extract::Path;
use serde_json::json;

use super::ServerApi;
use crate::{
    cluster::catalog::nodes::NodeView,
    consul_api::json::ServiceListing,
    model::{Health, ServiceKey, filter::listings::Listing, instance::Instances},
    runtime::error::{Quoted, error},
    server::node::api::{
        Api,
        render::CheckItem,
        reply::{RenderedResponse, Reply},
        request::Params,
        selection::{InstanceFilter, by_service},
    },
};

pub(crate) async fn instances(
    api: &Api,
    params: &Params,
    name: &str,
    mesh: bool,
    listing: Listing,
) -> Reply {
    let (service, selection, catalog) = (
        params.service(name)?,
        InstanceFilter::of(api, params, listing)?,
        api.mesh.catalog_part(),
    );
    let open = async {
        if mesh {
            catalog.mesh_instances(service)
        } else {
            catalog.instances(service)
        }
        .await
    };
    api.block(params, open, move |all| selection.instances(all, listing))
        .await
}

by_service!(Api);

/// Answers from all the nodes that `?node-meta` selects. What the token may see is for `render` to say.
async fn everywhere(
    api: &Api,
    params: &Params,
    listing: Listing,
    render: impl Fn(&InstanceFilter, Vec<NodeView>) -> RenderedResponse + Send + Sync + 'static,
) -> Reply {
    let (table, selection, partition) = (
        api.catalog.table.clone(),
        InstanceFilter::of(api, params, listing)?,
        api.partition().clone(),
    );
    api.block(params, ready(Ok(table.watch_everything())), move |_| {
        let mut nodes = table.nodes(&partition);
        nodes.retain(|view| selection.has_node(&view.node));
        render(&selection, nodes)
    })
    .await
}

pub(crate) async fn nodes(api: Api, params: Params) -> Reply {
    let partition = api.partition().clone();
    everywhere(&api, &params, Listing::Nodes, move |selection, nodes| {
        selection.nodes(&partition, nodes.iter().map(|view| &view.node))
    })
    .await
}

pub(super) async fn checks_in_state(api: Api, Path(state): Path<String>, params: Params) -> Reply {
    let wanted = [Health::Passing, Health::Warning, Health::Critical]
        .into_iter()
        .find(|health| health.to_string() == state);
    if wanted.is_none() && state != "any" {
        return Err(error!(
            Invalid,
            "{} is not any, passing, warning or critical",
            Quoted(&state)
        )
        .into());
    }
    let partition = api.partition().clone();
    everywhere(&api, &params, Listing::Checks, move |selection, nodes| {
        let nodes = Vec::from_iter(
            nodes
                .into_iter()
                .filter_map(|view| selection.rights.visible(&partition, view)),
        );
        let checks = nodes.iter().flat_map(CheckItem::all_on);
        selection.list(checks.filter(|check| wanted.is_none_or(|wanted| check.status == wanted)))
    })
    .await
}

pub(crate) async fn services(api: ServerApi, params: Params) -> Reply {
    let (scope, namespace) = (params.scope()?, params.namespace()?);
    if scope.peer.is_none() {
        return everywhere(&api, &params, Listing::Catalog, move |selection, nodes| {
            selection.names(&namespace, nodes.iter().flat_map(|view| &view.instances))
        })
        .await;
    }
    let selection = InstanceFilter::of(&api, &params, Listing::Catalog)?;
    let open = async { Ok(api.server.cluster.stored.imports.watch_all(scope)) };
    api.block(&params, open, move |all: &Instances| {
        selection.names(&namespace, all.iter())
    })
    .await
}

/// The ordinary services of every namespace.
pub(crate) async fn ordinary_services(api: Api, params: Params) -> Reply {
    let listing = |key: &ServiceKey| ServiceListing {
        namespace: key.namespace.clone(),
        name: key.name.clone(),
    };
    let rights = api.rights.clone();
    api.block(
        &params,
        api.mesh.catalog_part().services(params.scope()?),
        move |keys| {
            RenderedResponse::list(
                keys.iter()
                    .filter(|key| rights.see_service(key))
                    .map(listing),
            )
        },
    )
    .await
}

pub(crate) async fn node(api: Api, Path(name): Path<String>, params: Params) -> Reply {
    let namespace = params.namespace()?;
    on_node(&api, &params, &name, Listing::Services, move |selection, view| {
        RenderedResponse::json(&view.as_ref().map(|view| {
            let services = view.instances.iter().map(|instance| &instance.service);
            let services = services.filter(|service| service.namespace == namespace && selection.sieve.passes(service));
            json!({"Node": view.node, "Services": BTreeMap::from_iter(services.map(|service| (&service.id, service)))})
        }))
    })
    .await
}

pub(crate) async fn node_checks(api: Api, Path(name): Path<String>, params: Params) -> Reply {
    on_node(&api, &params, &name, Listing::Checks, |selection, view| {
        selection.list(view.iter().flat_map(CheckItem::all_on))
    })
    .await
}

async fn on_node(
    api: &Api,
    params: &Params,
    name: &str,
    listing: Listing,
    render: impl Fn(&InstanceFilter, Option<NodeView>) -> RenderedResponse + Send + Sync + 'static,
) -> Reply {
    let (selection, partition) = (
        InstanceFilter::of(api, params, listing)?,
        api.partition().clone(),
    );
    api.block(
        params,
        async { Ok(api.catalog.watch_node(api.partition(), name)) },
        move |view| {
            render(
                &selection,
                view.clone()
                    .and_then(|view| selection.rights.visible(&partition, view)),
            )
        },
    )
    .await
}
