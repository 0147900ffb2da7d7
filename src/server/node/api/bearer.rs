//! Extracts the ACL token from a request.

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

/// The header in which an agent sends its default token with a forwarded request. The server then
/// uses that token instead of its own default token.
pub(crate) const DEFAULT_TOKEN_HEADER: HeaderName =
    HeaderName::from_static("x-meshpact-default-token");

/// The ACL tokens that came with a request.
#[derive(Clone)]
pub(crate) struct Bearer {
    /// The secret of the token that the client sent.
    pub(crate) client_secret: Option<Secret>,
    /// The default token of the agent that forwarded the request.
    agent_default: Option<Secret>,
    /// Whether the request is a read that allows stale results, and so also stale permissions.
    pub(crate) allows_stale: bool,
}

impl Bearer {
    /// Takes the client's token from `?token=`, `X-Consul-Token` or `Authorization: Bearer`, in
    /// that order of preference.
    pub(crate) fn from_request(parts: &Parts, params: &Params) -> Self {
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
        // An agent that has no token for DNS asks the server which permissions DNS queries get, and
        // marks that request with `?dns`. The request carries no token, so the server's default
        // token would apply. Setting `agent_default` makes the anonymous token apply instead.
        let agent_default = header(DEFAULT_TOKEN_HEADER)
            .map(Secret::new)
            .or(params.has("dns").then(anonymous_secret));
        Self {
            client_secret: client_secret.map(Secret::new),
            agent_default,
            allows_stale: parts.method.is_safe() && params.allows_stale(),
        }
    }

    /// Returns the client's secret, or else the default token of the agent that forwarded the
    /// request.
    pub(crate) fn sent_secret(&self) -> Option<Secret> {
        self.client_secret
            .clone()
            .or_else(|| self.agent_default.clone())
    }

    /// Adds a hint to an "ACL not found" error if the client sent no token. In that case the
    /// unknown token is the node's default token, which the client would not otherwise suspect.
    pub(crate) fn explain_unknown_token(&self, error: Error) -> Error {
        if self.client_secret.is_none() && error.kind() == ErrorKind::Denied {
            return error!(
                Denied,
                "{error}; the request had no token, so the default token was used"
            );
        }
        error
    }

    /// Extends a permission error with a hint, if the client sent no token.
    pub(super) fn explain_denial(&self, error: Error) -> Error {
        if self.client_secret.is_none() && error.kind() == ErrorKind::Denied {
            return error!(
                Denied,
                "{error}; the request had no token (in the X-Consul-Token header)"
            );
        }
        error
    }
}
