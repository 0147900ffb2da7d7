//! Tests of the program under faults of its host, such as a paused process or blocked output, and
//! under an operator's mistakes.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    process::Stdio,
    time::Duration,
};

use serde_json::{Value, json};

use crate::{api::send_request, harness::*, support::*};

#[tokio::test]
async fn a_paused_server_keeps_the_sessions_and_ttl_checks_of_others() {
    let server = Server::start("east").await;
    let agent = free_address();
    let data = server.temp_dir().join("agent");
    let _agent = Process::start(program(&format!(
        "agent --server {} --node n1 --data-dir {} --http-addr {agent} --dns-addr 127.0.0.1:0",
        server.http,
        data.display()
    )))
    .await;
    let call = async |address, method, path: &str, body: Value| {
        send_request(address, method, path, &[], body.to_string())
            .await
            .json()
    };
    let session = call(agent, "PUT", "session/create", json!({"TTL": "60s"})).await;
    let check = json!({"Name": "ttl", "TTL": "9s", "Status": "passing"});
    call(server.http, "PUT", "agent/check/register", check).await;

    // This sleep is the condition under test: the pause outlasts both a node's lease and the
    // check's TTL.
    server.process.signal("STOP");
    tokio::time::sleep(Duration::from_secs(10)).await;
    server.process.signal("CONT");
    let ttl_status = async || {
        call(server.http, "GET", "agent/checks", Value::Null).await["ttl"]["Status"].take()
    };
    assert_eq!(ttl_status().await, "passing");

    // Wait for the check to expire. By then a whole lease period has passed, in which the server
    // could wrongly have dropped the agent and its session.
    eventually(async || ttl_status().await == "critical").await;
    let sessions = call(server.http, "GET", "session/list", Value::Null).await;
    assert_eq!(sessions[0]["ID"], session["ID"]);
}

#[tokio::test]
async fn a_sidecar_whose_standard_error_is_blocked_keeps_serving() {
    let server = Server::start("east").await;
    let address = free_address();
    server
        .register("db", serve_plain_echo().await, address, "")
        .await;
    server
        .write_intention("db", r#"Name = "web"  Action = "allow""#)
        .await;

    // Use as standard error a socket that is never read, and fill it before the sidecar logs its
    // first line.
    let (_unread, mut full) = std::os::unix::net::UnixStream::pair().unwrap();
    full.set_nonblocking(true).unwrap();
    while std::io::Write::write(&mut full, b"x").is_ok() {}
    full.set_nonblocking(false).unwrap();
    let mut command = server.command("sidecar --sidecar-for db --threads 1");
    command
        .env("RUST_LOG", "debug")
        .stderr(Stdio::from(std::os::fd::OwnedFd::from(full)));
    let _sidecar = tokio::process::Command::from(command)
        .kill_on_drop(true)
        .spawn()
        .unwrap();

    let remote = server.remote().await;
    let web = workload(&remote, "web").await;
    let intruder = workload(&remote, "intruder").await;
    eventually(async || can_call(&web, "db").await).await;
    for _ in 0..50 {
        assert!(!can_call(&intruder, "db").await);
    }
    assert!(can_call(&web, "db").await);
}

#[tokio::test]
async fn a_denied_caller_cannot_flood_the_log() {
    const CALLS: usize = 100;
    let server = Server::start("east").await;
    server
        .register("db", serve_plain_echo().await, free_address(), "")
        .await;
    let mut sidecar = Process::start(server.command("sidecar --sidecar-for db --threads 1")).await;
    let remote = server.remote().await;
    let intruder = workload(&remote, "intruder").await;
    wait_for_value(intruder.resolve("db").await, |endpoints| {
        !endpoints.is_empty()
    })
    .await;
    for _ in 0..CALLS {
        assert!(!can_call(&intruder, "db").await);
    }
    sidecar.terminate();
    sidecar.wait_for_exit().await;
    let lines = sidecar
        .log()
        .lines()
        .filter(|line| line.contains("intruder"))
        .count();
    assert!((1..CALLS).contains(&lines), "{lines} lines");
}

#[tokio::test]
async fn a_failed_first_start_does_not_claim_the_data_directory() {
    let directory = tempfile::tempdir().unwrap();
    let server = |datacenter: &str, http| {
        let data = directory.path().join("data");
        program(&format!(
            "server --datacenter {datacenter} --data-dir {} --http-addr {http} \
             --grpc-addr {} --dns-addr 127.0.0.1:0",
            data.display(),
            free_address()
        ))
    };
    let (_listener, taken) = taken_address();
    run_to_end(server("eats", taken), "")
        .await
        .fails_with("the HTTP API");
    Process::start(server("east", free_address()))
        .await
        .wait_for_log("the server of east")
        .await;
}

#[tokio::test]
async fn a_secret_that_is_redirected_to_a_file_is_readable_by_its_owner_alone() {
    let server = Server::with_flags("east", "--acl").await;
    let admin = server.temp_dir().join("0");
    for (number, arguments) in [
        "acl bootstrap",
        "acl token create",
        "peering token west",
        "snapshot save -",
    ]
    .into_iter()
    .enumerate()
    {
        let path = server.temp_dir().join(number.to_string());
        let file = File::create(&path).unwrap();
        file.set_permissions(Permissions::from_mode(0o644)).unwrap();
        let mut command = server.command(arguments);
        if number > 0 {
            command.env("CONSUL_HTTP_TOKEN_FILE", &admin);
        }
        command.stdout(file).stderr(Stdio::null());
        assert!(
            with_timeout(tokio::process::Command::from(command).status())
                .await
                .unwrap()
                .success(),
            "{arguments}"
        );
        let metadata = fs::metadata(&path).unwrap();
        assert!(
            metadata.len() > 0 && metadata.permissions().mode() & 0o777 == 0o600,
            "{arguments}"
        );
    }
}
