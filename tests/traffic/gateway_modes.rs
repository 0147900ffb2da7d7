//! Tests of traffic that leaves through the cluster's own mesh gateway: service calls in the
//! gateway mode `local`, and the peering stream itself.

use meshpact::{Cluster, ErrorKind, Gateway, PeeringState, Target};
use serde_json::{Value, json};

use crate::harness::*;

fn mode(mode: &str) -> Value {
    json!({"Mode": mode})
}

#[tokio::test]
async fn mode_local_leaves_through_our_gateway_and_the_most_specific_setting_wins() {
    let east = permissive_http_cluster("east").await;
    let west = permissive_http_cluster("west").await;
    peer(&east, &west).await;
    http_service(&east, "api", request_info_router()).await;
    export_and_allow(&east, "api", "west").await;
    let web = workload(&west, "web").await;
    let api = Target::peer("east", "api");
    let defaults = |fields| entry_json("service-defaults", "web", fields);
    let overrides = json!([
        {"Name": "api", "MeshGateway": mode("none")},
        {"Name": "api", "Peer": "east", "MeshGateway": mode("local")},
    ]);
    for (entry, first_hop) in [
        (default_protocol_entry("http"), &east),
        (
            json!({"Kind": "proxy-defaults", "MeshGateway": mode("local")}),
            &west,
        ),
        (defaults(json!({"MeshGateway": mode("remote")})), &east),
        (
            defaults(json!({
                "MeshGateway": mode("remote"),
                "UpstreamConfig": {"Defaults": {"MeshGateway": mode("local")}},
            })),
            &west,
        ),
        (
            defaults(json!({
                "UpstreamConfig": {
                    "Defaults": {"MeshGateway": mode("remote")},
                    "Overrides": overrides,
                },
            })),
            &west,
        ),
    ] {
        configure(&west, [entry.clone()]).await;
        assert_eq!(
            get_body(&web, &api, "/").await,
            "web@west HTTP/2.0 /",
            "{entry}"
        );
        let endpoints = web.resolve(&api).await.unwrap().get();
        assert_eq!(
            endpoints[0].address().port(),
            first_hop.gateway_addr().unwrap().port(),
            "{entry}"
        );
    }
}

#[tokio::test]
async fn a_sidecars_upstream_in_mode_local_needs_a_local_gateway() {
    let east = cluster("east").await;
    let west = Cluster::builder("west").start().await.unwrap();
    peer(&east, &west).await;
    echo_service(&east, "db").await;
    export_and_allow(&east, "db", "west").await;
    let gateway = Gateway::builder(&west).bind("127.0.0.1:0").await.unwrap();
    let upstream =
        json!({"DestinationName": "db", "DestinationPeer": "east", "MeshGateway": mode("local")});
    let web = TestSidecar::outbound(&west, "web", upstream).await;
    let mut stream = web.dial().await;
    assert!(echoes(&mut stream).await);

    gateway.shutdown(Default::default()).await;
    assert_closes_promptly(&mut stream).await;
}

#[tokio::test]
async fn the_peering_stream_goes_through_both_clusters_gateways() {
    let through_gateways = peer_through_gateways(true);
    let east = Cluster::builder("east").start().await.unwrap();
    let west = Cluster::builder("west").start().await.unwrap();
    for cluster in [&east, &west] {
        configure(cluster, [through_gateways.clone()]).await;
    }
    assert_error(
        east.peerings().generate_token("west").await,
        ErrorKind::Conflict,
        "no healthy gateway",
    );
    let start_gateway =
        async |cluster: &Cluster| Gateway::builder(cluster).bind("127.0.0.1:0").await.unwrap();
    let west_gateway = start_gateway(&west).await;
    let east_gateway = start_gateway(&east).await;
    peer(&east, &west).await;
    assert_eq!(
        peering_status(&west, "east").await.addresses[0].port(),
        east_gateway.local_addr().port()
    );
    echo_service(&east, "db").await;
    export_and_allow(&east, "db", "west").await;
    assert!(can_call(&workload(&west, "web").await, Target::peer("east", "db")).await);

    // Stopping either gateway breaks the stream, which proves that it ran through both.
    let mut replacements = Vec::new();
    for (cluster, gateway) in [(&west, west_gateway), (&east, east_gateway)] {
        replacements.push(start_gateway(cluster).await);
        let announced = 1 + usize::from(cluster.datacenter() == "east");
        peering_status_when(&west, "east", |peering| {
            peering.addresses.len() == announced
        })
        .await;
        gateway.shutdown(Default::default()).await;
        wait_for_peering_state(&west, "east", PeeringState::Failing).await;
        wait_for_peering_state(&west, "east", PeeringState::Active).await;
    }
    let port = replacements[1].local_addr().port();
    peering_status_when(&west, "east", |peering| {
        peering
            .addresses
            .iter()
            .map(|address| address.port())
            .eq([port])
    })
    .await;
}

#[tokio::test]
async fn a_gateway_relays_to_the_peering_port_only_while_the_mesh_entry_says_so() {
    let east = TestCa::root().cluster("east").await;
    for enabled in [false, true, false] {
        configure(&east, [peer_through_gateways(enabled)]).await;
        let config = insecure_client_config(None, rustls::ALL_VERSIONS);
        assert_eq!(
            tls_connect(
                east.gateway_addr().unwrap(),
                "server.east.peering.east.test",
                config
            )
            .await
            .is_ok(),
            enabled
        );
    }
}
