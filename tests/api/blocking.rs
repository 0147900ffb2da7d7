//! Tests blocking queries and the indexes that they wait on.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use meshpact::parts::MemoryStore;
use serde_json::{Value, json};

use crate::{harness::*, support::*};

#[tokio::test]
async fn every_response_has_an_index_above_zero() {
    let api = Api::start("east").await;
    for (status, paths) in [
        (
            200,
            "health/service/a health/connect/a health/checks/a health/node/a health/state/any",
        ),
        (
            200,
            "catalog/services catalog/nodes catalog/node/a catalog/service/a?peer=west peerings",
        ),
        (
            200,
            "config/service-defaults exported-services connect/intentions connect/ca/roots",
        ),
        (
            200,
            "connect/intentions/match?by=source&name=a agent/connect/ca/leaf/a meshpact/bundles",
        ),
        (
            404,
            "config/service-defaults/a peering/a connect/intentions/exact?source=a&destination=b",
        ),
    ] {
        for path in paths.split(' ') {
            let reply = api.get(path).await;
            assert!(
                reply.status == status && reply.index() > 0,
                "{path}: {reply:?}"
            );
            assert_eq!(reply.headers["x-consul-knownleader"], "true");
            assert_eq!(reply.headers["x-consul-lastcontact"], "0");
        }
    }
}

#[tokio::test]
async fn index_and_wait_are_validated_and_a_future_index_blocks() {
    let api = Api::start("east").await;
    for (query, field) in [
        ("index=x", "index"),
        ("index=-1", "index"),
        ("index=1&wait=5", "wait"),
    ] {
        api.get(&format!("catalog/services?{query}"))
            .await
            .assert_status_and_body(400, field);
    }
    let index = api.get("catalog/services?wait=10m").await.index();
    assert_eq!(
        api.get("catalog/services?index=0&wait=9m59.5s")
            .await
            .index(),
        index
    );
    let start = Instant::now();
    assert_eq!(
        api.get("catalog/services?index=999999&wait=100ms")
            .await
            .index(),
        index
    );
    assert!(start.elapsed() >= Duration::from_millis(100));
}

#[tokio::test]
async fn only_a_change_of_the_result_moves_its_index() {
    let api = Api::start("east").await;
    api.register(json!({"Name": "db", "Check": {"TTL": "1h"}}))
        .await;
    api.put("agent/check/pass/service:db", Value::Null).await;
    let index = api.get("health/service/db").await.index();
    let start = Instant::now();
    let path = format!("health/service/db?index={index}&wait=300ms");
    let (reply, ()) = tokio::join!(api.get(&path), async {
        api.register(json!({"Name": "web"})).await;
        api.put("agent/check/pass/service:db", Value::Null).await;
    });
    assert!(reply.index() == index && start.elapsed() >= Duration::from_millis(300));
    assert_eq!(api.get("health/service/db").await.index(), index);

    let path = format!("health/service/db?index={index}");
    let (reply, _) = tokio::join!(
        api.get(&path),
        api.put("agent/service/deregister/db", Value::Null)
    );
    assert!(reply.index() > index && reply.json() == json!([]));
}

#[tokio::test]
async fn the_index_does_not_decrease_across_a_restart() {
    let store = MemoryStore::new();
    let api = Api::from_builder(cluster_builder("east").store(store.clone())).await;
    for port in 1..10 {
        api.register(
            json!({"Name": "db", "Port": port, "Check": {"TTL": "1h", "Status": "warning"}}),
        )
        .await;
        api.get("health/service/db").await;
    }
    let before = api.get("health/service/db").await.index();
    api.cluster.shutdown(Duration::ZERO).await;

    let api = Api::from_builder(cluster_builder("east").store(store)).await;
    assert!(api.get("health/service/db").await.index() >= before);
    assert_eq!(api.check_status("service:db").await, "warning");
}

#[tokio::test]
async fn blocking_queries_delay_neither_writes_nor_shutdown() {
    let api = Api::start("east").await;
    let path = format!(
        "health/service/db?index={}",
        api.get("health/service/db").await.index()
    );
    let (replies, ()) = tokio::join!(join_all((0..100).map(|_| api.get(&path))), async {
        for port in 1..20 {
            api.register(json!({"Name": "web", "Port": port})).await;
        }
        api.register(json!({"Name": "db"})).await;
    });
    assert!(
        replies
            .iter()
            .all(|reply| reply.json()[0]["Service"]["ID"] == "db")
    );

    let (reply, ()) = tokio::join!(api.get("health/service/none?index=999999"), async {
        // This short query gives the other query time to start blocking.
        api.get("health/service/none?index=999999&wait=100ms").await;
        with_timeout(api.server.shutdown(Duration::from_secs(600))).await;
    });
    assert_eq!(reply.json(), json!([]));
}

#[tokio::test]
async fn a_query_for_a_registration_blocks_on_its_content_hash() {
    let api = Api::start("east").await;
    api.register(json!({"Name": "db", "Port": 1})).await;
    let first = api.get("agent/service/db").await;
    let hash = first.headers["x-consul-contenthash"].to_str().unwrap();
    assert_eq!(first.json()["ContentHash"], hash);
    let path = format!("agent/service/db?hash={hash}");
    let start = Instant::now();
    assert_eq!(
        api.get_json(&format!("{path}&wait=100ms")).await,
        first.json()
    );
    assert!(start.elapsed() >= Duration::from_millis(100));
    let (second, ()) = tokio::join!(
        api.get_json(&path),
        api.register(json!({"Name": "db", "Port": 2}))
    );
    assert!(second["Port"] == 2 && second["ContentHash"] != hash);
    api.get("agent/service/other?hash=1")
        .await
        .assert_status_and_body(404, "no service");
}
