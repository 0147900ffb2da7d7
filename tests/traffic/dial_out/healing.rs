//! Tests of tunnels that break, and of gateways that come and go.

use std::time::{Duration, Instant};

use meshpact::{
    ErrorKind, Rotation,
    parts::{Instances, MemoryStore},
};
use serde_json::json;

use super::*;

#[tokio::test]
async fn a_tunnel_that_the_network_has_forgotten_is_replaced_within_ten_seconds() {
    let Peered { hub, shop, billing } = Peered::without_gateways().await;
    let (_hub_gateway, link) = gateway_behind_link(&hub).await;
    let _shop_gateway = dial_out_gateway(&shop).await;
    wait_for_entrances(&hub, "till", 1).await;
    let mut open = billing.connect(till()).await.unwrap();
    assert!(echoes(&mut open).await);

    link.stall_open_connections();
    let stalled_at = Instant::now();
    eventually(async || can_call(&billing, till()).await).await;
    assert!(stalled_at.elapsed() < Duration::from_secs(10));
    assert!(!echoes(&mut open).await);
}

#[tokio::test]
async fn an_import_without_a_tunnel_is_unhealthy_and_fails_over() {
    let Peered { hub, shop, billing } = Peered::without_gateways().await;
    let (hub_gateway, link) = gateway_behind_link(&hub).await;
    let _shop_gateway = dial_out_gateway(&shop).await;
    let depot = permissive_http_cluster("depot").await;
    peer(&hub, &depot).await;
    let mut services = Vec::new();
    for (cluster, label) in [(&shop, "shop"), (&depot, "depot")] {
        services.push(serve_label(cluster, "stock", label).await);
        export_and_allow(cluster, "stock", "hub").await;
    }
    let failover = json!({"Failover": {"*": {"Targets": [{"Peer": "shop"}, {"Peer": "depot"}]}}});
    configure(&hub, [resolver("stock", failover)]).await;
    wait_for_body(&billing, "stock", "shop").await;

    link.cut();
    wait_for_entrances(&hub, "stock", 0).await;
    assert_eq!(get_body(&billing, "stock", "/").await, "depot");
    assert_error(
        billing.connect(till()).await,
        ErrorKind::Unavailable,
        "has no tunnel open",
    );

    link.forward_to(hub_gateway.local_addr());
    wait_for_body(&billing, "stock", "shop").await;
}

#[tokio::test]
async fn either_gateway_can_restart_at_another_address() {
    let Peered { hub, shop, billing } = Peered::without_gateways().await;
    let mut hub_gateway = listening_gateway(&hub).await;
    let mut shop_gateway = dial_out_gateway(&shop).await;
    eventually(async || can_call(&billing, till()).await).await;
    for restarts_hub in [true, false] {
        if restarts_hub {
            hub_gateway.shutdown(Duration::ZERO).await;
            assert!(!can_call(&billing, till()).await);
            hub_gateway = listening_gateway(&hub).await;
        } else {
            shop_gateway.shutdown(Duration::ZERO).await;
            assert!(!can_call(&billing, till()).await);
            shop_gateway = dial_out_gateway(&shop).await;
        }
        eventually(async || can_call(&billing, till()).await).await;
    }
}

#[tokio::test]
async fn with_two_gateways_on_each_side_any_one_drains_without_a_failed_call() {
    for drained in 0..4 {
        let Peered { hub, shop, billing } = Peered::without_gateways().await;
        let gateways = [
            listening_gateway(&hub).await,
            listening_gateway(&hub).await,
            dial_out_gateway(&shop).await,
            dial_out_gateway(&shop).await,
        ];
        peering_status_when(&shop, "hub", |it| it.tunnels.len() == 4).await;
        wait_for_entrances(&hub, "till", 2).await;
        let mut open = Vec::new();
        for _ in 0..4 {
            open.push(billing.connect(till()).await.unwrap());
        }
        let calling = async {
            peering_status_when(&shop, "hub", |it| it.tunnels.len() == 2).await;
            for _ in 0..4 {
                assert!(can_call(&billing, till()).await);
            }
            for mut call in open {
                assert!(echoes(&mut call).await);
            }
        };
        let draining = gateways[drained].shutdown(Duration::from_secs(600));
        with_timeout(async { tokio::join!(draining, calling) }).await;
    }
}

#[tokio::test]
async fn a_gateway_that_is_marked_critical_loses_its_tunnels_and_stays_critical() {
    let Peered { hub, .. } = &Peered::start().await;
    let mut gateways = hub.catalog().instances("mesh-gateway").await.unwrap();
    hub.catalog()
        .set_health(&gateways.get()[0].key(), Health::Critical)
        .await
        .unwrap();
    let has_no_tunnel =
        |gateways: &Instances| !format!("{gateways:?}").contains("meshpact-tunnel.shop");
    let gateways = with_timeout(gateways.wait_for(has_no_tunnel)).await;
    assert_eq!(gateways[0].health(), Health::Critical);
}

#[tokio::test]
async fn a_restarted_shop_opens_its_tunnel_while_the_peering_stream_is_down() {
    let hub = cluster("hub").await;
    let store = MemoryStore::new();
    let start = async || {
        Cluster::builder("shop")
            .store(store.clone())
            .dial_out()
            .start()
            .await
            .unwrap()
    };
    let shop = start().await;
    let stream = peer_over_link(&hub, &shop).await;
    echo_service(&shop, "till").await;
    export_and_allow(&shop, "till", "hub").await;
    wait_for_entrances(&hub, "till", 1).await;

    stream.cut();
    shop.shutdown(Duration::ZERO).await;
    wait_for_entrances(&hub, "till", 0).await;
    peering_status_when(&hub, "shop", |it| {
        it.state == meshpact::PeeringState::Failing && it.problems.contains_key("tunnel")
    })
    .await;
    let shop = start().await;
    echo_service(&shop, "till").await;
    wait_for_entrances(&hub, "till", 1).await;
    assert!(can_call(&workload(&hub, "billing").await, till()).await);
}

#[tokio::test]
async fn tunnels_outlast_a_rotation_of_either_root() {
    let Peered { hub, shop, billing } = Peered::start().await;
    let mut open = billing.connect(till()).await.unwrap();
    for cluster in [&hub, &shop] {
        with_timeout(cluster.identity().rotate(Rotation::NewKey))
            .await
            .unwrap();
        assert!(echoes(&mut open).await);
        assert!(can_call(&billing, till()).await);
    }
}

#[tokio::test]
async fn an_old_tunnel_is_replaced_without_a_gap_and_keeps_its_calls() {
    let Peered { hub, shop, billing } = Peered::without_gateways().await;
    let (hub_gateway, link) = gateway_behind_link(&hub).await;
    let _shop_gateway = dial_out_gateway(&shop).await;
    wait_for_entrances(&hub, "till", 1).await;
    let mut open = billing.connect(till()).await.unwrap();
    let tunnels_before = link.accepted();
    let clock = Clock::pause();
    // Each round trip shows both gateways that the tunnel is alive, before more time passes.
    for _ in 0..3700 / 2 {
        clock.advance(Duration::from_secs(2)).await;
        assert!(echoes(&mut open).await);
        assert!(
            metric_value(
                hub_gateway.metrics(),
                r#"meshpact_gateway_tunnels{peer="shop"}"#
            ) >= 1.0
        );
    }
    assert_eq!(link.accepted(), tunnels_before + 1);
    assert!(can_call(&billing, till()).await);
}
