//! Tests of the settings that `server` and `agent` read from files in Consul's agent format.

use std::fs;

use serde_json::{Value, json};

use crate::{harness::*, node::*, support::*};

const MANAGEMENT_TOKEN: &str = "5c1f0d0e-7a57-4b0b-9d5e-6d6573687061";

#[tokio::test]
async fn a_consul_servers_files_describe_the_node_and_say_once_what_is_not_needed() {
    let settings = r#"{
        "server": true, "bootstrap_expect": 1, "advertise_addr": "127.0.0.9",
        "node_id": "11111111-2222-3333-4444-555555555555", "node_meta": {"rack": "r1"},
        "encrypt": "Z29zc2lwLWtleQ==", "ports": {"serf_lan": 8301}, "performance": {"raft_multiplier": 1},
        "connect": {"enabled": true},
        "config_entries": {"bootstrap": [{"kind": "service-defaults", "name": "web", "protocol": "http"}]}
    }"#;
    let server = NodeDirectory::server()
        .with("consul.json", settings)
        .with("later.hcl", r#"node_meta { row = "7" }"#)
        .start()
        .await;

    let node = &server.get("catalog/node/s1").await["Node"];
    assert_eq!(node["ID"], "11111111-2222-3333-4444-555555555555");
    assert_eq!(node["Address"], "127.0.0.9");
    assert_eq!(node["Datacenter"], "east");
    assert_eq!(node["Meta"], json!({"rack": "r1", "row": "7"}));
    assert_eq!(
        server.get("config/service-defaults/web").await["Protocol"],
        "http"
    );

    server.run("reload").await.success_stdout();
    let mut server = server;
    server.process.wait_for_log("reloaded").await;
    let log = server.process.log();
    let lines: Vec<_> = log
        .lines()
        .filter(|line| line.contains("not needed"))
        .collect();
    assert_eq!(lines.len(), 1, "{log}");
    for key in ["encrypt", "performance", "ports.serf_lan"] {
        assert!(lines[0].contains(key), "{log}");
    }
    assert!(!log.contains("Z29zc2lw"), "{log}");
}

#[tokio::test]
async fn a_setting_that_would_change_behaviour_is_refused_with_its_place_and_a_way_forward() {
    for (settings, fragment) in [
        (
            "\nretry_join_wan = [\"a\"]",
            "x.hcl:2: retry_join_wan: is not supported: meshpact has no WAN",
        ),
        (
            "primary_datacenter = \"west\"",
            "connect the clusters with `meshpact peering`",
        ),
        ("bootstrap_expect = 3", "set etcd.endpoints"),
        (
            "enable_script_checks = true",
            "set enable_local_script_checks instead",
        ),
        (
            "acl { enabled = true, default_policy = \"allow\" }",
            "acl.default_policy: must be deny",
        ),
        ("etcd { prefix = \"prod/\" }", "needs etcd.endpoints"),
        ("verify_outgoing = true", "set ports.https"),
        ("connect { enabled = false }", "the mesh is always on"),
        ("server = false", "meshpact agent"),
        ("ports { htps = 1 }", "did you mean https?"),
        (
            "ports { http = 70000 }",
            "ports.http: must be at most 65535",
        ),
        ("client_addr = \"0.0.0.0\"", "TLS"),
        (
            "bind_addr = \"{{ GetAllInterfaces }}\"",
            "write the address itself",
        ),
    ] {
        let server = NodeDirectory::server().with("x.hcl", settings);
        server.run_to_end().await.fails_with(fragment);
    }
}

#[tokio::test]
async fn an_agent_refuses_servers_that_differ_from_what_its_files_expect() {
    let server = NodeDirectory::server().start().await;
    for (settings, fragment) in [
        ("datacenter = \"west\"", "the cluster is east"),
        ("acl { enabled = true }", "ACLs"),
        (
            "verify_outgoing = true\nretry_join = [\"http://127.0.0.1:1\"]",
            "https://",
        ),
        ("server = true", "meshpact server"),
        (
            "retry_join = [\"provider=aws tag_key=a\"]",
            "list the servers",
        ),
    ] {
        let agent = NodeDirectory::agent(server.files.http).with("x.hcl", settings);
        agent.run_to_end().await.fails_with(fragment);
    }
}

#[tokio::test]
async fn an_agent_starts_with_an_empty_directory_and_a_flag_overrides_the_files() {
    let server = NodeDirectory::server().start().await;
    let agent = NodeDirectory::agent(server.files.http);
    fs::create_dir(agent.path("empty")).unwrap();
    let mut command = agent.command();
    command
        .args(["--node", "from-flag", "--config"])
        .arg(agent.path("empty"));
    let _agent = Process::start(command).await;
    let members = server.run("members").await.success_stdout();
    assert!(
        members.contains("from-flag") && !members.contains("n1"),
        "{members}"
    );
}

#[tokio::test]
async fn a_subdirectory_of_a_nodes_files_is_pointed_out() {
    let server = NodeDirectory::server().with("old/web.hcl", r#"service { name = "web" }"#);
    let server = server.start().await;
    assert!(server.process.log().contains("conf/old are not loaded"));
    assert_eq!(server.get("agent/services").await, json!({}));
}

/// The agent has nothing but a node identity, and the sidecar nothing but a service identity.
#[tokio::test]
async fn identities_are_enough_for_an_agent_and_a_sidecar_over_tls() {
    let https = free_address();
    let server = NodeDirectory::server();
    let pki = server.path("pki").display().to_string();
    for command in ["ca", "cert api --host 127.0.0.1,server.east.consul"] {
        run_to_end(program(&format!("tls {command} --dir {pki}")), "")
            .await
            .success_stdout();
    }
    let settings = format!(
        r#"ports {{ https = {} }}
           tls {{ defaults {{ cert_file = "{pki}/api.pem", key_file = "{pki}/api.key" }} }}
           acl {{
             enabled = true
             default_policy = "deny"
             tokens {{ initial_management = "{MANAGEMENT_TOKEN}" }}
           }}"#,
        https.port()
    );
    let server = server.with("secure.hcl", &settings).start().await;
    server.run("acl bootstrap").await.fails_with("--acl-reset");
    let new_token = async |identity: &str| {
        let command =
            format!("acl token create {identity} --http-addr {https} --ca-file {pki}/ca.pem");
        let mut command = program(&command);
        command.env("CONSUL_HTTP_TOKEN", MANAGEMENT_TOKEN);
        run_to_end(command, "")
            .await
            .success_stdout()
            .trim()
            .to_owned()
    };
    let node_token = new_token("--node-identity n1").await;
    let web_token = new_token("--service-identity web").await;

    let settings = format!(
        r#"tls {{ internal_rpc {{ ca_file = "{pki}/ca.pem", verify_server_hostname = true }} }}
           acl {{ enabled = true, tokens {{ agent = "{node_token}" }} }}
           service {{
             name = "web"
             token = "{web_token}"
             connect {{ sidecar_service {{ port = {} }} }}
           }}
           service {{ name = "without-a-token" }}"#,
        free_port()
    );
    let agent = NodeDirectory::agent(https)
        .with("web.hcl", &settings)
        .start()
        .await;
    let mut sidecar = program(&format!(
        "sidecar --sidecar-for web --http-addr {}",
        agent.files.http
    ));
    sidecar.env("CONSUL_HTTP_TOKEN", &web_token);
    let _sidecar = Process::start(sidecar).await;

    // The server's files give `ports.http` too, so it also serves the API without TLS.
    let passing = format!("health/connect/web?passing&token={web_token}");
    eventually(async || server.get(&passing).await[0]["Node"]["Node"] == "n1").await;
    let services = server
        .keys(&format!("catalog/services?token={MANAGEMENT_TOKEN}"))
        .await;
    assert_eq!(services, ["consul", "web", "web-sidecar-proxy"]);
    assert!(agent.process.log().contains("without-a-token"));

    let other_node = json!({"Node": "n2", "Address": "127.0.0.1"});
    let register = format!("catalog/register?token={node_token}");
    server
        .request("PUT", &register, other_node)
        .await
        .assert_status_and_body(403, "node:write");
    for log in [server.process.log(), agent.process.log()] {
        for secret in [MANAGEMENT_TOKEN, &node_token, &web_token] {
            assert!(!log.contains(secret), "{log}");
        }
    }
}

#[tokio::test]
async fn a_reload_sets_and_unsets_the_default_token() {
    let acl = format!(
        r#"acl {{ enabled = true, tokens {{ initial_management = "{MANAGEMENT_TOKEN}" }} }}"#
    );
    let server = NodeDirectory::server().with("acl.hcl", &acl).start().await;
    let reload = format!("agent/reload?token={MANAGEMENT_TOKEN}");
    let status = async || {
        server
            .request("GET", "acl/tokens", Value::Null)
            .await
            .status
    };
    server.run("reload").await.fails_with("agent:write");
    server.run("leave").await.fails_with("agent:write");
    assert_eq!(status().await, 403);

    server.files.write(
        "default.hcl",
        &format!(r#"acl_token = "{MANAGEMENT_TOKEN}""#),
    );
    server.put(&reload, Value::Null).await;
    assert_eq!(status().await, 200);

    server.files.remove("default.hcl");
    server.put(&reload, Value::Null).await;
    assert_eq!(status().await, 403);
}

#[tokio::test]
async fn a_flag_does_not_drop_the_rest_of_what_the_files_say_about_a_connection() {
    let server =
        NodeDirectory::server().with("x.hcl", r#"etcd { ca_file = "/missing/etcd-ca.pem" }"#);
    let mut command = server.command();
    command.arg(format!("--etcd=https://{}", free_address()));
    run_to_end(command, "").await.fails_with("etcd-ca.pem");

    let agent = NodeDirectory::agent(server.http).with("x.hcl", "verify_outgoing = true");
    let mut command = agent.command();
    command.arg(format!("--server=http://{}", server.http));
    run_to_end(command, "").await.fails_with("https://");
}

#[tokio::test]
async fn an_error_does_not_repeat_a_secret_that_is_in_the_wrong_form() {
    for settings in [
        "acl_token = SECRET",
        r#"acl { tokens = "SECRET" }"#,
        r#"acl_token = ["SECRET"]"#,
        r#"acl_token = "SECRET"#,
    ] {
        let settings = settings.replace("SECRET", MANAGEMENT_TOKEN);
        let output = NodeDirectory::server()
            .with("x.hcl", &settings)
            .run_to_end()
            .await;
        assert!(
            !output.stderr.contains(&MANAGEMENT_TOKEN[..8]),
            "{output:?}"
        );
        output.fails_with("x.hcl:1");
    }
}

/// Starts a server with ACLs, and an agent that has Consul's usual token for an agent, which may read
/// no other node. The agent's default token may do everything.
async fn server_and_agent_with_consuls_token(settings: &str) -> (Node, Node) {
    let acl = format!(
        r#"acl {{ enabled = true, tokens {{ initial_management = "{MANAGEMENT_TOKEN}" }} }}"#
    );
    let server = NodeDirectory::server().with("acl.hcl", &acl).start().await;
    let rules = r#"node "n1" { policy = "write" }  service_prefix "" { policy = "read" }"#;
    let create = async |kind: &str, record| {
        server
            .put(&format!("acl/{kind}?token={MANAGEMENT_TOKEN}"), record)
            .await
            .json()
    };
    create("policy", json!({"Name": "agent", "Rules": rules})).await;
    let token = &create("token", json!({"Policies": [{"Name": "agent"}]})).await["SecretID"];
    let tokens = format!(
        r#"agent = {token}, config_file_service_registration = {token}, default = "{MANAGEMENT_TOKEN}""#
    );
    let agent = NodeDirectory::agent(server.files.http).with(
        "x.hcl",
        &format!("acl {{ tokens {{ {tokens} }} }}\n{settings}"),
    );
    (server, agent.start().await)
}

#[tokio::test]
async fn dns_answers_with_what_its_own_token_may_read_even_if_the_agents_token_may_not() {
    let dns = free_address();
    let _nodes =
        server_and_agent_with_consuls_token(&format!("ports {{ dns = {} }}", dns.port())).await;
    assert_eq!(count_addresses(dns, "consul.service.consul").await, 1);
    assert_eq!(count_addresses(dns, "s1.node.consul").await, 1);
    assert_eq!(count_addresses(dns, "none.service.consul").await, 0);
}

#[tokio::test]
async fn a_reload_reports_a_service_that_the_servers_refuse_and_applies_its_new_token() {
    let (server, agent) = server_and_agent_with_consuls_token("").await;
    let other =
        |port| format!(r#"service {{ name = "db", port = {port}, token = "{MANAGEMENT_TOKEN}" }}"#);
    agent.files.write("db.hcl", &other(1));
    agent.files.write("web.hcl", r#"service { name = "web" }"#);
    agent
        .run("reload")
        .await
        .fails_with(r#"will not list the service "web""#);

    agent.files.write("db.hcl", &other(2));
    agent.files.write(
        "web.hcl",
        &format!(r#"service {{ name = "web", token = "{MANAGEMENT_TOKEN}" }}"#),
    );
    agent.run("reload").await.success_stdout();
    let services = server
        .keys(&format!("catalog/services?token={MANAGEMENT_TOKEN}"))
        .await;
    assert_eq!(services, ["consul", "db", "web"]);
}
