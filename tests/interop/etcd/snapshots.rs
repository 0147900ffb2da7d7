//! Tests saving and restoring snapshots of running servers: with Consul's CLI, from one kind of
//! store to another, and with a crash during the restore.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use meshpact::{Target, parts::Transaction};
use serde_json::{Value, json};

use super::{
    deployment::{DATACENTER, Daemon, Deployment, free_address, poll_until},
    members::Etcd,
    peers::Peers,
};
use crate::{api::connect_remote, host::output_field, support::*};

const ON_DISK: &str = "--data-dir data";
/// The minimum number of store transactions that restoring the large snapshot takes.
const RESTORE_TRANSACTIONS: u64 = 60;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and Consul; run scripts/interop"]
async fn consul_saves_inspects_and_restores() {
    let deployment = Deployment::start(1).await;
    let agent = deployment.agent("worker").await;
    let follower = &deployment.servers[(deployment.leader().await + 1) % 3];
    // Make the snapshot larger than the request body that an agent buffers.
    let random_text =
        || String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(400 << 10));
    for number in 0..4 {
        agent
            .put(&format!("kv/large/{number}"), random_text())
            .await;
    }
    for daemon in [follower, &agent] {
        daemon.consul("kv put color red").await;
        let before = all_keys(daemon).await;
        let saved = daemon.consul("snapshot save backup.snap").await;
        let index = output_field(&saved, "Saved and verified snapshot to index");
        assert_eq!(
            output_field(
                &daemon.consul("snapshot inspect backup.snap").await,
                "Index"
            ),
            index
        );
        daemon.meshpact("snapshot verify backup.snap").await;

        daemon.consul("kv put color green").await;
        daemon.consul("kv put later yes").await;
        daemon.consul("kv delete large/0").await;
        agent
            .put("agent/service/register", json!({"Name": daemon.name}))
            .await;
        assert_eq!(
            daemon.consul("snapshot restore backup.snap").await,
            "Restored snapshot"
        );
        for server in &deployment.servers {
            assert!(
                all_keys(server).await == before,
                "{} has other keys than were saved",
                server.name
            );
        }
        // The agent, and not the snapshot, decides which services are running now.
        let path = format!("health/service/{}?passing", daemon.name);
        poll_until(async || follower.read(&path).await != json!([])).await;
        deployment.leader().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd; run scripts/interop"]
async fn a_peered_cluster_moves_to_etcd_and_back() {
    let etcd = Etcd::start(1).await;
    let grpc = free_address();
    let mut server = Daemon::server("first", grpc, ON_DISK).await;
    let peers = Peers::start(&server).await;
    peers.export_probes(&server).await;
    for (_, peer) in peers.both() {
        echo_service(peer, "db").await;
        export_and_allow(peer, "db", DATACENTER).await;
    }
    let identity = async |server: &Daemon| {
        let peerings = server.read("peerings").await;
        let ids: Vec<_> = peerings
            .as_array()
            .unwrap()
            .iter()
            .map(|peering| peering["ID"].clone())
            .collect();
        (
            ids,
            server.read("connect/ca/roots").await["ActiveRootID"].take(),
        )
    };
    let original = identity(&server).await;

    for storage in [&format!("--etcd {}", etcd.endpoints()), ON_DISK] {
        server
            .put(&format!("kv/{}", fastrand::u64(..)), storage)
            .await;
        let before = all_keys(&server).await;
        server.meshpact("snapshot save move.snap").await;
        server.stop().await;

        let next = Daemon::server("first", grpc, storage).await;
        // Until the restore, the peer that dials reaches a server that does not know it.
        assert_eq!(next.read("peerings").await, json!([]));
        next.meshpact(&format!("snapshot restore {}", server.file("move.snap")))
            .await;
        server = next;
        assert_eq!(
            (all_keys(&server).await, &identity(&server).await),
            (before, &original)
        );
        let times = peers.time_replication(&server).await;
        println!("with {storage}, changes crossed the peerings in {times:.1?}");
        peers.wait_until_active(&server).await;
        let web = workload(&*connect_remote(server.http).await, "web").await;
        for (name, _) in peers.both() {
            assert!(
                can_call(&web, Target::peer(name, "db")).await,
                "{name} does not take our certificate"
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd; run scripts/interop"]
async fn a_crash_in_mid_restore_leaves_etcd_whole() {
    let etcd = Etcd::start(1).await;
    crash_in_mid_restore(&format!("--etcd {}", etcd.endpoints())).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "is slow; run scripts/interop"]
async fn a_crash_in_mid_restore_leaves_a_data_directory_whole() {
    crash_in_mid_restore(ON_DISK).await;
}

async fn crash_in_mid_restore(storage: &str) {
    let source = Daemon::server("only", free_address(), "--dev").await;
    let count = RESTORE_TRANSACTIONS as usize * (Transaction::MAX_OPERATIONS - 1);
    let new = fill(&source, 0..count, "new").await;
    source.meshpact("snapshot save new.snap").await;
    let restore = format!("snapshot restore {}", source.file("new.snap"));
    let mut server = Daemon::server("only", free_address(), storage).await;
    // The old and the new key ranges overlap.
    let old = fill(&server, count - 100..count + 100, "old").await;
    server.meshpact("snapshot save old.snap").await;

    let index = async |server: &Daemon| {
        server.read("operator/raft/configuration?stale").await["Index"]
            .as_u64()
            .unwrap()
    };
    let mut interrupted = 0;
    for steps in [2, RESTORE_TRANSACTIONS / 2, RESTORE_TRANSACTIONS + 2] {
        let start = index(&server).await;
        let mut client = server.spawn_meshpact(&restore);
        eventually(async || index(&server).await >= start + steps).await;
        server.process.kill();
        let acknowledged = client.exit().await.success();
        server.restart().await;
        let found = all_keys(&server).await;
        println!("killed after {steps} steps, it has {} keys", found.len());
        if found == new {
            server.meshpact("snapshot restore old.snap").await;
        } else {
            assert!(found == old, "it has neither the old keys nor the new");
            assert!(!acknowledged, "an acknowledged restore is lost");
            interrupted += 1;
        }
    }
    assert!(interrupted > 0, "every restore was over before the kill");

    // Whatever the interrupted restores left behind must not block a new restore.
    server.meshpact(&restore).await;
    assert!(all_keys(&server).await == new);
}

/// Writes a key for each of `numbers`, and returns all of the server's keys with their values.
async fn fill(
    server: &Daemon,
    numbers: std::ops::Range<usize>,
    word: &str,
) -> BTreeMap<String, Vec<u8>> {
    let value = BASE64_STANDARD.encode(word.repeat(100));
    let set =
        |number| json!({"KV": {"Verb": "set", "Key": format!("bulk/{number}"), "Value": value}});
    for part in numbers.map(set).collect::<Vec<_>>().chunks(50) {
        server.put("txn", Value::from(part)).await;
    }
    all_keys(server).await
}

async fn all_keys(daemon: &Daemon) -> BTreeMap<String, Vec<u8>> {
    let entries = connect_remote(daemon.http)
        .await
        .kv()
        .list("")
        .await
        .unwrap();
    entries
        .iter()
        .map(|entry| (entry.key().into(), entry.value().into()))
        .collect()
}
