//! Tests that a node's services and checks follow its files, at a reload and at a restart.

use std::fs;

use serde_json::{Value, json};

use crate::{harness::*, node::*, support::*};

fn service(name: &str, port: u16) -> String {
    format!("service {{ name = \"{name}\", port = {port} }}\n")
}

#[tokio::test]
async fn a_hangup_adds_changes_and_removes_only_what_came_from_the_files() {
    let (server, agent) =
        server_and_agent("s.hcl", &(service("old", 1) + &service("web", 1))).await;
    agent
        .put("agent/service/register", json!({"Name": "from-api"}))
        .await;

    agent
        .files
        .write("s.hcl", &(service("new", 1) + &service("web", 2)));
    agent.process.signal("HUP");
    eventually(async || {
        server.keys("catalog/services").await == ["consul", "from-api", "new", "web"]
    })
    .await;
    eventually(async || server.get("catalog/service/web").await[0]["ServicePort"] == 2).await;
}

#[tokio::test]
async fn a_restart_applies_the_files_that_changed_meanwhile() {
    let files = service("old", 1) + &service("web", 1);
    let (server, agent) = server_and_agent("s.hcl", &files).await;
    server.files.write("s.hcl", &files);
    server.run("reload").await.success_stdout();
    for mut node in [agent, server] {
        assert_eq!(node.keys("agent/services").await, ["old", "web"]);
        node.stop().await;
        node.files.write("s.hcl", &service("web", 2));
        node.start_again().await;
        assert_eq!(node.keys("agent/services").await, ["web"]);
        assert_eq!(node.get("agent/service/web").await["Port"], 2);
    }
}

#[tokio::test]
async fn a_broken_file_changes_nothing_and_is_reported() {
    let mut server = NodeDirectory::server()
        .with("a.hcl", &service("web", 1))
        .start()
        .await;
    server.files.write("a.hcl", &service("new", 1));
    for (broken, fragment) in [
        ("service {", "z.hcl:1"),
        ("service { name = \"db\", prot = 1 }", "z.hcl:1"),
        ("service { name = \"new\" }", "new"),
        ("service { name = \"New\", id = \"b\" }", "letter case"),
        ("recursors = [\"127.0.0.1\"]", "recursors"),
        (
            "Kind = \"service-router\"\nName = \"a\"\nRoutes = [{ Destination { Service = \"b\" } }]",
            "must set Protocol",
        ),
    ] {
        server.files.write("z.hcl", broken);
        server.run("reload").await.fails_with(fragment);
        assert_eq!(server.keys("agent/services").await, ["web"], "{broken}");
    }

    server.files.write("z.hcl", "hangup = 1");
    server.process.signal("HUP");
    server.process.wait_for_log("z.hcl:1: hangup").await;
    server.files.write("z.hcl", "node_meta { a = \"b\" }");
    server.run("reload").await.success_stdout();
    assert_eq!(server.keys("agent/services").await, ["new"]);
    server
        .process
        .wait_for_log("take effect at the next start: node_meta")
        .await;
}

#[tokio::test]
async fn a_reload_keeps_the_status_of_checks_and_removes_those_that_left_the_files() {
    let web = |checks: &str| format!(r#"service {{ name = "web", checks = [{checks}] }}"#);
    let kept = r#"{ id = "kept", ttl = "1h" }"#;
    let server = NodeDirectory::server()
        .with(
            "web.hcl",
            &web(&format!(r#"{kept}, {{ id = "dropped", ttl = "1h" }}"#)),
        )
        .with("disk.json", r#"{"check": {"name": "disk", "ttl": "1h"}}"#)
        .start()
        .await;
    assert_eq!(
        server.keys("agent/checks").await,
        ["disk", "dropped", "kept"]
    );
    server.put("agent/check/pass/kept", Value::Null).await;
    let from_api = json!({"Name": "from-api", "ServiceID": "web", "TTL": "1h"});
    server.put("agent/check/register", from_api).await;

    server.files.write("web.hcl", &web(kept));
    server.files.remove("disk.json");
    server.run("reload").await.success_stdout();
    assert_eq!(server.keys("agent/checks").await, ["from-api", "kept"]);
    assert_eq!(
        server.get("agent/checks").await["kept"]["Status"],
        "passing"
    );
}

fn script_check(id: &str, script: &str, more: &str) -> String {
    format!(
        "check {{ name = \"{id}\", args = [\"/bin/sh\", \"-c\", \"{script}\"], interval = \"1s\" {more} }}\n"
    )
}

#[tokio::test]
async fn a_script_check_runs_only_from_the_nodes_files_and_only_if_enabled() {
    let checks = script_check("good", "echo fine", "")
        + &script_check("odd", "echo low >&2; exit 1", "")
        + &script_check("bad", "exit 2", ", status = \"passing\"");
    let server = NodeDirectory::server().with("checks.hcl", &checks);
    server
        .run_to_end()
        .await
        .fails_with("enable_local_script_checks");

    let server = server
        .with("on.hcl", "enable_local_script_checks = true")
        .start()
        .await;
    assert_eq!(
        server.wait_for_check("good", "passing").await["Output"],
        "fine\n"
    );
    assert_eq!(
        server.wait_for_check("odd", "warning").await["Output"],
        "low\n"
    );
    server.wait_for_check("bad", "critical").await;

    let marker = server.files.path("ran");
    for field in ["Args", "ScriptArgs"] {
        let check = json!({"Name": "good", field: ["touch", marker], "Interval": "1s"});
        let service = json!({"Name": "web", "Check": check});
        for (path, body) in [
            ("agent/check/register", check),
            ("agent/service/register", service),
        ] {
            server
                .request("PUT", path, body)
                .await
                .assert_status_and_body(400, "script");
        }
    }

    // Only the command differs, which is not stored with the check.
    server
        .files
        .write("checks.hcl", &script_check("good", "exit 1", ""));
    server.run("reload").await.success_stdout();
    server.wait_for_check("good", "warning").await;
    assert!(!marker.exists());
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_script_that_takes_too_long_is_killed_with_its_children() {
    let server = NodeDirectory::server().with("on.hcl", "enable_local_script_checks = true");
    let pids = server.path("pids");
    let script = format!("/bin/sleep 600 & echo $! >> {}; wait", pids.display());
    let check = script_check("slow", &script, r#", timeout = "1s", status = "passing""#);
    let server = server.with("slow.hcl", &check).start().await;

    server.wait_for_check("slow", "critical").await;
    eventually(async || {
        let pids = fs::read_to_string(&pids).unwrap_or_default();
        // A killed process has no command line, even if nothing has waited for it yet.
        let is_gone = |pid| {
            fs::read(format!("/proc/{pid}/cmdline"))
                .unwrap_or_default()
                .is_empty()
        };
        pids.lines().next().is_some_and(is_gone)
    })
    .await;
}

#[tokio::test]
async fn two_sidecars_never_end_up_with_one_port() {
    let with_sidecar = |name: &str, port: u16| {
        // The check keeps the server from dialling a port that this test does not own.
        let sidecar = format!(r#"port = {port}, check {{ ttl = "1h" }}"#);
        format!("service {{ name = \"{name}\", connect {{ sidecar_service {{ {sidecar} }} }} }}\n")
    };
    let server = NodeDirectory::server()
        .with("a.hcl", &with_sidecar("db", 0))
        .start()
        .await;
    let port_of = async |name| {
        server
            .get(&format!("agent/service/{name}-sidecar-proxy"))
            .await["Port"]
            .take()
    };
    assert_eq!(port_of("db").await, 21000);

    server.files.write("b.hcl", &with_sidecar("web", 21000));
    server.run("reload").await.success_stdout();
    assert_eq!([port_of("web").await, port_of("db").await], [21000, 21001]);

    server.files.write("a.hcl", &with_sidecar("db", 21000));
    server.run("reload").await.fails_with("has the port 21000");
    assert_eq!(port_of("db").await, 21001);
}

#[tokio::test]
async fn a_command_for_one_node_refuses_several_addresses() {
    let server = NodeDirectory::server().start().await;
    for command in ["reload", "leave", "maint enable"] {
        let arguments = format!("{command} --http-addr {0},{0}", server.files.http);
        run_to_end(program(&arguments), "")
            .await
            .fails_with("several addresses");
    }
}
