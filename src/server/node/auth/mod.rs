//! ACL rules, and the decisions that follow from a token's rules.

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

/// The secret of the token that stands for having none.
pub(crate) fn anonymous_secret() -> Secret {
    Secret::new(ANONYMOUS_SECRET.into())
}

/// Consul's clients look for these words.
pub(crate) fn not_found(why: impl std::fmt::Display) -> Error {
    error!(Denied, "ACL not found: {why}")
}

pub(crate) const ANONYMOUS_SECRET: &str = "anonymous";
