//! The default and DNS tokens, which belong to one server or agent.

use hickory_proto::rr::RecordType::A;
use meshpact::parts::MemoryStore;
use serde_json::{Value, json};

use crate::{dns::ask, harness::*, support::*};

const DISCOVERY: &str =
    r#"service_prefix "" { policy = "read" }  node_prefix "" { policy = "read" }"#;
const KEYS: &str = r#"key_prefix "" { policy = "read" }"#;

async fn agent(server: &Api, store: &MemoryStore, node: &str) -> Api {
    let token = server
        .token(
            "default",
            &[
                DISCOVERY,
                &format!(r#"node "{node}" {{ policy = "write" }}"#),
            ],
        )
        .await;
    server
        .start_agent(server.as_server().token(&token), store, node)
        .await
}

async fn status_without_token(api: &Api, path: &str) -> u16 {
    exchange(api.address(), "GET", path, &[], String::new())
        .await
        .status
}

async fn resolves(api: &Api) -> bool {
    !ask(api, "db.service.consul", A).await.answers.is_empty()
}

#[tokio::test]
async fn a_default_token_opens_only_the_node_that_it_is_set_at() {
    let server = Api::guarded(builder("east")).await;
    server.put("kv/a", json!("secret")).await;
    let reader = server.token("default", &[KEYS]).await;
    let agents = [
        agent(&server, &MemoryStore::new(), "n1").await,
        agent(&server, &MemoryStore::new(), "n2").await,
    ];
    let nodes = [&server, &agents[0], &agents[1]];
    for (chosen, node) in nodes.iter().enumerate() {
        node.call("PUT", "agent/token/default", json!({"Token": "mistyped"}))
            .await
            .is(400, "not the secret");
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
        let own = exchange(node.address(), "GET", "acl/token/self", &[], String::new()).await;
        assert!(own.status == 200 && !own.text.contains(&reader), "{own:?}");
        node.put("agent/token/default", json!({"Token": ""})).await;
        assert_eq!(status_without_token(node, "kv/a").await, 403);
    }
}

#[tokio::test]
async fn a_waiting_query_does_not_outlive_the_default_token() {
    let server = Api::guarded(builder("east")).await;
    server.put("kv/a", json!("secret")).await;
    let reader = server.token("default", &[KEYS]).await;
    let waiting = format!("kv/a?index={}", server.get("kv/a").await.index());
    for node in [&agent(&server, &MemoryStore::new(), "n1").await, &server] {
        node.put("agent/token/default", json!({"Token": reader}))
            .await;
        let unset = async {
            assert_eq!(status_without_token(node, "kv/a").await, 200);
            node.put("agent/token/default", json!({"Token": ""})).await;
        };
        assert_eq!(
            tokio::join!(status_without_token(node, &waiting), unset).0,
            403
        );
    }
}

#[tokio::test]
async fn a_dns_token_opens_dns_on_one_node_and_nothing_in_the_api() {
    let server = Api::guarded(builder("east")).await;
    server
        .register(json!({"Name": "db", "Address": "10.0.0.1"}))
        .await;
    let token = server.token("default", &[DISCOVERY]).await;
    let store = MemoryStore::new();
    let first = agent(&server, &store, "n1").await;
    let second = agent(&server, &MemoryStore::new(), "n2").await;

    first
        .remote_as(&first.admin, "default")
        .await
        .acl()
        .set_dns_token(&token)
        .await
        .unwrap();
    assert_eq!(
        [
            resolves(&server).await,
            resolves(&first).await,
            resolves(&second).await
        ],
        [false, true, false]
    );
    server.put("agent/token/dns", json!({"Token": token})).await;
    assert_eq!(
        [resolves(&server).await, resolves(&second).await],
        [true, false]
    );
    for node in [&server, &first] {
        let listed = exchange(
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
        resolves(&agent(&server, &store, "n1").await).await,
        "the agent has forgotten its token"
    );
}
