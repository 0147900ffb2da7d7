//! The fuzzing entry point for the parsers that a login feeds.

use std::sync::LazyLock;

use futures_util::FutureExt;
use serde_json::json;

use super::{Authenticator, Claims, TokenReviewer, binding::NameTemplate, key_set::parse_key_set};
use crate::{
    consul_api::login::AuthMethod,
    runtime::{error::Result, secret::Secret},
};

static AUTHENTICATOR: LazyLock<Result<Authenticator>> = LazyLock::new(|| {
    let key = "-----BEGIN PUBLIC KEY-----\n\
               MCowBQYDK2VwAyEA11qYAYKxCrfVS/7TyWQHOg7hcvPapiMlrwIaaPcHURo=\n\
               -----END PUBLIC KEY-----";
    Authenticator::new(&AuthMethod {
        kind: "jwt".into(),
        config: json!({
            "JWTValidationPubKeys": [key],
            "JWTSupportedAlgs": ["EdDSA"],
            "BoundIssuer": "issuer",
            "BoundAudiences": ["mesh"],
        }),
        ..AuthMethod::default()
    })
});

/// Reads `input` as a JWT, as a key set and as the name in a binding rule. Asserts that the JWT is
/// refused, since the fuzzer cannot sign it, and that a name with claims needs those claims.
pub fn login(input: &str) {
    let jwt = Secret::new(input.into());
    let outcome = AUTHENTICATOR
        .as_ref()
        .map(|it| it.authenticate(&jwt).now_or_never());
    assert!(matches!(outcome, Ok(Some(Err(_)))));

    _ = parse_key_set(input.as_bytes());
    if let Ok(template) = NameTemplate::parse(input, &TokenReviewer::claim_names()) {
        assert_eq!(
            template.fill(&Claims::default()).is_ok(),
            !input.contains("${")
        );
    }
}
