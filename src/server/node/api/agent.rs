//! The handlers under `/v1/agent`, which manage the services and checks of this node.

use std::{collections::BTreeMap, sync::Arc};

use aws_lc_rs::digest;
use axum::{extract::Path, response::IntoResponse};
use http::{StatusCode, header::CONTENT_TYPE};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Api,
    bearer::Bearer,
    render::CheckItem,
    reply::{RenderedResponse, Reply, empty_response, json, json_with_status},
    request::{JsonBody, Params, RawBody},
};
use crate::{
    consul_api::headers::HASH_HEADER,
    model::{
        Check, Health, Instance, Namespace, Service, ServiceDefinition,
        check::{CheckDefinition, Origin},
        filter::listings::Listing,
        metrics::METRICS_CONTENT_TYPE,
    },
    runtime::error::{Error, Quoted, Result, ResultExt, ensure, error},
    server::node::{
        member::Member,
        protocol::{LIVENESS_CHECK, VERSION},
        registry::SERVER_SERVICE,
    },
};

pub(crate) async fn version(_: Api) -> Reply {
    json(&json!({"Version": VERSION}))
}

/// Returns the version to show Consul's clients. Some of them, such as Nomad, refuse an old Consul, so
/// this is the version of Consul that the API follows, with meshpact's own as build metadata.
fn consul_version() -> String {
    format!("1.16.4+meshpact.{VERSION}")
}

/// Handles `/v1/agent/version`.
pub(super) async fn build_info(_: Api) -> Reply {
    json(&json!({"HumanVersion": consul_version()}))
}

/// Handles `/v1/agent/self`.
pub(super) async fn node_info(api: Api) -> Reply {
    let node = &api.registries.node;
    let is_server = api.role.is_server();
    let is_leader = api.role.is_leader();
    let stale_for = api.role.stale_for();
    let member = Member {
        name: node.name.clone(),
        partition: api.partition().clone(),
        address: node.address.clone(),
        port: api.port,
        version: VERSION.into(),
        // `member_json` needs only to know whether there is an ID, which marks an agent.
        agent_id: (!is_server).then(String::new),
        failed_since: None,
    };
    // Consul's clients expect every value under `Stats` to be a string.
    let stats = json!({
        "server": is_server.to_string(),
        "leader": is_leader.to_string(),
        "in_touch": stale_for.is_none().to_string(),
        "stale_seconds": stale_for.unwrap_or_default().as_secs().to_string(),
    });
    json(&json!({
        "Config": {
            "Datacenter": node.datacenter,
            "NodeName": node.name,
            "NodeID": node.id,
            "Server": is_server,
            "Version": consul_version(),
        },
        "Member": member_json(&api, &member),
        "Meta": node.meta,
        "Stats": {"meshpact": stats},
    }))
}

/// Returns the node's address, on which a sidecar without an address of its own listens.
pub(super) async fn node_address(api: Api) -> Reply {
    json(&api.registries.node.address)
}

pub(super) async fn metrics(api: Api) -> Reply {
    Ok((
        [(CONTENT_TYPE, METRICS_CONTENT_TYPE)],
        api.metrics.to_string(),
    )
        .into_response())
}

/// Returns whether the agent routes should list the instance. They leave out the server's own
/// `consul` service, and the services that the token may not read.
fn is_visible(api: &Api, Instance { service, .. }: &Instance) -> bool {
    service.id != SERVER_SERVICE && api.authorizer.can_see_service(&service.key())
}

/// Returns this node's instances in `namespace` that are visible to the request.
fn visible_instances(api: &Api, namespace: &Namespace) -> Vec<Arc<Instance>> {
    let view = api.own_node_view();
    let instances = view.iter().flat_map(|view| &view.instances);
    instances
        .filter(|instance| instance.service.namespace == *namespace && is_visible(api, instance))
        .cloned()
        .collect()
}

/// Returns a copy of `instance` with the latest output of its checks, which the catalog may not
/// have yet.
fn with_latest_output(api: &Api, instance: &Instance) -> Arc<Instance> {
    let mut instance = instance.clone();
    refresh_output(api, &mut instance.checks);
    Arc::new(instance)
}

/// Replaces the output of each of `checks` with any newer output that is so far only in memory.
fn refresh_output(api: &Api, checks: &mut [Check]) {
    if let Some(registry) = api.registries.get(api.partition()) {
        for check in checks {
            registry.refresh_output(check);
        }
    }
}

fn service_not_found(id: &str) -> Error {
    error!(NotFound, "there is no service with the ID {}", Quoted(id))
}

/// Lists this node's services by ID.
pub(crate) async fn services(api: Api, params: Params) -> Reply {
    let instances = visible_instances(&api, &params.namespace()?);
    let filter = params.filter(Listing::Services)?;
    let services = instances
        .iter()
        .map(|instance| &instance.service)
        .filter(|service| filter.matches(service));
    json(&BTreeMap::from_iter(
        services.map(|service| (&service.id, service)),
    ))
}

/// Returns one service of this node. Unlike other blocking queries, this route takes `?hash=`
/// instead of `?index=`, and waits until the registration has a different hash.
pub(crate) async fn service(api: Api, Path(id): Path<String>, params: Params) -> Reply {
    #[derive(Serialize)]
    struct HashedService {
        #[serde(flatten)]
        service: Service,
        #[serde(rename = "ContentHash")]
        hash: String,
    }
    let watch = api.own_node().watch_instance(&params.namespace()?, &id);
    let current = || {
        let service = watch
            .get()
            .iter()
            .find(|instance| is_visible(&api, instance))?
            .service
            .clone();
        let hash = digest::digest(&digest::SHA256, &RenderedResponse::json(&service).body);
        Some(HashedService {
            service,
            hash: hash
                .as_ref()
                .iter()
                .take(8)
                .map(|byte| format!("{byte:02x}"))
                .collect(),
        })
    };
    let is_changed = |hashed_service: &Option<HashedService>| {
        hashed_service
            .as_ref()
            .is_none_or(|hashed_service| Some(&*hashed_service.hash) != params.text("hash"))
    };
    let hashed_service = api
        .wait_for_change(&params, watch.clone(), current, is_changed)
        .await?;
    let hashed_service = hashed_service.ok_or_else(|| service_not_found(&id))?;
    Ok((
        [(HASH_HEADER, hashed_service.hash.clone())],
        RenderedResponse::json(&hashed_service),
    )
        .into_response())
}

/// Registers a service on this node, with its checks and its sidecar.
pub(crate) async fn register(
    api: Api,
    params: Params,
    bearer: Bearer,
    JsonBody(body): JsonBody,
) -> Reply {
    let definition = ServiceDefinition::from_document(&body)?;
    params.check_namespace_matches(definition.namespace().as_str())?;
    let api = api.with_body_partition(definition.partition())?;
    let replace_checks = params.boolean("replace-existing-checks")?;
    let registry = api.registry()?;
    let token = bearer.client_secret.as_ref();
    empty_response(
        registry
            .register(&api.authorizer, token, &definition, replace_checks)
            .await,
    )
}

pub(crate) async fn deregister(api: Api, Path(id): Path<String>, params: Params) -> Reply {
    empty_response(
        api.registry()?
            .deregister(&api.authorizer, &params.namespace()?, &id)
            .await,
    )
}

/// Turns maintenance mode on or off for the service `id`, or for the node if there is no `id`.
pub(crate) async fn set_maintenance(api: Api, id: Option<Path<String>>, params: Params) -> Reply {
    if !params.has("enable") {
        return Err(error!(Invalid, "is required").at("enable").into());
    }
    let namespace = params.namespace()?;
    let reason = params
        .boolean("enable")?
        .then(|| params.text("reason").unwrap_or_default());
    empty_response(
        api.registry()?
            .set_maintenance(
                &api.authorizer,
                id.as_ref().map(|id| (&namespace, id.as_str())),
                reason,
            )
            .await,
    )
}

/// Returns the health of this node's service instance `id`.
pub(super) async fn health_by_id(api: Api, Path(id): Path<String>, params: Params) -> Reply {
    let instance = api.own_node().instance(&params.namespace()?, &id);
    let instance = instance
        .filter(|instance| is_visible(&api, instance))
        .ok_or_else(|| service_not_found(&id))?;
    health_response(&params, instance.health(), &health_details(&api, &instance))
}

/// Returns the health of this node's instances of the service `name`. The worst instance decides
/// the HTTP status.
pub(super) async fn health_by_name(api: Api, Path(name): Path<String>, params: Params) -> Reply {
    let mut instances = visible_instances(&api, &params.namespace()?);
    instances.retain(|instance| instance.service.name.as_str().eq_ignore_ascii_case(&name));
    // `Health` is ordered from passing to critical.
    let worst = instances.iter().map(|instance| instance.health()).max();
    let worst = worst.ok_or_else(|| error!(NotFound, "there is no service {}", Quoted(&name)))?;
    let details: Vec<_> = instances
        .iter()
        .map(|instance| health_details(&api, instance))
        .collect();
    health_response(&params, worst, &details)
}

/// Returns the JSON for one instance on the `/v1/agent/health` routes.
fn health_details(api: &Api, instance: &Instance) -> serde_json::Value {
    let instance = with_latest_output(api, instance);
    let Instance { node, service, .. } = &*instance;
    let checks: Vec<_> = instance
        .service_checks()
        .map(|check| CheckItem::new(node, check, Some(service)))
        .collect();
    json!({"AggregatedStatus": instance.health(), "Service": service, "Checks": checks})
}

/// Builds a response whose HTTP status also reflects `health`, so that a load balancer can use the
/// route as a health check.
fn health_response(params: &Params, health: Health, details: &impl Serialize) -> Reply {
    let status = match health {
        Health::Passing => StatusCode::OK,
        Health::Warning => StatusCode::TOO_MANY_REQUESTS,
        Health::Critical => StatusCode::SERVICE_UNAVAILABLE,
    };
    match params.text("format") {
        Some("text") => Ok((status, health.to_string()).into_response()),
        _ => json_with_status(status, details),
    }
}

/// Lists this node's checks by ID.
pub(crate) async fn checks(api: Api, params: Params) -> Reply {
    let filter = params.filter(Listing::Checks)?;
    let mut view = Option::clone(&api.own_node_view());
    if let Some(view) = &mut view {
        refresh_output(&api, &mut view.node_checks);
        for instance in &mut view.instances {
            *instance = with_latest_output(&api, instance);
        }
    }
    let checks = view.iter().flat_map(|view| {
        let can_see_node = api
            .authorizer
            .can_see_node(api.partition(), &view.node.name);
        let authorizer = &api.authorizer;
        // The servers keep the liveness check, so Consul does not count it among an agent's own.
        let visible = view.checks().filter(move |(check, owner)| {
            owner.map_or(can_see_node && check.id != LIVENESS_CHECK, |instance| {
                authorizer.can_see_service(&instance.service.key())
            })
        });
        visible.map(|(check, owner)| {
            CheckItem::new(&view.node, check, owner.map(|owner| &owner.service))
        })
    });
    json(&BTreeMap::from_iter(
        checks
            .filter(|check| filter.matches(check))
            .map(|check| (check.id, check)),
    ))
}

pub(super) async fn register_check(api: Api, params: Params, body: JsonBody) -> Reply {
    let (namespace, check) = parse_check(&params, body)?;
    empty_response(
        api.registry()?
            .register_check(&api.authorizer, &namespace, &check)
            .await,
    )
}

/// Parses the body of `/v1/agent/check/register`, and returns it with its service's namespace.
pub(super) fn parse_check(
    params: &Params,
    mut body: JsonBody,
) -> Result<(Namespace, CheckDefinition)> {
    let text = |key| body.0.get(key)?.as_str().filter(|text| !text.is_empty());
    let namespace = match text("Namespace") {
        Some(namespace) => {
            params.check_namespace_matches(namespace)?;
            namespace.parse().at("Namespace")?
        }
        None => params.namespace()?,
    };
    ensure!(
        text("Partition").is_none_or(|partition| params.partition == partition),
        Invalid.at("Partition"),
        "differs from the query"
    );
    // A Go client can send both spellings. As in Consul, `ID` wins.
    if text("ID").is_some() {
        body.0.remove("CheckID");
    }
    let mut check: CheckDefinition = body.parse_strict_ignoring(&["Namespace", "Partition"])?;
    check.admit(Origin::Request)?;
    Ok((namespace, check))
}

/// Handles `/v1/agent/check/{verb}/{id}`, which deregisters a check or reports the status of a TTL
/// check.
pub(super) async fn change_check(
    api: Api,
    Path((verb, id)): Path<(String, String)>,
    params: Params,
    body: RawBody,
) -> Reply {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Update {
        status: Health,
        #[serde(default)]
        output: String,
    }
    let update_with_note = |status| Update {
        status,
        output: params.text("note").unwrap_or_default().into(),
    };
    let update = match verb.as_str() {
        "deregister" => {
            return empty_response(api.registry()?.deregister_check(&api.authorizer, &id).await);
        }
        "pass" => update_with_note(Health::Passing),
        "warn" => update_with_note(Health::Warning),
        "fail" => update_with_note(Health::Critical),
        "update" => body.json()?.parse_lenient()?,
        other => return Err(error!(NotFound, "a check has no action {}", Quoted(other)).into()),
    };
    empty_response(
        api.registry()?
            .update_ttl(&api.authorizer, &id, update.status, &update.output)
            .await,
    )
}

/// Returns `member` in the JSON format of Consul's `/v1/agent/members`.
pub(crate) fn member_json(api: &Api, member: &Member) -> Value {
    // These are the values of Serf's member statuses.
    const ALIVE: u8 = 1;
    const FAILED: u8 = 4;
    let role = if member.is_server() { "consul" } else { "node" };
    json!({
        "Name": member.name,
        "Addr": member.address,
        "Port": member.port,
        "Status": if member.failed_since.is_some() { FAILED } else { ALIVE },
        "Tags": {
            "role": role,
            "dc": api.mesh.datacenter(),
            "build": member.version,
            "vsn": "2",
        },
    })
}

pub(super) async fn datacenters(api: Api) -> Reply {
    json(&[api.mesh.datacenter()])
}
