//! The handlers for `/v1/agent/token`, which set the default token and the DNS token. These tokens
//! apply only to the server or agent that receives the request.

use http::StatusCode;
use serde::Deserialize;

use super::{
    Api,
    reply::{ErrorResponse, RenderedResponse, Reply, empty_response},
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
    set_token(&api, TokenUse::Default, &body).await
}

pub(super) async fn set_dns(api: Api, body: JsonBody) -> Reply {
    set_token(&api, TokenUse::Dns, &body).await
}

async fn set_token(api: &Api, token_use: TokenUse, body: &JsonBody) -> Reply {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct SetTokenRequest {
        token: Option<Secret>,
    }
    // `acls_disabled` is true only if the cluster has no ACLs. It is false for a management token.
    if api.authorizer.acls_disabled() {
        return Err(acls_disabled());
    }
    let SetTokenRequest { token } = body.parse_strict()?;
    // Refuse an unknown secret. A mistyped token would make every request or DNS query that relies
    // on it fail.
    if let Some(secret) = &token {
        let checked = api.role.check_token_exists(secret).await;
        checked.map_err(unknown_secret_error)?;
    }
    let verb = if token.is_some() { "set" } else { "unset" };
    let name = match token_use {
        TokenUse::Default => "default",
        TokenUse::Dns => "DNS",
    };
    api.audit
        .note(format_args!("{verb} this node's {name} token"));
    empty_response(api.role.store_node_token(token_use, token).await)
}

/// Converts the failure to resolve a new default or DNS token into an error about the request's
/// `Token` field. A permission error would wrongly point at the caller's own token.
fn unknown_secret_error(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Denied => error!(Invalid, "is not the secret of any token").at("Token"),
        _ => error,
    }
}

/// Returns the response for an ACL route on a cluster that has no ACLs.
pub(crate) fn acls_disabled() -> ErrorResponse {
    ErrorResponse(RenderedResponse::new(
        StatusCode::UNAUTHORIZED,
        "ACL support disabled; the server was started without ACLs",
    ))
}
