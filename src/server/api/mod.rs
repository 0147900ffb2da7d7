//! The routes.

mod agent;
mod blocking;
mod catalog;
mod certificates;
mod config;
mod decisions;
mod intentions;
mod party;
mod peering;
mod registration;
mod render;
mod reply;
mod request;

use std::{ops::Deref, sync::Arc};

use axum::{
    Router,
    routing::{get, post, put},
};
use serde_json::json;

pub(super) use self::reply::Failure;
use self::{
    blocking::Answers,
    reply::{Reply, json},
    request::Params,
};
use super::agent::{Agent, Agents};
use crate::{
    base::{
        error::{Quoted, Result, ensure, error},
        lifecycle::Lifecycle,
    },
    catalog::StoredCatalog,
    cluster::Cluster,
    mesh::Mesh,
    model::{HostPort, Partition},
    peering::ImportTable,
};

/// What a handler works with. As an extractor, it is for the partition that the request names.
#[derive(Clone)]
struct Api {
    mesh: Mesh,
    shared: Arc<Shared>,
}

struct Shared {
    catalog: Arc<StoredCatalog>,
    imports: Arc<ImportTable>,
    agents: Agents,
    answers: Answers,
    /// This server, as other servers would name it.
    address: HostPort,
    lifecycle: Lifecycle,
}

pub(super) fn router(cluster: &Cluster, agents: Agents, address: HostPort, lifecycle: &Lifecycle) -> Router {
    let (mesh, catalog, imports) =
        (Mesh::clone(cluster), cluster.stored_catalog.clone(), cluster.imports.clone());
    let shared = Arc::new(Shared {
        catalog,
        imports,
        agents,
        answers: Answers::default(),
        address,
        lifecycle: lifecycle.clone(),
    });
    Router::new()
        .route("/v1/status/leader", get(async |api: Api, _: Params| json(&api.address)))
        .route("/v1/status/peers", get(async |api: Api, _: Params| json(&[&api.address])))
        .route("/v1/agent/self", get(agent::about))
        .route("/v1/agent/services", get(agent::services))
        .route("/v1/agent/service/register", put(agent::register))
        .route("/v1/agent/service/deregister/{*id}", put(agent::deregister))
        .route("/v1/agent/service/{*id}", get(agent::service))
        .route("/v1/agent/checks", get(agent::checks))
        .route("/v1/agent/check/register", put(agent::register_check))
        .route("/v1/agent/check/{verb}/{*id}", put(agent::change_check))
        .route("/v1/agent/connect/authorize", post(decisions::authorize))
        .route("/v1/agent/connect/ca/roots", get(certificates::roots))
        .route("/v1/agent/connect/ca/leaf/{*service}", get(certificates::leaf))
        .route("/v1/catalog/datacenters", get(async |api: Api| json(&[api.mesh.datacenter()])))
        .route("/v1/catalog/register", put(registration::register))
        .route("/v1/catalog/deregister", put(registration::deregister))
        .route("/v1/catalog/nodes", get(catalog::nodes))
        .route("/v1/catalog/node/{*node}", get(catalog::node))
        .route("/v1/catalog/services", get(catalog::services))
        .route("/v1/catalog/service/{*service}", get(catalog::service))
        .route("/v1/catalog/connect/{*service}", get(catalog::connect))
        .route("/v1/health/service/{*service}", get(catalog::service_health))
        .route("/v1/health/connect/{*service}", get(catalog::connect_health))
        .route("/v1/health/checks/{*service}", get(catalog::service_checks))
        .route("/v1/health/node/{*node}", get(catalog::node_checks))
        .route("/v1/health/state/{state}", get(catalog::checks_in_state))
        .route("/v1/config", put(config::write))
        .route("/v1/config/{kind}", get(config::list))
        .route("/v1/config/{kind}/{name}", get(config::read).delete(config::delete))
        .route("/v1/exported-services", get(config::exported_services))
        .route("/v1/connect/ca/roots", get(certificates::roots))
        .route("/v1/connect/intentions", get(intentions::list).post(intentions::create))
        .route("/v1/connect/intentions/match", get(intentions::matching))
        .route("/v1/connect/intentions/check", get(decisions::check))
        .route(
            "/v1/connect/intentions/{which}",
            get(intentions::read).put(intentions::update).delete(intentions::delete),
        )
        .route("/v1/peerings", get(peering::list))
        // A peering may be called `token` or `establish`, so those are told apart by the method.
        .route("/v1/peering/{name}", get(peering::read).post(peering::act).delete(peering::delete))
        .route("/v1/meshpact/version", get(async || json(&json!({"Version": env!("CARGO_PKG_VERSION")}))))
        .route("/v1/meshpact/bundles", get(certificates::bundles))
        .route("/v1/meshpact/config", post(config::apply))
        .route("/v1/meshpact/services", get(catalog::ordinary_services))
        .route("/v1/meshpact/streams", get(peering::streams))
        .route("/v1/meshpact/sign", post(certificates::sign))
        .fallback(async |uri: http::Uri| -> Reply {
            Err(error!(NotFound, "meshpact has no endpoint {}", Quoted(uri.path())).into())
        })
        .with_state(Api { mesh, shared })
}

impl Api {
    /// For the partition that a body names, if it names one.
    fn narrowed(self, named: &Partition) -> Result<Self> {
        let own = &self.mesh.parts.partition;
        let agrees = own.is_default() || named.is_default() || own == named;
        ensure!(agrees, Invalid.at("Partition"), "differs from the query's {own}");
        Ok(Self { mesh: self.mesh.holding(named), ..self })
    }

    fn partition(&self) -> &Partition {
        &self.mesh.parts.partition
    }

    fn agent(&self) -> Result<Arc<Agent>> {
        self.agents.of(self.partition())
    }
}

impl Deref for Api {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.shared
    }
}
