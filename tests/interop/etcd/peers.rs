//! In-process clusters that peer with `east`, the cluster whose servers run as child processes.

use std::time::{Duration, Instant};

use meshpact::{Cluster, Consumer, Mesh, PeeringState, Target, model::Instance};
use serde_json::{Value, json};

use super::deployment::{DATACENTER, Daemon, poll_until};
use crate::{api::connect_remote, support::*};

/// Two peers of `east`, one for each direction in which a peering can be dialed.
pub struct Peers {
    /// The peer that dials `east`.
    pub west: Cluster,
    /// The peer that `east` dials.
    pub north: Cluster,
}

impl Peers {
    /// Starts both clusters, peers them with `east`, and waits until both peerings are active.
    pub async fn start(east: &Daemon) -> Self {
        let north = cluster_builder("north")
            .peering_port("127.0.0.1:0")
            .start()
            .await
            .unwrap();
        let peers = Self {
            west: cluster("west").await,
            north,
        };
        let remote = connect_remote(east.http).await;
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
            with_timeout(dialer.peerings().establish(acceptor_name, &token))
                .await
                .unwrap();
        }
        peers.wait_until_active(east).await;
        peers
    }

    pub fn both(&self) -> [(&'static str, &Cluster); 2] {
        [("west", &self.west), ("north", &self.north)]
    }

    /// Waits until both ends of both peerings report that they are active.
    pub async fn wait_until_active(&self, east: &Daemon) {
        for (name, peer) in self.both() {
            let path = format!("peering/{name}");
            poll_until(async || {
                east.try_read(&path)
                    .await
                    .is_some_and(|peering| peering["State"] == "ACTIVE")
            })
            .await;
            wait_for_peering_state(peer, DATACENTER, PeeringState::Active).await;
        }
    }

    /// Exports the probe service `beacon` in both directions, for
    /// [`time_replication`](Self::time_replication).
    pub async fn export_probes(&self, east: &Daemon) {
        let remote = connect_remote(east.http).await;
        for (name, peer) in self.both() {
            remote
                .exports()
                .add("beacon", Consumer::peer(name))
                .await
                .unwrap();
            export_and_allow(peer, "beacon", DATACENTER).await;
        }
    }

    /// Registers each cluster's `beacon` with a new port, which nothing listens on or connects to.
    /// Returns how long the change took to replicate: first from `east` to both peers, then from
    /// both peers to `east`.
    pub async fn time_replication(&self, east: &Daemon) -> [Duration; 2] {
        let port = free_port();
        let started = Instant::now();
        let outbound = async {
            let beacon = json!({"Name": "beacon", "Address": "127.0.0.1", "Port": port});
            east.put("agent/service/register", beacon).await;
            for (_, peer) in self.both() {
                wait_for_ports(peer, Target::peer(DATACENTER, "beacon"), &[port]).await;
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
