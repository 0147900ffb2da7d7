//! Tests of the lifecycle of sidecar and gateway processes: start-up, changes of registration,
//! server restarts and draining.

use std::net::SocketAddr;

use meshpact::Query;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{harness::*, support::*};

fn upstream_hcl(name: &str, address: SocketAddr) -> String {
    format!(
        r#"{{ destination_name = "{name}", local_bind_port = {} }}"#,
        address.port()
    )
}

async fn start_sidecar(server: &Server, service: &str, flags: &str) -> Process {
    Process::start(server.command(&format!(
        "sidecar --sidecar-for {service} --threads 1 {flags}"
    )))
    .await
}

/// Registers `web` and the echo service `db`, and allows `web` to call `db`. Returns the address of
/// `web`'s upstream listener and the address of `db`'s sidecar.
async fn register_web_and_db(server: &Server) -> (SocketAddr, SocketAddr) {
    let upstream_address = free_address();
    let db_sidecar_address = free_address();
    server
        .register("db", serve_plain_echo().await, db_sidecar_address, "")
        .await;
    server
        .register(
            "web",
            0,
            free_address(),
            &upstream_hcl("db", upstream_address),
        )
        .await;
    server
        .write_intention("db", r#"Name = "web"  Action = "allow""#)
        .await;
    (upstream_address, db_sidecar_address)
}

#[tokio::test]
async fn traffic_crosses_a_peering_throughout_a_restart_of_both_servers() {
    let (mut east, mut west) = peered_servers().await;
    let upstream_address = free_address();
    let admin = free_address();
    east.register("db", serve_plain_echo().await, free_address(), "")
        .await;
    west.register(
        "web",
        0,
        free_address(),
        &upstream_hcl("db", upstream_address).replace('}', r#", destination_peer = "east" }"#),
    )
    .await;
    east.export_all_to("west").await;
    east.write_intention("db", r#"Name = "web"  Peer = "west"  Action = "allow""#)
        .await;
    let mut gateway =
        Process::start(east.command(&format!("gateway --address {}", free_address()))).await;
    let _sidecars = (
        start_sidecar(&east, "db", &format!("--admin-addr {admin}")).await,
        start_sidecar(&west, "web", "").await,
    );
    eventually(async || echoes_at(upstream_address).await).await;
    let mut connection = TcpStream::connect(upstream_address).await.unwrap();
    let is_current = async || {
        http_get(admin, "/metrics")
            .await
            .contains("\nmeshpact_view_age_seconds 0\n")
    };

    let mut calls = 0;
    let calling = async {
        loop {
            assert!(
                echoes_at(upstream_address).await && echoes(&mut connection).await,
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
            is_current().await
                && west
                    .run("peering list")
                    .await
                    .success_stdout()
                    .contains("ACTIVE")
        })
        .await;
    };
    tokio::select! {
        _ = calling => {}
        () = restarting => {}
    }
    assert!(calls > 0);

    // A new deny takes effect, which shows that the proxies receive updates from the servers again.
    let mut connection = TcpStream::connect(upstream_address).await.unwrap();
    assert!(echoes(&mut connection).await);
    east.write_intention("db", r#"Name = "web"  Peer = "west"  Action = "deny""#)
        .await;
    assert_closes_promptly(&mut connection).await;
    gateway.terminate();
    assert!(gateway.wait_for_exit().await.success());
    wait_for_ports(&*east.remote().await, "mesh-gateway", &[]).await;
}

#[tokio::test]
async fn a_sidecar_follows_its_registration_and_leaves_open_connections_alone() {
    let server = Server::start("east").await;
    let (first, _) = register_web_and_db(&server).await;
    let _db = start_sidecar(&server, "db", "").await;
    let mut web = start_sidecar(&server, "web", "").await;
    eventually(async || echoes_at(first).await).await;
    let mut connection = TcpStream::connect(first).await.unwrap();
    assert!(echoes(&mut connection).await);

    let second = free_address();
    let (blocking_listener, taken) = taken_address();
    server
        .register(
            "web",
            0,
            free_address(),
            &[upstream_hcl("db", second), upstream_hcl("db", taken)].join(","),
        )
        .await;
    eventually(async || echoes_at(second).await).await;
    assert!(TcpStream::connect(first).await.is_err() && echoes(&mut connection).await);

    web.wait_for_log("a port is not open").await;
    drop(blocking_listener);
    eventually(async || echoes_at(taken).await).await;

    server
        .register("db", serve_plain_echo().await, free_address(), "")
        .await;
    server.run("services deregister web").await.success_stdout();
    web.wait_for_log("going on with the earlier registration")
        .await;
    eventually(async || echoes_at(second).await).await;
}

#[tokio::test]
async fn a_draining_sidecar_turns_unready_finishes_requests_and_cuts_streams_at_the_deadline() {
    let server = Server::start("east").await;
    let admin = free_address();
    let (upstream_address, db_sidecar_address) = register_web_and_db(&server).await;
    let mut db = start_sidecar(
        &server,
        "db",
        &format!("--admin-addr {admin} --drain-timeout 5s"),
    )
    .await;
    let _web = start_sidecar(&server, "web", "").await;
    eventually(async || echoes_at(upstream_address).await).await;
    let mut short = TcpStream::connect(upstream_address).await.unwrap();
    let mut endless = TcpStream::connect(upstream_address).await.unwrap();
    assert!(
        echoes(&mut short).await
            && echoes(&mut endless).await
            && http_get(admin, "/ready").await.contains(" 200 ")
    );

    let signalled = std::time::Instant::now();
    db.terminate();
    eventually(async || TcpStream::connect(db_sidecar_address).await.is_err()).await;
    assert!(http_get(admin, "/ready").await.contains(" 503 "));
    let mut reply = String::new();
    short.write_all(b"the last request").await.unwrap();
    short.shutdown().await.unwrap();
    with_timeout(short.read_to_string(&mut reply))
        .await
        .unwrap();
    assert_eq!(reply, "the last request");

    eventually(async || !echoes(&mut endless).await).await;
    assert!(
        signalled.elapsed().as_secs() >= 5,
        "cut before the deadline"
    );
    assert!(db.wait_for_exit().await.success());
}

#[tokio::test]
async fn a_sidecar_waits_for_its_server_and_for_its_registration() {
    let mut server = Server::start("east").await;
    register_web_and_db(&server).await;
    server
        .run_with_stdin("services register -", r#"service { name = "plain" }"#)
        .await
        .success_stdout();
    let mut absent = Process::spawn(server.command("sidecar --sidecar-for absent"));
    let mut plain = Process::spawn(server.command("sidecar --sidecar-for plain"));
    absent.wait_for_log("it is not registered").await;
    plain.wait_for_log("has no sidecar").await;
    server.register("absent", 1, free_address(), "").await;
    absent.wait_for_log("is ready").await;
    plain.terminate();
    assert!(plain.wait_for_exit().await.success());

    server.process.kill();
    let mut db = Process::spawn(server.command("sidecar --sidecar-for db"));
    db.wait_for_log("waiting for the server").await;
    server.restart().await;
    db.wait_for_log("is ready").await;
    wait_for_value(
        server
            .remote()
            .await
            .catalog()
            .instances(Query::new("db").mesh().healthy())
            .await,
        |instances| instances.len() == 1,
    )
    .await;
}

#[tokio::test]
async fn upstreams_that_were_never_called_work_while_the_server_is_away() {
    let mut server = Server::start("east").await;
    let (upstream, _) = register_web_and_db(&server).await;
    let _db = start_sidecar(&server, "db", "").await;
    let remote = server.remote().await;
    let healthy = remote
        .catalog()
        .instances(Query::new("db").mesh().healthy())
        .await;
    wait_for_value(healthy, |instances| instances.len() == 1).await;
    let _web = start_sidecar(&server, "web", "").await;
    let embedded = workload(&remote, "web").await;
    embedded.declare_upstream("db").await.unwrap();

    server.process.kill();
    assert!(echoes_at(upstream).await);
    assert!(can_call(&embedded, "db").await);
}

#[tokio::test]
async fn proxies_behind_an_agent_wait_for_its_server() {
    let mut server = Server::start("east").await;
    let http = free_address();
    let _agent = Process::start(program(&format!(
        "agent --server {} --data-dir {} --node n1 --http-addr {http} --dns-addr 127.0.0.1:0",
        server.http,
        server.temp_dir().join("agent").display()
    )))
    .await;
    let via_agent = |arguments: &str| program(&format!("{arguments} --http-addr {http}"));
    let sidecar = format!("connect {{ sidecar_service {{ port = {} }} }}", free_port());
    let service = format!(
        r#"service {{ name = "db"  port = {}  {sidecar} }}"#,
        free_port()
    );
    run_to_end(via_agent("services register -"), service)
        .await
        .success_stdout();

    server.process.kill();
    let gateway = format!("gateway --address {}", free_address());
    let mut proxies = ["sidecar --sidecar-for db", &gateway]
        .map(|arguments| Process::spawn(via_agent(arguments)));
    for proxy in &mut proxies {
        proxy.wait_for_log("waiting for the server").await;
    }
    server.restart().await;
    for proxy in &mut proxies {
        proxy.wait_for_log(" is ready").await;
    }
}

#[tokio::test]
async fn the_example_sidecar_works_at_both_ends() {
    let server = Server::start("east").await;
    let (upstream_address, _) = register_web_and_db(&server).await;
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
    eventually(async || echoes_at(upstream_address).await).await;
    server
        .write_intention("db", r#"Name = "web"  Action = "deny""#)
        .await;
    eventually(async || !echoes_at(upstream_address).await).await;
}

#[tokio::test]
async fn a_sidecar_whose_cluster_was_recreated_logs_that_and_turns_unready() {
    let mut server = Server::start("east").await;
    let admin = free_address();
    register_web_and_db(&server).await;
    let mut db = start_sidecar(&server, "db", &format!("--admin-addr {admin}")).await;
    server.process.kill();
    std::fs::remove_dir_all(server.temp_dir().join("data")).unwrap();
    server.restart().await;
    db.wait_for_log("restart this workload").await;
    eventually(async || http_get(admin, "/ready").await.contains(" 503 ")).await;
}
