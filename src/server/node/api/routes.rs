//! The macro that declares routes, and the routes that both servers and agents serve locally.

use axum::Router;

use super::{Api, agent, feed, gate::StoreAccess, lifecycle, node_tokens, rules::*};
use crate::runtime::error::Quoted;

/// Builds a router from lines of the form `METHOD "path" rule => handler;`. Each handler is wrapped
/// in the `gate` middleware, which enforces the rule and supplies the handler's arguments.
///
/// A rule is `Some` of a check in the `rules` module, `ANYONE` for a route that needs no token, or
/// `FILTERED` for a route whose handler leaves out whatever the token may not see.
macro_rules! routes {
    (
        $api:ident, $store_access:expr;
        $($method:ident $path:literal $rule:expr => $handler:expr;)+
    ) => {
        axum::Router::new()$(.route($path, {
            let rule: $crate::server::node::api::rules::RouteRule = $rule;
            let gate = axum::middleware::from_fn_with_state(
                ($api.clone(), rule, $store_access),
                $crate::server::node::api::gate::authorize,
            );
            axum::routing::on(axum::routing::MethodFilter::$method, $handler).route_layer(gate)
        }))+
    };
}

pub(crate) use routes;

/// Returns the routes about this node. An agent serves them itself instead of forwarding them.
pub(crate) fn local_routes<S: Clone + Send + Sync + 'static>(api: &Api) -> Router<S> {
    routes! { api, StoreAccess::OwnNode;
        GET "/ready" ANYONE => lifecycle::ready;
        GET "/metrics" Some(metrics_read) => agent::metrics;
        GET "/v1/agent/metrics" Some(metrics_read) => agent::metrics;
        GET "/v1/agent/self" Some(agent_read) => agent::node_info;
        PUT "/v1/agent/maintenance" Some(own_node_write) => agent::set_maintenance;
        GET "/v1/agent/services" FILTERED => agent::services;
        PUT "/v1/agent/service/register" Some(register_service) => agent::register;
        PUT "/v1/agent/service/deregister/{*id}" Some(own_service_write) => agent::deregister;
        PUT "/v1/agent/service/maintenance/{*id}" Some(own_service_write) => agent::set_maintenance;
        GET "/v1/agent/service/{*id}" FILTERED => agent::service;
        GET "/v1/agent/health/service/id/{*id}" FILTERED => agent::health_by_id;
        GET "/v1/agent/health/service/name/{*name}" Some(service_read) => agent::health_by_name;
        GET "/v1/agent/checks" FILTERED => agent::checks;
        PUT "/v1/agent/check/register" Some(register_check) => agent::register_check;
        PUT "/v1/agent/check/{verb}/{*id}" Some(own_check_write) => agent::change_check;
        PUT "/v1/agent/token/default" Some(agent_write) => node_tokens::set_default;
        PUT "/v1/agent/token/dns" Some(agent_write) => node_tokens::set_dns;
        PUT "/v1/agent/reload" Some(agent_write) => lifecycle::reload;
        PUT "/v1/agent/leave" Some(agent_write) => lifecycle::leave;
        GET "/v1/agent/version" ANYONE => agent::build_info;
        GET "/v1/catalog/datacenters" ANYONE => agent::datacenters;
        GET "/v1/meshpact/address" Some(own_node_read) => agent::node_address;
        GET "/v1/meshpact/version" ANYONE => agent::version;
    }
}

/// Returns the route of the feed. A server that is cut off from its store refuses it, so that the client
/// tries another server.
pub(crate) fn feed_route<S: Clone + Send + Sync + 'static>(api: &Api) -> Router<S> {
    routes! { api, StoreAccess::Current;
        GET "/v1/meshpact/feed" ANYONE => feed::upgrade;
    }
}

/// Makes `router` respond with 405 and an explanation when a known path gets the wrong method.
pub(crate) fn with_method_not_allowed(router: Router) -> Router {
    router.method_not_allowed_fallback(async |method: http::Method, uri: http::Uri| {
        let message = format!(
            "{} does not take {}",
            Quoted(uri.path()),
            Quoted(method.as_str())
        );
        (http::StatusCode::METHOD_NOT_ALLOWED, message)
    })
}
