//! A server that cannot reach etcd's quorum says so, and decides nothing.

use tokio::net::TcpStream;

use super::scene::{Daemon, Scene, patiently};
use crate::support::raw_http;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd; run scripts/interop"]
async fn a_leader_that_is_cut_off_serves_only_stale_reads_until_it_is_back() {
    let scene = Scene::start(1).await;
    for sever in [Scene::cut, Scene::stall] {
        let leader = scene.leader().await;
        let (alone, other) = (&scene.servers[leader], &scene.servers[(leader + 1) % 3]);
        alone.put("kv/color", "red").await;
        assert_in_touch(alone).await;

        sever(&scene, leader);
        other.put("kv/color", "green").await;
        // Also before it has noticed.
        let (read, written) = tokio::join!(
            alone.request("GET", "kv/color", ""),
            alone.request("PUT", "kv/color", "blue")
        );
        [read, written]
            .iter()
            .for_each(|reply| reply.is(503, "cut off"));
        assert_cut_off(alone, "red").await;
        scene.leader_without(leader).await;
        assert_in_touch(other).await;

        scene.mend(leader);
        scene.leader().await;
        assert_in_touch(alone).await;
        assert_eq!(alone.value("color").await.unwrap(), "green");
        assert_eq!(
            alone.read("status/leader").await,
            other.read("status/leader").await
        );
        alone.put("kv/color", "white").await;
        assert_eq!(other.value("color").await.unwrap(), "white");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and Consul; run scripts/interop"]
async fn a_stale_snapshot_can_be_saved_without_a_quorum() {
    let mut scene = Scene::start(3).await;
    scene.servers[0].put("kv/color", "red").await;
    for server in &scene.servers {
        assert_eq!(server.value("color").await.unwrap(), "red");
    }

    (0..2).for_each(|member| scene.etcd.kill(member));
    for server in &scene.servers {
        patiently(async || server.read("status/leader").await == "").await;
        assert_cut_off(server, "red").await;
    }
    let server = &scene.servers[0];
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

    (0..2).for_each(|member| scene.etcd.restart(member));
    for file in ["ours.snap", "theirs.snap"] {
        scene.leader().await;
        server.put("kv/color", "green").await;
        server.meshpact(&format!("snapshot restore {file}")).await;
        assert_eq!(scene.servers[1].value("color").await.unwrap(), "red");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd; run scripts/interop"]
async fn servers_keep_what_they_know_when_etcd_comes_back_empty() {
    let mut scene = Scene::start(1).await;
    scene.servers[0].put("kv/color", "red").await;
    assert_eq!(scene.servers[1].value("color").await.unwrap(), "red");
    scene.etcd.wipe(0);
    scene.etcd.healthy().await;
    let is_refusing = async || {
        scene.servers[1]
            .request("GET", "kv/color", "")
            .await
            .text
            .contains("gone back")
    };
    patiently(is_refusing).await;

    // Also once etcd has got further than it was.
    scene.servers[0].restart().await;
    for number in 0..100 {
        scene.servers[0].put("kv/other", number).await;
    }
    let survivor = &scene.servers[1];
    survivor
        .request("PUT", "kv/color", "blue")
        .await
        .is(503, "gone back");
    survivor.meshpact("snapshot save --stale last.snap").await;
    scene.servers[0]
        .meshpact(&format!("snapshot restore {}", survivor.file("last.snap")))
        .await;
    assert_eq!(scene.servers[0].value("color").await.unwrap(), "red");
}

async fn assert_cut_off(server: &Daemon, last_color: &str) {
    let refused = [
        ("PUT", "kv/color"),
        ("DELETE", "kv/color"),
        ("PUT", "session/create"),
        ("GET", "kv/color"),
        ("GET", "kv/color?consistent"),
        ("GET", "catalog/nodes"),
    ];
    for (method, path) in refused {
        server.request(method, path, "").await.is(503, "cut off");
    }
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

async fn assert_in_touch(server: &Daemon) {
    let stale = server.request("GET", "kv/color?stale", "").await;
    assert_eq!(stale.headers["x-consul-knownleader"], "true");
    assert_eq!(stale.headers["x-consul-lastcontact"], "0");
    assert_ne!(server.read("status/leader").await, "");
    assert_eq!(store_reachable(server).await, "1");
}

async fn store_reachable(server: &Daemon) -> String {
    let request = format!(
        "GET /metrics HTTP/1.1\r\nhost: {}\r\nconnection: close\r\n\r\n",
        server.http
    );
    let (_, metrics) = raw_http(TcpStream::connect(server.http).await.unwrap(), &request).await;
    crate::host::field(&metrics, "meshpact_store_reachable").into()
}
