//! Tests of auth methods that fetch their keys from a key server.

use std::time::Instant;

use serde_json::{Value, json};

use super::{log_in, server_with_method};
use crate::support::{issuer::*, *};

/// Returns the settings of a method that has no keys of its own, but these `settings`.
fn config_with(settings: Value) -> Value {
    let mut config = SigningKey::generate().method_config();
    config["JWTValidationPubKeys"].take();
    config
        .as_object_mut()
        .unwrap()
        .extend(settings.as_object().unwrap().clone());
    config
}

fn key_set_config(server: &KeyServer) -> Value {
    config_with(json!({"JWKSURL": format!("{}/keys", server.url), "JWKSCACert": server.ca}))
}

#[tokio::test]
async fn a_rotated_key_is_fetched_and_the_withdrawn_key_stops_working() {
    let [old, new] = [(); 2].map(|()| SigningKey::generate());
    let unusable = json!({"kty": "future"});
    let server = KeyServer::start(vec![unusable, old.jwk()]).await;
    let api = server_with_method(key_set_config(&server)).await;
    let status = async |key: &SigningKey| log_in(&api, &key.sign(&claims_for("web"))).await.status;
    assert_eq!([status(&old).await, status(&old).await], [200, 200]);
    assert_eq!(*server.requests.borrow(), 1);

    let started = Instant::now();
    for _ in 0..50 {
        assert_eq!(status(&new).await, 403);
    }
    assert!(*server.requests.borrow() as u64 <= 2 + started.elapsed().as_secs());

    server.keys.send_replace(Some(vec![new.jwk()]));
    eventually(async || status(&new).await == 200).await;
    assert_eq!(status(&old).await, 403);
}

#[tokio::test]
async fn discovery_finds_the_keys_and_binds_the_issuer() {
    let key = SigningKey::generate();
    let server = KeyServer::start(vec![key.jwk()]).await;
    let discovery = |url: &str, ca: &str| {
        config_with(json!({"OIDCDiscoveryURL": url, "OIDCDiscoveryCACert": ca, "BoundIssuer": ""}))
    };
    let mut claims = claims_for("web");
    let api = server_with_method(discovery(&server.url, &server.ca)).await;
    log_in(&api, &key.sign(&claims))
        .await
        .assert_status_and_body(403, "another issuer");
    claims["iss"] = server.url.as_str().into();
    assert_eq!(log_in(&api, &key.sign(&claims)).await.status, 200);

    for (config, cause) in [
        (discovery(&server.url, &TestCa::root().chain), "certificate"),
        (
            discovery(&format!("{}/tenant", server.url), &server.ca),
            "names an issuer other than",
        ),
    ] {
        let api = server_with_method(config).await;
        log_in(&api, &key.sign(&claims))
            .await
            .assert_status_and_body(503, cause);
    }
}

#[tokio::test]
async fn a_key_server_that_hangs_holds_up_only_the_logins_that_need_it() {
    let [known, unknown] = [(); 2].map(|()| SigningKey::generate());
    let server = KeyServer::start(vec![known.jwk()]).await;
    let api = server_with_method(key_set_config(&server)).await;
    let log_in_with = async |key: &SigningKey| log_in(&api, &key.sign(&claims_for("web"))).await;
    assert_eq!(log_in_with(&known).await.status, 200);
    server.keys.send_replace(None);

    let stuck = eventually(async || log_in_with(&unknown).await.status == 503);
    tokio::pin!(stuck);
    let others = async {
        _ = server
            .requests
            .subscribe()
            .wait_for(|count| *count > 1)
            .await;
        assert_eq!(log_in_with(&known).await.status, 200);
        api.put("acl/token", json!({})).await;
    };
    tokio::select! {
        () = &mut stuck => panic!("the other requests waited for the key server"),
        () = others => {}
    }
    stuck.await;
    assert_eq!(log_in_with(&known).await.status, 200);
}

#[tokio::test]
async fn a_fetch_goes_on_when_the_login_that_began_it_hangs_up() {
    let key = SigningKey::generate();
    let server = KeyServer::start(Vec::new()).await;
    server.keys.send_replace(None);
    let api = server_with_method(key_set_config(&server)).await;
    let jwt = key.sign(&claims_for("web"));
    let mut requests = server.requests.subscribe();
    tokio::select! {
        reply = log_in(&api, &jwt) => panic!("{reply:?}"),
        _ = requests.wait_for(|count| *count > 0) => {}
    }
    api.put("acl/token", json!({})).await;

    server.keys.send_replace(Some(vec![key.jwk()]));
    assert_eq!(log_in(&api, &jwt).await.status, 200);
    assert_eq!(*server.requests.borrow(), 1);
}
