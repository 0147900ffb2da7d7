//! `/v1/agent/token`: the tokens of the server or agent that answers, and of no other.

use http::StatusCode;
use serde::Deserialize;

use super::{
    Api,
    reply::{ErrorResponse, RenderedResponse, Reply, done},
    request::JsonBody,
};
use crate::{
    runtime::{
        error::{Error, ErrorKind, error},
        secret::Secret,
    },
    server::node::auth::node_tokens::TokenUse,
};

pub(super) async fn set_default(api: Api, body: JsonBody) -> Reply {
    set(&api, TokenUse::Default, &body).await
}

pub(super) async fn set_dns(api: Api, body: JsonBody) -> Reply {
    set(&api, TokenUse::Dns, &body).await
}

async fn set(api: &Api, token_use: TokenUse, body: &JsonBody) -> Reply {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct SetTokenRequest {
        token: Option<Secret>,
    }
    if api.rights.allows_all() {
        return Err(disabled());
    }
    let SetTokenRequest { token } = body.strict()?;
    done(api.role.set_node_token(token_use, token).await)
}

/// Turns the refusal of a new default or DNS token into an error about the request's body.
pub(crate) fn unknown_secret(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Denied => error!(Invalid, "is not the secret of any token").at("Token"),
        _ => error,
    }
}

pub(crate) fn disabled() -> ErrorResponse {
    ErrorResponse(RenderedResponse::new(
        StatusCode::UNAUTHORIZED,
        "ACL support disabled; start the server with --acl",
    ))
}
