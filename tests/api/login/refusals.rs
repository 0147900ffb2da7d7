//! Tests of the JWTs that must not log in, and of the settings that would let them.

use aws_lc_rs::hmac;
use serde_json::{Value, json};

use super::{add_rule, log_in, server_with_method};
use crate::{
    harness::*,
    support::{issuer::*, *},
};

#[tokio::test]
async fn a_bad_jwt_is_refused_with_its_cause_and_is_not_repeated() {
    let key = SigningKey::generate();
    let api = server_with_method(key.method_config()).await;
    let valid = claims_for("web");
    let with = |claim: &str, value: Value| {
        let mut claims = valid.clone();
        claims[claim] = value;
        claims
            .as_object_mut()
            .unwrap()
            .retain(|_, value| !value.is_null());
        key.sign(&claims)
    };
    let unsigned = |algorithm: &str| {
        [&json!({"alg": algorithm}), &valid]
            .map(|it| base64url(it.to_string()))
            .join(".")
    };
    let public_key_as_secret = hmac::Key::new(hmac::HMAC_SHA256, key.public_pem().as_bytes());
    let mac = hmac::sign(&public_key_as_secret, unsigned("HS256").as_bytes());
    let signature_of_db = with("sub", "db".into())
        .rsplit('.')
        .next()
        .unwrap()
        .to_owned();

    assert_eq!(
        log_in(&api, &format!("{}\r\n", key.sign(&valid)))
            .await
            .status,
        200
    );
    assert_eq!(
        log_in(&api, &with("aud", json!(["other", "mesh"])))
            .await
            .status,
        200
    );
    for (jwt, cause) in [
        (with("exp", unix_time(-120).into()), "has expired"),
        (with("exp", Value::Null), "has no expiry"),
        (with("exp", "never".into()), "malformed"),
        (with("exp", (-1).into()), "exp"),
        (with("nbf", unix_time(600).into()), "not valid yet"),
        (with("aud", "vault".into()), "another audience"),
        (with("aud", json!([])), "another audience"),
        (with("aud", Value::Null), "no valid claim aud"),
        (
            with("iss", "https://issuer.test.evil".into()),
            "another issuer",
        ),
        (with("iss", Value::Null), "no valid claim iss"),
        (with("padding", "x".repeat(20_000).into()), "over 16 KiB"),
        (with("sub", json!(["web"])), "malformed"),
        (unsigned("none") + ".", "is not signed"),
        (unsigned("NONE") + ".AAAA", "is not signed"),
        (unsigned("ES256") + ".", "is not signed"),
        (
            unsigned("HS256") + "." + &base64url(mac),
            "an algorithm other than [ES256]",
        ),
        (
            unsigned("RS256") + ".AAAA",
            "an algorithm other than [ES256]",
        ),
        (
            unsigned("ES256") + "." + &signature_of_db,
            "not signed by a key",
        ),
        (SigningKey::generate().sign(&valid), "not signed by a key"),
        (
            key.sign_with_header(&json!({"alg": "ES256", "crit": ["b64"]}), &valid),
            "extension",
        ),
        ("0b6c7a3e-52d1-4f0e-9a55-7c1d2f8e4b90".into(), "three parts"),
    ] {
        let reply = log_in(&api, &jwt).await;
        reply.assert_status_and_body(403, cause);
        for part in jwt.split('.').filter(|part| !part.is_empty()) {
            assert!(!reply.text.contains(part), "{reply:?}");
        }
    }
}

#[tokio::test]
async fn a_claim_cannot_be_spelt_so_as_to_bind_another_service() {
    let key = SigningKey::generate();
    let api = server_with_method(key.method_config()).await;
    for name in [
        "Web",
        "web ",
        "wéb",
        "*",
        "",
        "shop/web",
        "web\" {}",
        "${value.name}",
        "web-sidecar-proxy",
    ] {
        assert_eq!(
            log_in(&api, &key.sign(&claims_for(name))).await.status,
            403,
            "{name}"
        );
    }

    let api = Api::start_with_acls(cluster_builder("east")).await;
    let mut config = key.method_config();
    config["ClaimMappings"]["team"] = "team".into();
    api.put(
        "acl/auth-method",
        json!({"Name": "sso", "Type": "jwt", "Config": config}),
    )
    .await;
    add_rule(&api, "service", "${value.team}-${value.name}", "").await;
    let log_in_as = async |team: &str, name: &str| {
        let mut claims = claims_for(name);
        claims["team"] = team.into();
        log_in(&api, &key.sign(&claims)).await
    };
    let mut claims = claims_for("db");
    claims["team"] = json!(["shop"]);
    log_in(&api, &key.sign(&claims))
        .await
        .assert_status_and_body(403, "a list or an object");
    let owner = log_in_as("shop", "eu-db").await.json();
    assert_eq!(
        owner["ServiceIdentities"],
        json!([{"ServiceName": "shop-eu-db"}])
    );
    log_in_as("shop-eu", "db")
        .await
        .assert_status_and_body(403, "uses as a separator");
    log_in_as("web", "sidecar-proxy")
        .await
        .assert_status_and_body(403, "sidecar");
}

#[tokio::test]
async fn a_method_that_would_skip_a_check_is_refused() {
    let key = SigningKey::generate();
    let api = Api::start_with_acls(cluster_builder("east")).await;
    for (changes, cause) in [
        (
            json!({"BoundAudiences": []}),
            "Config.BoundAudiences: is required",
        ),
        (
            json!({"BoundIssuer": ""}),
            "Config.BoundIssuer: is required",
        ),
        (
            json!({"BoundAudience": ["mesh"]}),
            "did you mean BoundAudiences",
        ),
        (
            json!({"JWTSupportedAlgs": ["HS256"]}),
            "JWTSupportedAlgs[0]",
        ),
        (json!({"JWTSupportedAlgs": ["none"]}), "JWTSupportedAlgs[0]"),
        (json!({"ClockSkewLeeway": "24h"}), "at most 10m"),
        (json!({"JWTValidationPubKeys": ["secret"]}), "PUBLIC KEY"),
        (json!({"JWTValidationPubKeys": []}), "exactly one of"),
        (json!({"JWKSURL": "https://127.0.0.1:1"}), "exactly one of"),
        (
            json!({"JWTValidationPubKeys": [], "JWKSURL": "http://127.0.0.1:1"}),
            "https://",
        ),
        (
            json!({"ClaimMappings": {"sub": "name", "nickname": "name"}}),
            "two claims",
        ),
    ] {
        let mut config = key.method_config();
        config
            .as_object_mut()
            .unwrap()
            .extend(changes.as_object().unwrap().clone());
        let method = json!({"Name": "sso", "Type": "jwt", "Config": config});
        api.request("PUT", "acl/auth-method", method)
            .await
            .assert_status_and_body(400, cause);
    }
    assert_eq!(api.get_json("acl/auth-methods").await, json!([]));
}

#[tokio::test]
async fn a_malformed_rule_is_refused() {
    let api = server_with_method(SigningKey::generate().method_config()).await;
    for (field, value, cause) in [
        ("AuthMethod", "other", "no auth method"),
        ("BindType", "admin", "service, node or role"),
        ("BindName", "${value.nmae}", "has no claim"),
        ("BindName", "${value.name}${value.name}", "separator"),
        ("BindName", "${value.name", "never closed"),
        ("BindName", "*", "only letters"),
        ("Selector", "value.nmae == a", "did you mean value.name"),
    ] {
        let mut rule = json!({"AuthMethod": "sso", "BindType": "service", "BindName": "web"});
        rule[field] = value.into();
        api.request("PUT", "acl/binding-rule", rule)
            .await
            .assert_status_and_body(400, cause);
    }
}
