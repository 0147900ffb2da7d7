//! Tests etcd's space quota. The store compacts its history to stay below the quota, and a server
//! stays useful once the quota is reached.

use std::time::Duration;

use meshpact::parts::{Store, Transaction};
use serde_json::json;

use super::{
    deployment::{Daemon, free_address, poll_until},
    members::{Etcd, Options},
};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd; run scripts/interop"]
async fn history_is_compacted_on_an_etcd_with_default_flags() {
    let etcd = Etcd::start(1).await;
    let store = etcd.store().await;
    let write = async || {
        store
            .commit(Transaction::default().put("a", vec![0; 1 << 20], None))
            .await
            .unwrap()
            .revision
    };
    let first = write().await;
    for _ in 0..40 {
        write().await;
    }
    poll_until(async || {
        let reader = etcd.store().await;
        let changes = tokio::time::timeout(Duration::from_secs(5), reader.changes(first)).await;
        tokio::time::sleep(Duration::from_millis(500)).await;
        matches!(changes, Ok(Ok(None)))
    })
    .await;
    assert_eq!(store.snapshot().await.unwrap().entries.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd; run scripts/interop"]
async fn a_server_on_a_full_etcd_serves_reads_shows_failures_and_restarts() {
    let etcd = Etcd::start_with(
        1,
        Options {
            flags: &["--quota-backend-bytes=2000000"],
            ..Options::default()
        },
    )
    .await;
    let mut server =
        Daemon::server("a", free_address(), &format!("--etcd {}", etcd.endpoints())).await;
    server.put("kv/color", "red").await;
    let check = json!({"CheckID": "db", "TTL": "1h", "Status": "passing"});
    server
        .put(
            "agent/service/register",
            json!({"Name": "db", "Check": check}),
        )
        .await;

    let other_prefix = etcd.builder().prefix("neighbour").connect().await.unwrap();
    poll_until(async || {
        other_prefix
            .commit(Transaction::default().put("a", vec![0; 500_000], None))
            .await
            .is_err()
    })
    .await;
    server
        .request("PUT", "kv/color", "blue")
        .await
        .assert_status_and_body(503, "space quota");
    server.put("agent/check/fail/db", "").await;
    assert_eq!(server.read("health/service/db?passing").await, json!([]));
    server
        .request("GET", "agent/metrics", "")
        .await
        .assert_status_and_body(200, "\nmeshpact_store_writable 0\n");

    server.stop().await;
    server.restart().await;
    assert_eq!(server.value("color").await.unwrap(), "red");
    assert_eq!(server.request("GET", "snapshot", "").await.status, 200);
    server.put("agent/check/fail/db", "").await;
    assert_eq!(server.read("health/service/db?passing").await, json!([]));
}
