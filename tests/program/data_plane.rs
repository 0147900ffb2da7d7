//! End-to-end tests of HTTP routing, partitions, gateway networks and config plans, in which the
//! servers, gateways and sidecars are separate processes.

use std::net::SocketAddr;

use axum::Router;
use meshpact::{PeeringState, Target};
use serde_json::Value;
use tokio::net::TcpStream;

use crate::{harness::*, support::*};

async fn start_gateway(server: &Server, flags: &str) -> (Process, SocketAddr) {
    let address = free_address();
    let command = server.command(&format!("gateway --id edge --address {address} {flags}"));
    (Process::start(command).await, address)
}

#[tokio::test]
async fn a_partitions_http_service_is_called_across_a_peering_that_runs_through_gateways() {
    const RETAIL: &str = "--partition retail";
    let (mut east, west) = tokio::join!(Server::start("east"), Server::start("west"));
    let common_entries = r#"[{"Kind": "mesh", "Peering": {"PeerThroughMeshGateways": true}},
                     {"Kind": "proxy-defaults", "Config": {"protocol": "http"}, "MeshGateway": {"Mode": "local"}}]"#;
    east.run_with_stdin(&format!("config write - {RETAIL}"), common_entries)
        .await
        .success_stdout();
    west.run_with_stdin("config write -", common_entries)
        .await
        .success_stdout();
    let (_east_gateway, east_gateway_address) = start_gateway(&east, RETAIL).await;
    let (mut west_gateway, _) = start_gateway(&west, "").await;
    west.run_with_stdin(
        "peering establish shops -",
        east.run(&format!("peering token west {RETAIL}"))
            .await
            .success_stdout(),
    )
    .await
    .success_stdout();
    assert!(
        west.run("peering read shops")
            .await
            .success_stdout()
            .contains(&east_gateway_address.to_string())
    );
    assert_eq!(
        east.run("peering list --json")
            .await
            .success_stdout()
            .trim(),
        "[]"
    );

    let api = serve_plain_http(Router::new().fallback(async || "in stock")).await;
    let upstream = free_address();
    let service = format!(
        r#"service {{ name = "api"  port = {}  connect {{ sidecar_service {{ port = {} }} }} }}"#,
        api.port(),
        free_port()
    );
    east.run_with_stdin(&format!("services register - {RETAIL}"), service)
        .await
        .success_stdout();
    let policy = r#"[{"Kind": "exported-services", "Name": "retail", "Partition": "retail",
                      "Services": [{"Name": "api", "Consumers": [{"Peer": "west"}]}]},
                     {"Kind": "service-intentions", "Name": "api", "Sources": [{"Name": "web", "Peer": "west",
                      "Permissions": [{"Action": "allow", "HTTP": {"PathPrefix": "/stock"}}]}]}]"#;
    east.run_with_stdin(&format!("config write - {RETAIL}"), policy)
        .await
        .success_stdout();
    assert!(
        !east
            .run("services list")
            .await
            .success_stdout()
            .contains("api")
    );
    // The server must restore the partition's agent after a restart, so that the service's health
    // checks still run.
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

    west_gateway.kill();
    assert!(
        http_get(upstream, "/stock").await.contains(" 503 "),
        "requests must fail once the local gateway is gone"
    );
}

#[tokio::test]
async fn a_plan_is_printed_and_a_write_then_does_what_it_said() {
    let (east, west) = peered_servers().await;
    let (_gateway, address) = start_gateway(&east, "").await;
    let remote = east.remote().await;
    echo_service(&remote, "db").await;
    east.export_all_to("west").await;
    // A watch stops following the server once its mesh is dropped, so these outlive the watches.
    let west_remote = west.remote().await;
    let web = workload(&west_remote, "web").await;
    wait_for_value(west_remote.peerings().get("east").await, |peering| {
        peering.as_ref().unwrap().state == PeeringState::Active
    })
    .await;
    let networks = r#"
        Kind = "gateway-networks"
        metadata { v = 1 }
        Networks = [{ Name = "six", CIDRs = ["::1/128"], Peers = ["west"], Gateways = 3 }]"#;
    let new_listener = format!("[::1]:{}", address.port());

    let plan = east
        .run_with_stdin("config plan -", networks)
        .await
        .success_stdout();
    assert!(
        plan.contains(&format!(
            "+ the gateway edge gains the listener {new_listener} on the untrusted network six\n"
        )),
        "{plan}"
    );
    assert!(
        plan.ends_with("! the network six is short of gateways: it has 1 and wants 3\n"),
        "{plan}"
    );
    let json: Value = serde_json::from_str(
        &east
            .run_with_stdin("config plan - --json", networks)
            .await
            .success_stdout(),
    )
    .unwrap();
    assert_eq!(
        (&json[2]["Gateway"], &json[2]["Address"]),
        (&"edge".into(), &new_listener.as_str().into())
    );
    assert!(TcpStream::connect(&new_listener).await.is_err());
    east.run_with_stdin("config plan -", networks.replace("v = 1", "v = 2"))
        .await
        .fails_with("standard input:3: metadata.v: version 2");

    let endpoints = web.resolve(Target::peer("east", "db")).await;
    east.run_with_stdin("config write -", networks)
        .await
        .success_stdout();
    wait_for_value(endpoints, |endpoints| {
        endpoints
            .iter()
            .map(|endpoint| endpoint.address().to_string())
            .eq([new_listener.clone()])
    })
    .await;
    TcpStream::connect(&new_listener).await.unwrap();
    assert_eq!(
        east.run_with_stdin("config plan -", networks)
            .await
            .success_stdout()
            .lines()
            .next(),
        Some("= gateway-networks default stays as it is")
    );
}
