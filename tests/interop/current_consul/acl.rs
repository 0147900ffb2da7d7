//! Tests which ACL permissions an embedded service needs on Consul's agent.

use meshpact::{ErrorKind, Target, Workload};
use serde_json::{Value, json};

use super::{
    consul::{Consul, is_skipped},
    envoy::Envoy,
};
use crate::{api::json_string, support::*};

/// Returns a workload whose token has the identity of `service`, and also `policies`.
async fn workload_with_token(consul: &Consul, service: &str, policies: Value) -> Workload {
    let token = json!({"ServiceIdentities": [{"ServiceName": service}], "Policies": policies});
    let secret = json_string(&consul.put("acl/token", token).await["SecretID"]);
    workload(&*consul.remote_with_token(&secret).await, service).await
}

#[tokio::test]
#[ignore = "needs Consul 1.14 or later and Envoy; run scripts/interop"]
async fn a_service_identity_is_enough_locally_and_peers_need_two_more_permissions() {
    if is_skipped() {
        return;
    }
    let consul = Consul::with_acls("dc1").await;
    let east = cluster("east").await;
    consul.accept_peer(&east).await;
    let _gateway = Envoy::gateway(&consul).await;
    echo_service(&east, "db").await;
    export_and_allow(&east, "db", "dc1").await;
    let imported_db = Target::peer("east", "db");
    let sources = json!([
        {"Name": "web", "Action": "allow"},
        {"Name": "web", "Peer": "east", "Action": "allow"},
    ]);
    for service in ["local", "shared"] {
        consul
            .configure("service-intentions", service, json!({"Sources": sources}))
            .await;
    }
    consul.export(&["shared"], "east").await;

    let local = workload_with_token(&consul, "local", json!([])).await;
    serve_echo(local.listen("127.0.0.1:0").await.unwrap());
    let web = workload_with_token(&consul, "web", json!([])).await;
    eventually(async || can_call(&web, "local").await).await;

    let rules = "peering = \"read\"\nmesh = \"read\"";
    consul
        .put("acl/policy", json!({"Name": "peers", "Rules": rules}))
        .await;
    let shared = workload_with_token(&consul, "shared", json!([{"Name": "peers"}])).await;
    serve_echo(shared.listen("127.0.0.1:0").await.unwrap());
    eventually(async || can_call(&shared, &imported_db).await).await;
    let east_web = workload(&east, "web").await;
    eventually(async || can_call(&east_web, Target::peer("dc1", "shared")).await).await;

    let call = with_timeout(web.connect(&imported_db)).await;
    assert_error(call, ErrorKind::NotFound, "peering:read");
}

#[tokio::test]
#[ignore = "needs a current Consul; run scripts/interop"]
async fn a_workload_logs_in_to_consul_with_a_jwt() {
    if is_skipped() {
        return;
    }
    let consul = Consul::with_acls("dc1").await;
    let key = issuer::SigningKey::generate();
    let admin = consul.remote().await.acl();
    let mut method = meshpact::acl::AuthMethod::default();
    method.name = "sso".into();
    method.kind = "jwt".into();
    method.config = key.method_config();
    admin.write_auth_method(&method).await.unwrap();
    let rule = json!({"AuthMethod": "sso", "BindType": "service", "BindName": "${value.name}"});
    consul.put("acl/binding-rule", rule).await;

    let file = consul.write_file("web.jwt", &key.sign(&issuer::claims_for("web")));
    let remote = meshpact::Remote::builder()
        .address(consul.http)
        .login("sso", file);
    let remote = remote.connect().await.unwrap();
    remote.workload("web").await.unwrap();
    let first = remote.acl().own_token().await.unwrap();
    assert_eq!(first.auth_method, "sso");
    admin.delete(&first).await.unwrap();
    eventually(async || {
        remote
            .acl()
            .own_token()
            .await
            .is_ok_and(|token| token != first)
    })
    .await;
}
