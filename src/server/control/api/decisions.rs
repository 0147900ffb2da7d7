//! The handlers that evaluate intentions for clients, such as proxies, that do not evaluate them
//! locally.
//!
//! A part of the `Mesh` may get its data from another system, which may start to refuse this
//! server's credentials. A watch then keeps its last value, which could allow a caller that has
//! since lost its access. The handlers therefore read each watch with `refusal::current`, which
//! fails in that case.

use serde::Deserialize;
use serde_json::json;

use super::{refusal, service_selector::ServiceSelector};
use crate::{
    model::{Namespace, ServiceKey, ServiceName, SpiffeId, spiffe::Principal},
    runtime::error::{Result, ResultExt, error},
    server::node::api::{
        Api,
        reply::{Reply, json},
        request::{JsonBody, Params},
    },
    tls::trust::Trust,
};

/// Returns whether the intentions allow `?source` to connect to `?destination`.
pub(crate) async fn check(api: Api, params: Params) -> Reply {
    let key = |name| {
        ServiceSelector::from_param(&params, name)?
            .key(api.partition())
            .at(name)
    };
    let source = key("source")?;
    let destination = key("destination")?;
    let policy = api
        .mesh
        .in_partition(&destination.partition)
        .intentions()
        .policy(&destination)
        .await?;
    let policy = refusal::current(&policy)?;
    json(&json!({"Allowed": policy.decide(&source).is_allowed()}))
}

/// Returns whether the holder of a client certificate may connect to a service.
///
/// Unlike Consul, this checks the trust domain in the certificate's URI. A peer's service is
/// therefore not mistaken for a local service with the same name, and a service from an unknown
/// trust domain is denied.
pub(crate) async fn authorize(api: Api, params: Params, body: JsonBody) -> Reply {
    let (destination, uri) = parse_authorize_request(&params, &body)?;
    let id: SpiffeId = uri.parse().at("ClientCertURI")?;
    if !matches!(
        id.principal(),
        Principal::Service(..) | Principal::Unresolved
    ) {
        return Err(error!(Invalid, "{id} is not a service")
            .at("ClientCertURI")
            .into());
    }
    let trust = trust_for(&api, &destination).await?;
    let policy = refusal::current(&api.mesh.intentions().policy(&destination).await?)?;
    let (authorized, reason) = match trust
        .look_up(&id)
        .and_then(|found| found.id.caller_key(found.peer, &destination.partition))
    {
        Ok(caller) => {
            let decision = policy.decide(&caller);
            (decision.is_allowed(), format!("{caller} is {decision}"))
        }
        Err(error) => (false, error.to_string()),
    };
    json(&json!({"Authorized": authorized, "Reason": reason}))
}

/// Returns the destination service and the URI of the client's certificate.
pub(super) fn parse_authorize_request(
    params: &Params,
    body: &JsonBody,
) -> Result<(ServiceKey, String)> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct AuthorizeRequest {
        target: ServiceName,
        namespace: Option<Namespace>,
        #[serde(rename = "ClientCertURI")]
        uri: String,
    }
    let AuthorizeRequest {
        target,
        namespace,
        uri,
    } = body.parse_lenient()?;
    Ok((
        params
            .scope()?
            .service(namespace.map_or(params.namespace(), Ok)?, target),
        uri,
    ))
}

/// Returns the trust bundles that `service` accepts clients from.
async fn trust_for(api: &Api, service: &ServiceKey) -> Result<Trust> {
    let exports = refusal::current(&api.mesh.effective_exports().watch_for(service).await?)?;
    let bundles = refusal::current(&api.mesh.peerings().bundles().await?)?;
    let roots = refusal::current(&api.mesh.identity().roots().await?)?;
    Ok(exports.trust_for(service, &roots, &bundles))
}
