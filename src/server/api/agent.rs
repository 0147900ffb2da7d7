//! `/v1/agent`: the services and checks of this node.

use std::collections::BTreeMap;

use aws_lc_rs::digest;
use axum::{
    extract::{FromRequest, Path, Request},
    response::IntoResponse,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    Api,
    render::CheckItem,
    reply::{Answer, Reply, done, json},
    request::{Params, Payload},
};
use crate::{
    base::error::{Quoted, error},
    model::{Health, Service, ServiceDefinition},
    remote::json::HASH_HEADER,
};

pub(super) async fn about(api: Api, _: Params) -> Reply {
    let (node, version) = (&api.agents.node, env!("CARGO_PKG_VERSION"));
    json(&json!({
        "Config": {"Datacenter": node.datacenter, "NodeName": node.name, "Server": true, "Version": version},
        "Member": {"Name": node.name, "Addr": node.address, "Port": api.address.port(), "Status": 1},
        "Meta": node.meta,
    }))
}

pub(super) async fn services(api: Api, params: Params) -> Reply {
    let instances = api.agent()?.services(&params.namespace()?);
    json(
        &instances
            .iter()
            .map(|instance| (&instance.service.id, &instance.service))
            .collect::<BTreeMap<_, _>>(),
    )
}

/// Blocks on a hash of the registration, not on an index.
pub(super) async fn service(api: Api, Path(id): Path<String>, params: Params) -> Reply {
    #[derive(Serialize)]
    struct Hashed {
        #[serde(flatten)]
        service: Service,
        #[serde(rename = "ContentHash")]
        hash: String,
    }
    let (agent, namespace) = (api.agent()?, params.namespace()?);
    let current = || {
        let service = agent.services(&namespace).iter().find(|it| it.service.id == id)?.service.clone();
        let hash = digest::digest(&digest::SHA256, &Answer::json(&service).body);
        Some(Hashed {
            service,
            hash: hash.as_ref().iter().take(8).map(|byte| format!("{byte:02x}")).collect(),
        })
    };
    let changed =
        |found: &Option<Hashed>| found.as_ref().is_none_or(|found| Some(&*found.hash) != params.text("hash"));
    let found = api.park(&params, agent.view.clone(), current, changed).await?;
    let found = found.ok_or_else(|| error!(NotFound, "there is no service with the ID {}", Quoted(&id)))?;
    Ok(([(HASH_HEADER, found.hash.clone())], Answer::json(&found)).into_response())
}

pub(super) async fn register(api: Api, params: Params, Payload(body): Payload) -> Reply {
    let definition = ServiceDefinition::from_document(&body)?;
    params.expect_namespace(definition.namespace().as_str())?;
    let api = api.narrowed(definition.partition())?;
    done(api.agent()?.register(&definition, params.boolean("replace-existing-checks")?).await)
}

pub(super) async fn deregister(api: Api, Path(id): Path<String>, params: Params) -> Reply {
    done(api.agent()?.deregister(&params.namespace()?, &id).await)
}

pub(super) async fn checks(api: Api, _: Params) -> Reply {
    let view = api.agent()?.view.get();
    json(&view.iter().flat_map(CheckItem::all_on).map(|check| (check.id, check)).collect::<BTreeMap<_, _>>())
}

pub(super) async fn register_check(api: Api, params: Params, body: Payload) -> Reply {
    done(api.agent()?.register_check(&params.namespace()?, &body.strict()?).await)
}

pub(super) async fn change_check(
    api: Api,
    Path((verb, id)): Path<(String, String)>,
    params: Params,
    request: Request,
) -> Reply {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Update {
        status: Health,
        #[serde(default)]
        output: String,
    }
    let noted = |status| Update { status, output: params.text("note").unwrap_or_default().into() };
    let update = match verb.as_str() {
        "deregister" => return done(api.agent()?.deregister_check(&id).await),
        "pass" => noted(Health::Passing),
        "warn" => noted(Health::Warning),
        "fail" => noted(Health::Critical),
        "update" => Payload::from_request(request, &api).await?.lenient()?,
        other => return Err(error!(NotFound, "a check has no action {}", Quoted(other)).into()),
    };
    done(api.agent()?.update_ttl(&id, update.status, &update.output).await)
}
