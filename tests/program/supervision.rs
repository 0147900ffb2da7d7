//! Tests of what a service manager and a monitoring system see: readiness, systemd's notifications,
//! JSON logs and metrics. Also tests `meshpact tls`.

use std::{fs, os::unix::fs::MetadataExt};

use serde_json::Value;
use tokio::net::UnixDatagram;

use crate::{harness::*, node::*, support::*};

#[tokio::test]
async fn a_server_and_an_agent_are_ready_without_a_token_and_the_agent_outlasts_its_server() {
    let (mut server, agent) = server_and_agent("empty.hcl", "# Nothing yet.").await;
    let with_acls = Server::with_flags("west", "--acl").await;
    for address in [server.files.http, agent.files.http, with_acls.http] {
        assert!(
            http_get(address, "/ready")
                .await
                .starts_with("HTTP/1.0 200")
        );
    }
    server.stop().await;
    eventually(async || {
        http_get(agent.files.http, "/metrics")
            .await
            .contains("servers_reachable 0")
    })
    .await;
    assert!(
        http_get(agent.files.http, "/ready")
            .await
            .starts_with("HTTP/1.0 200")
    );
}

/// Each command is the `ExecStart` line of a sample unit, with other paths and addresses.
#[tokio::test]
async fn the_sample_units_commands_notify_systemd() {
    let server = NodeDirectory::server();
    let web = format!(
        r#"service {{ name = "web", connect {{ sidecar_service {{ port = {} }} }} }}"#,
        free_port()
    );
    let agent = NodeDirectory::agent(server.http).with("web.hcl", &web);
    let token = agent.path("token");
    write_file(&token, "unused");
    let mut running = Vec::new();
    for (unit, node) in [("server", &server), ("agent", &agent), ("sidecar@", &agent)] {
        let text = fs::read_to_string(format!("deploy/systemd/meshpact-{unit}.service")).unwrap();
        assert!(text.contains("\nType=notify\n"));
        let start = text
            .lines()
            .find_map(|line| line.strip_prefix("ExecStart=/usr/local/bin/meshpact "));
        let arguments = start
            .unwrap()
            .replace("/etc/meshpact.d", node.path("conf").to_str().unwrap())
            .replace("/etc/meshpact/%i.token", token.to_str().unwrap())
            .replace("%i", "web");
        let path = node.path(format!("{unit}.socket"));
        let socket = UnixDatagram::bind(&path).unwrap();
        let mut command = program(&arguments);
        command
            .env("NOTIFY_SOCKET", path)
            .env("CONSUL_HTTP_ADDR", server.http.to_string());
        if unit == "sidecar@" {
            command.env("CONSUL_HTTP_ADDR", agent.http.to_string());
        }
        let process = Process::spawn(command);
        assert_eq!(notification(&socket).await, "READY=1");
        running.push((process, socket));
    }
    for (process, socket) in running.iter_mut().rev() {
        process.terminate();
        assert_eq!(notification(socket).await, "STOPPING=1");
        assert!(process.wait_for_exit().await.success());
    }
}

async fn notification(socket: &UnixDatagram) -> String {
    let mut message = Vec::with_capacity(256);
    with_timeout(socket.recv_buf(&mut message)).await.unwrap();
    String::from_utf8(message).unwrap().trim().into()
}

#[tokio::test]
async fn every_line_of_a_json_log_is_json() {
    let mut from_flag = Server::with_flags("east", "--log-format json").await;
    from_flag.process.terminate();
    from_flag.process.wait_for_exit().await;
    let mut from_files = NodeDirectory::server()
        .with("log.hcl", "log_json = true")
        .start()
        .await;
    from_files.stop().await;
    for log in [from_flag.process.log(), from_files.process.log()] {
        let lines: Vec<Value> = log
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect();
        assert!(
            lines
                .iter()
                .any(|line| line["message"] == "stopping" && line["level"] == "INFO"),
            "{log}"
        );
    }
}

#[tokio::test]
async fn the_metrics_count_api_requests_dns_queries_and_checks_and_give_the_version() {
    let dns = free_address();
    let settings = format!(
        "ports {{ dns = {} }}\ncheck {{ name = \"disk\", ttl = \"1h\" }}",
        dns.port()
    );
    let server = NodeDirectory::server()
        .with("x.hcl", &settings)
        .start()
        .await;
    assert_eq!(
        server.request("GET", "kv/none", Value::Null).await.status,
        404
    );
    assert_eq!(count_addresses(dns, "none.service.consul").await, 0);

    let metrics = http_get(server.files.http, "/metrics").await;
    for series in [
        r#"api_requests_total{status="4xx"} 1"#,
        r#"dns_queries_total{code="NXDOMAIN"} 1"#,
        r#"dns_queries_total{code="NOERROR"} 0"#,
        r#"checks{status="critical"} 1"#,
        concat!(
            r#"build_info{version=""#,
            env!("CARGO_PKG_VERSION"),
            r#""} 1"#
        ),
    ] {
        assert!(
            metrics.contains(&format!("\nmeshpact_{series}\n")),
            "{series}: {metrics}"
        );
    }
}

#[tokio::test]
async fn tls_makes_private_keys_that_it_never_overwrites_and_certificates_that_the_api_accepts() {
    let directory = tempfile::tempdir().unwrap();
    let pki = directory.path().display();
    let tls = async |arguments: &str| {
        run_to_end(program(&format!("tls {arguments} --dir {pki}")), "").await
    };
    tls("cert api").await.fails_with("meshpact tls ca");
    tls("ca").await.success_stdout();
    tls("ca").await.fails_with("exists already");
    tls("cert api --host 127.0.0.1:8500")
        .await
        .fails_with("without a scheme or a port");
    tls("cert ../api").await.fails_with("NAME");
    tls("cert api --host 127.0.0.1").await.success_stdout();
    tls("cert alice").await.success_stdout();
    for key in ["ca.key", "api.key"] {
        assert_eq!(
            fs::metadata(directory.path().join(key)).unwrap().mode() & 0o777,
            0o600
        );
    }

    let flags =
        format!("--tls-cert {pki}/api.pem --tls-key {pki}/api.key --tls-client-ca {pki}/ca.pem");
    let mut server = Server::with_flags("east", &flags).await;
    let client = format!(
        "--ca-file {pki}/ca.pem --client-cert {pki}/alice.pem --client-key {pki}/alice.key"
    );
    server
        .run(&format!("intention allow web db {client}"))
        .await
        .success_stdout();
    server.process.wait_for_log("CN=alice").await;
}
