//! Discovery at an agent whose servers are away. The gate marks these answers as stale.

use std::collections::BTreeSet;

use axum::extract::Path;

use super::AgentApi;
use crate::{
    consul_api::json::ServiceListing,
    model::{ServiceKind, filter::listings::Listing},
    server::node::api::{
        blocking::indexed,
        reply::{RenderedResponse, Reply},
        request::Params,
        selection::{InstanceFilter, by_service},
    },
};

by_service!(AgentApi);

async fn instances(
    api: &AgentApi,
    params: &Params,
    name: &str,
    mesh: bool,
    listing: Listing,
) -> Reply {
    let (all, index) = api.uplink.view.last_known(&params.service(name)?, mesh)?;
    Ok(indexed(
        InstanceFilter::of(api, params, listing)?.instances(&all, listing),
        index,
    ))
}

pub(crate) async fn nodes(api: AgentApi, params: Params) -> Reply {
    let whole = api.uplink.view.whole(api.partition())?;
    let selection = InstanceFilter::of(&api, &params, Listing::Nodes)?;
    Ok(indexed(
        selection.nodes(api.partition(), whole.nodes.iter()),
        whole.index,
    ))
}

pub(crate) async fn services(api: AgentApi, params: Params) -> Reply {
    let (whole, scope) = (api.uplink.view.whole(api.partition())?, params.scope()?);
    let instances = whole
        .instances
        .iter()
        .filter(|it| it.service.peer == scope.peer);
    Ok(indexed(
        InstanceFilter::of(&api, &params, Listing::Catalog)?.names(&params.namespace()?, instances),
        whole.index,
    ))
}

pub(crate) async fn ordinary_services(api: AgentApi, params: Params) -> Reply {
    let (whole, scope) = (api.uplink.view.whole(api.partition())?, params.scope()?);
    let services = whole.instances.iter().map(|instance| &instance.service);
    let ordinary = services.filter(|it| it.kind == ServiceKind::Typical && it.peer == scope.peer);
    let keys = BTreeSet::from_iter(
        ordinary
            .map(|it| it.key())
            .filter(|key| api.rights.see_service(key)),
    );
    let listings = keys.into_iter().map(|key| ServiceListing {
        namespace: key.namespace,
        name: key.name,
    });
    Ok(indexed(RenderedResponse::list(listings), whole.index))
}
