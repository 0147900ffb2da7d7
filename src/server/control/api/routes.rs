//! The route table of a server. Each line has a method, a path, an authorisation rule and a
//! handler.
//!
//! The rule `ANYONE` needs no token. `FILTERED` accepts any valid token, and leaves it to the
//! handler to omit or refuse what the token may not access. `Some(rule)` runs that function before
//! the handler.

use std::sync::Arc;

use axum::Router;

use super::{
    acl, catalog, certificates, config, decisions, intentions, kv, login, nodes, operator, peering,
    registration, rules::*, sessions, traffic, why,
};
use crate::{
    consul_api::{
        acl::{Policy, Role, Token},
        login::BindingRule,
    },
    runtime::error::{Quoted, error},
    server::{
        control::role::ControlPlane,
        node::api::{
            Api,
            gate::StoreAccess,
            reply::Reply,
            routes::{feed_route, local_routes, routes, with_method_not_allowed},
            rules::*,
        },
    },
};

/// Builds the router of a server: the routes that every node has, and the routes in this file.
pub(crate) fn router(api: &Api, server: Arc<ControlPlane>) -> Router {
    let router = local_routes(api)
        .merge(feed_route(api))
        .merge(in_memory_routes(api))
        .merge(store_routes(api))
        .with_state(server);
    with_method_not_allowed(router).fallback(async |uri: http::Uri| -> Reply {
        Err(error!(NotFound, "meshpact has no endpoint {}", Quoted(uri.path())).into())
    })
}

/// Returns the routes that a server answers from memory. They also work while the server is cut off
/// from the store.
fn in_memory_routes(api: &Api) -> Router<Arc<ControlPlane>> {
    routes! { api, StoreAccess::Local;
        GET "/v1/status/leader" ANYONE => operator::leader;
        GET "/v1/status/peers" ANYONE => operator::peers;
        GET "/v1/agent/members" FILTERED => operator::members;
        POST "/v1/agent/connect/authorize" Some(authorize) => decisions::authorize;
        GET "/v1/agent/connect/ca/roots" ANYONE => certificates::roots;
        GET "/v1/meshpact/rights" FILTERED => nodes::resolve_token;
        GET "/v1/meshpact/graph" Some(any_service_read) => traffic::graph;
        GET "/v1/meshpact/why" Some(any_service_read) => why::diagnose;
        POST "/v1/meshpact/traffic" Some(traffic_write) => traffic::report;
        PUT "/v1/meshpact/heartbeat/{node}" Some(node_write) => nodes::heartbeat;
    }
}

/// Returns the routes for which a server first catches up with the store, except for reads that
/// allow stale results.
fn store_routes(api: &Api) -> Router<Arc<ControlPlane>> {
    let uploads = routes! { api, StoreAccess::Upload;
        PUT "/v1/snapshot" Some(management) => operator::restore_snapshot;
    };
    let signing = routes! { api, StoreAccess::Signing;
        GET "/v1/agent/connect/ca/leaf/{*service}" Some(service_write) => certificates::leaf;
        POST "/v1/meshpact/sign" Some(sign) => certificates::sign;
    };
    let ordinary = routes! { api, StoreAccess::Current;
        PUT "/v1/acl/bootstrap" ANYONE => acl::bootstrap;
        GET "/v1/acl/token/self" FILTERED => acl::self_token;
        PUT "/v1/acl/token/{id}/clone" Some(acl_write) => acl::clone_token;
        GET "/v1/acl/tokens" Some(acl_read) => acl::list::<Token>;
        PUT "/v1/acl/token" Some(acl_write) => acl::write::<Token>;
        GET "/v1/acl/token/{id}" Some(acl_read) => acl::read::<Token>;
        PUT "/v1/acl/token/{id}" Some(acl_write) => acl::write::<Token>;
        DELETE "/v1/acl/token/{id}" Some(acl_write) => acl::delete::<Token>;
        GET "/v1/acl/policies" Some(acl_read) => acl::list::<Policy>;
        PUT "/v1/acl/policy" Some(acl_write) => acl::write::<Policy>;
        GET "/v1/acl/policy/name/{name}" Some(acl_read) => acl::read_by_name::<Policy>;
        GET "/v1/acl/policy/{id}" Some(acl_read) => acl::read::<Policy>;
        PUT "/v1/acl/policy/{id}" Some(acl_write) => acl::write::<Policy>;
        DELETE "/v1/acl/policy/{id}" Some(acl_write) => acl::delete::<Policy>;
        GET "/v1/acl/roles" Some(acl_read) => acl::list::<Role>;
        PUT "/v1/acl/role" Some(acl_write) => acl::write::<Role>;
        GET "/v1/acl/role/name/{name}" Some(acl_read) => acl::read_by_name::<Role>;
        GET "/v1/acl/role/{id}" Some(acl_read) => acl::read::<Role>;
        PUT "/v1/acl/role/{id}" Some(acl_write) => acl::write::<Role>;
        DELETE "/v1/acl/role/{id}" Some(acl_write) => acl::delete::<Role>;
        POST "/v1/acl/login" ANYONE => login::log_in;
        POST "/v1/acl/logout" FILTERED => login::log_out;
        GET "/v1/acl/auth-methods" Some(acl_read) => login::list_methods;
        PUT "/v1/acl/auth-method" Some(acl_write) => login::write_method;
        GET "/v1/acl/auth-method/{name}" Some(acl_read) => login::read_method;
        PUT "/v1/acl/auth-method/{name}" Some(acl_write) => login::write_method;
        DELETE "/v1/acl/auth-method/{name}" Some(acl_write) => login::delete_method;
        GET "/v1/acl/binding-rules" Some(acl_read) => acl::list::<BindingRule>;
        PUT "/v1/acl/binding-rule" Some(acl_write) => acl::write::<BindingRule>;
        GET "/v1/acl/binding-rule/{id}" Some(acl_read) => login::read_rule;
        PUT "/v1/acl/binding-rule/{id}" Some(acl_write) => acl::write::<BindingRule>;
        DELETE "/v1/acl/binding-rule/{id}" Some(acl_write) => acl::delete::<BindingRule>;

        PUT "/v1/catalog/register" Some(catalog_register) => registration::register;
        PUT "/v1/catalog/deregister" Some(catalog_deregister) => registration::deregister;
        GET "/v1/catalog/nodes" FILTERED => catalog::nodes;
        GET "/v1/catalog/node/{*node}" FILTERED => catalog::node;
        GET "/v1/catalog/node-services/{*node}" FILTERED => catalog::node_services;
        GET "/v1/catalog/services" FILTERED => catalog::services;
        GET "/v1/catalog/service/{*service}" FILTERED => catalog::service;
        GET "/v1/catalog/connect/{*service}" FILTERED => catalog::connect;
        GET "/v1/health/service/{*service}" FILTERED => catalog::service_health;
        GET "/v1/health/connect/{*service}" FILTERED => catalog::connect_health;
        GET "/v1/health/checks/{*service}" FILTERED => catalog::service_checks;
        GET "/v1/health/node/{*node}" FILTERED => catalog::node_checks;
        GET "/v1/health/state/{state}" FILTERED => catalog::checks_in_state;

        PUT "/v1/config" Some(entry_write) => config::write;
        GET "/v1/config/{kind}" FILTERED => config::list;
        GET "/v1/config/{kind}/{name}" Some(entry_read) => config::read;
        DELETE "/v1/config/{kind}/{name}" Some(entry_delete) => config::delete;
        GET "/v1/exported-services" Some(mesh_read) => config::exported_services;
        GET "/v1/connect/ca/roots" ANYONE => certificates::roots;
        GET "/v1/connect/ca/configuration" Some(operator_read) => certificates::configuration;
        GET "/v1/connect/intentions" FILTERED => intentions::list;
        POST "/v1/connect/intentions" Some(intention_create) => intentions::create;
        GET "/v1/connect/intentions/match" Some(intention_match) => intentions::matching;
        GET "/v1/connect/intentions/check" Some(intention_check) => decisions::check;
        GET "/v1/connect/intentions/{which}" Some(intention_read) => intentions::read;
        PUT "/v1/connect/intentions/{which}" Some(intention_write) => intentions::update;
        DELETE "/v1/connect/intentions/{which}" Some(intention_write) => intentions::delete;

        GET "/v1/kv/" Some(key_read) => kv::read;
        PUT "/v1/kv/" Some(key_write) => kv::write;
        DELETE "/v1/kv/" Some(key_write) => kv::delete;
        GET "/v1/kv/{*key}" Some(key_read) => kv::read;
        PUT "/v1/kv/{*key}" Some(key_write) => kv::write;
        DELETE "/v1/kv/{*key}" Some(key_write) => kv::delete;
        PUT "/v1/txn" FILTERED => kv::transact;
        PUT "/v1/session/create" Some(session_create) => sessions::create;
        PUT "/v1/session/destroy/{id}" Some(session_write) => sessions::destroy;
        PUT "/v1/session/renew/{id}" Some(session_write) => sessions::renew;
        GET "/v1/session/info/{id}" FILTERED => sessions::info;
        GET "/v1/session/node/{*node}" FILTERED => sessions::list;
        GET "/v1/session/list" FILTERED => sessions::list;

        GET "/v1/peerings" Some(peering_read) => peering::list;
        GET "/v1/peering/{name}" Some(peering_read) => peering::read;
        // This route serves `/v1/peering/token` and `/v1/peering/establish`. A peering may itself
        // be named `token` or `establish`, so only the method distinguishes these two paths from
        // the path of such a peering.
        POST "/v1/peering/{name}" Some(peering_create) => peering::create;
        DELETE "/v1/peering/{name}" Some(peering_write) => peering::delete;

        GET "/v1/meshpact/bundles" Some(bundles_read) => certificates::bundles;
        POST "/v1/meshpact/config" Some(entries_write) => config::apply;
        GET "/v1/meshpact/partitions" FILTERED => config::partitions;
        GET "/v1/meshpact/services" FILTERED => catalog::ordinary_services;
        GET "/v1/meshpact/streams" Some(peering_read) => peering::streams;
        POST "/v1/meshpact/ca/rotate" Some(operator_write) => certificates::rotate;
        GET "/v1/meshpact/ca/trust-ends" ANYONE => certificates::trust_ends;

        GET "/v1/meshpact/view" FILTERED => nodes::catalog_snapshot;
        PUT "/v1/meshpact/node/{node}" Some(node_write) => nodes::sync_node;
        PATCH "/v1/meshpact/node/{node}" Some(node_write) => nodes::apply_delta;
        DELETE "/v1/meshpact/node/{node}" Some(node_write) => nodes::leave;
        PUT "/v1/agent/force-leave/{node}" Some(operator_write) => operator::force_leave;
        GET "/v1/operator/raft/configuration" Some(operator_read) => operator::raft_configuration;
        GET "/v1/operator/autopilot/health" Some(operator_read) => operator::server_health;
        GET "/v1/operator/autopilot/state" Some(operator_read) => operator::server_state;
        GET "/v1/snapshot" Some(management) => operator::save_snapshot;
    };
    ordinary.merge(uploads).merge(signing)
}
