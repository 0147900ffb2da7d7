//! Calls the services of a shop that is behind a real NAT, which drops all that comes in and allows one
//! port out. The servers and the gateways are the `meshpact` program.

mod network;
mod services;

use std::{
    process::Command,
    time::{Duration, Instant},
};

use meshpact::Remote;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    time::timeout,
};

use self::{network::*, services::Clients};
use crate::{
    host::MESHPACT,
    process::{Process, command, run},
    support::*,
};

/// The address of the server's HTTP API, in each cluster's own namespace.
const API: &str = "127.0.0.1:8500";
/// A port on which the shop listens, to show that the hub cannot connect to it.
const SHOP_PORT: u16 = 7000;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root and nftables; run scripts/interop"]
async fn calls_reach_a_shop_behind_a_nat_and_recover_from_its_faults() {
    match current_namespace().as_deref() {
        None => run_test_in_hub(),
        Some("shop") => run_shop_services().await,
        Some(_) => run_hub().await,
    }
}

async fn run_shop_services() {
    let _listener = TcpListener::bind((SHOP_IP, SHOP_PORT)).await.unwrap();
    let shop = connect_to_server().await;
    let _sidecars = services::serve(&shop).await;
    std::future::pending().await
}

async fn run_hub() {
    let mut router = Router::start().await;
    let at_hub = |arguments: &str| meshpact(command(MESHPACT), arguments);
    let at_shop = |arguments: &str| meshpact(in_shop(MESHPACT), arguments);
    let directory = tempfile::tempdir().unwrap();
    let path = |name| directory.path().join(name).display().to_string();
    let server = |name| format!("server --datacenter {name} --data-dir {}", path(name));
    let _servers = [at_hub(&server("hub")), at_shop(&server("shop"))].map(Process::spawn);
    let start_hub_gateway = || Process::spawn(at_hub(&format!("gateway --address {HUB_GATEWAY}")));
    let start_shop_gateway = || Process::spawn(at_shop("gateway --dial-out"));
    let mut hub_gateway = start_hub_gateway();
    let mut shop_gateway = start_shop_gateway();
    let _services = Process::spawn(test_in_shop());

    let hub = connect_to_server().await;
    configure(&hub, [peer_through_gateways(true)]).await;
    let has_token = async || {
        let token = run(at_hub("peering token shop")).await;
        token
            .map(|token| std::fs::write(path("token"), token).unwrap())
            .is_ok()
    };
    eventually(has_token).await;
    let establish = format!("peering establish hub {}", path("token"));
    eventually(async || run(at_shop(&establish)).await.is_ok()).await;
    let clients = Clients::start(&hub).await;
    clients.wait_until_all_work().await;

    let dialing_in = timeout(
        Duration::from_secs(1),
        TcpStream::connect((SHOP_IP, SHOP_PORT)),
    );
    assert!(
        dialing_in.await.is_err(),
        "the router has answered for the shop"
    );
    let status = run(at_hub("peering read shop")).await.unwrap();
    assert!(status.contains(" from 198.51.100.2"), "{status}");
    let status = run(at_shop("peering read hub")).await.unwrap();
    assert!(status.contains(&format!(" to {HUB_GATEWAY}")), "{status}");

    let mut stalled = clients.echo.dial().await;
    let write_timeout = Duration::from_secs(1);
    write_until_stalled(&mut stalled, write_timeout)
        .await
        .unwrap();
    assert_recovers("a stalled call", &clients).await;
    assert!(
        timeout(write_timeout, stalled.write_all(&[0; 1 << 20]))
            .await
            .is_err()
    );

    router.drop_open_connections().await;
    assert_recovers("silently dropped connections", &clients).await;
    router.change_address("198.51.100.3").await;
    assert_recovers("a new public address", &clients).await;
    let lists_new_address = async || {
        let status = run(at_hub("peering read shop")).await.unwrap();
        status.contains(" from 198.51.100.3")
    };
    eventually(lists_new_address).await;

    hub_gateway.kill();
    let _hub_gateway = start_hub_gateway();
    assert_recovers("a crash of the hub's gateway", &clients).await;
    shop_gateway.kill();
    let _shop_gateway = start_shop_gateway();
    assert_recovers("a crash of the shop's gateway", &clients).await;
}

/// Asserts that calls of every kind work within 10 s of `fault`, which has just happened.
async fn assert_recovers(fault: &str, clients: &Clients) {
    let started = Instant::now();
    clients.wait_until_all_work().await;
    let elapsed = started.elapsed();
    println!("calls work {elapsed:.1?} after {fault}");
    assert!(
        elapsed < Duration::from_secs(10),
        "{elapsed:?} after {fault}"
    );
}

fn meshpact(mut program: Command, arguments: &str) -> Command {
    program
        .args(arguments.split(' '))
        .args(["--http-addr", API]);
    program
}

async fn connect_to_server() -> Remote {
    let connect = async || Remote::builder().address(API).connect().await;
    eventually(async || connect().await.is_ok()).await;
    connect().await.unwrap()
}
