//! The discovery handlers that serve from the agent's view: stale reads at any time, and every read
//! while no server is reachable. The middleware in `node::api::gate` then marks the responses as stale.

use axum::extract::Path;

use super::AgentApi;
use crate::{
    consul_api::json::ServiceListing,
    model::filter::listings::Listing,
    runtime::watch::Watch,
    server::{
        agent::view::catalog::CatalogView,
        node::api::{
            blocking::with_index_headers,
            reply::{ErrorResponse, RenderedResponse, Reply},
            request::Params,
            selection::{InstanceFilter, by_service},
        },
    },
};

// Defines the handlers for the routes about one service. Each of them calls `instances`.
by_service!(AgentApi);

/// Lists the cached instances of the service `name` in the JSON shape of `listing`. With `mesh`,
/// lists the endpoints that accept mTLS for the service instead.
async fn instances(
    api: &AgentApi,
    params: &Params,
    name: &str,
    mesh: bool,
    listing: Listing,
) -> Reply {
    let service = params.service_key(name)?;
    let filter = InstanceFilter::from_request(api, params, listing)?;
    let changes = api.link.view.watch_service(&service, mesh);
    block(api, params, changes, |catalog| {
        catalog.service(&service, mesh).index
    })
    .await?;
    let found = api.link.look_up_service(&service, mesh).await?;
    Ok(with_index_headers(
        filter.render_instances(&found.instances, listing),
        found.index,
    ))
}

pub(crate) async fn nodes(api: AgentApi, params: Params) -> Reply {
    let filter = InstanceFilter::from_request(&api, &params, Listing::Nodes)?;
    let catalog = whole_catalog(&api, &params).await?;
    let nodes = filter.render_nodes(api.partition(), catalog.nodes.values());
    Ok(with_index_headers(nodes, catalog.index))
}

/// Returns a map from each service name in the namespace to the tags of its instances.
pub(crate) async fn services(api: AgentApi, params: Params) -> Reply {
    let scope = params.scope()?;
    let filter = InstanceFilter::from_request(&api, &params, Listing::Catalog)?;
    let catalog = whole_catalog(&api, &params).await?;
    let instances = catalog.instances.values();
    let instances = instances.filter(|instance| instance.service.peer == scope.peer);
    let names = filter.render_service_names(&params.namespace()?, instances);
    Ok(with_index_headers(names, catalog.index))
}

/// Lists the services in every namespace, leaving out proxies and gateways.
pub(crate) async fn ordinary_services(api: AgentApi, params: Params) -> Reply {
    let catalog = whole_catalog(&api, &params).await?;
    let services = catalog.services(&params.scope()?).into_iter();
    let visible = services.filter(|key| api.authorizer.can_see_service(key));
    let listings = visible.map(|key| ServiceListing {
        namespace: key.namespace,
        name: key.name,
    });
    Ok(with_index_headers(
        RenderedResponse::list(listings),
        catalog.index,
    ))
}

async fn whole_catalog(api: &AgentApi, params: &Params) -> Result<CatalogView, ErrorResponse> {
    block(api, params, api.link.view.watch_catalog(), |catalog| {
        catalog.index
    })
    .await?;
    Ok(api.link.view.catalog(api.partition())?)
}

/// Waits as a blocking query does, until `index_of` the catalog is above `?index=`. `changes` must
/// change whenever that index does.
///
/// Only a stale read waits here. During an outage, `forward` does the waiting, so that it can go back
/// to the servers.
async fn block<T: Send + Sync + 'static>(
    api: &AgentApi,
    params: &Params,
    changes: Watch<T>,
    index_of: impl Fn(&CatalogView) -> u64,
) -> Result<(), ErrorResponse> {
    if !api.blocks || params.text("index").is_none() {
        return Ok(());
    }
    let client_index = params.number("index")?.unwrap_or_default();
    let index = || {
        api.link
            .view
            .catalog(api.partition())
            .map_or(0, |it| index_of(&it))
    };
    let waiting = api.wait_for_change(params, changes, index, |index| *index > client_index);
    waiting.await.map(drop)
}
