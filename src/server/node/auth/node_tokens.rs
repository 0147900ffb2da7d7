//! The tokens with which one server or agent answers those who show none.

use serde::{Deserialize, Serialize};

use crate::runtime::secret::Secret;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct NodeTokens {
    pub(crate) default: Option<Secret>,
    dns: Option<Secret>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TokenUse {
    /// For HTTP requests without a token, and for DNS if that has none of its own.
    Default,
    Dns,
}

impl NodeTokens {
    pub(crate) fn for_dns(&self) -> Option<&Secret> {
        self.dns.as_ref().or(self.default.as_ref())
    }

    pub(crate) fn with(self, token_use: TokenUse, secret: Option<Secret>) -> Self {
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
