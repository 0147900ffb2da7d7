//! Tests sessions and the locks that they hold.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::{harness::*, support::*};

/// Creates a session, and returns its ID.
pub async fn create_session(api: &Api, body: Value) -> String {
    json_string(&api.put("session/create", body).await["ID"])
}

/// Tries to acquire the lock on `key` for `session`, and returns whether that succeeded.
pub async fn try_lock(api: &Api, key: &str, session: &str) -> bool {
    api.put(&format!("kv/{key}?acquire={session}"), session.into())
        .await
        == true
}

pub async fn is_alive(api: &Api, session: &str) -> bool {
    api.get_json(&format!("session/info/{session}")).await != json!([])
}

#[tokio::test(flavor = "multi_thread")]
async fn exactly_one_contender_holds_a_lock_until_it_releases_it() {
    let api = Api::start("east").await;
    let sessions = join_all((0..16).map(|_| create_session(&api, Value::Null))).await;
    let acquired = join_all(
        sessions
            .iter()
            .map(|session| try_lock(&api, "lock", session)),
    )
    .await;
    assert_eq!(acquired.iter().filter(|acquired| **acquired).count(), 1);
    let [holder, other] = [true, false].map(|outcome| {
        &sessions[acquired
            .iter()
            .position(|acquired| *acquired == outcome)
            .unwrap()]
    });
    assert!(try_lock(&api, "lock", holder).await);
    assert_eq!(
        api.put(&format!("kv/lock?release={other}"), Value::Null)
            .await,
        false
    );
    assert_eq!(
        api.put(&format!("kv/lock?release={holder}"), Value::Null)
            .await,
        true
    );
    assert!(try_lock(&api, "lock", other).await);
    assert_eq!(api.get_json("kv/lock").await[0]["LockIndex"], 2);
    api.put("kv/lock", json!("advisory")).await;
    assert_eq!(api.get_json("kv/lock").await[0]["Session"], **other);
}

#[tokio::test]
async fn a_session_lasts_twice_its_ttl_and_its_lock_is_then_delayed() {
    let api = Api::start("east").await;
    let clock = Clock::pause();
    let holder = create_session(&api, json!({"ttl": "10.0s", "lockdelay": 5})).await;
    let successor = create_session(&api, Value::Null).await;
    assert!(try_lock(&api, "lock", &holder).await);
    clock.advance(Duration::from_secs(19)).await;
    let renewed = api
        .put(&format!("session/renew/{holder}"), Value::Null)
        .await;
    assert_eq!(
        (&renewed[0]["TTL"], &renewed[0]["LockDelay"]),
        (&json!("10.0s"), &json!(5_000_000_000_u64))
    );
    clock.advance(Duration::from_secs(19)).await;
    assert!(is_alive(&api, &holder).await);
    clock.advance(Duration::from_secs(2)).await;
    api.request("PUT", &format!("session/renew/{holder}"), Value::Null)
        .await
        .assert_status_and_body(404, "not found");
    assert_eq!(api.get_json("kv/lock").await[0]["Session"], Value::Null);
    assert!(!try_lock(&api, "lock", &successor).await);
    clock.advance(Duration::from_secs(5)).await;
    assert!(try_lock(&api, "lock", &successor).await);
}

#[tokio::test]
async fn destroying_a_session_releases_more_keys_than_fit_in_one_transaction() {
    let api = Api::start("east").await;
    let holder = create_session(&api, json!({"Behavior": "delete"})).await;
    for key in 0..200 {
        assert!(try_lock(&api, &format!("held/{key}"), &holder).await);
    }
    api.put(&format!("kv/held/7?release={holder}"), Value::Null)
        .await;
    api.put(&format!("session/destroy/{holder}"), Value::Null)
        .await;
    assert_eq!(api.get_json("kv/?keys").await, json!(["held/7"]));
    assert_eq!(api.get_json("session/list").await, json!([]));
}

#[tokio::test]
async fn a_session_ends_with_its_check_or_its_node() {
    let api = Api::start("east").await;
    let with_checks = json!({"Checks": ["serfHealth", "up"]});
    api.put("agent/check/register", json!({"Name": "up", "TTL": "1h"}))
        .await;
    api.request("PUT", "session/create", with_checks.clone())
        .await
        .assert_status_and_body(400, "is critical");
    for verb in ["fail", "deregister"] {
        api.put("agent/check/pass/up", Value::Null).await;
        let id = create_session(&api, with_checks.clone()).await;
        api.put("agent/check/warn/up", Value::Null).await;
        assert!(is_alive(&api, &id).await);
        api.put(&format!("agent/check/{verb}/up"), Value::Null)
            .await;
        assert!(!is_alive(&api, &id).await, "{verb}");
    }
    api.request("PUT", "session/create", json!({"Node": "far"}))
        .await
        .assert_status_and_body(400, "no node");
    api.put(
        "catalog/register",
        json!({"Node": "far", "Address": "127.0.0.2"}),
    )
    .await;
    api.request("PUT", "session/create", json!({"Node": "far"}))
        .await
        .assert_status_and_body(400, "serfHealth");
    let remote_session = create_session(&api, json!({"Node": "far", "Checks": []})).await;
    assert_eq!(
        api.list_field("session/node/far", "/ID").await,
        json!([remote_session])
    );
    api.put("catalog/deregister", json!({"Node": "far"})).await;
    assert!(!is_alive(&api, &remote_session).await);
}

#[tokio::test]
async fn session_errors_have_the_status_and_prefix_that_patroni_matches_on() {
    let api = Api::start("east").await;
    for (path, body, prefix) in [
        (
            "session/create",
            json!({"TTL": "9s"}),
            "Invalid Session TTL",
        ),
        (
            "session/create",
            json!({"TTL": "25h"}),
            "Invalid Session TTL",
        ),
        ("kv/a?acquire=gone", Value::Null, "invalid session"),
    ] {
        let reply = api.request("PUT", path, body).await;
        assert!(
            reply.status == 500 && reply.text.starts_with(prefix),
            "{reply:?}"
        );
    }
}
