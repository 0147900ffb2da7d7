//! The discovery handlers that serve from the cached catalog while no server is reachable. The
//! middleware in `node::api::gate` marks their responses as stale.

use std::collections::BTreeSet;

use axum::extract::Path;

use super::AgentApi;
use crate::{
    consul_api::json::ServiceListing,
    model::{ServiceKind, filter::listings::Listing},
    server::node::api::{
        blocking::with_index_headers,
        reply::{RenderedResponse, Reply},
        request::Params,
        selection::{InstanceFilter, by_service},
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
    let cached = api
        .link
        .catalog_cache
        .instances(&params.service_key(name)?, mesh)?;
    let filter = InstanceFilter::from_request(api, params, listing)?;
    Ok(with_index_headers(
        filter.render_instances(&cached.instances, listing),
        cached.index,
    ))
}

pub(crate) async fn nodes(api: AgentApi, params: Params) -> Reply {
    let snapshot = api.link.catalog_cache.snapshot(api.partition())?;
    let filter = InstanceFilter::from_request(&api, &params, Listing::Nodes)?;
    Ok(with_index_headers(
        filter.render_nodes(api.partition(), snapshot.nodes.iter()),
        snapshot.index,
    ))
}

/// Returns a map from each service name in the namespace to the tags of its instances.
pub(crate) async fn services(api: AgentApi, params: Params) -> Reply {
    let snapshot = api.link.catalog_cache.snapshot(api.partition())?;
    let scope = params.scope()?;
    let instances = snapshot
        .instances
        .iter()
        .filter(|instance| instance.service.peer == scope.peer);
    let filter = InstanceFilter::from_request(&api, &params, Listing::Catalog)?;
    Ok(with_index_headers(
        filter.render_service_names(&params.namespace()?, instances),
        snapshot.index,
    ))
}

/// Lists the services in every namespace, leaving out proxies and gateways.
pub(crate) async fn ordinary_services(api: AgentApi, params: Params) -> Reply {
    let snapshot = api.link.catalog_cache.snapshot(api.partition())?;
    let scope = params.scope()?;
    let keys: BTreeSet<_> = snapshot
        .instances
        .iter()
        .map(|instance| &instance.service)
        .filter(|service| service.kind == ServiceKind::Typical && service.peer == scope.peer)
        .map(|service| service.key())
        .filter(|key| api.authorizer.can_see_service(key))
        .collect();
    let listings = keys.into_iter().map(|key| ServiceListing {
        namespace: key.namespace,
        name: key.name,
    });
    Ok(with_index_headers(
        RenderedResponse::list(listings),
        snapshot.index,
    ))
}
