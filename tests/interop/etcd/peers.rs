//! Peers for a cluster whose servers are processes.

use std::time::{Duration, Instant};

use meshpact::{Cluster, Consumer, Mesh, PeeringState, Target, model::Instance};
use serde_json::{Value, json};

use super::deployment::{DATACENTER, Daemon, poll_until};
use crate::{api::remote_at, support::*};

/// Two clusters in this process, one for each direction of peering.
pub struct Peers {
    /// It dials us.
    pub west: Cluster,
    /// We dial it.
    pub north: Cluster,
}

impl Peers {
    /// Peers both with the cluster of `east`, and waits for the streams.
    pub async fn start(east: &Daemon) -> Self {
        let north = builder("north")
            .peering_port("127.0.0.1:0")
            .start()
            .await
            .unwrap();
        let peers = Self {
            west: cluster("west").await,
            north,
        };
        let remote = remote_at(east.http).await;
        let pairs: [((&Mesh, _), (&Mesh, _)); 2] = [
            ((&remote, DATACENTER), (&peers.west, "west")),
            ((&peers.north, "north"), (&remote, DATACENTER)),
        ];
        for ((acceptor, acceptor_name), (dialer, dialer_name)) in pairs {
            let token = acceptor
                .peerings()
                .generate_token(dialer_name)
                .await
                .unwrap();
            soon(dialer.peerings().establish(acceptor_name, &token))
                .await
                .unwrap();
        }
        peers.wait_until_active(east).await;
        peers
    }

    pub fn both(&self) -> [(&'static str, &Cluster); 2] {
        [("west", &self.west), ("north", &self.north)]
    }

    /// Waits until each end of both peerings says so.
    pub async fn wait_until_active(&self, east: &Daemon) {
        for (name, peer) in self.both() {
            let path = format!("peering/{name}");
            poll_until(async || {
                east.try_read(&path)
                    .await
                    .is_some_and(|peering| peering["State"] == "ACTIVE")
            })
            .await;
            reaches(peer, DATACENTER, PeeringState::Active).await;
        }
    }

    /// Exports the service `beacon` each way, for [`exchange_news`](Self::exchange_news).
    pub async fn export_probes(&self, east: &Daemon) {
        let remote = remote_at(east.http).await;
        for (name, peer) in self.both() {
            remote
                .exports()
                .add("beacon", Consumer::peer(name))
                .await
                .unwrap();
            share(peer, "beacon", DATACENTER).await;
        }
    }

    /// Moves each cluster's `beacon` to a new port, where nothing listens or calls. Returns how long it took
    /// until both peers showed ours, and until `east` showed both of theirs.
    pub async fn time_replication(&self, east: &Daemon) -> [Duration; 2] {
        let port = free_port();
        let started = Instant::now();
        let outbound = async {
            let beacon = json!({"Name": "beacon", "Address": "127.0.0.1", "Port": port});
            east.put("agent/service/register", beacon).await;
            for (_, peer) in self.both() {
                ports_become(peer, Target::peer(DATACENTER, "beacon"), &[port]).await;
            }
            started.elapsed()
        };
        let inbound = async {
            for (_, peer) in self.both() {
                let beacon = Instance::new("beacon", format!("127.0.0.1:{port}")).unwrap();
                peer.catalog().register(beacon).await.unwrap();
            }
            let has_moved = |instances: Value| {
                instances
                    .as_array()
                    .unwrap()
                    .iter()
                    .any(|instance| instance["Service"]["Port"] == port)
            };
            for (name, _) in self.both() {
                let path = format!("health/service/beacon?peer={name}");
                poll_until(async || east.try_read(&path).await.is_some_and(has_moved)).await;
            }
            started.elapsed()
        };
        tokio::join!(outbound, inbound).into()
    }
}
