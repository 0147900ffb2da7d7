//! Runs the commands in `docs/production.md`, with a cluster in this process as the peer.

use std::fs;

use axum::{Router, routing::get};
use regex::Regex;

use crate::{
    manual::{Shell, shell_blocks, with_free_ports},
    process::installed_path,
    support::*,
};

const PAGE: &str = include_str!("../../docs/production.md");

#[test]
fn the_walk_through_takes_at_most_twenty_commands() {
    let script = shell_blocks(PAGE).concat().replace("\\\n", "");
    let here_documents = Regex::new(r"(?s)<<EOF\n.*?\nEOF").unwrap();
    let script = here_documents.replace_all(&script, "");
    assert!(script.lines().count() <= 20, "{script}");
    for line in script.lines() {
        let command = line.strip_suffix("; do sleep 1; done").unwrap_or(line);
        assert!(
            !command.contains([';', '|']) && !command.contains("&&"),
            "{line}"
        );
    }
}

#[tokio::test]
#[ignore = "needs etcd, curl and dig; run scripts/interop"]
async fn the_walk_through_builds_a_secure_cluster_that_calls_its_peer() {
    let east = cluster_builder("east")
        .gateway("127.0.0.1:0")
        .start()
        .await
        .unwrap();
    let api = east.workload("api").await.unwrap();
    let app = Router::new().route("/", get(async || "hello from east\n"));
    tokio::spawn(
        api.listen("127.0.0.1:0")
            .await
            .unwrap()
            .serve_http(app)
            .into_future(),
    );
    let token = east.peerings().generate_token("west").await.unwrap();
    export_and_allow(&east, "api", "west").await;

    let mut shell = Shell::new().with_program(installed_path("MESHPACT_ETCD"));
    fs::write(shell.home().join("east.token"), token.expose()).unwrap();
    let mut blocks = shell_blocks(PAGE);
    let clean_up = blocks.pop().unwrap();
    let checks = r#"
        until [ "$(meshpact members | grep -c alive)" = 4 ]; do sleep 0.2; done
        echo "dns: $(dig -r +short @127.0.0.21 -p 8600 web.service.consul)"
        echo "anonymous: $(curl -s -o /dev/null -w '%{http_code}' --cacert ca.pem https://127.0.0.12:8501/v1/acl/tokens)"
        echo "plain: $(curl -s -o /dev/null -w '%{http_code}' http://127.0.0.12:8501/ready)"
        curl -fs --cacert ca.pem https://127.0.0.10:2379/version || echo "etcd: refused"
        kill %?s1
        wait %?s1
        meshpact intention deny '*' web
        curl -fs http://127.0.0.1:9191
    "#;
    let script = [&blocks.concat(), checks, clean_up, "wait"].concat();
    let output = shell.run(&with_free_ports(&script)).await;

    assert_eq!(output.matches("hello from east\n").count(), 2, "{output}");
    for line in [
        "dns: 127.0.0.21",
        "anonymous: 403",
        "plain: 000",
        "etcd: refused",
    ] {
        assert!(output.lines().any(|it| it == line), "{line}: {output}");
    }
    assert!(!shell.has_processes(), "a process was left running");
}
