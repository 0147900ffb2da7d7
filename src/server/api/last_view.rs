//! Discovery at an agent whose servers are away. The gate marks these answers as stale.

use std::collections::BTreeSet;

use axum::extract::Path;

use super::{
    Api,
    blocking::indexed,
    catalog::{Selection, by_service},
    reply::{Answer, Reply},
    request::Params,
};
use crate::{
    model::{ServiceKind, filter::Listing},
    remote::json::ServiceListing,
};

by_service!();

async fn instances(api: &Api, params: &Params, name: &str, mesh: bool, listing: Listing) -> Reply {
    let (all, index) = api.uplink()?.view.last_known(&params.service(name)?, mesh)?;
    Ok(indexed(Selection::of(api, params, listing)?.instances(&all, listing), index))
}

pub(super) async fn nodes(api: Api, params: Params) -> Reply {
    let whole = api.uplink()?.view.whole(api.partition())?;
    let selection = Selection::of(&api, &params, Listing::Nodes)?;
    Ok(indexed(selection.nodes(api.partition(), whole.nodes.iter()), whole.index))
}

pub(super) async fn services(api: Api, params: Params) -> Reply {
    let (whole, scope) = (api.uplink()?.view.whole(api.partition())?, params.scope()?);
    let instances = whole.instances.iter().filter(|it| it.service.peer == scope.peer);
    Ok(indexed(
        Selection::of(&api, &params, Listing::Catalog)?.names(&params.namespace()?, instances),
        whole.index,
    ))
}

pub(super) async fn ordinary_services(api: Api, params: Params) -> Reply {
    let (whole, scope) = (api.uplink()?.view.whole(api.partition())?, params.scope()?);
    let services = whole.instances.iter().map(|instance| &instance.service);
    let ordinary = services.filter(|it| it.kind == ServiceKind::Typical && it.peer == scope.peer);
    let keys = BTreeSet::from_iter(ordinary.map(|it| it.key()).filter(|key| api.rights.see_service(key)));
    let listings = keys.into_iter().map(|key| ServiceListing { namespace: key.namespace, name: key.name });
    Ok(indexed(Answer::list(listings), whole.index))
}
