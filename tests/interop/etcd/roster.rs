//! Tests what the servers report about each other, about agents and about peerings, both through
//! the API and to Consul's CLI.

use futures_util::future::join_all;
use serde_json::json;

use super::{
    deployment::{Daemon, Deployment, poll_until},
    peers::Peers,
};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and Consul; run scripts/interop"]
async fn consul_lists_the_servers_and_their_leader() {
    let mut deployment = Deployment::start(1).await;
    let agent = deployment.agent("worker").await;
    let first = deployment.leader().await;
    let expected = |present: &[usize], leader: usize| {
        let state = |server| {
            if server == leader {
                "leader"
            } else {
                "follower"
            }
        };
        present
            .iter()
            .map(|server| format!("server-{server} {} true", state(*server)))
            .collect::<Vec<_>>()
    };
    let listed = async |daemon: &Daemon| {
        columns(&daemon.consul("operator raft list-peers").await, &[0, 3, 4])
    };
    for daemon in deployment.servers.iter().chain([&agent]) {
        assert_eq!(listed(daemon).await, expected(&[0, 1, 2], first));
        let addresses = columns(&daemon.consul("operator raft list-peers").await, &[2]);
        assert_eq!(daemon.read("status/leader").await, addresses[first]);
    }

    deployment.servers[first].process.kill();
    let second = deployment.leader_without(first).await;
    let remaining: Vec<_> = (0..3).filter(|server| *server != first).collect();
    assert_eq!(listed(&agent).await, expected(&remaining, second));

    deployment.servers[first].restart().await;
    assert_eq!(listed(&agent).await, expected(&[0, 1, 2], second));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and Consul; run scripts/interop"]
async fn consul_lists_members_and_removes_those_that_have_failed() {
    let mut deployment = Deployment::start(1).await;
    let (mut failing_agent, mut worker) =
        tokio::join!(deployment.agent("doomed"), deployment.agent("worker"));
    failing_agent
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
    for daemon in deployment.servers.iter().chain([&worker]) {
        wait_for_members(daemon, &all).await;
    }
    assert!(
        worker
            .try_consul("force-leave doomed")
            .await
            .unwrap_err()
            .contains("is running")
    );

    failing_agent.process.kill();
    let follower = (deployment.leader().await + 1) % 3;
    let mut dead = deployment.servers.remove(follower);
    dead.process.kill();
    let is_dead = |row: &&str| row.starts_with("doomed") || row.starts_with(&dead.name);
    let with_failures = all.iter().map(|row| {
        if is_dead(row) {
            row.replace("alive", "failed")
        } else {
            (*row).into()
        }
    });
    wait_for_members(&worker, &with_failures.collect::<Vec<_>>()).await;
    assert_eq!(worker.read("health/service/web?passing").await, json!([]));

    worker.consul("force-leave doomed").await;
    worker.consul(&format!("force-leave {}", dead.name)).await;
    let mut remaining: Vec<_> = all.iter().copied().filter(|row| !is_dead(row)).collect();
    wait_for_members(&worker, &remaining).await;
    assert_eq!(worker.consul("catalog services").await, "consul");

    worker.consul("leave").await;
    assert!(worker.process.exit().await.success());
    remaining.pop();
    wait_for_members(&deployment.servers[0], &remaining).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd; run scripts/interop"]
async fn every_server_gives_the_same_status_of_a_peering() {
    let mut deployment = Deployment::start(1).await;
    let leader = deployment.leader().await;
    let follower = &deployment.servers[(leader + 1) % 3];
    let peers = Peers::start(follower).await;
    peers.export_probes(follower).await;
    peers.time_replication(follower).await;
    wait_for_peering_state(&deployment.servers, "ACTIVE").await;
    for peering in follower.read("peerings").await.as_array().unwrap() {
        for list in ["ImportedServices", "ExportedServices"] {
            assert_eq!(
                peering["StreamStatus"][list].as_array().unwrap().len(),
                1,
                "{peering}"
            );
        }
    }

    // The next leader must not keep reporting the old leader's streams as active.
    deployment.servers.remove(leader).process.kill();
    drop(peers);
    wait_for_peering_state(&deployment.servers, "FAILING").await;
}

/// Waits until all servers return the same list of peerings, with both peerings in `state`.
async fn wait_for_peering_state(servers: &[Daemon], state: &str) {
    poll_until(async || {
        let responses = join_all(servers.iter().map(|server| server.read("peerings"))).await;
        let states = responses[0]
            .as_array()
            .unwrap()
            .iter()
            .map(|peering| &peering["State"]);
        states.eq(&[state; 2]) && responses.iter().all(|response| *response == responses[0])
    })
    .await;
}

/// Waits until `consul members` lists exactly `rows`. Each row holds a name, a status and a type.
async fn wait_for_members(daemon: &Daemon, rows: &[impl AsRef<str>]) {
    let mut rows: Vec<_> = rows.iter().map(AsRef::as_ref).collect();
    rows.sort_unstable();
    poll_until(async || {
        let mut listed = columns(&daemon.consul("members").await, &[0, 2, 3]);
        listed.sort();
        listed == rows
    })
    .await;
}

/// Returns the rows below a table's header, reduced to the `wanted` columns.
fn columns(table: &str, wanted: &[usize]) -> Vec<String> {
    let row = |line: &str| {
        let cells: Vec<_> = line.split_whitespace().collect();
        wanted
            .iter()
            .map(|column| cells[*column])
            .collect::<Vec<_>>()
            .join(" ")
    };
    table.lines().skip(1).map(row).collect()
}
