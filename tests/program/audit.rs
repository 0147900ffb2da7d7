//! Tests of the audit log.

use std::fs;

use serde_json::{Value, json};

use crate::{api::send_request, node::*, support::*};

const ADMIN: &str = "5c1f0d0e-7a57-4b0b-9d5e-6d6573687061";

/// Starts a server with ACLs that writes its audit log to a file, and that logs only errors.
async fn audited_server() -> Node {
    let server = NodeDirectory::server();
    write_file(&server.path("admin"), ADMIN);
    let settings = format!(
        r#"audit_log = "{}"
           log_level = "error"
           ports {{ grpc_tls = {} }}
           acl {{ enabled = true, tokens {{ initial_management = "{ADMIN}" }} }}"#,
        server.path("audit.log").display(),
        free_port()
    );
    let files = server.with("x.hcl", &settings);
    let process = crate::harness::Process::spawn(files.command());
    eventually(async || tokio::net::TcpStream::connect(files.http).await.is_ok()).await;
    Node { process, files }
}

async fn as_admin(server: &Node, arguments: &str, input: &str) -> String {
    let arguments = format!(
        "{arguments} --token-file {}",
        server.files.path("admin").display()
    );
    server
        .run_with_stdin(&arguments, input)
        .await
        .success_stdout()
}

/// Waits for the one line whose `field` contains `fragment`.
async fn line_with(server: &Node, field: &str, fragment: &str) -> Value {
    let mut found = Vec::new();
    eventually(async || {
        let log = fs::read_to_string(server.files.path("audit.log")).unwrap();
        let whole_lines = log
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'));
        found = whole_lines
            .map(|line| serde_json::from_str::<Value>(line).unwrap())
            .collect();
        found.retain(|line| {
            line[field]
                .as_str()
                .is_some_and(|text| text.contains(fragment))
        });
        !found.is_empty()
    })
    .await;
    assert_eq!(found.len(), 1, "{found:?}");
    found.remove(0)
}

#[tokio::test]
async fn each_write_is_one_line_with_who_from_where_and_what_and_no_secret() {
    let server = audited_server().await;
    let admin = server.get(&format!("acl/token/self?token={ADMIN}")).await;
    let snapshot = server.files.path("east.snap").display().to_string();
    let router = r#"Kind = "proxy-defaults"  Name = "global"  Config { protocol = "http", key = "hunter2" }"#;
    let mut secrets = vec![ADMIN.to_owned(), "hunter2".into()];

    for (arguments, input, field, fragment) in [
        (
            "intention allow web db",
            "",
            "changes",
            "created service-intentions db",
        ),
        (
            "intention deny web db",
            "",
            "changes",
            r#"Sources[web].Action: "allow" -> "deny""#,
        ),
        (
            "config delete service-intentions db",
            "",
            "changes",
            "deleted service-intentions db",
        ),
        ("config write -", router, "changes", "proxy-defaults global"),
        (
            "acl policy write reader -",
            r#"key "a" { policy = "read" }"#,
            "operation",
            "PUT /v1/acl/policy",
        ),
        (
            "acl token create --policy reader",
            "",
            "operation",
            "PUT /v1/acl/token",
        ),
        ("peering token west", "", "operation", "POST /v1/peering"),
        ("peering delete west", "", "operation", "DELETE /v1/peering"),
        ("ca rotate", "", "operation", "/v1/meshpact/ca/rotate"),
        (
            &format!("snapshot save {snapshot}"),
            "",
            "operation",
            "GET /v1/snapshot",
        ),
        (
            &format!("snapshot restore {snapshot}"),
            "",
            "operation",
            "PUT /v1/snapshot",
        ),
    ] {
        let output = as_admin(&server, arguments, input).await;
        if arguments.contains("token") {
            secrets.push(output.trim().into());
        }
        let line = line_with(&server, field, fragment).await;
        assert_eq!(line["outcome"], "ok", "{line}");
        assert_eq!(line["accessor_id"], admin["AccessorID"], "{line}");
        assert!(
            line["client"].as_str().unwrap().starts_with("127.0.0.1:"),
            "{line}"
        );
        assert_ne!(line["changes"], "", "{line}");
    }

    let legacy = json!({"SourceName": "a", "DestinationName": "old", "Action": "allow", "Meta": {"key": "hunter2"}});
    server
        .request("POST", &format!("connect/intentions?token={ADMIN}"), legacy)
        .await;
    line_with(&server, "operation", "POST /v1/connect/intentions").await;
    server.process.signal("HUP");
    assert_eq!(
        line_with(&server, "changes", "reload").await["outcome"],
        "ok"
    );

    // A secret in the wrong place must not be logged either.
    server
        .request("DELETE", &format!("acl/token/{ADMIN}"), Value::Null)
        .await;
    let denied = line_with(&server, "outcome", "denied").await;
    assert_eq!(denied["operation"], "DELETE /v1/acl/token");
    let log = fs::read_to_string(server.files.path("audit.log")).unwrap();
    for secret in secrets {
        assert!(!log.contains(&secret), "{secret} is in {log}");
    }
}

#[tokio::test]
async fn a_write_through_an_agent_names_the_agent_and_a_lost_cas_is_not_a_success() {
    let server = audited_server().await;
    let token = format!(r#"acl {{ tokens {{ agent = "{ADMIN}" }} }}"#);
    let agent = NodeDirectory::agent(server.files.http)
        .with("acl.hcl", &token)
        .start()
        .await;
    let write = async |name: &str, query: &str| {
        let entry = json!({"Kind": "service-defaults", "Name": name}).to_string();
        let path = format!("config{query}");
        send_request(
            agent.files.http,
            "PUT",
            &path,
            &[("x-consul-token", ADMIN)],
            entry,
        )
        .await
        .json()
    };

    assert_eq!(write("web", "").await, true);
    assert_eq!(
        line_with(&server, "changes", "service-defaults web").await["forwarded_by"],
        "n1"
    );
    assert_eq!(write("db", "?cas=7").await, false);
    assert_eq!(
        line_with(&server, "outcome", "failed").await["operation"],
        "PUT /v1/config"
    );
}

#[tokio::test]
async fn without_a_file_of_its_own_the_audit_log_goes_to_standard_error() {
    let mut server = NodeDirectory::server().start().await;
    server.run("kv put a 1").await.success_stdout();
    server.run("intention allow web db").await.success_stdout();
    server
        .process
        .wait_for_log("created service-intentions db")
        .await;
    assert_eq!(server.process.log().matches(" audit ").count(), 1);
}

#[tokio::test]
async fn an_anonymous_client_cannot_flood_the_audit_log() {
    let server = audited_server().await;
    for _ in 0..100 {
        server.request("POST", "meshpact/config", json!([])).await;
        server.request("PUT", "acl/token", json!({})).await;
    }
    as_admin(&server, "intention allow web db", "").await;
    line_with(&server, "changes", "service-intentions db").await;
    let log = fs::read_to_string(server.files.path("audit.log")).unwrap();
    assert!(log.lines().count() < 100, "{log}");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_line_that_a_full_disk_refuses_goes_to_standard_error() {
    let files = NodeDirectory::server().with("x.hcl", r#"audit_log = "/dev/full""#);
    let mut server = files.start().await;
    server.run("intention allow web db").await.success_stdout();
    server
        .process
        .wait_for_log("created service-intentions db")
        .await;
    assert!(
        server
            .process
            .log()
            .contains("cannot write to the audit log")
    );
}
