//! Tests of `meshpact acl` and `meshpact kv`, and that ACLs, keys and locks survive a crash.

use serde_json::Value;
use tokio::net::TcpStream;

use crate::{harness::*, support::*};

/// Runs `command`, which prints an ACL token's secret, and saves the secret in the file `name`.
/// Returns the `--token-file` flag for that file.
async fn token_flag(server: &Server, name: &str, command: &str) -> String {
    let file = server.temp_dir().join(name);
    std::fs::write(&file, server.run(command).await.success_stdout()).unwrap();
    format!("--token-file {}", file.display())
}

/// Sends an empty `PUT` to `/v1/<path>`, and returns the JSON of the response, or null if there is
/// none.
async fn put(server: &Server, path: &str) -> Value {
    let request =
        format!("PUT /v1/{path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n");
    let (status, text) = raw_http(TcpStream::connect(server.http).await.unwrap(), &request).await;
    assert_eq!(status, 200, "{text}");
    serde_json::from_str(text.rsplit("\r\n").next().unwrap()).unwrap_or_default()
}

#[tokio::test]
async fn acl_tokens_protect_kv_keys_and_both_survive_a_crash() {
    let mut server = Server::with_flags("east", "--acl").await;
    let admin = token_flag(&server, "admin", "acl bootstrap").await;
    server.run("acl bootstrap").await.fails_with("--acl-reset");
    server.run("acl policy list").await.fails_with("acl:read");
    // Only a token is looked up by the accessor ID that `anonymous` stands for.
    let write_anonymous = format!("acl policy write anonymous - {admin}");
    let rules = r#"key "a" { policy = "read" }"#;
    server
        .run_with_stdin(&write_anonymous, rules)
        .await
        .success_stdout();
    let delete_anonymous = format!("acl policy delete anonymous {admin}");
    assert_eq!(
        server.run(&delete_anonymous).await.success_stdout().trim(),
        "deleted anonymous"
    );
    let write_policy = format!("acl policy write app - {admin}");
    server
        .run_with_stdin(&write_policy, r#"key_prefix "app/" { policy = "read" }"#)
        .await
        .success_stdout();
    server
        .run(&format!("acl role write deploy --policy app {admin}"))
        .await
        .success_stdout();
    server
        .run(&format!("acl role write deploy --description kept {admin}"))
        .await
        .success_stdout();
    server
        .run(&format!(
            "acl token create --role deploy --expires-in 0s {admin}"
        ))
        .await
        .fails_with("above 0");
    let app = token_flag(
        &server,
        "app",
        &format!("acl token create --role deploy {admin}"),
    )
    .await;
    server
        .run(&format!("kv put app/a 1 {app}"))
        .await
        .fails_with("key:write");
    server
        .run_with_stdin(&write_policy, r#"key_prefix "app/" { policy = "write" }"#)
        .await
        .success_stdout();
    server
        .run_with_stdin(&format!("kv put /app/a - {app}"), "a: 1\r\n\n")
        .await
        .success_stdout();
    server
        .run(&format!("kv put app/a 2 --cas 0 {app}"))
        .await
        .fails_with("not at revision 0");
    let before = server
        .run(&format!("kv list --json {app}"))
        .await
        .success_stdout();

    server.restart().await;
    assert_eq!(
        server
            .run(&format!("kv get app/a {app}"))
            .await
            .success_stdout(),
        "a: 1\r\n\n"
    );
    assert_eq!(
        server
            .run(&format!("kv list --json {app}"))
            .await
            .success_stdout(),
        before
    );
    server
        .run(&format!("kv get app/b {app}"))
        .await
        .fails_with("no key");
    server
        .run(&format!("acl token update anonymous --policy app {admin}"))
        .await
        .success_stdout();
    assert!(
        server
            .run(&format!("acl token list {admin}"))
            .await
            .success_stdout()
            .contains("deploy")
    );
    server
        .run(&format!("acl role delete deploy {admin}"))
        .await
        .success_stdout();
    server
        .run(&format!("kv get app/a {app}"))
        .await
        .fails_with("key:read");
    server
        .run("kv delete / --recurse")
        .await
        .fails_with("--all");
    server
        .run_with_stdin(&write_policy, "")
        .await
        .fails_with("empty");
    server
        .run("kv delete app/ --recurse")
        .await
        .success_stdout();
    server.run("kv get app/a").await.fails_with("no key");
}

#[tokio::test]
async fn locks_and_maintenance_survive_a_crash() {
    let mut server = Server::start("east").await;
    let holder = put(&server, "session/create").await;
    let other = put(&server, "session/create").await;
    let lock = |session: &Value| format!("kv/lock?acquire={}", session["ID"].as_str().unwrap());
    assert_eq!(put(&server, &lock(&holder)).await, true);
    put(&server, "agent/maintenance?enable=true").await;
    server.restart().await;
    assert_eq!(put(&server, &lock(&other)).await, false);
    assert_eq!(put(&server, &lock(&holder)).await, true);
    assert!(
        http_get(server.http, "/v1/agent/checks")
            .await
            .contains("_node_maintenance")
    );
}

#[tokio::test]
async fn a_partition_that_would_be_ignored_is_refused() {
    let server = Server::start("east").await;
    server.run("kv put a 1").await.success_stdout();
    server
        .run("kv delete --all --partition=")
        .await
        .fails_with("partition");
    let file = server.temp_dir().join("whole.snap").display().to_string();
    server
        .run(&format!("snapshot save {file}"))
        .await
        .success_stdout();
    for command in [
        &format!("snapshot restore {file}"),
        "snapshot save -",
        "ca rotate",
    ] {
        server
            .run(&format!("{command} --partition retail"))
            .await
            .fails_with("the whole cluster");
    }
    assert_eq!(server.run("kv get a").await.success_stdout(), "1");
}
