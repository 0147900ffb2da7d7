//! Tests the default token and the DNS token, which are set separately on each server or agent.

use hickory_proto::rr::RecordType::A;
use meshpact::parts::MemoryStore;
use serde_json::{Value, json};

use crate::{dns::query_over_tcp, harness::*, support::*};

const DISCOVERY_RULES: &str =
    r#"service_prefix "" { policy = "read" }  node_prefix "" { policy = "read" }"#;
const READ_KEYS_RULES: &str = r#"key_prefix "" { policy = "read" }"#;

async fn start_agent_with_token(server: &Api, store: &MemoryStore, node: &str) -> Api {
    let token = server
        .create_token_with_rules(
            "default",
            &[
                DISCOVERY_RULES,
                &format!(r#"node "{node}" {{ policy = "write" }}"#),
            ],
        )
        .await;
    server
        .start_agent(server.remote_builder().token(&token), store, node)
        .await
}

async fn status_without_token(api: &Api, path: &str) -> u16 {
    send_request(api.address(), "GET", path, &[], String::new())
        .await
        .status
}

async fn resolves_db(api: &Api) -> bool {
    !query_over_tcp(api, "db.service.consul", A)
        .await
        .answers
        .is_empty()
}

#[tokio::test]
async fn a_default_token_applies_only_on_the_node_where_it_is_set() {
    let server = Api::start_with_acls(cluster_builder("east")).await;
    server.put("kv/a", json!("secret")).await;
    let reader = server
        .create_token_with_rules("default", &[READ_KEYS_RULES])
        .await;
    let agents = [
        start_agent_with_token(&server, &MemoryStore::new(), "n1").await,
        start_agent_with_token(&server, &MemoryStore::new(), "n2").await,
    ];
    let nodes = [&server, &agents[0], &agents[1]];
    for (chosen, node) in nodes.iter().enumerate() {
        node.request("PUT", "agent/token/default", json!({"Token": "mistyped"}))
            .await
            .assert_status_and_body(400, "not the secret");
        node.put("agent/token/default", json!({"Token": reader}))
            .await;
        for (number, other) in nodes.iter().enumerate() {
            let expected = if number == chosen { 200 } else { 403 };
            assert_eq!(
                status_without_token(other, "kv/a").await,
                expected,
                "set at {chosen}, asked at {number}"
            );
        }
        let token_self =
            send_request(node.address(), "GET", "acl/token/self", &[], String::new()).await;
        assert!(
            token_self.status == 200 && !token_self.text.contains(&reader),
            "{token_self:?}"
        );
        node.put("agent/token/default", json!({"Token": ""})).await;
        assert_eq!(status_without_token(node, "kv/a").await, 403);
    }
}

#[tokio::test]
async fn a_blocking_query_is_denied_once_the_default_token_is_unset() {
    let server = Api::start_with_acls(cluster_builder("east")).await;
    server.put("kv/a", json!("secret")).await;
    let reader = server
        .create_token_with_rules("default", &[READ_KEYS_RULES])
        .await;
    let blocking_path = format!("kv/a?index={}", server.get("kv/a").await.index());
    for node in [
        &start_agent_with_token(&server, &MemoryStore::new(), "n1").await,
        &server,
    ] {
        node.put("agent/token/default", json!({"Token": reader}))
            .await;
        let unset = async {
            assert_eq!(status_without_token(node, "kv/a").await, 200);
            node.put("agent/token/default", json!({"Token": ""})).await;
        };
        let (status, ()) = tokio::join!(status_without_token(node, &blocking_path), unset);
        assert_eq!(status, 403);
    }
}

#[tokio::test]
async fn a_dns_token_applies_only_to_dns_on_the_node_where_it_is_set() {
    let server = Api::start_with_acls(cluster_builder("east")).await;
    server
        .register(json!({"Name": "db", "Address": "10.0.0.1"}))
        .await;
    let token = server
        .create_token_with_rules("default", &[DISCOVERY_RULES])
        .await;
    let store = MemoryStore::new();
    let first = start_agent_with_token(&server, &store, "n1").await;
    let second = start_agent_with_token(&server, &MemoryStore::new(), "n2").await;

    first
        .remote_with_token(&first.admin_token, "default")
        .await
        .acl()
        .set_dns_token(&token)
        .await
        .unwrap();
    assert_eq!(
        [
            resolves_db(&server).await,
            resolves_db(&first).await,
            resolves_db(&second).await
        ],
        [false, true, false]
    );
    server.put("agent/token/dns", json!({"Token": token})).await;
    assert_eq!(
        [resolves_db(&server).await, resolves_db(&second).await],
        [true, false]
    );
    for node in [&server, &first] {
        let listed = send_request(
            node.address(),
            "GET",
            "health/service/db",
            &[],
            String::new(),
        )
        .await;
        assert_eq!(listed.json(), Value::Array(Vec::new()));
    }

    drop(first);
    assert!(
        resolves_db(&start_agent_with_token(&server, &store, "n1").await).await,
        "the agent has forgotten its token"
    );
}
