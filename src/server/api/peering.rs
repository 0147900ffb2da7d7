//! `/v1/peering`.

use axum::extract::{Path, State};
use serde_json::json;

use super::{
    Api,
    blocking::indexed,
    reply::{Answer, Reply, done, json},
    request::{Params, Payload, expect_default_partition},
};
use crate::{
    base::error::{Quoted, error},
    peering::{EstablishRequest, Peering, TokenRequest},
    remote::json as bodies,
};

pub(super) async fn list(State(api): State<Api>, params: Params) -> Reply {
    statuses(&api, &params, None, |all| Answer::json(&all)).await
}

pub(super) async fn read(State(api): State<Api>, Path(name): Path<String>, params: Params) -> Reply {
    let missing = || error!(NotFound, "there is no peering {}", Quoted(&name)).into();
    statuses(&api, &params, Some(name.clone()), |found| found.first().map_or_else(missing, Answer::json))
        .await
}

/// Only what is stored wakes a query. The stream's state changes with every message, and is read fresh.
async fn statuses(
    api: &Api,
    params: &Params,
    only: Option<String>,
    render: impl Fn(Vec<&Peering>) -> Answer,
) -> Reply {
    let wanted = move |peering: &Peering| only.as_ref().is_none_or(|name| peering.name == **name);
    let (all, selected) = (api.mesh.peerings().list().await?, wanted.clone());
    let indexes = move |all: &Vec<Peering>| {
        all.iter().filter(|it| selected(it)).map(|it| it.particulars.modify_index).collect::<Vec<_>>()
    };
    let (_, index) = api.wait_for_index(params, async { Ok(all.map(indexes)) }, Answer::json).await?;
    Ok(indexed(render(all.get().iter().filter(|it| wanted(it)).collect()), index))
}

pub(super) async fn act(
    State(api): State<Api>,
    Path(action): Path<String>,
    _: Params,
    body: Payload,
) -> Reply {
    match action.as_str() {
        "token" => {
            let body: bodies::TokenRequest = body.strict()?;
            expect_default_partition(&body.partition)?;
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
            let body: bodies::EstablishRequest = body.strict()?;
            expect_default_partition(&body.partition)?;
            let request = EstablishRequest {
                peer: body.peer_name,
                token: body.peering_token.expose().parse()?,
                meta: body.meta,
            };
            api.mesh.peerings().establish_with(request).await?;
            json(&json!({}))
        }
        _ => Err(error!(NotFound, "a POST goes to /v1/peering/token or /v1/peering/establish").into()),
    }
}

pub(super) async fn delete(State(api): State<Api>, Path(name): Path<String>, _: Params) -> Reply {
    done(api.mesh.peerings().delete(&name).await)
}
