//! Which token a request acts with.

use http::{HeaderName, header::AUTHORIZATION, request::Parts};

use super::request::Params;
use crate::{
    consul_api::headers::TOKEN_HEADER,
    runtime::{
        error::{Error, ErrorKind, error},
        secret::Secret,
    },
    server::node::auth::anonymous_secret,
};

/// The default token of the agent that has passed a request on. The server uses it instead of its own.
pub(crate) const DEFAULT_TOKEN_HEADER: HeaderName =
    HeaderName::from_static("x-meshpact-default-token");

#[derive(Clone)]
pub(crate) struct Bearer {
    /// The secret that the client has shown.
    pub(crate) shown: Option<Secret>,
    agent_default: Option<Secret>,
}

impl Bearer {
    pub(crate) fn of(parts: &Parts, params: &Params) -> Self {
        let header =
            |name| Some(String::from_utf8_lossy(parts.headers.get(name)?.as_bytes()).into_owned());
        let authorization = || {
            let value = header(AUTHORIZATION)?;
            let (scheme, secret) = value.split_once(' ')?;
            scheme
                .eq_ignore_ascii_case("bearer")
                .then(|| secret.trim().to_owned())
        };
        let client_secret = params
            .text("token")
            .map(String::from)
            .or_else(|| header(TOKEN_HEADER).filter(|secret| !secret.is_empty()))
            .or_else(authorization);
        // An agent that asks for the rights of its DNS has no default token, and must not depend on the server's.
        let agent_default = header(DEFAULT_TOKEN_HEADER)
            .map(Secret::new)
            .or(params.has("dns").then(anonymous_secret));
        Self {
            shown: client_secret.map(Secret::new),
            agent_default,
        }
    }

    /// The secret that the client has shown, or else the default token of the agent that has forwarded the request.
    pub(crate) fn sent_secret(&self) -> Option<Secret> {
        self.shown.clone().or_else(|| self.agent_default.clone())
    }

    /// Rewords the refusal of a secret, if that was the default token and not the client's.
    pub(crate) fn explain_unknown(&self, error: Error) -> Error {
        if self.shown.is_none() && error.kind() == ErrorKind::Denied {
            return error!(
                Denied,
                "{error}; no token was shown, and this is about the default token"
            );
        }
        error
    }

    /// Adds to the refusal of a request that the client has shown no token, if that is so.
    pub(super) fn explain_denial(&self, error: Error) -> Error {
        if self.shown.is_none() && error.kind() == ErrorKind::Denied {
            return error!(
                Denied,
                "{error}; no token was shown (--token-file, or the X-Consul-Token header)"
            );
        }
        error
    }
}
