//! Tests of a cluster `shop` whose gateway dials out, and of the `hub` that calls it through the tunnels.
//!
//! - `calls` covers what a tunnel carries, and `healing` what happens when it or a gateway fails.
//! - `hostile` covers a hub or a shop that misuses a tunnel.
//! - `http_proxy` covers dialing through a `CONNECT` proxy, and `status` what an operator is told.

mod calls;
mod healing;
mod hostile;
mod http_proxy;
mod status;

use meshpact::{Cluster, Gateway, Mesh, Query, Target, Workload, model::Health};

use crate::harness::*;

/// Two peered clusters, of which `shop` exports an echo service `till` that the hub's `billing` may call.
struct Peered {
    hub: Cluster,
    shop: Cluster,
    billing: Workload,
}

impl Peered {
    /// Starts both clusters with their gateways, and waits for the tunnel.
    async fn start() -> Self {
        let peered = Self::new(cluster("hub").await, dial_out_cluster("shop").await).await;
        wait_for_entrances(&peered.hub, "till", 1).await;
        peered
    }

    async fn without_gateways() -> Self {
        let hub = Cluster::builder("hub").start().await.unwrap();
        Self::new(hub, Cluster::builder("shop").start().await.unwrap()).await
    }

    async fn new(hub: Cluster, shop: Cluster) -> Self {
        peer(&hub, &shop).await;
        echo_service(&shop, "till").await;
        export_and_allow(&shop, "till", "hub").await;
        let billing = workload(&hub, "billing").await;
        Self { hub, shop, billing }
    }
}

fn till() -> Target {
    Target::peer("shop", "till")
}

async fn dial_out_cluster(name: &str) -> Cluster {
    Cluster::builder(name).dial_out().start().await.unwrap()
}

async fn dial_out_gateway(mesh: &Mesh) -> Gateway {
    Gateway::builder(mesh)
        .dial_out()
        .bind("127.0.0.1:0")
        .await
        .unwrap()
}

async fn listening_gateway(mesh: &Mesh) -> Gateway {
    Gateway::builder(mesh).bind("127.0.0.1:0").await.unwrap()
}

/// Starts a gateway that peers reach through the returned link, which the test can break.
async fn gateway_behind_link(mesh: &Mesh) -> (Gateway, Link) {
    let link = Link::unconnected().await;
    let builder = Gateway::builder(mesh).wan_address(link.address());
    let gateway = builder.bind("127.0.0.1:0").await.unwrap();
    link.forward_to(gateway.local_addr());
    (gateway, link)
}

/// Waits until the hub's catalog has the shop's `service`, with `count` healthy ways to reach it.
async fn wait_for_entrances(hub: &Mesh, service: &str, count: usize) {
    let query = Query::new(Target::peer("shop", service)).mesh();
    wait_for_value(hub.catalog().instances(query).await, |sidecars| {
        let healthy = sidecars.iter().filter(|it| it.health() == Health::Passing);
        !sidecars.is_empty() && healthy.count() == count
    })
    .await;
}
