//! Three servers on three etcd members go through one fault after another, under load.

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
    load::Load,
    locks::Lock,
    writes::{Way, Writes},
};
use super::{
    peers::Peers,
    scene::{Daemon, Scene, patiently},
};
use crate::{api::remote_at, process::Process};

/// How soon after a fault a change must reach the other side of a peering.
const REPLICATION: Duration = Duration::from_secs(10);
/// Longer than any lease of a server or an agent.
const LONG_PAUSE: Duration = Duration::from_secs(9);
const TO_SERVERS: &str = "writes to a server";
const THROUGH_AGENT: &str = "writes through the agent";
const THROUGH_REMOTE: &str = "writes through a Remote";
const TURNS: &str = "turns with the lock";
const TURNS_THROUGH_AGENT: &str = "turns with the lock through the agent";

struct Trial {
    load: Load,
    writes: Arc<Writes>,
    lock: Arc<Lock>,
    began: Instant,
    _proxies: [Process; 3],
    agent: Daemon,
    peers: Peers,
    scene: Scene,
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd; run scripts/interop"]
async fn no_fault_loses_a_write_shares_a_lock_or_fails_a_call() {
    let mut trial = Trial::start().await;
    trial.lose_servers().await;
    trial.lose_members().await;
    trial.lose_links().await;
    trial.lose_the_quorum().await;
    let calm_since = trial.restart_servers().await;

    trial.load.stop().await;
    trial.load.assert_no_failure(CALLS, trial.began);
    for kind in [THROUGH_AGENT, THROUGH_REMOTE, TURNS_THROUGH_AGENT] {
        trial.load.assert_no_failure(kind, calm_since);
    }
    for server in &trial.scene.servers {
        trial.writes.assert_kept_by(server).await;
        trial.lock.assert_never_shared(server).await;
    }
}

impl Trial {
    async fn start() -> Self {
        let (scene, began) = (Scene::start(3).await, Instant::now());
        let agent = scene.agent("worker").await;
        let (peers, mut load) = (Peers::of(&agent).await, Load::default());
        peers.share_beacons(&agent).await;
        let proxies = calls::start(&agent, &peers, &mut load).await;

        let writes = Arc::<Writes>::default();
        let lock = Lock::new(&Vec::from_iter(scene.servers.iter().chain([&agent]))).await;
        for server in &scene.servers {
            load.add(TO_SERVERS, writes.client(Way::Http(server.http)));
            load.add(TURNS, lock.client(server.http));
        }
        load.add(THROUGH_AGENT, writes.client(Way::Http(agent.http)));
        load.add(
            THROUGH_REMOTE,
            writes.client(Way::Remote(remote_at(scene.addresses()).await)),
        );
        load.add(TURNS_THROUGH_AGENT, lock.client(agent.http));
        let mut trial = Self {
            load,
            writes,
            lock,
            began,
            _proxies: proxies,
            agent,
            peers,
            scene,
        };
        trial.goes_on("no fault").await;
        trial
    }

    async fn lose_servers(&mut self) {
        for (role, distance) in [("the leader", 0), ("a follower", 1)] {
            let victim = (self.scene.leader().await + distance) % 3;
            self.scene.servers[victim].process.kill();
            self.goes_on(&format!("{role} is killed")).await;
            self.scene.leader_without(victim).await;
            self.scene.servers[victim].restart().await;
            self.recovers().await;

            let victim = (self.scene.leader().await + distance) % 3;
            self.scene.servers[victim].process.pause().await;
            // A `Remote` gives a write a minute.
            self.goes_on_but(&format!("{role} is paused"), &[THROUGH_REMOTE])
                .await;
            self.scene.leader_without(victim).await;
            self.scene.servers[victim].process.resume().await;
            self.recovers().await;
        }
    }

    async fn lose_members(&mut self) {
        for (role, distance, pause) in [("leader", 0, LONG_PAUSE), ("follower", 1, Duration::ZERO)]
        {
            let victim = (self.scene.etcd.leader().await + distance) % 3;
            self.scene.etcd.kill(victim);
            self.goes_on(&format!("etcd's {role} is killed")).await;
            self.scene.etcd.restart(victim);
            self.recovers().await;

            let victim = (self.scene.etcd.leader().await + distance) % 3;
            self.scene.etcd.pause(victim).await;
            let lasted = tokio::time::sleep(pause);
            self.goes_on(&format!("etcd's {role} is paused")).await;
            lasted.await;
            self.scene.etcd.resume(victim).await;
            self.recovers().await;
        }
    }

    async fn lose_links(&mut self) {
        let victim = self.scene.leader().await;
        self.scene.cut(victim);
        self.goes_on("the leader's links are cut").await;
        self.scene.leader_without(victim).await;
        let written = self
            .scene
            .etcd
            .ctl(&["put", "elsewhere", "", "-w=json"])
            .await;
        let written: Value = serde_json::from_str(&written).unwrap();
        self.scene
            .etcd
            .compact(written["header"]["revision"].as_u64().unwrap())
            .await;
        self.goes_on("etcd is compacted meanwhile").await;
        self.scene.mend(victim);
        self.recovers().await;

        let victim = self.scene.leader().await;
        self.scene.stall(victim);
        self.goes_on("the leader's links stall").await;
        self.scene.leader_without(victim).await;
        self.scene.mend(victim);
        self.recovers().await;
    }

    /// Only the calls can go on.
    async fn lose_the_quorum(&mut self) {
        println!("{:5.1?} etcd loses its quorum", self.began.elapsed());
        (0..2).for_each(|member| self.scene.etcd.kill(member));
        for server in &self.scene.servers {
            patiently(async || server.read("status/leader").await == "").await;
        }
        let control = [
            TO_SERVERS,
            THROUGH_AGENT,
            THROUGH_REMOTE,
            TURNS,
            TURNS_THROUGH_AGENT,
        ];
        self.load.progresses(&control).await;
        (0..2).for_each(|member| self.scene.etcd.restart(member));
        self.recovers().await;
        self.goes_on("etcd has its quorum again").await;
    }

    /// Returns when that began.
    async fn restart_servers(&mut self) -> Instant {
        let began = Instant::now();
        for server in 0..3 {
            self.scene.servers[server].stop().await;
            self.goes_on(&format!("server {server} has stopped")).await;
            self.scene.servers[server].restart().await;
            self.recovers().await;
        }
        began
    }

    /// To be called at the moment of `fault`.
    async fn goes_on(&mut self, fault: &str) {
        self.goes_on_but(fault, &[]).await;
    }

    async fn goes_on_but(&mut self, fault: &str, excused: &[&str]) {
        print!("{:5.1?} {fault}: ", self.began.elapsed());
        let [outwards, inwards] = self.peers.exchange_news(&self.agent).await;
        println!(
            "a change reached the peers in {outwards:.1?}, and theirs reached us in {inwards:.1?}"
        );
        assert!(
            outwards.max(inwards) < REPLICATION,
            "replication was slow to resume after {fault}"
        );
        self.load.progresses(excused).await;
        self.load.assert_no_failure(CALLS, self.began);
    }

    async fn recovers(&mut self) {
        self.scene.etcd.healthy().await;
        self.scene.leader().await;
        self.load.progresses(&[]).await;
        self.load.assert_no_failure(CALLS, self.began);
    }
}
