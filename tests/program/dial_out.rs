//! Tests of `gateway --dial-out` and `--peer-proxy`, and of the example that is a cluster behind a NAT.

use std::{env, fs, process::Command};

use meshpact::{Remote, Target};

use crate::{harness::*, support::*};

/// Starts a hub whose peering streams run through its gateway, and returns a token for `shop`.
async fn hub_with_gateway() -> (Server, Process, String) {
    let hub = Server::start("hub").await;
    let gateway = hub.command(&format!("gateway --id edge --address {}", free_address()));
    let gateway = Process::start(gateway).await;
    let through_gateways = peer_through_gateways(true);
    configure(&*hub.remote().await, [through_gateways]).await;
    let token = hub.run("peering token shop").await.success_stdout();
    (hub, gateway, token)
}

#[tokio::test]
async fn a_shop_behind_a_proxy_is_called_through_an_agent_and_across_a_restart_of_the_hubs_server()
{
    let (mut hub, _hub_gateway, token) = hub_with_gateway().await;
    let proxy = ConnectProxy::start().await;
    let shop = Server::with_flags("shop", &format!("--peer-proxy {}", proxy.url())).await;
    let mut gateway = shop.command("gateway --dial-out --id back-room");
    gateway.env("MESHPACT_PEER_PROXY", proxy.url());
    let mut shop_gateway = Process::start(gateway).await;
    shop.run_with_stdin("peering establish hub -", token)
        .await
        .success_stdout();
    let shop_mesh = shop.remote().await;
    echo_service(&shop_mesh, "till").await;
    export_and_allow(&shop_mesh, "till", "hub").await;

    let agent_address = free_address();
    let agent = format!(
        "agent --node host --server {} --http-addr {agent_address} --dns-addr 127.0.0.1:0 --data-dir {}",
        hub.http,
        hub.temp_dir().join("agent").display()
    );
    let _agent = Process::start(program(&agent)).await;
    let at_agent = Remote::builder()
        .address(agent_address)
        .connect()
        .await
        .unwrap();
    let billing = workload(&at_agent, "billing").await;
    let till = Target::peer("shop", "till");
    eventually(async || can_call(&billing, &till).await).await;
    // These are the token's exchange, the peering stream and the tunnel.
    assert_eq!(proxy.targets().len(), 3);

    let prints = async |server: &Server, command: &str, text: &str| {
        eventually(async || server.run(command).await.stdout.contains(text)).await;
    };
    prints(&hub, "peering read shop", "Tunnel      edge from 127.0.0.1").await;
    prints(
        &shop,
        "peering read hub",
        "Tunnel      back-room to 127.0.0.1:",
    )
    .await;
    prints(
        &hub,
        "why billing till@shop",
        "shop dials out, and has a tunnel open",
    )
    .await;
    assert!(
        http_get(hub.http, "/v1/meshpact/graph")
            .await
            .contains("edge from 127.0.0.1")
    );

    hub.process.kill();
    assert!(can_call(&billing, &till).await);
    hub.restart().await;
    assert!(can_call(&billing, &till).await);

    shop_gateway.kill();
    wait_for_value(billing.resolve(&till).await, Vec::is_empty).await;
    prints(&hub, "peering list", "has no tunnel open").await;
    let health = "/v1/health/connect/till?peer=shop";
    eventually(async || {
        http_get(agent_address, health)
            .await
            .contains(r#""Status":"critical""#)
    })
    .await;
    assert!(!shop_gateway.log().contains("p%40ss") && !shop.process.log().contains("p%40ss"));
}

#[tokio::test]
async fn bad_flags_are_refused_without_showing_the_proxys_password() {
    let shop = Server::start("shop").await;
    let with_wan_address = shop
        .run("gateway --dial-out --wan-address shop.invalid:443")
        .await;
    assert!(
        with_wan_address.stderr.contains("cannot be used with"),
        "{with_wan_address:?}"
    );
    let output = shop
        .run("gateway --dial-out --peer-proxy https://me:s3cret@proxy.invalid")
        .await;
    assert!(!output.stderr.contains("s3cret"));
    output.fails_with("--peer-proxy: a proxy's URL must start with http://");
}

#[tokio::test]
async fn the_example_behind_nat_serves_only_the_hubs_billing() {
    let (hub, _gateway, token) = hub_with_gateway().await;
    let token_file = hub.temp_dir().join("token");
    fs::write(&token_file, token).unwrap();
    let examples = env::current_exe()
        .unwrap()
        .ancestors()
        .nth(2)
        .unwrap()
        .join("examples");
    let mut example = Command::new(examples.join("behind_nat"));
    example.arg(token_file);
    let _shop = Process::spawn(example);

    let mesh = hub.remote().await;
    let till = Target::peer("shop", "till");
    let billing = workload(&mesh, "billing").await;
    wait_for_value(billing.resolve(&till).await, |endpoints| {
        !endpoints.is_empty()
    })
    .await;
    assert_eq!(
        get(&billing, &till, "/").await,
        (200, "hello, billing@hub\n".into())
    );
    assert_eq!(get(&workload(&mesh, "jobs").await, &till, "/").await.0, 403);
}
