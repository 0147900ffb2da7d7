//! Tests of the client subcommands, and of the flags of `meshpact server`.

use std::fs;

use serde_json::{Value, json};

use crate::{harness::*, support::*};

fn parse_json(text: String) -> Value {
    serde_json::from_str(&text).unwrap()
}

#[tokio::test]
async fn peerings_are_made_listed_and_ended() {
    let (east, west) = tokio::join!(Server::start("east"), Server::start("west"));
    assert_eq!(
        parse_json(east.run("peering list --json").await.success_stdout()),
        json!([])
    );
    let token = east
        .run("peering token west --expires-in 1h")
        .await
        .success_stdout();
    let file = west.temp_dir().join("token");
    // Save the token as PowerShell's `>` would: in UTF-16 with a byte order mark.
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
            .success_stdout(),
        "east: ACTIVE\n"
    );
    west.run_with_stdin("peering establish east -", token.clone())
        .await
        .fails_with("ask for a new one");
    let pasted = west.run(&format!("peering establish east {token}")).await;
    assert!(!pasted.stderr.contains(&token[..40]));
    pasted.fails_with("give the name of a file");

    let table = west.run("peering list").await.success_stdout();
    assert!(
        table.starts_with("NAME  STATE   IMPORTS") && table.contains("\neast  ACTIVE  0"),
        "{table}"
    );
    assert_eq!(
        parse_json(east.run("peering read west --json").await.success_stdout())["Remote"]["Datacenter"],
        "west"
    );
    east.run("peering delete wset")
        .await
        .fails_with("there is no peering wset\nhint: see `meshpact peering list`");
    east.run("peering delete west").await.success_stdout();
    eventually(async || {
        west.run("peering read east")
            .await
            .success_stdout()
            .contains("TERMINATED")
    })
    .await;
}

#[tokio::test]
async fn config_files_are_written_atomically() {
    let server = Server::start("east").await;
    let directory = server.temp_dir().join("config");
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
        parse_json(
            server
                .run("config list service-defaults --json")
                .await
                .success_stdout()
        ),
        json!([])
    );

    fs::remove_file(directory.join("b.json")).unwrap();
    server
        .run(&write.replace("config write", "services register"))
        .await
        .fails_with("is a config entry");
    server
        .run_with_stdin("config write -", r#"service { name = "db" }"#)
        .await
        .fails_with("defines services");
    assert_eq!(
        server.run(&write).await.success_stdout(),
        "wrote service-defaults db\n"
    );
    assert_eq!(
        parse_json(
            server
                .run("config read service-defaults db")
                .await
                .success_stdout()
        )["Protocol"],
        "http"
    );
    assert!(
        server
            .run("config list service-defaults")
            .await
            .success_stdout()
            .contains("\ndb ")
    );
    server
        .run("config delete service-defaults db")
        .await
        .success_stdout();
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
    east.run_with_stdin(
        "services register -",
        format!("{good}\nservice {{ name = \"x\"  prot = 1 }}"),
    )
    .await
    .fails_with("input:5: service.prot: unknown key; did you mean Port?");
    assert!(
        !east
            .run("services list")
            .await
            .success_stdout()
            .contains("db")
    );
    assert_eq!(
        east.run_with_stdin("services register -", good)
            .await
            .success_stdout(),
        "registered scope/db-1\nregistered db-2\n"
    );

    east.export_all_to("west").await;
    let db = json!([{
        "Name": "db",
        "Namespace": "default",
        "IDs": ["db-2", "scope/db-1"],
        "Instances": 2,
        "Healthy": 1,
        "MeshEndpoints": 0,
        "Tags": ["primary"],
    }]);
    eventually(async || {
        parse_json(
            west.run("services list --peer east --json")
                .await
                .success_stdout(),
        ) == db
    })
    .await;
    assert!(
        east.run("services list")
            .await
            .success_stdout()
            .contains("\ndb      1/2")
    );
    west.run("services list --peer eats")
        .await
        .fails_with("there is no peering eats");

    east.run("services deregister scope/db-1")
        .await
        .success_stdout();
    east.run("services deregister scope/db-1")
        .await
        .fails_with("no service with the ID");
}

#[tokio::test]
async fn intention_test_needs_no_server_and_fails_on_a_wrong_expectation() {
    let cases = include_str!("../data/intention-cases.json");
    let stdout = run_to_end(program("intention test -"), cases)
        .await
        .success_stdout();
    assert_eq!(
        (
            stdout.lines().count(),
            stdout.lines().all(|line| line.starts_with("ok "))
        ),
        (60, true)
    );

    let wrong = run_to_end(
        program("intention test -"),
        cases.replacen(r#""expect": "allow""#, r#""expect": "deny""#, 1),
    )
    .await;
    assert!(wrong.stdout.starts_with(
        "FAIL default-allow: expected deny, but it is allowed by the default policy\nok "
    ));
    wrong.fails_with("1 of 60 cases failed");
}

#[tokio::test]
async fn the_server_is_found_through_the_environment_or_the_user_is_told_how() {
    let server = Server::start("east").await;
    let unused_address = free_address();
    let mut from_environment = program("services list");
    from_environment.env(
        "CONSUL_HTTP_ADDR",
        format!("{unused_address},http://{}", server.http),
    );
    assert!(
        run_to_end(from_environment, "")
            .await
            .success_stdout()
            .contains("consul")
    );
    run_to_end(
        program(&format!("services list --http-addr {unused_address}")),
        "",
    )
    .await
    .fails_with("hint: start `meshpact server`");
    let consul_style = run_to_end(
        program(&format!("-http-addr={unused_address} services list")),
        "",
    )
    .await;
    assert!(
        consul_style.code == Some(2) && consul_style.stderr.contains("--http-addr"),
        "{consul_style:?}"
    );
    assert!(
        run_to_end(program("completions bash"), "")
            .await
            .success_stdout()
            .contains("establish")
    );
}

#[tokio::test]
async fn common_tls_mistakes_get_a_hint() {
    let server_files = PemFiles::issued_by(&TestCa::root());
    let unrelated_files = PemFiles::issued_by(&TestCa::root());
    let tls_flags = format!(
        "--tls-cert {} --tls-key {}",
        server_files.certificate.display(),
        server_files.key.display()
    );
    let tls_server = Server::with_flags("east", &tls_flags).await;
    let plain_server = Server::start("west").await;
    let list_services = async |scheme: &str, server: &Server, trusted: &PemFiles| {
        let arguments = format!(
            "services list --http-addr {scheme}://{} --ca-file {}",
            server.http,
            trusted.ca.display()
        );
        run_to_end(program(&arguments), "").await
    };

    list_services("https", &tls_server, &server_files)
        .await
        .success_stdout();
    list_services("https", &tls_server, &unrelated_files)
        .await
        .fails_with("hint: give the roots that signed the server's certificate");
    list_services("https", &plain_server, &server_files)
        .await
        .fails_with("hint: the server does not speak TLS; write http://");
    list_services("http", &tls_server, &server_files)
        .await
        .fails_with("hint: the server speaks TLS");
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
        let http = free_address();
        let config = config.display();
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
        wait_for_ports(&remote, "db", &[0]).await;
        server.terminate();
        assert!(server.wait_for_exit().await.success());
    }
}

#[tokio::test]
async fn a_server_that_cannot_start_says_why() {
    let first = Server::start("east").await;
    let (_listener, taken) = taken_address();
    let assert_start_fails = async |flags: &str, fragment| {
        run_to_end(
            program(&format!("server {flags} --grpc-addr 127.0.0.1:0")),
            "",
        )
        .await
        .fails_with(fragment)
    };
    assert_start_fails(
        "--dev --http-addr 192.0.2.1:8500",
        "--insecure-allow-remote",
    )
    .await;
    assert_start_fails(&format!("--dev --http-addr {taken}"), "in use").await;
    let shared = first.temp_dir().join("shared");
    fs::create_dir_all(shared.join("theirs")).unwrap();
    fs::set_permissions(&shared, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    assert_start_fails(
        &format!("--data-dir {} --http-addr 127.0.0.1:0", shared.display()),
        "a directory of its own",
    )
    .await;
    let same_directory = format!(
        "--datacenter east --data-dir {} --http-addr 127.0.0.1:0",
        first.temp_dir().join("data").display()
    );
    assert_start_fails(&same_directory, "another process").await;
}

#[tokio::test]
async fn a_restart_keeps_the_node_name_and_changed_entries_but_takes_services_from_the_files() {
    let directory = tempfile::tempdir().unwrap();
    let http = free_address();
    let data = directory.path().join("data");
    let config = directory.path().join("config");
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
        let path_flags = format!(
            "--data-dir {} --config {}",
            data.display(),
            config.display()
        );
        program(&format!(
            "server {path_flags} --http-addr {http} --grpc-addr 127.0.0.1:0 {flags}"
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
    run_to_end(register, r#"service { name = "db"  port = 2 }"#)
        .await
        .success_stdout();
    first.kill();

    run_to_end(server("--node two"), "")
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
        instances
            .iter()
            .map(|instance| (&*instance.node.name, instance.service.port))
            .collect::<Vec<_>>(),
        [("one", 1)]
    );
}
