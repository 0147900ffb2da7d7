//! ACL evaluation: from the text of a policy to the decision on a request.
//!
//! - `rules` parses a policy into rules.
//! - `grants` merges all the rules of one token, and finds the rule that applies to a name.
//! - `authorizer` uses a token's grants to decide what a request may do and see.
//! - `resolved_token` is the form in which a server sends a token's grants to an agent.
//! - `node_tokens` holds the tokens that a node uses for requests that carry none.

pub(crate) mod authorizer;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
pub(crate) mod grants;
pub(crate) mod node_tokens;
pub(crate) mod resolved_token;
pub(crate) mod rules;

use crate::runtime::{
    error::{Error, error},
    secret::Secret,
};

/// Returns the secret of the anonymous token, which applies to requests that have no token.
pub(crate) fn anonymous_secret() -> Secret {
    Secret::new(ANONYMOUS_SECRET.into())
}

/// Returns the error for an unknown or expired token. Consul's clients match on "ACL not found".
pub(crate) fn acl_not_found(why: impl std::fmt::Display) -> Error {
    error!(Denied, "ACL not found: {why}")
}

pub(crate) const ANONYMOUS_SECRET: &str = "anonymous";
