//! Injects one fault after another into three servers on three etcd members, while clients keep
//! them under load.
//!
//! `load` runs the clients and records their results. `writes` checks that no acknowledged write is
//! lost, `locks` that a lock never has two holders, and `calls` that mesh traffic never fails.

mod calls;
mod load;
mod locks;
mod writes;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::Value;

use self::{
    calls::CALLS,
    load::LoadGenerator,
    locks::Lock,
    writes::{Transport, Writes},
};
use super::{
    deployment::{Daemon, Deployment, poll_until},
    peers::Peers,
};
use crate::{api::connect_remote, process::Process};

/// How soon after a fault a change must reach the other side of a peering.
const REPLICATION_LIMIT: Duration = Duration::from_secs(10);
/// A pause that outlasts every lease held by a server or an agent.
const LONG_PAUSE: Duration = Duration::from_secs(9);
// The labels under which each kind of client is counted.
const SERVER_WRITES: &str = "writes to a server";
const AGENT_WRITES: &str = "writes through the agent";
const REMOTE_WRITES: &str = "writes through a Remote";
const SERVER_LOCKS: &str = "turns with the lock";
const AGENT_LOCKS: &str = "turns with the lock through the agent";

/// The system under test, together with the clients that load it.
struct FaultTest {
    load: LoadGenerator,
    writes: Arc<Writes>,
    lock: Arc<Lock>,
    started: Instant,
    _proxies: [Process; 3],
    agent: Daemon,
    peers: Peers,
    deployment: Deployment,
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd; run scripts/interop"]
async fn no_fault_loses_a_write_shares_a_lock_or_fails_a_call() {
    let mut test = FaultTest::start().await;
    test.fail_servers().await;
    test.fail_etcd_members().await;
    test.fail_links().await;
    test.lose_quorum().await;
    let graceful_since = test.restart_servers().await;

    test.load.stop().await;
    test.load.assert_no_failure(CALLS, test.started);
    for label in [AGENT_WRITES, REMOTE_WRITES, AGENT_LOCKS] {
        test.load.assert_no_failure(label, graceful_since);
    }
    for server in &test.deployment.servers {
        test.writes.assert_stored_on(server).await;
        test.lock.assert_never_shared(server).await;
    }
}

impl FaultTest {
    async fn start() -> Self {
        let deployment = Deployment::start(3).await;
        let started = Instant::now();
        let agent = deployment.agent("worker").await;
        let peers = Peers::start(&agent).await;
        let mut load = LoadGenerator::default();
        peers.export_probes(&agent).await;
        let proxies = calls::start(&agent, &peers, &mut load).await;

        let writes = Arc::<Writes>::default();
        let lock = Lock::new(
            &deployment
                .servers
                .iter()
                .chain([&agent])
                .collect::<Vec<_>>(),
        )
        .await;
        for server in &deployment.servers {
            load.add(SERVER_WRITES, writes.client(Transport::Http(server.http)));
            load.add(SERVER_LOCKS, lock.client(server.http));
        }
        load.add(AGENT_WRITES, writes.client(Transport::Http(agent.http)));
        load.add(
            REMOTE_WRITES,
            writes.client(Transport::Remote(
                connect_remote(deployment.addresses()).await,
            )),
        );
        load.add(AGENT_LOCKS, lock.client(agent.http));
        let mut test = Self {
            load,
            writes,
            lock,
            started,
            _proxies: proxies,
            agent,
            peers,
            deployment,
        };
        test.assert_available("no fault").await;
        test
    }

    async fn fail_servers(&mut self) {
        for (role, offset_from_leader) in [("the leader", 0), ("a follower", 1)] {
            let victim = (self.deployment.leader().await + offset_from_leader) % 3;
            self.deployment.servers[victim].process.kill();
            self.assert_available(&format!("{role} is killed")).await;
            self.deployment.leader_without(victim).await;
            self.deployment.servers[victim].restart().await;
            self.wait_for_recovery().await;

            let victim = (self.deployment.leader().await + offset_from_leader) % 3;
            self.deployment.servers[victim].process.pause().await;
            // A `Remote` waits a minute for a write, so its client may be stuck on the paused
            // server.
            self.assert_available_except(&format!("{role} is paused"), &[REMOTE_WRITES])
                .await;
            self.deployment.leader_without(victim).await;
            self.deployment.servers[victim].process.resume().await;
            self.wait_for_recovery().await;
        }
    }

    async fn fail_etcd_members(&mut self) {
        for (role, offset_from_leader, pause) in
            [("leader", 0, LONG_PAUSE), ("follower", 1, Duration::ZERO)]
        {
            let victim = (self.deployment.etcd.leader().await + offset_from_leader) % 3;
            self.deployment.etcd.kill(victim);
            self.assert_available(&format!("etcd's {role} is killed"))
                .await;
            self.deployment.etcd.restart(victim);
            self.wait_for_recovery().await;

            let victim = (self.deployment.etcd.leader().await + offset_from_leader) % 3;
            self.deployment.etcd.pause(victim).await;
            let pause_ends = tokio::time::sleep(pause);
            self.assert_available(&format!("etcd's {role} is paused"))
                .await;
            pause_ends.await;
            self.deployment.etcd.resume(victim).await;
            self.wait_for_recovery().await;
        }
    }

    async fn fail_links(&mut self) {
        let victim = self.deployment.leader().await;
        self.deployment.cut(victim);
        self.assert_available("the leader's links are cut").await;
        self.deployment.leader_without(victim).await;
        let written = self
            .deployment
            .etcd
            .etcdctl(&["put", "elsewhere", "", "-w=json"])
            .await;
        let written: Value = serde_json::from_str(&written).unwrap();
        self.deployment
            .etcd
            .compact(written["header"]["revision"].as_u64().unwrap())
            .await;
        self.assert_available("etcd is compacted meanwhile").await;
        self.deployment.restore_links(victim);
        self.wait_for_recovery().await;

        let victim = self.deployment.leader().await;
        self.deployment.stall(victim);
        self.assert_available("the leader's links stall").await;
        self.deployment.leader_without(victim).await;
        self.deployment.restore_links(victim);
        self.wait_for_recovery().await;
    }

    /// Kills two of the three etcd members. Only mesh traffic is expected to keep working.
    async fn lose_quorum(&mut self) {
        println!("{:5.1?} etcd loses its quorum", self.started.elapsed());
        for member in 0..2 {
            self.deployment.etcd.kill(member);
        }
        for server in &self.deployment.servers {
            poll_until(async || server.read("status/leader").await == "").await;
        }
        let control_plane_clients = [
            SERVER_WRITES,
            AGENT_WRITES,
            REMOTE_WRITES,
            SERVER_LOCKS,
            AGENT_LOCKS,
        ];
        self.load.wait_for_progress(&control_plane_clients).await;
        for member in 0..2 {
            self.deployment.etcd.restart(member);
        }
        self.wait_for_recovery().await;
        self.assert_available("etcd has its quorum again").await;
    }

    /// Restarts the servers gracefully, one at a time. Returns the time at which the first restart
    /// began.
    async fn restart_servers(&mut self) -> Instant {
        let started = Instant::now();
        for server in 0..3 {
            self.deployment.servers[server].stop().await;
            self.assert_available(&format!("server {server} has stopped"))
                .await;
            self.deployment.servers[server].restart().await;
            self.wait_for_recovery().await;
        }
        started
    }

    /// Asserts that replication resumes in time, that all clients make progress, and that no mesh
    /// traffic has failed. Call this right after injecting the fault that `fault` describes.
    async fn assert_available(&mut self, fault: &str) {
        self.assert_available_except(fault, &[]).await;
    }

    async fn assert_available_except(&mut self, fault: &str, exempt: &[&str]) {
        print!("{:5.1?} {fault}: ", self.started.elapsed());
        let [outbound, inbound] = self.peers.time_replication(&self.agent).await;
        println!(
            "a change reached the peers in {outbound:.1?}, and theirs reached us in {inbound:.1?}"
        );
        assert!(
            outbound.max(inbound) < REPLICATION_LIMIT,
            "replication was slow to resume after {fault}"
        );
        self.load.wait_for_progress(exempt).await;
        self.load.assert_no_failure(CALLS, self.started);
    }

    /// Waits until etcd and the servers are healthy again and all clients make progress.
    async fn wait_for_recovery(&mut self) {
        self.deployment.etcd.wait_until_healthy().await;
        self.deployment.leader().await;
        self.load.wait_for_progress(&[]).await;
        self.load.assert_no_failure(CALLS, self.started);
    }
}
