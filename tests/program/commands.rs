//! The client commands, and a server's flags.

use std::fs;

use serde_json::{Value, json};

use crate::{harness::*, support::*};

fn parsed(text: String) -> Value {
    serde_json::from_str(&text).unwrap()
}

#[tokio::test]
async fn peerings_are_made_listed_and_ended() {
    let (east, west) = tokio::join!(Server::start("east"), Server::start("west"));
    assert_eq!(
        parsed(east.run("peering list --json").await.ok()),
        json!([])
    );
    let token = east.run("peering token west --expires-in 1h").await.ok();
    let file = west.scratch().join("token");
    // As PowerShell's `>` would save it.
    fs::write(
        &file,
        format!("\u{feff}{token}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect::<Vec<_>>(),
    )
    .unwrap();
    assert_eq!(
        west.run(&format!("peering establish east {}", file.display()))
            .await
            .ok(),
        "east: ACTIVE\n"
    );
    west.feed("peering establish east -", token.clone())
        .await
        .fails_with("ask for a new one");
    let pasted = west.run(&format!("peering establish east {token}")).await;
    assert!(!pasted.errors.contains(&token[..40]));
    pasted.fails_with("give the name of a file");

    let table = west.run("peering list").await.ok();
    assert!(
        table.starts_with("NAME  STATE   IMPORTS") && table.contains("\neast  ACTIVE  0"),
        "{table}"
    );
    assert_eq!(
        parsed(east.run("peering read west --json").await.ok())["Remote"]["Datacenter"],
        "west"
    );
    east.run("peering delete wset")
        .await
        .fails_with("there is no peering wset\nhint: see `meshpact peering list`");
    east.run("peering delete west").await.ok();
    eventually(async || {
        west.run("peering read east")
            .await
            .ok()
            .contains("TERMINATED")
    })
    .await;
}

#[tokio::test]
async fn config_files_are_written_all_or_none() {
    let server = Server::start("east").await;
    let directory = server.scratch().join("config");
    fs::create_dir(&directory).unwrap();
    fs::write(
        directory.join("a.hcl"),
        "kind = \"service-defaults\"\r\nname = \"db\"\r\nprotocol = \"http\"\r\n",
    )
    .unwrap();
    fs::write(
        directory.join("b.json"),
        "{\n\"Kind\": \"service-defaults\",\n\"Name\": \"web\",\n\"Protocl\": \"tcp\"}",
    )
    .unwrap();
    let write = format!("config write {}", directory.display());
    server
        .run(&write)
        .await
        .fails_with("b.json:4: Protocl: unknown key; did you mean Protocol?");
    assert_eq!(
        parsed(server.run("config list service-defaults --json").await.ok()),
        json!([])
    );

    fs::remove_file(directory.join("b.json")).unwrap();
    server
        .run(&write.replace("config write", "services register"))
        .await
        .fails_with("is a config entry");
    server
        .feed("config write -", r#"service { name = "db" }"#)
        .await
        .fails_with("defines services");
    assert_eq!(server.run(&write).await.ok(), "wrote service-defaults db\n");
    assert_eq!(
        parsed(server.run("config read service-defaults db").await.ok())["Protocol"],
        "http"
    );
    assert!(
        server
            .run("config list service-defaults")
            .await
            .ok()
            .contains("\ndb ")
    );
    server.run("config delete service-defaults db").await.ok();
    server
        .run("config read service-defaults db")
        .await
        .fails_with("there is no entry service-defaults db");
}

#[tokio::test]
async fn services_are_registered_listed_and_seen_from_a_peer() {
    let (east, west) = peered_servers().await;
    let good = r#"
        services { name = "db"  id = "scope/db-1"  tags = ["primary"]  port = 1 }
        services { name = "db"  id = "db-2"  port = 2 }
        check { service_id = "db-2"  name = "alive"  ttl = "1h" }"#;
    east.feed(
        "services register -",
        format!("{good}\nservice {{ name = \"x\"  prot = 1 }}"),
    )
    .await
    .fails_with("input:5: service.prot: unknown key; did you mean Port?");
    assert!(!east.run("services list").await.ok().contains("db"));
    assert_eq!(
        east.feed("services register -", good).await.ok(),
        "registered scope/db-1\nregistered db-2\n"
    );

    east.export_all_to("west").await;
    let db = json!([{"Name": "db", "Namespace": "default", 
        "IDs": ["db-2", "scope/db-1"], "Instances": 2, "Healthy": 1, "MeshEndpoints": 0, "Tags": ["primary"]}]);
    eventually(async || parsed(west.run("services list --peer east --json").await.ok()) == db)
        .await;
    assert!(
        east.run("services list")
            .await
            .ok()
            .contains("\ndb      1/2")
    );
    west.run("services list --peer eats")
        .await
        .fails_with("there is no peering eats");

    east.run("services deregister scope/db-1").await.ok();
    east.run("services deregister scope/db-1")
        .await
        .fails_with("no service with the ID");
}

#[tokio::test]
async fn intention_test_needs_no_server_and_fails_on_a_wrong_expectation() {
    let cases = include_str!("../data/intention-cases.json");
    let out = finish(program("intention test -"), cases).await.ok();
    assert_eq!(
        (
            out.lines().count(),
            out.lines().all(|line| line.starts_with("ok "))
        ),
        (60, true)
    );

    let wrong = finish(
        program("intention test -"),
        cases.replacen(r#""expect": "allow""#, r#""expect": "deny""#, 1),
    )
    .await;
    assert!(wrong.out.starts_with(
        "FAIL default-allow: expected deny, but it is allowed by the default policy\nok "
    ));
    wrong.fails_with("1 of 60 cases failed");
}

#[tokio::test]
async fn the_server_is_found_through_the_environment_or_the_user_is_told_how() {
    let (server, nowhere) = (Server::start("east").await, free_address());
    let mut from_environment = program("services list");
    from_environment.env(
        "CONSUL_HTTP_ADDR",
        format!("{nowhere},http://{}", server.http),
    );
    assert!(finish(from_environment, "").await.ok().contains("consul"));
    finish(program(&format!("services list --http-addr {nowhere}")), "")
        .await
        .fails_with("hint: start `meshpact server`");
    let consul_style = finish(program(&format!("-http-addr={nowhere} services list")), "").await;
    assert!(
        consul_style.code == Some(2) && consul_style.errors.contains("--http-addr"),
        "{consul_style:?}"
    );
    assert!(
        finish(program("completions bash"), "")
            .await
            .ok()
            .contains("establish")
    );
}

#[tokio::test]
async fn only_a_dev_server_allows_by_default() {
    let directory = tempfile::tempdir().unwrap();
    let config = directory.path().join("db.hcl");
    fs::write(&config, r#"service { name = "db" }"#).unwrap();
    let durable = format!("--data-dir {}", directory.path().join("data").display());
    for (flags, allowed) in [
        ("--dev", true),
        ("--dev --default-intention-policy deny", false),
        (&durable, false),
    ] {
        let (http, config) = (free_address(), config.display());
        let mut server = Process::start(program(&format!(
            "server {flags} --http-addr {http} --grpc-addr 127.0.0.1:0 --config {config}"
        )))
        .await;
        let remote = meshpact::Remote::builder()
            .address(http)
            .connect()
            .await
            .unwrap();
        assert_eq!(
            remote
                .intentions()
                .check("web", "db")
                .await
                .unwrap()
                .is_allowed(),
            allowed,
            "{flags}"
        );
        ports_become(&remote, "db", &[0]).await;
        server.terminate();
        assert!(server.exit().await.success());
    }
}

#[tokio::test]
async fn a_server_that_cannot_start_says_why() {
    let (first, (_held, taken)) = (Server::start("east").await, taken_address());
    let refuses = async |flags: &str, words| {
        finish(
            program(&format!("server {flags} --grpc-addr 127.0.0.1:0")),
            "",
        )
        .await
        .fails_with(words)
    };
    refuses(
        "--dev --http-addr 192.0.2.1:8500",
        "--insecure-allow-remote",
    )
    .await;
    refuses(&format!("--dev --http-addr {taken}"), "in use").await;
    let shared = first.scratch().join("shared");
    fs::create_dir_all(shared.join("theirs")).unwrap();
    fs::set_permissions(&shared, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    refuses(
        &format!("--data-dir {} --http-addr 127.0.0.1:0", shared.display()),
        "a directory of its own",
    )
    .await;
    let same_directory = format!(
        "--datacenter east --data-dir {} --http-addr 127.0.0.1:0",
        first.scratch().join("data").display()
    );
    refuses(&same_directory, "another process").await;
}

#[tokio::test]
async fn a_restart_keeps_the_node_and_undoes_no_change() {
    let (directory, http) = (tempfile::tempdir().unwrap(), free_address());
    let (data, config) = (
        directory.path().join("data"),
        directory.path().join("config"),
    );
    fs::create_dir(&config).unwrap();
    fs::write(
        config.join("db.hcl"),
        r#"service { name = "db"  port = 1 }"#,
    )
    .unwrap();
    let allow =
        r#"Kind = "service-intentions"  Name = "db"  Sources { Name = "web"  Action = "allow" }"#;
    fs::write(config.join("allow.hcl"), allow).unwrap();
    let server = |flags: &str| {
        let places = format!(
            "--data-dir {} --config {}",
            data.display(),
            config.display()
        );
        program(&format!(
            "server {places} --http-addr {http} --grpc-addr 127.0.0.1:0 {flags}"
        ))
    };
    let remote = async || {
        meshpact::Remote::builder()
            .address(http)
            .connect()
            .await
            .unwrap()
    };

    let mut first = Process::start(server("--node one")).await;
    remote().await.intentions().deny("web", "db").await.unwrap();
    let register = program(&format!("services register - --http-addr {http}"));
    finish(register, r#"service { name = "db"  port = 2 }"#)
        .await
        .ok();
    first.kill();

    finish(server("--node two"), "")
        .await
        .fails_with(r#"belongs to the node "one""#);
    let _second = Process::start(server("")).await;
    let remote = remote().await;
    assert!(
        !remote
            .intentions()
            .check("web", "db")
            .await
            .unwrap()
            .is_allowed()
    );
    let instances = remote.catalog().instances("db").await.unwrap().get();
    assert_eq!(
        Vec::from_iter(instances.iter().map(|it| (&*it.node.name, it.service.port))),
        [("one", 2)]
    );
}
