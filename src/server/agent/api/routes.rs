//! Every route of an agent, with the rule that guards it.

use std::sync::Arc;

use axum::{Router, middleware::map_request_with_state};

use super::{AgentApi, forward, last_view};
use crate::server::{
    agent::client::ServerLink,
    node::api::{
        Api,
        gate::StoreAccess,
        routes::{own_node, routes, with_wrong_methods},
        rules::*,
    },
};

/// What is not its own goes to the servers, which apply the rules.
pub(crate) fn of_agent(api: &Api, uplink: Arc<ServerLink>) -> Router {
    let discovery = while_away(api).with_state(uplink.clone());
    let servers = AgentApi {
        api: api.clone(),
        uplink,
    };
    with_wrong_methods(own_node(api))
        .fallback(move |request| forward::pass_on(servers.clone(), discovery.clone(), request))
        .layer(map_request_with_state(
            api.clone(),
            forward::into_own_partition,
        ))
}

/// What an agent answers from its last view while the servers are away.
fn while_away(api: &Api) -> Router<Arc<ServerLink>> {
    routes! { api, StoreAccess::Local;
        GET "/v1/catalog/nodes" FILTERED => last_view::nodes;
        GET "/v1/catalog/services" FILTERED => last_view::services;
        GET "/v1/catalog/service/{*service}" FILTERED => last_view::service;
        GET "/v1/catalog/connect/{*service}" FILTERED => last_view::connect;
        GET "/v1/health/service/{*service}" FILTERED => last_view::service_health;
        GET "/v1/health/connect/{*service}" FILTERED => last_view::connect_health;
        GET "/v1/health/checks/{*service}" FILTERED => last_view::service_checks;
        GET "/v1/meshpact/services" FILTERED => last_view::ordinary_services;
    }
}
