//! The handlers for `/v1/peering` and `/v1/peerings`.

use axum::extract::Path;
use serde::Deserialize;
use serde_json::json;

use crate::{
    consul_api::json,
    model::{Partition, PeerName, peering::status::Peering},
    parts::peerings::{EstablishRequest, TokenRequest},
    runtime::{
        error::{Quoted, Result, error},
        watch::Watch,
    },
    server::node::api::{
        Api,
        blocking::with_index_headers,
        reply::{RenderedResponse, Reply, empty_response, json},
        request::{JsonBody, Params},
    },
};

pub(crate) async fn list(api: Api, params: Params) -> Reply {
    query_peerings(&api, &params, None, |all| RenderedResponse::json(&all)).await
}

pub(crate) async fn read(api: Api, Path(name): Path<String>, params: Params) -> Reply {
    let not_found = || error!(NotFound, "there is no peering {}", Quoted(&name)).into();
    query_peerings(&api, &params, Some(name.clone()), |matching| {
        matching
            .first()
            .map_or_else(not_found, RenderedResponse::json)
    })
    .await
}

/// Runs a blocking query for all peerings, or for the peering `only_name`.
///
/// Only a change to a stored peering wakes the query. The status of a peering's stream changes with
/// every message, so it is read when the response is rendered.
async fn query_peerings(
    api: &Api,
    params: &Params,
    only_name: Option<String>,
    render: impl Fn(Vec<&Peering>) -> RenderedResponse,
) -> Reply {
    let is_selected =
        move |peering: &Peering| only_name.as_ref().is_none_or(|name| peering.name == **name);
    let peerings = api.mesh.peerings().list().await?;
    let modify_indexes = {
        let is_selected = is_selected.clone();
        move |all: &Vec<Peering>| {
            all.iter()
                .filter(|peering| is_selected(peering))
                // A host program's own `Peerings` part may leave the indexes unset, so include the
                // names, which change when a peering is added or removed.
                .map(|peering| (peering.name.clone(), peering.details.modify_index))
                .collect::<Vec<_>>()
        }
    };
    let (_, index) = api
        .wait_for_index(
            params,
            async { Ok(peerings.map(modify_indexes)) },
            RenderedResponse::json,
        )
        .await?;
    Ok(with_index_headers(
        render(
            peerings
                .get()
                .iter()
                .filter(|peering| is_selected(peering))
                .collect(),
        ),
        index,
    ))
}

/// Creates a peering, by generating a token or by establishing a peering from a token.
pub(super) async fn create(api: Api, Path(action): Path<String>, body: JsonBody) -> Reply {
    let api = with_body_partition(api, &body)?;
    match action.as_str() {
        "token" => {
            let body: json::TokenRequestJson = body.parse_strict()?;
            note_change(&api, "issue a token for", &body.peer_name);
            let request = TokenRequest {
                peer: body.peer_name,
                external_addresses: body.server_external_addresses,
                expires_in: body.expires_in.map(Into::into),
                meta: body.meta,
            };
            let token = api.mesh.peerings().generate_token(request).await?;
            json(&json!({"PeeringToken": token.expose()}))
        }
        "establish" => {
            let body: json::EstablishRequestJson = body.parse_strict()?;
            note_change(&api, "establish", body.peer_name.as_str());
            let request = EstablishRequest {
                peer: body.peer_name,
                token: body.peering_token.expose().parse()?,
                meta: body.meta,
            };
            api.mesh.peerings().establish_with(request).await?;
            json(&json!({}))
        }
        _ => Err(error!(
            NotFound,
            "POST is only supported on /v1/peering/token and /v1/peering/establish"
        )
        .into()),
    }
}

/// Returns `api` for the partition that `body` names, if it names one.
pub(super) fn with_body_partition(api: Api, body: &JsonBody) -> Result<Api> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct PartitionField {
        #[serde(default)]
        partition: Partition,
    }
    api.with_body_partition(&body.parse_lenient::<PartitionField>()?.partition)
}

pub(super) async fn delete(api: Api, Path(name): Path<String>) -> Reply {
    note_change(&api, "delete", &name);
    empty_response(api.mesh.peerings().delete(&name).await)
}

/// Notes a change in the audit log. An invalid name is left out, because it may be a peering token
/// that was given in the name's place.
fn note_change(api: &Api, verb: &str, name: &str) {
    if let Ok(name) = name.parse::<PeerName>() {
        let partition = api.partition();
        api.audit.note(format_args!(
            "{verb} the peering {name} of the partition {partition}"
        ));
    }
}

/// Lists the peering ports to which the partition's gateways relay peering streams.
pub(super) async fn streams(api: Api, params: Params) -> Reply {
    let open = async {
        match api.mesh.streams_part() {
            Some(streams) => streams.routes(api.partition().clone()).await,
            None => Ok(Watch::fixed(Vec::new())),
        }
    };
    api.blocking_query(&params, open, RenderedResponse::json)
        .await
}
