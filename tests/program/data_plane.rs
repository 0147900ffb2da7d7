//! HTTP, partitions, networks and plans, with every part a process of its own.

use std::net::SocketAddr;

use axum::Router;
use meshpact::{PeeringState, Target};
use serde_json::Value;
use tokio::net::TcpStream;

use crate::{harness::*, support::*};

async fn gateway(server: &Server, more: &str) -> (Process, SocketAddr) {
    let address = free_address();
    (
        Process::start(server.command(&format!("gateway --id edge --address {address} {more}")))
            .await,
        address,
    )
}

#[tokio::test]
async fn a_partitions_http_service_is_called_across_a_peering_that_runs_through_gateways() {
    const RETAIL: &str = "--partition retail";
    let (mut east, west) = tokio::join!(Server::start("east"), Server::start("west"));
    let shared = r#"[{"Kind": "mesh", "Peering": {"PeerThroughMeshGateways": true}},
                     {"Kind": "proxy-defaults", "Config": {"protocol": "http"}, "MeshGateway": {"Mode": "local"}}]"#;
    east.feed(&format!("config write - {RETAIL}"), shared)
        .await
        .ok();
    west.feed("config write -", shared).await.ok();
    let ((_outer, outer), (mut inner, _)) =
        (gateway(&east, RETAIL).await, gateway(&west, "").await);
    west.feed(
        "peering establish shops -",
        east.run(&format!("peering token west {RETAIL}")).await.ok(),
    )
    .await
    .ok();
    assert!(
        west.run("peering read shops")
            .await
            .ok()
            .contains(&outer.to_string())
    );
    assert_eq!(east.run("peering list --json").await.ok().trim(), "[]");

    let (api, upstream) = (
        application(Router::new().fallback(async || "in stock")).await,
        free_address(),
    );
    let service = format!(
        r#"service {{ name = "api"  port = {}  connect {{ sidecar_service {{ port = {} }} }} }}"#,
        api.port(),
        free_port()
    );
    east.feed(&format!("services register - {RETAIL}"), service)
        .await
        .ok();
    let policy = r#"[{"Kind": "exported-services", "Name": "retail", "Partition": "retail",
                      "Services": [{"Name": "api", "Consumers": [{"Peer": "west"}]}]},
                     {"Kind": "service-intentions", "Name": "api", "Sources": [{"Name": "web", "Peer": "west",
                      "Permissions": [{"Action": "allow", "HTTP": {"PathPrefix": "/stock"}}]}]}]"#;
    east.feed(&format!("config write - {RETAIL}"), policy)
        .await
        .ok();
    assert!(!east.run("services list").await.ok().contains("api"));
    // The agent of a partition is there again after a restart, and runs its checks.
    east.restart().await;
    let _api = Process::start(east.command(&format!("sidecar --sidecar-for api {RETAIL}"))).await;
    let to_api = format!(
        r#"{{ destination_name = "api", destination_peer = "shops", local_bind_port = {} }}"#,
        upstream.port()
    );
    west.register("web", 1, free_address(), &to_api).await;
    let _web = Process::start(west.command("sidecar --sidecar-for web")).await;
    eventually(async || http_get(upstream, "/stock").await.ends_with("in stock")).await;
    assert!(
        http_get(upstream, "/stock/../admin")
            .await
            .ends_with("RBAC: access denied")
    );

    inner.kill();
    assert!(
        http_get(upstream, "/stock").await.contains(" 503 "),
        "it was leaving through the local gateway"
    );
}

#[tokio::test]
async fn a_plan_is_printed_and_a_write_then_does_what_it_said() {
    let (east, west) = peered_servers().await;
    let (_gateway, address) = gateway(&east, "").await;
    let remote = east.remote().await;
    echo_service(&remote, "db").await;
    east.export_all_to("west").await;
    until(west.remote().await.peerings().get("east").await, |it| {
        it.as_ref().unwrap().state == PeeringState::Active
    })
    .await;
    let networks = r#"
        Kind = "gateway-networks"
        metadata { v = 1 }
        Networks = [{ Name = "six", CIDRs = ["::1/128"], Peers = ["west"], Gateways = 3 }]"#;
    let wanted = format!("[::1]:{}", address.port());

    let plan = east.feed("config plan -", networks).await.ok();
    assert!(
        plan.contains(&format!(
            "+ the gateway edge gains the listener {wanted} on the untrusted network six\n"
        )),
        "{plan}"
    );
    assert!(
        plan.ends_with("! the network six is short of gateways: it has 1 and wants 3\n"),
        "{plan}"
    );
    let json: Value =
        serde_json::from_str(&east.feed("config plan - --json", networks).await.ok()).unwrap();
    assert_eq!(
        (&json[2]["Gateway"], &json[2]["Address"]),
        (&"edge".into(), &wanted.as_str().into())
    );
    assert!(TcpStream::connect(&wanted).await.is_err());
    east.feed("config plan -", networks.replace("v = 1", "v = 2"))
        .await
        .fails_with("standard input:3: metadata.v: version 2");

    east.feed("config write -", networks).await.ok();
    let endpoints = workload(&*west.remote().await, "web")
        .await
        .resolve(Target::peer("east", "db"))
        .await;
    until(endpoints, |all| {
        all.iter()
            .map(|it| it.address().to_string())
            .eq([wanted.clone()])
    })
    .await;
    TcpStream::connect(&wanted).await.unwrap();
    assert_eq!(
        east.feed("config plan -", networks)
            .await
            .ok()
            .lines()
            .next(),
        Some("= gateway-networks default stays as it is")
    );
}
