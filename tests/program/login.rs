//! Tests of the commands for auth methods and logins, and of processes that log in by themselves.

use std::fs;

use crate::{
    harness::*,
    node::*,
    support::{issuer::*, *},
};

#[tokio::test]
async fn an_agent_and_a_sidecar_log_in_after_a_crash_and_no_jwt_is_logged() {
    let mut server = Server::with_flags("east", "--acl").await;
    let save = |name: &str, text: &str| {
        let path = server.temp_dir().join(name);
        fs::write(&path, text).unwrap();
        path.display().to_string()
    };
    let key = SigningKey::generate();
    let mut expired = claims_for("web");
    expired["exp"] = unix_time(-600).into();
    let jwts = [claims_for("web"), claims_for("n1"), expired].map(|claims| key.sign(&claims));
    let [web, node, expired] = [0, 1, 2].map(|index| save(&format!("{index}.jwt"), &jwts[index]));
    let admin = save("admin", &server.run("acl bootstrap").await.success_stdout());
    let config = save("sso.json", &key.method_config().to_string());
    for command in [
        &format!("auth-method write sso {config} --type jwt"),
        "binding-rule create sso service ${value.name} --selector value.name==web",
        "binding-rule create sso node ${value.name} --selector value.name!=web",
    ] {
        server
            .run(&format!("acl {command} --token-file {admin}"))
            .await
            .success_stdout();
    }
    let token = save(
        "token",
        &server
            .run(&format!("acl login sso {web}"))
            .await
            .success_stdout(),
    );
    server
        .run(&format!("acl login sso {expired}"))
        .await
        .fails_with("has expired");
    server
        .process
        .wait_for_log(r#"operation="POST /v1/acl/login" outcome="denied""#)
        .await;
    let mut logs = vec![server.process.log()];
    server.restart().await;
    server
        .run(&format!("acl logout --token-file {token}"))
        .await
        .success_stdout();
    server
        .run(&format!("acl token self --token-file {token}"))
        .await
        .fails_with("ACL not found");

    let agent = NodeDirectory::agent(server.http);
    let mut command = agent.command();
    command.args(["--auth-method", "sso", "--jwt-file", &node]);
    let agent_process = Process::start(command).await;
    let as_web = |arguments: &str| {
        let mut command = program(&format!("{arguments} --http-addr {}", agent.http));
        command.envs([("MESHPACT_AUTH_METHOD", "sso"), ("MESHPACT_JWT_FILE", &web)]);
        command
    };
    let service = format!(
        r#"service {{ name = "web", connect {{ sidecar_service {{ port = {} }} }} }}"#,
        free_port()
    );
    run_to_end(as_web("services register -"), service)
        .await
        .success_stdout();
    let sidecar = Process::start(as_web("sidecar --sidecar-for web")).await;
    let path = format!(
        "/v1/health/connect/web?passing&token={}",
        fs::read_to_string(&admin).unwrap().trim()
    );
    eventually(async || http_get(server.http, &path).await.contains("n1")).await;

    logs.extend([&server.process, &agent_process, &sidecar].map(Process::log));
    for part in jwts.iter().flat_map(|jwt| jwt.split('.').skip(1)) {
        assert!(!logs.concat().contains(part), "{logs:?}");
    }
}
