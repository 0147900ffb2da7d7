//! Sessions and their locks.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::{harness::*, support::*};

pub async fn session(api: &Api, body: Value) -> String {
    text(&api.put("session/create", body).await["ID"])
}

pub async fn locks(api: &Api, key: &str, session: &str) -> bool {
    api.put(&format!("kv/{key}?acquire={session}"), session.into())
        .await
        == true
}

pub async fn is_alive(api: &Api, session: &str) -> bool {
    api.read(&format!("session/info/{session}")).await != json!([])
}

#[tokio::test(flavor = "multi_thread")]
async fn one_of_many_contenders_gets_a_lock_until_it_lets_go() {
    let api = Api::start("east").await;
    let sessions = join_all((0..16).map(|_| session(&api, Value::Null))).await;
    let won = join_all(sessions.iter().map(|session| locks(&api, "lock", session))).await;
    assert_eq!(won.iter().filter(|won| **won).count(), 1);
    let [holder, other] =
        [true, false].map(|outcome| &sessions[won.iter().position(|won| *won == outcome).unwrap()]);
    assert!(locks(&api, "lock", holder).await);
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
    assert!(locks(&api, "lock", other).await);
    assert_eq!(api.read("kv/lock").await[0]["LockIndex"], 2);
    api.put("kv/lock", json!("advisory")).await;
    assert_eq!(api.read("kv/lock").await[0]["Session"], **other);
}

#[tokio::test]
async fn a_session_lasts_twice_its_ttl_and_its_lock_is_then_delayed() {
    let (api, clock) = (Api::start("east").await, Clock::stop());
    let (holder, heir) = (
        session(&api, json!({"ttl": "10.0s", "lockdelay": 5})).await,
        session(&api, Value::Null).await,
    );
    assert!(locks(&api, "lock", &holder).await);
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
    api.call("PUT", &format!("session/renew/{holder}"), Value::Null)
        .await
        .is(404, "not found");
    assert_eq!(api.read("kv/lock").await[0]["Session"], Value::Null);
    assert!(!locks(&api, "lock", &heir).await);
    clock.advance(Duration::from_secs(5)).await;
    assert!(locks(&api, "lock", &heir).await);
}

#[tokio::test]
async fn a_session_lets_go_of_more_keys_than_one_write_can_hold() {
    let api = Api::start("east").await;
    let holder = session(&api, json!({"Behavior": "delete"})).await;
    for key in 0..200 {
        assert!(locks(&api, &format!("held/{key}"), &holder).await);
    }
    api.put(&format!("kv/held/7?release={holder}"), Value::Null)
        .await;
    api.put(&format!("session/destroy/{holder}"), Value::Null)
        .await;
    assert_eq!(api.read("kv/?keys").await, json!(["held/7"]));
    assert_eq!(api.read("session/list").await, json!([]));
}

#[tokio::test]
async fn a_session_ends_with_its_check_or_its_node() {
    let api = Api::start("east").await;
    let tied = json!({"Checks": ["serfHealth", "up"]});
    api.put("agent/check/register", json!({"Name": "up", "TTL": "1h"}))
        .await;
    api.call("PUT", "session/create", tied.clone())
        .await
        .is(400, "is critical");
    for ending in ["fail", "deregister"] {
        api.put("agent/check/pass/up", Value::Null).await;
        let id = session(&api, tied.clone()).await;
        api.put("agent/check/warn/up", Value::Null).await;
        assert!(is_alive(&api, &id).await);
        api.put(&format!("agent/check/{ending}/up"), Value::Null)
            .await;
        assert!(!is_alive(&api, &id).await, "{ending}");
    }
    api.call("PUT", "session/create", json!({"Node": "far"}))
        .await
        .is(400, "no node");
    api.put(
        "catalog/register",
        json!({"Node": "far", "Address": "127.0.0.2"}),
    )
    .await;
    api.call("PUT", "session/create", json!({"Node": "far"}))
        .await
        .is(400, "serfHealth");
    let far = session(&api, json!({"Node": "far", "Checks": []})).await;
    assert_eq!(api.column("session/node/far", "/ID").await, json!([far]));
    api.put("catalog/deregister", json!({"Node": "far"})).await;
    assert!(!is_alive(&api, &far).await);
}

#[tokio::test]
async fn patroni_gets_the_words_that_it_looks_for() {
    let api = Api::start("east").await;
    for (path, body, words) in [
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
        let reply = api.call("PUT", path, body).await;
        assert!(
            reply.status == 500 && reply.text.starts_with(words),
            "{reply:?}"
        );
    }
}
