//! Tests of how an agent joins, restarts and leaves, and of `members`, `force-leave` and `maint`.

use serde_json::{Value, json};

use crate::{harness::*, node::*, support::*};

const WEB: &str = r#"service { name = "web" }"#;

#[tokio::test]
async fn an_agent_waits_for_its_server_and_fails_if_its_port_is_taken() {
    let server = NodeDirectory::server();
    let agent = NodeDirectory::agent(server.http);
    let mut process = Process::spawn(agent.command());
    process.wait_for_log("waiting for the server").await;
    let server = server.start().await;
    process.wait_for_log("the agent is ready").await;
    let metrics = http_get(agent.http, "/metrics").await;
    assert!(metrics.contains("meshpact_servers_reachable 1"));

    let same_port = format!(
        "node_name = \"n2\"\nports {{ http = {} }}",
        agent.http.port()
    );
    let other = NodeDirectory::agent(server.files.http).with("x.hcl", &same_port);
    other.run_to_end().await.fails_with("cannot listen on");
}

#[tokio::test]
async fn a_restart_keeps_the_services_sessions_and_locks_and_leaving_ends_them() {
    let (server, mut agent) = server_and_agent("web.hcl", WEB).await;
    let session = agent.put("session/create", json!({})).await.json()["ID"].take();
    let acquire = format!("kv/lock?acquire={}", session.as_str().unwrap());
    assert_eq!(agent.put(&acquire, Value::Null).await.json(), true);
    let state = async || {
        let instances = server
            .get("catalog/service/web")
            .await
            .as_array()
            .unwrap()
            .len();
        (instances, server.get("kv/lock").await[0]["Session"].take())
    };

    agent.stop().await;
    assert_eq!(state().await, (1, session.clone()));
    agent.start_again().await;
    assert_eq!(state().await, (1, session));

    agent.run("leave").await.success_stdout();
    assert!(agent.process.wait_for_exit().await.success());
    eventually(async || state().await == (0, Value::Null)).await;
    server
        .run("leave")
        .await
        .fails_with("a server cannot leave");

    agent.files.write("leave.hcl", "leave_on_terminate = true");
    agent.start_again().await;
    assert_eq!(state().await.0, 1);
    agent.stop().await;
    assert_eq!(state().await.0, 0);
}

#[tokio::test]
async fn a_stopped_agent_is_listed_as_failed_until_it_is_forced_to_leave() {
    let (server, mut agent) = server_and_agent("web.hcl", WEB).await;
    let members = async || {
        let table = server.run("members").await.success_stdout();
        let rows = table
            .lines()
            .skip(1)
            .map(|row| Vec::from_iter(row.split_whitespace()));
        let mut rows: Vec<_> = rows.map(|row| [row[0], row[2], row[3]].join(" ")).collect();
        rows.sort();
        rows
    };
    assert_eq!(members().await, ["n1 agent alive", "s1 server alive"]);
    server.run("force-leave n1").await.fails_with("n1");

    agent.stop().await;
    eventually(async || members().await[0] == "n1 agent failed").await;
    assert_eq!(server.get("health/service/web?passing").await, json!([]));
    server.run("force-leave n1").await.success_stdout();
    assert_eq!(members().await, ["s1 server alive"]);
    assert_eq!(server.get("catalog/service/web").await, json!([]));
}

#[tokio::test]
async fn maintenance_takes_a_service_or_a_node_out_of_use() {
    let server = NodeDirectory::server().with("web.hcl", WEB).start().await;
    let is_passing = async || server.get("health/service/web?passing").await != json!([]);
    for (subject, description) in [("--service web", "the service web"), ("", "the node")] {
        assert!(is_passing().await);
        server
            .run(&format!("maint enable {subject} --reason upgrade"))
            .await
            .success_stdout();
        assert!(!is_passing().await);
        let listed = server.run("maint list").await.success_stdout();
        assert!(
            listed.contains(&format!("{description}  upgrade")),
            "{listed}"
        );
        server
            .run(&format!("maint disable {subject}"))
            .await
            .success_stdout();
    }
    assert!(is_passing().await);
    server
        .run("maint enable --service wbe")
        .await
        .fails_with("wbe");
}

#[tokio::test]
async fn why_gives_the_reason_for_maintenance_and_the_command_that_ends_it() {
    let web = r#"service { name = "web", connect { native = true } }"#;
    let server = NodeDirectory::server().with("web.hcl", web).start().await;
    server
        .run("maint enable --service web --reason upgrade")
        .await
        .success_stdout();
    let diagnosis = server.run("why api web").await.stdout;
    assert!(
        diagnosis.contains(r#"is in maintenance: "upgrade""#),
        "{diagnosis}"
    );
    assert!(
        diagnosis.contains("maint disable --http-addr THAT_NODE --service web"),
        "{diagnosis}"
    );
}
