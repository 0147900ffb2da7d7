//! Tests servers that cannot reach an etcd quorum. Such a server must report that it is cut off,
//! and serve only stale reads.

use tokio::net::TcpStream;

use super::deployment::{Daemon, Deployment, poll_until};
use crate::support::raw_http;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd; run scripts/interop"]
async fn a_leader_that_is_cut_off_serves_only_stale_reads_until_it_is_back() {
    let deployment = Deployment::start(1).await;
    for disconnect in [Deployment::cut, Deployment::stall] {
        let leader = deployment.leader().await;
        let isolated = &deployment.servers[leader];
        let other = &deployment.servers[(leader + 1) % 3];
        isolated.put("kv/color", "red").await;
        assert_connected(isolated).await;

        disconnect(&deployment, leader);
        other.put("kv/color", "green").await;
        // Requests must fail even before the server has noticed that it is cut off.
        let (read, written) = tokio::join!(
            isolated.request("GET", "kv/color", ""),
            isolated.request("PUT", "kv/color", "blue")
        );
        read.assert_status_and_body(503, "cut off");
        written.assert_status_and_body(503, "cut off");
        assert_cut_off(isolated, "red").await;
        deployment.leader_without(leader).await;
        assert_connected(other).await;

        deployment.restore_links(leader);
        deployment.leader().await;
        assert_connected(isolated).await;
        assert_eq!(isolated.value("color").await.unwrap(), "green");
        assert_eq!(
            isolated.read("status/leader").await,
            other.read("status/leader").await
        );
        isolated.put("kv/color", "white").await;
        assert_eq!(other.value("color").await.unwrap(), "white");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and Consul; run scripts/interop"]
async fn a_stale_snapshot_can_be_saved_without_a_quorum() {
    let mut deployment = Deployment::start(3).await;
    deployment.servers[0].put("kv/color", "red").await;
    for server in &deployment.servers {
        assert_eq!(server.value("color").await.unwrap(), "red");
    }

    for member in 0..2 {
        deployment.etcd.kill(member);
    }
    for server in &deployment.servers {
        poll_until(async || server.read("status/leader").await == "").await;
        assert_cut_off(server, "red").await;
    }
    let server = &deployment.servers[0];
    assert!(
        server
            .try_meshpact("snapshot save ours.snap")
            .await
            .unwrap_err()
            .contains("cut off")
    );
    assert!(
        server
            .try_consul("snapshot save theirs.snap")
            .await
            .unwrap_err()
            .contains("cut off")
    );
    server.meshpact("snapshot save --stale ours.snap").await;
    server.consul("snapshot save -stale theirs.snap").await;

    for member in 0..2 {
        deployment.etcd.restart(member);
    }
    for file in ["ours.snap", "theirs.snap"] {
        deployment.leader().await;
        server.put("kv/color", "green").await;
        server.meshpact(&format!("snapshot restore {file}")).await;
        assert_eq!(deployment.servers[1].value("color").await.unwrap(), "red");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd; run scripts/interop"]
async fn servers_keep_their_state_when_etcd_comes_back_empty() {
    let mut deployment = Deployment::start(1).await;
    deployment.servers[0].put("kv/color", "red").await;
    assert_eq!(deployment.servers[1].value("color").await.unwrap(), "red");
    deployment.etcd.wipe(0);
    deployment.etcd.wait_until_healthy().await;
    let is_refusing = async || {
        deployment.servers[1]
            .request("GET", "kv/color", "")
            .await
            .text
            .contains("gone back")
    };
    poll_until(is_refusing).await;

    // The surviving server must keep refusing even after etcd's revision has passed its old value.
    deployment.servers[0].restart().await;
    for number in 0..100 {
        deployment.servers[0].put("kv/other", number).await;
    }
    let survivor = &deployment.servers[1];
    survivor
        .request("PUT", "kv/color", "blue")
        .await
        .assert_status_and_body(503, "gone back");
    survivor.meshpact("snapshot save --stale last.snap").await;
    deployment.servers[0]
        .meshpact(&format!("snapshot restore {}", survivor.file("last.snap")))
        .await;
    assert_eq!(deployment.servers[0].value("color").await.unwrap(), "red");
}

/// Asserts that `server` refuses writes and consistent reads, serves `last_color` to a stale read,
/// and reports that it has lost the store.
async fn assert_cut_off(server: &Daemon, last_color: &str) {
    let refused = [
        ("PUT", "kv/color"),
        ("DELETE", "kv/color"),
        ("PUT", "session/create"),
        ("GET", "kv/color"),
        ("GET", "catalog/nodes"),
    ];
    for (method, path) in refused {
        server
            .request(method, path, "")
            .await
            .assert_status_and_body(503, "cut off");
    }
    // Consul's lock monitor sends this read, and retries it only after a 500.
    let lock_monitor = server.request("GET", "kv/color?consistent", "").await;
    lock_monitor.assert_status_and_body(500, "cut off");
    let stale = server.request("GET", "kv/color?stale&raw", "").await;
    assert_eq!((stale.status, stale.text.as_str()), (200, last_color));
    assert_eq!(stale.headers["x-consul-knownleader"], "false");
    let age: u64 = stale.headers["x-consul-lastcontact"]
        .to_str()
        .unwrap()
        .parse()
        .unwrap();
    assert!(
        (1_000..60_000).contains(&age),
        "the last contact was {age} ms ago"
    );
    assert_eq!(server.read("status/leader").await, "");
    assert_eq!(store_reachable(server).await, "0");
}

async fn assert_connected(server: &Daemon) {
    let stale = server.request("GET", "kv/color?stale", "").await;
    assert_eq!(stale.headers["x-consul-knownleader"], "true");
    assert_eq!(stale.headers["x-consul-lastcontact"], "0");
    assert_ne!(server.read("status/leader").await, "");
    assert_eq!(store_reachable(server).await, "1");
}

/// Returns the value of the metric `meshpact_store_reachable`.
async fn store_reachable(server: &Daemon) -> String {
    let request = format!(
        "GET /metrics HTTP/1.1\r\nhost: {}\r\nconnection: close\r\n\r\n",
        server.http
    );
    let (_, metrics) = raw_http(TcpStream::connect(server.http).await.unwrap(), &request).await;
    crate::host::output_field(&metrics, "meshpact_store_reachable").into()
}
