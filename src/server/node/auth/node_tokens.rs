//! The ACL tokens that a server or agent uses for requests that carry no token of their own.

use serde::{Deserialize, Serialize};

use crate::runtime::secret::Secret;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct NodeTokens {
    pub(crate) default: Option<Secret>,
    dns: Option<Secret>,
}

/// Selects one of a node's tokens.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TokenUse {
    /// The token for HTTP requests that carry none. DNS uses it too, unless a DNS token is set.
    Default,
    /// The token for DNS queries.
    Dns,
}

impl NodeTokens {
    /// Returns the DNS token, or else the default token.
    pub(crate) fn for_dns(&self) -> Option<&Secret> {
        self.dns.as_ref().or(self.default.as_ref())
    }

    /// Replaces the token for `token_use`. A `secret` of `None` unsets it.
    pub(crate) fn with_token(self, token_use: TokenUse, secret: Option<Secret>) -> Self {
        match token_use {
            TokenUse::Default => Self {
                default: secret,
                ..self
            },
            TokenUse::Dns => Self {
                dns: secret,
                ..self
            },
        }
    }
}
