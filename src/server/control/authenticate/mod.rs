//! Verifies the JWT of a login, and works out which identities its claims bind it to.
//!
//! An [`Authenticator`] is an auth method that is ready for use. `jwt` checks a signature itself,
//! with the keys from `key_set`, and `kubernetes` asks an API server. Both yield [`Claims`], to which
//! `binding` applies the binding rules. `unverified` has the checks that need no key.
//!
//! No error from this folder quotes any part of a JWT.

pub(crate) mod binding;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod https;
mod jwt;
mod key_set;
mod kubernetes;
mod unverified;

use std::collections::BTreeMap;

use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use self::{jwt::JwtVerifier, kubernetes::TokenReviewer, unverified::UnverifiedJwt};
use crate::{
    consul_api::login::AuthMethod,
    model::document::{Document, UnknownKeys},
    runtime::{
        error::{Error, Quoted, Result, ResultExt, error},
        secret::Secret,
    },
};

pub(crate) enum Authenticator {
    Jwt(Box<JwtVerifier>),
    Kubernetes(Box<TokenReviewer>),
}

/// What a verified JWT says about its bearer. A binding rule names a claim as `group.name`.
#[derive(Default, Serialize)]
pub(crate) struct Claims(BTreeMap<&'static str, BTreeMap<String, Value>>);

/// The names of the claims that an auth method yields.
pub(crate) struct ClaimNames {
    texts: Vec<String>,
    lists: Vec<String>,
}

impl Authenticator {
    /// Validates the type and the settings of `method`. Contacts nobody.
    pub(crate) fn new(method: &AuthMethod) -> Result<Self> {
        let authenticator = match method.kind.as_str() {
            "jwt" => read(&method.config)
                .and_then(JwtVerifier::new)
                .map(Box::new)
                .map(Self::Jwt),
            "kubernetes" => read(&method.config)
                .and_then(TokenReviewer::new)
                .map(Box::new)
                .map(Self::Kubernetes),
            other => {
                let other = Quoted(other);
                let error = error!(
                    Unsupported,
                    "{other} is not supported; use jwt or kubernetes"
                );
                return Err(error.at("Type"));
            }
        };
        authenticator.at("Config")
    }

    /// Returns the names of the claims that a valid `method` yields.
    pub(crate) fn claim_names(method: &AuthMethod) -> Result<ClaimNames> {
        match method.kind.as_str() {
            "jwt" => Ok(read::<jwt::Config>(&method.config)?.claim_names()),
            _ => Ok(TokenReviewer::claim_names()),
        }
    }

    /// Fails with `Denied` if `jwt` is not acceptable, and with `Unavailable` if the authority that
    /// could tell does not answer.
    pub(crate) async fn authenticate(&self, jwt: &Secret) -> Result<Claims> {
        let jwt = UnverifiedJwt::parse(jwt)?;
        match self {
            Self::Jwt(verifier) => verifier.verify(&jwt).await,
            Self::Kubernetes(reviewer) => reviewer.review(&jwt).await,
        }
    }
}

impl Claims {
    fn insert(&mut self, group: &'static str, name: &str, value: impl Into<Value>) {
        self.0
            .entry(group)
            .or_default()
            .insert(name.into(), value.into());
    }

    fn text(&self, claim: &str) -> Option<&str> {
        let (group, name) = claim.split_once('.')?;
        self.0.get(group)?.get(name)?.as_str()
    }
}

/// Returns the error for a JWT that is refused because it `cause`, as in "has expired".
fn refusal(cause: impl std::fmt::Display) -> Error {
    error!(Denied, "Permission denied: the JWT {cause}")
}

fn read<T: DeserializeOwned>(config: &Value) -> Result<T> {
    let text = if config.is_null() {
        "{}".into()
    } else {
        config.to_string()
    };
    Document::from_json(text.as_bytes())?.read(UnknownKeys::Refuse)
}
