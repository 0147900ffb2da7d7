//! Tests of the calls that a tunnel carries, and of who decides about them.

use std::io::ErrorKind::ConnectionReset;

use futures_util::future::try_join_all;
use meshpact::{Consumer, ErrorKind, OutboundStream, Reset, Source};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

#[tokio::test]
async fn tcp_and_http_calls_arrive_with_their_callers_identity() {
    let Peered { hub, shop, billing } = Peered::start().await;
    assert!(can_call(&billing, till()).await);
    assert_many_calls_work(&billing, till()).await;

    let protocol = entry_json("service-defaults", "api", json!({"Protocol": "http"}));
    configure(&shop, [protocol]).await;
    http_service(&shop, "api", request_info_router()).await;
    shop.exports()
        .add("api", Consumer::peer("hub"))
        .await
        .unwrap();
    shop.intentions()
        .allow(Source::peer("hub", "billing"), "api")
        .await
        .unwrap();
    wait_for_entrances(&hub, "api", 1).await;
    let api = Target::peer("shop", "api");
    assert_eq!(
        get_body(&billing, &api, "/x").await,
        "billing@hub HTTP/2.0 /x"
    );
    assert_eq!(
        get_status(&workload(&hub, "jobs").await, &api, "/x").await,
        403
    );
}

#[tokio::test]
async fn the_shop_calls_the_hub_as_any_peer_does_in_either_gateway_mode() {
    let Peered { hub, shop, billing } = Peered::start().await;
    echo_service(&hub, "prices").await;
    export_and_allow(&hub, "prices", "shop").await;
    let scanner = workload(&shop, "scanner").await;
    assert!(can_call(&scanner, Target::peer("hub", "prices")).await);

    let local = entry_json(
        "proxy-defaults",
        "global",
        json!({"MeshGateway": {"Mode": "local"}}),
    );
    configure(&hub, [local.clone()]).await;
    configure(&shop, [local]).await;
    assert!(can_call(&scanner, Target::peer("hub", "prices")).await);
    assert!(can_call(&billing, till()).await);
}

#[tokio::test]
async fn withdrawn_access_closes_a_call_within_a_second() {
    for withdrawn in [
        "intention",
        "export",
        "the shop's peering",
        "the hub's peering",
    ] {
        let Peered { hub, shop, billing } = Peered::start().await;
        let mut call = billing.connect(till()).await.unwrap();
        assert!(echoes(&mut call).await);
        let withdraw = async {
            match withdrawn {
                "intention" => shop
                    .intentions()
                    .deny(Source::peer("hub", "billing"), "till")
                    .await
                    .unwrap(),
                "export" => {
                    _ = shop
                        .exports()
                        .remove("till", Consumer::peer("hub"))
                        .await
                        .unwrap()
                }
                "the shop's peering" => shop.peerings().delete("hub").await.unwrap(),
                _ => hub.peerings().delete("shop").await.unwrap(),
            }
        };
        let ((), error) = tokio::join!(withdraw, assert_closes_promptly(&mut call));
        assert!(error.is_some(), "{withdrawn}");
        assert!(!can_call(&billing, till()).await, "{withdrawn}");
    }
}

#[tokio::test]
async fn a_half_close_and_a_reset_pass_through_with_the_data_before_them() {
    let Peered { hub, shop, billing } = Peered::start().await;
    let mut files = listener(&shop, "files").await;
    export_and_allow(&shop, "files", "hub").await;
    wait_for_entrances(&hub, "files", 1).await;
    for resets in [false, true] {
        let serving = async {
            let mut stream = files.accept().await.unwrap();
            let mut request = Vec::new();
            stream.read_to_end(&mut request).await.unwrap();
            assert_eq!(request, vec![1; 3 << 20]);
            stream.write_all(b"the reply").await.unwrap();
            stream.flush().await.unwrap();
            stream.set_reset_on_drop(resets);
        };
        let calling = async {
            let mut call = billing
                .connect(Target::peer("shop", "files"))
                .await
                .unwrap();
            call.write_all(&vec![1; 3 << 20]).await.unwrap();
            call.shutdown().await.unwrap();
            let mut reply = Vec::new();
            let outcome = call.read_to_end(&mut reply).await;
            assert_eq!(reply, b"the reply");
            assert_eq!(
                outcome.err().map(|it| it.kind()),
                resets.then_some(ConnectionReset)
            );
        };
        with_timeout(async { tokio::join!(serving, calling) }).await;
    }
}

/// Starts the clusters with callers that open a connection for each call, and so a stream in the tunnel.
async fn with_a_stream_for_each_call() -> Peered {
    let unshared = limits(|it| it.dedicated_connections = usize::MAX);
    let hub = cluster_builder("hub")
        .limits(unshared)
        .start()
        .await
        .unwrap();
    let peered = Peered::new(hub, dial_out_cluster("shop").await).await;
    wait_for_entrances(&peered.hub, "till", 1).await;
    peered
}

/// Stalls `count` calls, one after another, so that no call looks stalled while it only waits for its turn.
async fn stalled_calls(billing: &Workload, count: usize) -> Vec<std::io::Result<OutboundStream>> {
    let mut calls = Vec::new();
    for _ in 0..count {
        let mut call = billing.connect(till()).await.unwrap();
        let stalling = write_until_stalled(&mut call, std::time::Duration::from_millis(500));
        calls.push(stalling.await.map(|()| call));
    }
    calls
}

#[tokio::test]
async fn stalled_calls_hold_up_no_other_call() {
    let Peered {
        billing,
        hub: _hub,
        shop: _shop,
    } = with_a_stream_for_each_call().await;
    let mut earlier = billing.connect(till()).await.unwrap();
    let stalled = with_timeout(stalled_calls(&billing, 8)).await;
    assert!(stalled.iter().all(Result::is_ok));
    assert!(echoes(&mut earlier).await);
    assert!(can_call(&billing, till()).await);
}

#[tokio::test]
async fn calls_to_one_peer_that_use_up_its_buffers_leave_another_peers_calls_alone() {
    let tight = limits(|it| {
        it.dedicated_connections = usize::MAX;
        it.max_buffered_bytes = 1 << 20;
    });
    let hub = cluster_builder("hub").limits(tight).start().await.unwrap();
    let Peered {
        hub,
        billing,
        shop: _shop,
    } = Peered::new(hub, dial_out_cluster("shop").await).await;
    let kiosk = dial_out_cluster("kiosk").await;
    peer(&hub, &kiosk).await;
    echo_service(&kiosk, "till").await;
    export_and_allow(&kiosk, "till", "hub").await;
    let mut other = billing
        .connect(Target::peer("kiosk", "till"))
        .await
        .unwrap();

    // A busy machine can make a call look stalled too early, so repeat until a call has been reset.
    eventually(async || {
        let stalled = stalled_calls(&billing, 6).await;
        for _ in 0..16 {
            other.write_all(&[0; 1 << 15]).await.unwrap();
            other.flush().await.unwrap();
            other.read_exact(&mut [0; 1 << 15]).await.unwrap();
        }
        let endings = stalled.into_iter().map(async |call| {
            let (mut reader, mut writer) = tokio::io::split(call?);
            let mut sink = tokio::io::sink();
            tokio::try_join!(writer.shutdown(), tokio::io::copy(&mut reader, &mut sink))
        });
        try_join_all(endings).await.is_err()
    })
    .await;
}

#[tokio::test]
async fn one_tunnel_carries_more_calls_than_an_ordinary_http2_connection() {
    let Peered {
        hub,
        billing,
        shop: _shop,
    } = with_a_stream_for_each_call().await;
    let mut calls = Vec::new();
    for _ in 0..6 {
        let batch = try_join_all((0..50).map(|_| billing.connect(till())));
        calls.extend(with_timeout(batch).await.unwrap());
    }
    for call in &mut calls {
        assert!(echoes(call).await);
    }
    assert_eq!(peering_status(&hub, "shop").await.tunnels.len(), 1);
}

#[tokio::test]
async fn a_peer_with_both_kinds_of_gateway_is_reached_through_either() {
    let Peered { hub, shop, billing } = Peered::without_gateways().await;
    let _hub_gateway = listening_gateway(&hub).await;
    let _dialing = dial_out_gateway(&shop).await;
    let (_listening, link) = gateway_behind_link(&shop).await;
    wait_for_entrances(&hub, "till", 2).await;
    eventually(async || can_call(&billing, till()).await && link.accepted() > 0).await;
    link.cut();
    assert_many_calls_work(&billing, till()).await;
}

#[tokio::test]
async fn partitions_of_one_cluster_tunnel_to_each_other() {
    let hub = cluster("hub").await;
    let shop = hub.partition("shop").unwrap();
    let token = hub.peerings().generate_token("shop").await.unwrap();
    shop.peerings().establish("hub", &token).await.unwrap();
    let _gateway = dial_out_gateway(&shop).await;
    echo_service(&shop, "till").await;
    export_and_allow(&shop, "till", "hub").await;
    wait_for_entrances(&hub, "till", 1).await;
    assert!(can_call(&workload(&hub, "billing").await, till()).await);
}

#[tokio::test]
async fn a_dial_out_gateway_listens_on_nothing_public() {
    let shop = Cluster::builder("shop").start().await.unwrap();
    let builder = || Gateway::builder(&shop).dial_out();
    let with_wan_address = builder().wan_address("shop.example.com:443");
    assert_error(
        with_wan_address.bind("127.0.0.1:0").await,
        ErrorKind::Invalid,
        "takes no WAN address",
    );

    let networks = gateway_networks(json!([
        {"Name": "in", "CIDRs": ["127.0.0.2/32"], "Trusted": true},
        {"Name": "out", "CIDRs": ["127.0.0.3/32"]},
    ]));
    configure(&shop, [networks, peer_through_gateways(true)]).await;
    let gateway = builder().bind("127.0.0.1:0").await.unwrap();
    let port = gateway.local_addr().port();
    assert!(
        tokio::net::TcpStream::connect(("127.0.0.2", port))
            .await
            .is_ok()
    );
    assert!(
        tokio::net::TcpStream::connect(("127.0.0.3", port))
            .await
            .is_err()
    );
    // Its address is put in no token either.
    assert_error(
        shop.peerings().generate_token("hub").await,
        ErrorKind::Conflict,
        "no healthy gateway",
    );
}
