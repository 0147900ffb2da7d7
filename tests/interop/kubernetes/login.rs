//! Logs workloads in with the tokens of their pods.

use std::fs;

use meshpact::{ErrorKind::Denied, Remote, Result};
use serde_json::{Value, json};

use super::api_server::ApiServer;
use crate::{api::Api, support::*};

/// Adds an auth method that binds each pod of the namespace `shop` to the service that its service
/// account names. `group` is the start of the claims' names.
async fn add_method(api: &Api, name: &str, kind: &str, config: Value, group: &str) {
    api.put(
        "acl/auth-method",
        json!({"Name": name, "Type": kind, "Config": config}),
    )
    .await;
    let rule = json!({
        "AuthMethod": name,
        "BindType": "service",
        "BindName": format!("${{{group}.name}}"),
        "Selector": format!("{group}.namespace == shop"),
    });
    api.put("acl/binding-rule", rule).await;
}

async fn connect(api: &Api, method: &str, jwt: &str) -> Result<Remote> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, jwt).unwrap();
    api.remote_builder()
        .login(method, file.path())
        .connect()
        .await
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and curl; run scripts/interop"]
async fn a_pods_token_logs_its_workload_in_until_the_pod_is_deleted() {
    let kubernetes = ApiServer::start().await;
    for namespace in ["shop", "other"] {
        kubernetes
            .request(
                "POST",
                "/api/v1/namespaces",
                json!({"metadata": {"name": namespace}}),
            )
            .await;
        kubernetes.create_pod(namespace, "web").await;
    }
    kubernetes.create_pod("other", "reviewer").await;
    let reviewer = json!({"kind": "ServiceAccount", "namespace": "other", "name": "reviewer"});
    kubernetes.grant("system:auth-delegator", reviewer).await;
    let anyone = json!({"kind": "Group", "name": "system:unauthenticated"});
    kubernetes
        .grant("system:service-account-issuer-discovery", anyone)
        .await;

    let api = Api::start_with_acls(cluster_builder("east")).await;
    let reviewer = kubernetes.pod_token("other", "reviewer", &[]).await;
    let mut review =
        json!({"Host": kubernetes.url, "CACert": kubernetes.ca, "ServiceAccountJWT": reviewer});
    add_method(
        &api,
        "as-in-consul",
        "kubernetes",
        review.clone(),
        "serviceaccount",
    )
    .await;
    review["BoundAudiences"] = json!(["mesh"]);
    add_method(&api, "review", "kubernetes", review, "serviceaccount").await;
    let claims = json!({"/kubernetes.io/namespace": "namespace", "/kubernetes.io/serviceaccount/name": "name"});
    let discovery = json!({
        "OIDCDiscoveryURL": kubernetes.url,
        "OIDCDiscoveryCACert": kubernetes.ca,
        "BoundAudiences": ["mesh"],
        "ClaimMappings": claims,
    });
    add_method(&api, "discovery", "jwt", discovery, "value").await;
    let fixed_key = json!({
        "JWTValidationPubKeys": [kubernetes.account_key],
        "BoundIssuer": kubernetes.url,
        "BoundAudiences": ["mesh"],
        "ClaimMappings": claims,
    });
    add_method(&api, "fixed-key", "jwt", fixed_key, "value").await;
    echo_service(&api.cluster, "db").await;
    api.cluster.intentions().allow("web", "db").await.unwrap();

    let for_mesh = kubernetes.pod_token("shop", "web", &["mesh"]).await;
    let for_api_server = kubernetes.pod_token("shop", "web", &[]).await;
    for (method, jwt, misaddressed) in [
        ("as-in-consul", &for_api_server, &for_mesh),
        ("review", &for_mesh, &for_api_server),
        ("discovery", &for_mesh, &for_api_server),
        ("fixed-key", &for_mesh, &for_api_server),
    ] {
        // A new role binding takes a moment to apply.
        eventually(async || connect(&api, method, jwt).await.is_ok()).await;
        let remote = connect(&api, method, jwt).await.unwrap();
        assert!(
            can_call(&workload(&remote, "web").await, "db").await,
            "{method}"
        );
        assert_error(remote.workload("db").await, Denied, "db");
        assert_error(
            connect(&api, method, misaddressed).await,
            Denied,
            "another audience",
        );
    }
    let namesake = kubernetes.pod_token("other", "web", &["mesh"]).await;
    assert_error(
        connect(&api, "review", &namesake).await,
        Denied,
        "no binding rule",
    );
    let forged = issuer::SigningKey::generate().sign(&issuer::claims_for("web"));
    assert_error(
        connect(&api, "review", &forged).await,
        Denied,
        "refused by Kubernetes",
    );

    kubernetes
        .request("DELETE", "/api/v1/namespaces/shop/pods/web", Value::Null)
        .await;
    eventually(async || connect(&api, "review", &for_mesh).await.is_err()).await;
    assert_error(
        connect(&api, "review", &for_mesh).await,
        Denied,
        "has been deleted",
    );
}
