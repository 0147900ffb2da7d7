//! What the servers say of each other, of agents and of peerings, also to Consul's own commands.

use futures_util::future::join_all;
use serde_json::json;

use super::{
    peers::Peers,
    scene::{Daemon, Scene, patiently},
};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and Consul; run scripts/interop"]
async fn consul_lists_the_servers_and_their_leader() {
    let mut scene = Scene::start(1).await;
    let (agent, first) = (scene.agent("worker").await, scene.leader().await);
    let expected = |present: &[usize], leader: usize| {
        let state = |server| {
            if server == leader {
                "leader"
            } else {
                "follower"
            }
        };
        Vec::from_iter(
            present
                .iter()
                .map(|server| format!("server-{server} {} true", state(*server))),
        )
    };
    let listed = async |daemon: &Daemon| {
        columns(&daemon.consul("operator raft list-peers").await, &[0, 3, 4])
    };
    for daemon in scene.servers.iter().chain([&agent]) {
        assert_eq!(listed(daemon).await, expected(&[0, 1, 2], first));
        let addresses = columns(&daemon.consul("operator raft list-peers").await, &[2]);
        assert_eq!(daemon.read("status/leader").await, addresses[first]);
    }

    scene.servers[first].process.kill();
    let second = scene.leader_without(first).await;
    let left = Vec::from_iter((0..3).filter(|server| *server != first));
    assert_eq!(listed(&agent).await, expected(&left, second));

    scene.servers[first].restart().await;
    assert_eq!(listed(&agent).await, expected(&[0, 1, 2], second));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and Consul; run scripts/interop"]
async fn consul_lists_members_and_removes_those_that_have_failed() {
    let mut scene = Scene::start(1).await;
    let (mut doomed, mut worker) = tokio::join!(scene.agent("doomed"), scene.agent("worker"));
    doomed
        .put("agent/service/register", json!({"Name": "web"}))
        .await;
    let servers = [
        "server-0 alive server",
        "server-1 alive server",
        "server-2 alive server",
    ];
    let all = [
        &["doomed alive client"][..],
        &servers,
        &["worker alive client"],
    ]
    .concat();
    for daemon in scene.servers.iter().chain([&worker]) {
        members_become(daemon, &all).await;
    }
    assert!(
        worker
            .try_consul("force-leave doomed")
            .await
            .unwrap_err()
            .contains("is running")
    );

    doomed.process.kill();
    let follower = (scene.leader().await + 1) % 3;
    let mut dead = scene.servers.remove(follower);
    dead.process.kill();
    let is_dead = |row: &&str| row.starts_with("doomed") || row.starts_with(&dead.name);
    let marked = all.iter().map(|row| {
        if is_dead(row) {
            row.replace("alive", "failed")
        } else {
            (*row).into()
        }
    });
    members_become(&worker, &Vec::from_iter(marked)).await;
    assert_eq!(worker.read("health/service/web?passing").await, json!([]));

    worker.consul("force-leave doomed").await;
    worker.consul(&format!("force-leave {}", dead.name)).await;
    let mut left = Vec::from_iter(all.iter().copied().filter(|row| !is_dead(row)));
    members_become(&worker, &left).await;
    assert_eq!(worker.consul("catalog services").await, "consul");

    worker.stop().await;
    left.pop();
    members_become(&scene.servers[0], &left).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd; run scripts/interop"]
async fn every_server_gives_the_same_status_of_a_peering() {
    let mut scene = Scene::start(1).await;
    let leader = scene.leader().await;
    let follower = &scene.servers[(leader + 1) % 3];
    let peers = Peers::of(follower).await;
    peers.share_beacons(follower).await;
    peers.exchange_news(follower).await;
    all_say(&scene.servers, "ACTIVE").await;
    for peering in follower.read("peerings").await.as_array().unwrap() {
        for list in ["ImportedServices", "ExportedServices"] {
            assert_eq!(
                peering["StreamStatus"][list].as_array().unwrap().len(),
                1,
                "{peering}"
            );
        }
    }

    // The next leader must not go on showing the streams that this one had.
    scene.servers.remove(leader).process.kill();
    drop(peers);
    all_say(&scene.servers, "FAILING").await;
}

/// Waits until the servers give one answer about the peerings, and both are in `state`.
async fn all_say(servers: &[Daemon], state: &str) {
    patiently(async || {
        let answers = join_all(servers.iter().map(|server| server.read("peerings"))).await;
        let states = answers[0]
            .as_array()
            .unwrap()
            .iter()
            .map(|peering| &peering["State"]);
        states.eq(&[state; 2]) && answers.iter().all(|answer| *answer == answers[0])
    })
    .await;
}

/// Each row has a name, a status and a type.
async fn members_become(daemon: &Daemon, rows: &[impl AsRef<str>]) {
    let mut rows = Vec::from_iter(rows.iter().map(AsRef::as_ref));
    rows.sort_unstable();
    patiently(async || {
        let mut listed = columns(&daemon.consul("members").await, &[0, 2, 3]);
        listed.sort();
        listed == rows
    })
    .await;
}

/// The rows under a table's heading, with only the `wanted` columns.
fn columns(table: &str, wanted: &[usize]) -> Vec<String> {
    let row = |line: &str| {
        let cells = Vec::from_iter(line.split_whitespace());
        Vec::from_iter(wanted.iter().map(|column| cells[*column])).join(" ")
    };
    table.lines().skip(1).map(row).collect()
}
