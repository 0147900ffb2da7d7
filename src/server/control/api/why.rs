//! The handler that diagnoses an edge of the service graph, for the web UI.

use serde::Serialize;

use super::{
    ServerApi,
    token_view::{require_service, restricted_mesh},
};
use crate::{
    cluster::traffic::store::RETENTION,
    model::{Action, ServiceKey, config::intentions::Permission, target::Target},
    policy::why::Diagnosis,
    runtime::error::{Result, ResultExt},
    server::node::api::{
        reply::{Reply, json},
        request::Params,
    },
};

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct EdgeDiagnosis<'a> {
    #[serde(flatten)]
    diagnosis: Diagnosis,
    /// `None` unless the edge's intention has L7 permissions.
    request_rules: Option<RequestRules<'a>>,
}

/// The rules that decide each request on an edge.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct RequestRules<'a> {
    /// The first permission that matches a request decides.
    permissions: &'a [Permission],
    /// The action for a request that no permission matches.
    otherwise: Action,
}

/// Diagnoses the calls from `?source` to `?destination` as `Mesh::why` does, from the data that the
/// token may read. Opens no connection.
pub(super) async fn diagnose(api: ServerApi, params: Params) -> Reply {
    let source = visible_service(&api, &params, "source")?;
    let destination = visible_service(&api, &params, "destination")?;
    let (edges, _) = api.server.cluster.traffic.window(RETENTION, |ends| {
        ends.iter()
            .zip([&source, &destination])
            .all(|(end, wanted)| **end == *wanted)
    });
    let mesh = restricted_mesh(&api)?;
    let diagnosis = if edges.is_empty() {
        mesh.why(&source, &destination).await?
    } else {
        mesh.why_observed(&source, &destination).await?
    };
    let policy = match destination.peer {
        Some(_) => None,
        None => Some(mesh.intentions_part().policy(destination).await?.get()),
    };
    let request_rules = policy.as_ref().and_then(|policy| {
        Some(RequestRules {
            permissions: policy.decide(&source).permissions()?,
            otherwise: policy.default_action(),
        })
    });
    json(&EdgeDiagnosis {
        diagnosis,
        request_rules,
    })
}

/// Parses the service in the parameter `name`, and checks that the token may see that service.
fn visible_service(api: &ServerApi, params: &Params, name: &str) -> Result<ServiceKey> {
    let target: Target = params.required(name)?.parse().at(name)?;
    let service = target.key(api.partition()).at(name)?;
    require_service(&api.authorizer, &service)?;
    Ok(service)
}
