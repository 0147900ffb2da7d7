//! Sidecars and gateways.

use std::net::SocketAddr;

use meshpact::Query;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{harness::*, support::*};

fn upstream(name: &str, address: SocketAddr) -> String {
    format!(
        r#"{{ destination_name = "{name}", local_bind_port = {} }}"#,
        address.port()
    )
}

async fn sidecar(server: &Server, service: &str, flags: &str) -> Process {
    Process::start(server.command(&format!(
        "sidecar --sidecar-for {service} --threads 1 {flags}"
    )))
    .await
}

/// `web` may call the echo service `db`. Returns the address of `web`'s upstream and of `db`'s sidecar.
async fn web_and_db(server: &Server) -> (SocketAddr, SocketAddr) {
    let (local, mesh) = (free_address(), free_address());
    server.register("db", plain_echo().await, mesh, "").await;
    server
        .register("web", 0, free_address(), &upstream("db", local))
        .await;
    server
        .intend("db", r#"Name = "web"  Action = "allow""#)
        .await;
    (local, mesh)
}

#[tokio::test]
async fn traffic_crosses_a_peering_throughout_a_restart_of_both_servers() {
    let ((mut east, mut west), local, admin) =
        (peered_servers().await, free_address(), free_address());
    east.register("db", plain_echo().await, free_address(), "")
        .await;
    west.register(
        "web",
        0,
        free_address(),
        &upstream("db", local).replace('}', r#", destination_peer = "east" }"#),
    )
    .await;
    east.export_all_to("west").await;
    east.intend("db", r#"Name = "web"  Peer = "west"  Action = "allow""#)
        .await;
    let mut gateway =
        Process::start(east.command(&format!("gateway --address {}", free_address()))).await;
    let _sidecars = (
        sidecar(&east, "db", &format!("--admin-addr {admin}")).await,
        sidecar(&west, "web", "").await,
    );
    eventually(async || echoes_at(local).await).await;
    let mut open = TcpStream::connect(local).await.unwrap();
    let is_current = async || {
        http_get(admin, "/metrics")
            .await
            .contains("\nmeshpact_view_age_seconds 0\n")
    };

    let mut calls = 0;
    let calling = async {
        loop {
            assert!(
                echoes_at(local).await && echoes(&mut open).await,
                "after {calls} calls"
            );
            calls += 1;
        }
    };
    let restarting = async {
        east.process.kill();
        west.process.terminate();
        eventually(async || !is_current().await).await;
        assert!(http_get(admin, "/ready").await.contains(" 200 "));
        tokio::join!(east.restart(), west.restart());
        eventually(async || {
            is_current().await && west.run("peering list").await.ok().contains("ACTIVE")
        })
        .await;
    };
    tokio::select! {
        _ = calling => {}
        () = restarting => {}
    }
    assert!(calls > 0);

    // The proxies are following the servers again.
    let mut open = TcpStream::connect(local).await.unwrap();
    assert!(echoes(&mut open).await);
    east.intend("db", r#"Name = "web"  Peer = "west"  Action = "deny""#)
        .await;
    closes_promptly(&mut open).await;
    gateway.terminate();
    assert!(gateway.exit().await.success());
    ports_become(&*east.remote().await, "mesh-gateway", &[]).await;
}

#[tokio::test]
async fn a_sidecar_follows_its_registration_and_leaves_open_connections_alone() {
    let server = Server::start("east").await;
    let (first, _) = web_and_db(&server).await;
    let (_db, mut web) = (
        sidecar(&server, "db", "").await,
        sidecar(&server, "web", "").await,
    );
    eventually(async || echoes_at(first).await).await;
    let mut open = TcpStream::connect(first).await.unwrap();
    assert!(echoes(&mut open).await);

    let (second, (held, taken)) = (free_address(), taken_address());
    server
        .register(
            "web",
            0,
            free_address(),
            &[upstream("db", second), upstream("db", taken)].join(","),
        )
        .await;
    eventually(async || echoes_at(second).await).await;
    assert!(TcpStream::connect(first).await.is_err() && echoes(&mut open).await);

    web.logs("a port is not open").await;
    drop(held);
    eventually(async || echoes_at(taken).await).await;

    server
        .register("db", plain_echo().await, free_address(), "")
        .await;
    server.run("services deregister web").await.ok();
    web.logs("going on with the earlier registration").await;
    eventually(async || echoes_at(second).await).await;
}

#[tokio::test]
async fn a_stopping_sidecar_turns_unready_finishes_a_request_and_cuts_an_endless_stream_at_the_deadline()
 {
    let (server, admin) = (Server::start("east").await, free_address());
    let (local, mesh) = web_and_db(&server).await;
    let (mut db, _web) = (
        sidecar(
            &server,
            "db",
            &format!("--admin-addr {admin} --drain-timeout 5s"),
        )
        .await,
        sidecar(&server, "web", "").await,
    );
    eventually(async || echoes_at(local).await).await;
    let (mut short, mut endless) = (
        TcpStream::connect(local).await.unwrap(),
        TcpStream::connect(local).await.unwrap(),
    );
    assert!(
        echoes(&mut short).await
            && echoes(&mut endless).await
            && http_get(admin, "/ready").await.contains(" 200 ")
    );

    let signalled = std::time::Instant::now();
    db.terminate();
    eventually(async || TcpStream::connect(mesh).await.is_err()).await;
    assert!(http_get(admin, "/ready").await.contains(" 503 "));
    let mut reply = String::new();
    short.write_all(b"the last request").await.unwrap();
    short.shutdown().await.unwrap();
    soon(short.read_to_string(&mut reply)).await.unwrap();
    assert_eq!(reply, "the last request");

    eventually(async || !echoes(&mut endless).await).await;
    assert!(
        signalled.elapsed().as_secs() >= 5,
        "cut before the deadline"
    );
    assert!(db.exit().await.success());
}

#[tokio::test]
async fn a_sidecar_waits_for_its_server_and_refuses_what_is_not_registered() {
    let mut server = Server::start("east").await;
    web_and_db(&server).await;
    server
        .feed("services register -", r#"service { name = "plain" }"#)
        .await
        .ok();
    server
        .run("sidecar --sidecar-for absent")
        .await
        .fails_with("it is not registered");
    server
        .run("sidecar --sidecar-for plain")
        .await
        .fails_with("has no sidecar");

    server.process.kill();
    let mut db = Process::spawn(server.command("sidecar --sidecar-for db"));
    db.logs("waiting for the server").await;
    server.restart().await;
    db.logs("is ready").await;
    until(
        server
            .remote()
            .await
            .catalog()
            .instances(Query::new("db").mesh().healthy())
            .await,
        |all| all.len() == 1,
    )
    .await;
}

#[tokio::test]
async fn the_example_sidecar_works_at_both_ends() {
    let server = Server::start("east").await;
    let (local, _) = web_and_db(&server).await;
    let _sidecars = ["db", "web"].map(|service| {
        let mut command = std::process::Command::new(
            std::path::Path::new(PROGRAM).with_file_name("examples/sidecar"),
        );
        command
            .env_clear()
            .env("CONSUL_HTTP_ADDR", server.http.to_string())
            .arg(service);
        Process::spawn(command)
    });
    eventually(async || echoes_at(local).await).await;
    server
        .intend("db", r#"Name = "web"  Action = "deny""#)
        .await;
    eventually(async || !echoes_at(local).await).await;
}

#[tokio::test]
async fn a_sidecar_whose_cluster_has_been_made_anew_says_so_and_turns_unready() {
    let (mut server, admin) = (Server::start("east").await, free_address());
    web_and_db(&server).await;
    let mut db = sidecar(&server, "db", &format!("--admin-addr {admin}")).await;
    server.process.kill();
    std::fs::remove_dir_all(server.scratch().join("data")).unwrap();
    server.restart().await;
    db.logs("restart this workload").await;
    eventually(async || http_get(admin, "/ready").await.contains(" 503 ")).await;
}
