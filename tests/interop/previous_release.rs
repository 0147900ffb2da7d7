//! Runs the programs of an earlier release against a server of this one, as happens while a mesh is
//! being upgraded. `MESHPACT_PREVIOUS` is the path of the earlier `meshpact` program.

use std::{ffi::OsStr, net::SocketAddr, path::PathBuf};

use meshpact::{Cluster, Consumer, Mesh, Source, Target, model::Health};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpStream;

use crate::{
    api::{Api, connect_remote, send_request, try_send_request},
    host::MESHPACT,
    process::{Process, command, installed_path, run},
    support::*,
};

const AGENT_RULES: &str = r#"node "n1" { policy = "write" }
    node_prefix "" { policy = "read" }  service_prefix "" { policy = "read" }"#;
/// This many instances are far more than a service needs to be sent as patches.
const INSTANCES: usize = 100;

fn previous() -> PathBuf {
    installed_path("MESHPACT_PREVIOUS")
}

fn free_address() -> SocketAddr {
    ([127, 0, 0, 1], free_port()).into()
}

fn spawn(program: impl AsRef<OsStr>, arguments: &str, token: &str) -> Process {
    let mut command = command(program);
    command.args(arguments.split_whitespace());
    command.env("CONSUL_HTTP_TOKEN", token);
    Process::spawn(command)
}

/// Waits until the API of `process` answers at `address`.
async fn wait_for_api(process: &mut Process, address: SocketAddr) {
    eventually(async || {
        process.assert_running();
        let reply = try_send_request(address, "GET", "status/leader", &[], String::new());
        reply.await.is_ok_and(|reply| reply.status == 200)
    })
    .await;
}

async fn service_token(server: &Api, service: &str) -> String {
    let token = json!({"ServiceIdentities": [{"ServiceName": service}]});
    server.create_token("default", token).await
}

async fn port_echoes(port: u16) -> bool {
    match TcpStream::connect(("127.0.0.1", port)).await {
        Ok(mut stream) => echoes(&mut stream).await,
        Err(_) => false,
    }
}

/// Registers an echo service at the server or agent `node`, and runs its sidecar with `program`.
async fn start_sidecar(
    server: &Api,
    node: SocketAddr,
    program: &OsStr,
    name: &str,
    upstreams: Value,
) -> Process {
    let token = service_token(server, name).await;
    let address = free_address();
    let sidecar = json!({
        "Port": address.port(),
        "Check": {"TCP": address, "Interval": "1s"},
        "Proxy": {"Upstreams": upstreams},
    });
    let service = json!({
        "Name": name,
        "Address": "127.0.0.1",
        "Port": serve_plain_echo().await,
        "Connect": {"SidecarService": sidecar},
    });
    let headers = [("x-consul-token", token.as_str())];
    let path = "agent/service/register";
    send_request(node, "PUT", path, &headers, service.to_string())
        .await
        .json();
    let arguments = format!("sidecar --threads 1 --sidecar-for {name} --http-addr {node}");
    spawn(program, &arguments, &token)
}

/// Runs the sidecars of `web` and `db` at `node`, and checks that their calls follow the intentions.
async fn assert_sidecars_work(server: &Api, node: SocketAddr, program: impl AsRef<OsStr>) {
    let intentions = server.cluster.intentions();
    intentions.allow("web", "db").await.unwrap();
    let port = free_port();
    let upstreams = json!([{"DestinationName": "db", "LocalBindPort": port}]);
    let mut db = start_sidecar(server, node, program.as_ref(), "db", json!([])).await;
    let mut web = start_sidecar(server, node, program.as_ref(), "web", upstreams).await;
    let mut wait_until_calls_work = async |expected| {
        eventually(async || {
            db.assert_running();
            web.assert_running();
            port_echoes(port).await == expected
        })
        .await;
    };
    wait_until_calls_work(true).await;
    assert_many_calls_work(&workload(&server.cluster, "web").await, "db").await;
    intentions.deny("web", "db").await.unwrap();
    wait_until_calls_work(false).await;
    intentions.allow("web", "db").await.unwrap();
    wait_until_calls_work(true).await;
}

/// Checks that calls from `caller` to the `db` of `exporter` work, and that a deny stops them.
async fn assert_peer_can_call(exporter: &Mesh, caller: &Mesh) {
    let (exporter_name, caller_name) = (exporter.datacenter(), caller.datacenter());
    let db = Target::peer(exporter_name.as_str(), "db");
    let source = || Source::peer(caller_name.as_str(), "web");
    let web = workload(caller, "web").await;
    echo_service(exporter, "db").await;
    export_and_allow(exporter, "db", caller_name.as_str()).await;
    eventually(async || can_call(&web, &db).await).await;
    assert_many_calls_work(&web, &db).await;
    exporter.intentions().deny(source(), "db").await.unwrap();
    eventually(async || !can_call(&web, &db).await).await;
    exporter.intentions().allow(source(), "db").await.unwrap();
    eventually(async || can_call(&web, &db).await).await;
}

/// Checks that `importer` follows the changes to a large service of the server at `exporter`.
async fn assert_peer_follows_changes(exporter: SocketAddr, importer: &Mesh) {
    let write = async |path, body: Value| {
        send_request(exporter, "PUT", path, &[], body.to_string())
            .await
            .json();
    };
    let register = async |port: usize, status: &str| {
        let id = format!("large-{port}");
        let service = json!({"ID": id, "Service": "large", "Port": port});
        let check = json!({"Name": id, "ServiceID": id, "Status": status});
        let body =
            json!({"Node": "host", "Address": "127.0.0.1", "Service": service, "Check": check});
        write("catalog/register", body).await;
    };
    for port in 1..=INSTANCES {
        register(port, "passing").await;
    }
    let remote = connect_remote(exporter).await;
    let consumer = Consumer::peer(importer.datacenter().as_str());
    remote.exports().add("large", consumer).await.unwrap();
    let large = Target::peer(remote.datacenter().as_str(), "large");
    let imported = importer.catalog().instances(large).await;
    let wait_for = async |count: usize, critical_ports: &[u16]| {
        wait_for_value(imported.clone(), |instances| {
            let critical = instances
                .iter()
                .filter(|it| it.health() == Health::Critical);
            let critical: Vec<_> = critical.map(|it| it.service.port).collect();
            instances.len() == count && critical == critical_ports
        })
        .await;
    };
    wait_for(INSTANCES, &[]).await;
    register(7, "critical").await;
    wait_for(INSTANCES, &[7]).await;
    write(
        "catalog/deregister",
        json!({"Node": "host", "ServiceID": "large-8"}),
    )
    .await;
    wait_for(INSTANCES - 1, &[7]).await;
    register(INSTANCES + 1, "passing").await;
    wait_for(INSTANCES, &[7]).await;
}

/// An agent of the earlier release on the node `n1`.
struct EarlierAgent {
    _process: Process,
    _directory: TempDir,
    http: SocketAddr,
    dns: SocketAddr,
}

impl EarlierAgent {
    async fn start(server: &Api) -> Self {
        let token = server
            .create_token_with_rules("default", &[AGENT_RULES])
            .await;
        let directory = TempDir::new().unwrap();
        let (http, dns) = (free_address(), free_address());
        let arguments = format!(
            "agent --server {} --node n1 --data-dir {} --http-addr {http} --dns-addr {dns}",
            server.address(),
            directory.path().join("data").display(),
        );
        let mut process = spawn(previous(), &arguments, &token);
        wait_for_api(&mut process, http).await;
        Self {
            _process: process,
            _directory: directory,
            http,
            dns,
        }
    }

    async fn resolve(&self, name: &str) -> String {
        let mut dig = command("dig");
        dig.args([
            "-r",
            "+short",
            "@127.0.0.1",
            "-p",
            &self.dns.port().to_string(),
            name,
        ]);
        run(dig).await.unwrap()
    }
}

#[tokio::test]
#[ignore = "needs an earlier release; run scripts/interop"]
async fn earlier_sidecars_work_at_a_server() {
    let server = Api::start_with_acls(Cluster::builder("east")).await;
    assert_sidecars_work(&server, server.address(), previous()).await;
}

#[tokio::test]
#[ignore = "needs an earlier release; run scripts/interop"]
async fn earlier_sidecars_work_behind_a_current_agent() {
    let server = Api::start_with_acls(Cluster::builder("east")).await;
    let token = server
        .create_token_with_rules("default", &[AGENT_RULES])
        .await;
    let servers = server.remote_builder().token(&token);
    let agent = server.start_agent(servers, &Default::default(), "n1").await;
    assert_sidecars_work(&server, agent.address(), previous()).await;
}

#[tokio::test]
#[ignore = "needs an earlier release; run scripts/interop"]
async fn an_earlier_agent_serves_its_sidecars_and_dns() {
    let server = Api::start_with_acls(Cluster::builder("east")).await;
    let anonymous = "acl/token/00000000-0000-0000-0000-000000000002";
    let reader = json!({"ServiceIdentities": [{"ServiceName": "dns"}]});
    server.put(anonymous, reader).await;
    let agent = EarlierAgent::start(&server).await;
    assert_sidecars_work(&server, agent.http, previous()).await;
    assert_eq!(agent.resolve("db.service.consul").await, "127.0.0.1");

    assert_eq!(agent.resolve("far.service.consul").await, "");
    server
        .register(json!({"Name": "far", "Address": "127.0.0.2"}))
        .await;
    eventually(async || agent.resolve("far.service.consul").await == "127.0.0.2").await;
}

#[tokio::test]
#[ignore = "needs an earlier release; run scripts/interop"]
async fn current_sidecars_work_behind_an_earlier_agent() {
    let server = Api::start_with_acls(Cluster::builder("east")).await;
    let agent = EarlierAgent::start(&server).await;
    assert_sidecars_work(&server, agent.http, MESHPACT).await;
}

#[tokio::test]
#[ignore = "needs an earlier release; run scripts/interop"]
async fn an_earlier_gateway_carries_a_peers_calls() {
    let east = Api::start_with_acls(Cluster::builder("east")).await;
    let west = cluster("west").await;
    peer(&east.cluster, &west).await;
    let rules = r#"mesh = "write"  peering = "read"  service "mesh-gateway" { policy = "write" }"#;
    let token = east
        .create_token_with_rules("default", &[rules, AGENT_RULES])
        .await;
    let arguments = format!(
        "gateway --address {} --http-addr {}",
        free_address(),
        east.address()
    );
    let _gateway = spawn(previous(), &arguments, &token);
    assert_peer_can_call(&east.cluster, &west).await;

    // The gateway itself must apply the withdrawal, since this caller holds on to the old route.
    let web = workload(&west, "web").await;
    let endpoint = web.resolve(Target::peer("east", "db")).await.unwrap().get()[0].clone();
    let can_connect = async || {
        let socket = TcpStream::connect(endpoint.address().to_string())
            .await
            .unwrap();
        web.connect_over(socket, &endpoint).await.is_ok()
    };
    assert!(can_connect().await);
    let exports = east.cluster.exports();
    exports.remove("db", Consumer::peer("west")).await.unwrap();
    eventually(async || !can_connect().await).await;
}

#[tokio::test]
#[ignore = "needs an earlier release; run scripts/interop"]
async fn an_earlier_server_peers_in_both_roles() {
    for earlier_accepts in [true, false] {
        let east = Api::start("east").await;
        let http = free_address();
        let arguments = format!(
            "server --dev --datacenter west --default-intention-policy deny --http-addr {http} \
             --grpc-addr {} --dns-addr 127.0.0.1:0",
            free_address()
        );
        let mut server = spawn(previous(), &arguments, "");
        wait_for_api(&mut server, http).await;
        let arguments = format!("gateway --address {} --http-addr {http}", free_address());
        let _gateway = spawn(previous(), &arguments, "");
        let west = connect_remote(http).await;

        let (acceptor, dialer): (&Mesh, &Mesh) = if earlier_accepts {
            (&west, &east.cluster)
        } else {
            (&east.cluster, &west)
        };
        let token = acceptor
            .peerings()
            .generate_token(dialer.datacenter().as_str())
            .await;
        let peerings = dialer.peerings();
        peerings
            .establish(acceptor.datacenter().as_str(), &token.unwrap())
            .await
            .unwrap();
        assert_peer_follows_changes(east.address(), &west).await;
        assert_peer_follows_changes(http, &east.cluster).await;
        assert_peer_can_call(&east.cluster, &west).await;
        assert_peer_can_call(&west, &east.cluster).await;

        // The earlier server has no tunnels, and would end the stream if it were asked for its gateways.
        let south = Cluster::builder("south").dial_out().start().await.unwrap();
        let token = west.peerings().generate_token("south").await.unwrap();
        south.peerings().establish("west", &token).await.unwrap();
        echo_service(&south, "till").await;
        export_and_allow(&south, "till", "west").await;
        let status = peering_status_when(&south, "west", |it| !it.problems.is_empty()).await;
        assert!(status.problems["gateway for till"].contains("does not support tunnels"));
        assert_peer_can_call(&west, &south).await;
    }
}
