//! Tests of the commands that show what the mesh is doing: `meshpact why`, the intention and export
//! listings, `meshpact demo` and the access log.

use std::fs;

use serde_json::{Value, json};

use crate::{harness::*, support::*};

#[tokio::test]
async fn the_commands_that_why_prints_fix_the_call() {
    let (east, west) = peered_servers().await;
    let exporter = east.remote().await;
    let caller = west.remote().await;
    echo_service(&exporter, "db").await;
    let _gateway =
        Process::start(east.command(&format!("gateway --address {}", free_address()))).await;
    for (server, peer, step) in [(&west, "east", "export"), (&east, "west", "intention")] {
        let output = server.run(&format!("why web db --peer {peer}")).await;
        assert!(output.stderr.contains("is in the peer; to choose"));
        let last_line = output.stdout.lines().last().unwrap();
        let (_, remedy) = last_line.split_once(": meshpact ").unwrap();
        let remedy = remedy.to_owned();
        output.fails_with(&format!("the {step} step is broken"));
        east.run(&remedy).await.success_stdout();
    }
    assert!(
        can_call(
            &workload(&caller, "web").await,
            meshpact::Target::peer("east", "db")
        )
        .await
    );
    assert!(
        west.run("why web db@east")
            .await
            .success_stdout()
            .contains("in east: meshpact why web@west db")
    );
    let steps: Value =
        serde_json::from_str(&east.run("why web@west db --json").await.success_stdout()).unwrap();
    assert_eq!(
        (&steps["Steps"][6]["Name"], &steps["Steps"][6]["Finding"]),
        (&json!("intention"), &json!("ok"))
    );

    east.run("intention deny web@west db")
        .await
        .success_stdout();
    east.run("why web@west db").await.fails_with("intention");
    for remove_command in [
        "intention remove web@west db",
        "exports remove db --peer west",
    ] {
        east.run(remove_command).await.success_stdout();
        east.run(remove_command)
            .await
            .fails_with("there is no such");
    }
}

#[tokio::test]
async fn intentions_and_exports_are_listed_in_the_syntax_of_the_commands() {
    let (east, _west) = peered_servers().await;
    let rows = async |command| {
        let table = east.run(command).await.success_stdout();
        table
            .lines()
            .skip(1)
            .map(|row| row.split_whitespace().collect::<Vec<_>>().join(" "))
            .collect::<Vec<_>>()
    };
    assert!(rows("intention list").await.is_empty() && rows("exports list").await.is_empty());
    for command in [
        "intention deny * db",
        "intention deny * */*",
        "intention allow web@west db",
        "intention allow team/web team/api",
        "intention deny retail/default/till team/api",
        "exports add db --peer west",
        "exports add db --to-partition retail",
        "exports add team/* --peer west",
    ] {
        east.run(command).await.success_stdout();
    }
    assert_eq!(
        rows("intention list").await,
        [
            "* */* deny",
            "web@west db allow",
            "* db deny",
            "team/web team/api allow",
            "retail/default/till team/api deny"
        ]
    );
    assert_eq!(
        rows("exports list").await,
        ["db peer west, partition retail", "team/* peer west"]
    );
    let entries: Value =
        serde_json::from_str(&east.run("exports list --json").await.success_stdout()).unwrap();
    assert_eq!(entries[0]["Services"][0]["Name"], "db");
}

#[tokio::test]
async fn the_demo_checks_its_calls_and_shows_them() {
    let report = run_to_end(program("demo --once"), "")
        .await
        .success_stdout();
    assert!(
        report.lines().all(|line| line.starts_with("ok "))
            && report.contains("denied")
            && report.contains("failed")
    );

    let address = free_address();
    let mut demo = Process::spawn(program(&format!("demo --http-addr {address}")));
    demo.wait_for_log("That is the page of west").await;
    let states = ["healthy", "failing", "denied"].map(|state| format!("\"State\":\"{state}\""));
    let graph = async || http_get(address, "/v1/meshpact/graph").await;
    eventually(async || {
        let graph = graph().await;
        states.iter().all(|state| graph.contains(state))
    })
    .await;
    assert!(
        !graph().await.contains("ledger"),
        "the graph must not show a peer's internal traffic"
    );
    assert!(
        http_get(address, "/ui/")
            .await
            .contains("content-security-policy: default-src 'none'")
    );
    demo.terminate();
    assert!(demo.wait_for_exit().await.success());
}

#[tokio::test]
async fn the_access_log_has_a_line_of_json_for_each_request_and_connection() {
    let server = Server::with_flags("east", "--default-intention-policy allow").await;
    let remote = server.remote().await;
    let log = server.temp_dir().join("access.log");
    configure(&remote, [default_protocol_entry("http")]).await;
    server
        .register(
            "api",
            serve_plain_http(error_status_router()).await.port(),
            free_address(),
            "",
        )
        .await;
    server
        .run("sidecar --sidecar-for api --access-log /nowhere/log")
        .await
        .fails_with("/nowhere/log");
    let mut sidecar = Process::start(server.command(&format!(
        "sidecar --sidecar-for api --access-log {}",
        log.display()
    )))
    .await;
    let web = workload(&remote, "web").await;
    eventually(async || web.resolve("api").await.unwrap().get().len() == 1).await;
    get_repeatedly(&web, "api", ("/a\"b?secret=1", 200), 1).await;
    get_repeatedly(&web, "api", ("/broken", 500), 1).await;
    sidecar.terminate();
    assert!(sidecar.wait_for_exit().await.success());

    let text = fs::read_to_string(&log).unwrap();
    let lines: Vec<Value> = text
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let fields = |line: &Value| {
        json!([
            line["message"],
            line["source"],
            line["path"],
            line["status"],
            line["outcome"]
        ])
    };
    let expected = [
        json!(["request", "web", "/a\"b", 200, "ok"]),
        json!(["request", "web", "/broken", 500, "error"]),
        json!(["connection", "web", null, null, "ok"]),
    ];
    assert!(
        lines.iter().map(fields).eq(expected) && !text.contains("secret"),
        "{text}"
    );
    assert!(lines[2]["bytes_sent"].as_u64() > Some(0) && lines[0]["timestamp"].is_string());
}

#[tokio::test]
async fn why_makes_a_real_call_with_a_token_that_may_act_as_the_source() {
    let api = crate::api::Api::start_with_acls(cluster_builder("east")).await;
    echo_service(&api.cluster, "api").await;
    api.cluster.intentions().allow("web", "api").await.unwrap();
    let why = async |rules: &[&str], flags: &str| {
        let mut command = program(&format!(
            "why web api {flags} --http-addr {}",
            api.address()
        ));
        let token = api.create_token_with_rules("default", rules).await;
        command.env("CONSUL_HTTP_TOKEN", token);
        run_to_end(command, "").await
    };
    let read = r#"service_prefix "" { policy = "read" }  node_prefix "" { policy = "read" }
        mesh = "read"  peering = "read""#;
    let act_as_web = r#"service "web" { policy = "write" }"#;

    let stdout = why(&[read], "").await.success_stdout();
    assert!(!stdout.contains("connected"), "{stdout}");
    why(&[read], "--call")
        .await
        .fails_with("needs service:write on the source");
    let stdout = why(&[read, act_as_web], "--call").await.success_stdout();
    assert!(stdout.contains("which accepted the connection"), "{stdout}");
}

#[tokio::test]
async fn why_at_an_agent_says_that_the_servers_are_away() {
    let api = crate::api::Api::start("east").await;
    let store = meshpact::parts::MemoryStore::default();
    let agent = api.start_agent(api.remote_builder(), &store, "node").await;
    api.server.shutdown(std::time::Duration::ZERO).await;
    let why = program(&format!("why web api --http-addr {}", agent.address()));
    run_to_end(why, "")
        .await
        .fails_with("an agent that has lost its servers");
}
