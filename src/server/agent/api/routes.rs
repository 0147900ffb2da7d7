//! The agent's routes, each with the ACL rule that guards it.

use std::sync::Arc;

use axum::{Router, middleware::map_request_with_state};

use super::{AgentApi, cached_discovery, forward, spare::Spares};
use crate::server::{
    agent::server_link::ServerLink,
    node::api::{
        Api,
        gate::StoreAccess,
        routes::{feed_route, local_routes, routes, with_method_not_allowed},
        rules::*,
    },
};

/// Builds the agent's router. Any request that is not about the agent's own node is forwarded to
/// the servers, which enforce the ACL rules for it.
pub(crate) fn agent_router(api: &Api, link: Arc<ServerLink>) -> Router {
    let offline_routes = offline_router(api).with_state(link.clone());
    let agent_api = AgentApi {
        api: api.clone(),
        link,
        blocks: false,
    };
    let spares = Arc::new(Spares::default());
    with_method_not_allowed(local_routes(api).merge(feed_route(api)))
        .fallback(move |request| {
            forward::handle(
                agent_api.clone(),
                offline_routes.clone(),
                spares.clone(),
                request,
            )
        })
        .layer(map_request_with_state(
            api.clone(),
            forward::set_default_partition,
        ))
}

/// Builds the routes that the agent serves from its own view.
/// The rule `FILTERED` accepts any valid token, and the handler omits what the token may not see.
fn offline_router(api: &Api) -> Router<Arc<ServerLink>> {
    routes! { api, StoreAccess::Local;
        GET "/v1/catalog/nodes" FILTERED => cached_discovery::nodes;
        GET "/v1/catalog/services" FILTERED => cached_discovery::services;
        GET "/v1/catalog/service/{*service}" FILTERED => cached_discovery::service;
        GET "/v1/catalog/connect/{*service}" FILTERED => cached_discovery::connect;
        GET "/v1/health/service/{*service}" FILTERED => cached_discovery::service_health;
        GET "/v1/health/connect/{*service}" FILTERED => cached_discovery::connect_health;
        GET "/v1/health/checks/{*service}" FILTERED => cached_discovery::service_checks;
        GET "/v1/meshpact/services" FILTERED => cached_discovery::ordinary_services;
    }
}
