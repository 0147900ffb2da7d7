//! `/v1/agent/token`: the tokens of the server or agent that answers, and of no other.

use std::time::Duration;

use serde::Deserialize;

use super::{
    Api, Role, acl,
    reply::{Reply, done},
    request::Payload,
};
use crate::{
    base::{
        error::{ErrorKind, error},
        secret::Secret,
    },
    server::{acl::TokenUse, uplink::Subject},
};

pub(super) async fn set_default(api: Api, body: Payload) -> Reply {
    set(&api, TokenUse::Default, &body).await
}

pub(super) async fn set_dns(api: Api, body: Payload) -> Reply {
    set(&api, TokenUse::Dns, &body).await
}

async fn set(api: &Api, token_use: TokenUse, body: &Payload) -> Reply {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Wanted {
        token: Option<Secret>,
    }
    if api.rights.are_unlimited() {
        return Err(acl::disabled());
    }
    let secret = body.strict::<Wanted>()?.token;
    // A mistyped secret would make every request without a token fail.
    let known = match (&api.role, &secret) {
        (_, None) => Ok(()),
        (Role::Server(server), Some(secret)) => server.rights(Some(secret)).map(drop),
        (Role::Agent(uplink), Some(secret)) => {
            uplink.rights(Subject::Token(secret), Duration::ZERO).await.map(drop)
        }
    };
    known.map_err(|error| match error.kind() {
        ErrorKind::Denied => error!(Invalid, "is not the secret of any token").at("Token"),
        _ => error,
    })?;
    match &api.role {
        Role::Server(_) => done(acl::enabled(api)?.set_node_token(token_use, secret).await),
        Role::Agent(uplink) => done(uplink.set_node_token(token_use, secret).await),
    }
}
