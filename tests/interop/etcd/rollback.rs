//! Tests a running server whose etcd is restored from an older backup.

use serde_json::json;

use super::{
    deployment::{Daemon, free_address, poll_until},
    members::Etcd,
};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd; run scripts/interop"]
async fn a_server_detects_a_rollback_even_if_the_revision_is_higher() {
    let mut etcd = Etcd::start(1).await;
    let mut server =
        Daemon::server("a", free_address(), &format!("--etcd {}", etcd.endpoints())).await;
    let intention = |action| {
        json!({
            "Kind": "service-intentions",
            "Name": "db",
            "Sources": [{"Name": "web", "Action": action}],
        })
    };
    server.put("config", intention("allow")).await;
    etcd.save_backup().await;
    server.put("config", intention("deny")).await;

    server.process.pause().await;
    etcd.restore_backup_with_bumped_revision().await;
    server.process.resume().await;

    let check = "connect/intentions/check?source=web&destination=db";
    poll_until(async || {
        let reply = server.request("GET", check, "").await;
        assert_ne!(reply.status, 200, "{reply:?}");
        reply.text.contains("gone back")
    })
    .await;
    server
        .request("PUT", "kv/a", "")
        .await
        .assert_status_and_body(503, "gone back");
    assert_eq!(
        server.read(&format!("{check}&stale")).await["Allowed"],
        false
    );
}
