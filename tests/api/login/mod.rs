//! Tests of logins with a JWT.
//!
//! This file has the helpers, and tests the life of auth methods and of their tokens. `refusals` tests
//! what must not log in, `keys` tests key servers, and `renewal` tests clients that log in by themselves.

mod keys;
mod refusals;
mod renewal;

use std::time::{Duration, SystemTime};

use meshpact::{
    ErrorKind::{Conflict, Denied, Invalid},
    acl::{BindingRule, Token},
};
use serde_json::{Value, json};

use crate::{
    harness::*,
    support::{issuer::*, *},
};

/// Starts a server whose auth method `sso` has `config`, and binds each login to the service that its
/// claim `value.name` names.
async fn server_with_method(config: Value) -> Api {
    let api = Api::start_with_acls(cluster_builder("east")).await;
    add_method(&api, config, "1h").await;
    api
}

async fn add_method(api: &Api, config: Value, token_ttl: &str) {
    let method = json!({"Name": "sso", "Type": "jwt", "MaxTokenTTL": token_ttl, "Config": config});
    api.put("acl/auth-method", method).await;
    add_rule(api, "service", "${value.name}", "").await;
}

async fn add_rule(api: &Api, kind: &str, name: &str, selector: &str) {
    let rule =
        json!({"AuthMethod": "sso", "BindType": kind, "BindName": name, "Selector": selector});
    api.put("acl/binding-rule", rule).await;
}

async fn log_in(api: &Api, jwt: &str) -> Reply {
    let body = json!({"AuthMethod": "sso", "BearerToken": jwt});
    api.request_with_token("", "POST", "acl/login", body).await
}

#[tokio::test]
async fn a_login_gets_what_the_matching_rules_bind_until_it_logs_out() {
    let key = SigningKey::generate();
    let mut config = key.method_config();
    config["ClaimMappings"]["/machine/name"] = "node".into();
    config["ListClaimMappings"] = json!({"groups": "groups"});
    let api = server_with_method(config).await;
    for role in ["ops", "admins"] {
        api.put("acl/role", json!({"Name": role})).await;
        add_rule(&api, "role", role, &format!("{role} in list.groups")).await;
    }
    add_rule(&api, "role", "absent", "").await;
    add_rule(&api, "node", "node-${value.node}", r#"value.node != """#).await;
    let mut claims = claims_for("web");
    claims["groups"] = json!(["dev", "ops"]);
    claims["machine"] = json!({"name": 7});

    let anonymous = api.remote_builder().connect().await.unwrap();
    let token = anonymous
        .acl()
        .login("sso", &key.sign(&claims))
        .await
        .unwrap();
    assert_eq!(token.auth_method, "sso");
    assert_eq!(token.service_identities, ["web".into()]);
    assert_eq!(
        token.node_identities,
        [meshpact::acl::NodeIdentity::new("node-7", "east")]
    );
    assert_eq!(
        Vec::from_iter(token.roles.iter().map(|role| &role.name)),
        ["ops"]
    );
    let lifetime = token
        .expires_at()
        .unwrap()
        .duration_since(SystemTime::now());
    assert_eq!(lifetime.unwrap().as_secs().div_ceil(60), 60);

    let remote = api
        .remote_with_token(token.secret().unwrap(), "default")
        .await;
    remote.workload("web").await.unwrap();
    assert_error(remote.workload("db").await, Denied, "db");
    remote.acl().logout().await.unwrap();
    assert_error(remote.acl().own_token().await, Denied, "ACL not found");

    let admin = api.remote_with_token(&api.admin_token, "default").await;
    assert_error(
        admin.acl().logout().await,
        Denied,
        "only a token from a login",
    );
    assert_error(anonymous.acl().logout().await, Denied, "no token");
}

#[tokio::test]
async fn a_token_from_a_login_always_expires_and_cannot_be_copied() {
    let key = SigningKey::generate();
    let api = Api::start_with_acls(cluster_builder("east")).await;
    add_method(&api, key.method_config(), "0s").await;
    let admin = api
        .remote_with_token(&api.admin_token, "default")
        .await
        .acl();
    let token = admin
        .login("sso", &key.sign(&claims_for("web")))
        .await
        .unwrap();
    assert!(token.expires_at().unwrap() <= SystemTime::now() + Duration::from_secs(24 * 3600));

    let clone = format!("acl/token/{}/clone", token.accessor_id);
    api.request("PUT", &clone, Value::Null)
        .await
        .assert_status_and_body(400, "only a login");
}

#[tokio::test]
async fn deleting_a_method_deletes_its_rules_and_tokens_and_no_others() {
    let key = SigningKey::generate();
    let api = server_with_method(key.method_config()).await;
    let retail = api
        .remote_with_token(&api.admin_token, "retail")
        .await
        .acl();
    let admin = api
        .remote_with_token(&api.admin_token, "default")
        .await
        .acl();
    let jwt = key.sign(&claims_for("web"));
    assert_error(retail.login("sso", &jwt).await, Denied, "no auth method");
    retail
        .write_auth_method(&admin.auth_method("sso").await.unwrap().unwrap())
        .await
        .unwrap();
    assert_error(retail.login("sso", &jwt).await, Denied, "no binding rule");
    let mut rule = admin.list::<BindingRule>().await.unwrap().remove(0);
    rule.id.clear();
    retail.write(&rule).await.unwrap();
    let in_retail = retail.login("sso", &jwt).await.unwrap();
    for _ in 0..70 {
        admin.login("sso", &jwt).await.unwrap();
    }
    assert_eq!(
        api.get_json("acl/tokens?authmethod=sso")
            .await
            .as_array()
            .unwrap()
            .len(),
        70
    );

    admin.delete_auth_method("sso").await.unwrap();
    assert!(admin.auth_methods().await.unwrap().is_empty());
    assert!(admin.list::<BindingRule>().await.unwrap().is_empty());
    assert_eq!(admin.list::<Token>().await.unwrap().len(), 2);
    assert_error(admin.login("sso", &jwt).await, Denied, "no auth method");
    assert_eq!(retail.list::<BindingRule>().await.unwrap().len(), 1);
    let in_retail = in_retail.secret().unwrap();
    api.remote_with_token(in_retail, "retail")
        .await
        .workload("web")
        .await
        .unwrap();
    assert_error(
        api.remote_with_token(in_retail, "default")
            .await
            .workload("web")
            .await,
        Denied,
        "web",
    );
}

#[tokio::test]
async fn a_changed_method_takes_effect_at_once_and_cannot_break_its_rules() {
    let [old, new] = [(); 2].map(|()| SigningKey::generate());
    let api = server_with_method(old.method_config()).await;
    let admin = api
        .remote_with_token(&api.admin_token, "default")
        .await
        .acl();
    let log_in_with =
        async |key: &SigningKey| log_in(&api, &key.sign(&claims_for("web"))).await.status;
    assert_eq!(
        [log_in_with(&old).await, log_in_with(&new).await],
        [200, 403]
    );

    let mut method = admin.auth_method("sso").await.unwrap().unwrap();
    method.config = new.method_config();
    admin.write_auth_method(&method).await.unwrap();
    assert_eq!(
        [log_in_with(&old).await, log_in_with(&new).await],
        [403, 200]
    );

    method.config["ClaimMappings"] = json!({"sub": "other"});
    assert_error(
        admin.write_auth_method(&method).await,
        Conflict,
        "would break the binding rule",
    );
    method.kind = "oidc".into();
    assert_error(
        admin.write_auth_method(&method).await,
        Invalid,
        "use jwt or kubernetes",
    );
}

#[tokio::test]
async fn the_credential_for_kubernetes_is_shown_only_to_those_who_may_write_acls() {
    let api = Api::start_with_acls(cluster_builder("east")).await;
    let config = json!({"Host": "https://127.0.0.1:1", "CACert": TestCa::root().chain, "service_account_jwt": "hunter2"});
    api.put(
        "acl/auth-method",
        json!({"Name": "k8s", "Type": "kubernetes", "Config": config}),
    )
    .await;
    let in_a_list = json!({"Name": "listed", "Type": "kubernetes", "Config": [config]});
    api.request("PUT", "acl/auth-method", in_a_list)
        .await
        .assert_status_and_body(400, "one object");
    let reader = api
        .create_token_with_rules("default", &[r#"acl = "read""#])
        .await;
    for path in ["acl/auth-method/k8s", "acl/auth-methods"] {
        let reply = api
            .request_with_token(&reader, "GET", path, Value::Null)
            .await;
        assert!(
            reply.text.contains("k8s") && !reply.text.contains("hunter2"),
            "{reply:?}"
        );
    }
    let admin = api
        .remote_with_token(&api.admin_token, "default")
        .await
        .acl();
    let method = admin.auth_method("k8s").await.unwrap().unwrap();
    assert_eq!(method.config, config);
    assert!(!format!("{method:?}").contains("hunter2"));
}

#[tokio::test]
async fn a_rule_can_bind_a_service_in_a_namespace() {
    let key = SigningKey::generate();
    let api = Api::start_with_acls(cluster_builder("east")).await;
    let method = json!({"Name": "sso", "Type": "jwt", "Config": key.method_config()});
    api.put("acl/auth-method", method).await;
    add_rule(&api, "service", "shop/${value.name}", "").await;
    let token = log_in(&api, &key.sign(&claims_for("web"))).await.json();
    let remote = api
        .remote_with_token(&json_string(&token["SecretID"]), "default")
        .await;

    let web = |namespace| meshpact::Target::from("web").namespace(namespace);
    remote.workload(web("shop")).await.unwrap();
    for namespace in ["default", "bank"] {
        assert_eq!(
            remote.workload(web(namespace)).await.unwrap_err().kind(),
            Denied
        );
    }
    for (kind, name) in [
        ("service", "a/b/${value.name}"),
        ("role", "shop/${value.name}"),
    ] {
        let rule = json!({"AuthMethod": "sso", "BindType": kind, "BindName": name});
        api.request("PUT", "acl/binding-rule", rule)
            .await
            .assert_status_and_body(400, "BindName");
    }
}
