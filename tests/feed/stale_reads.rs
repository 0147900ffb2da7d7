//! Tests which `?stale` reads an agent serves from its own view.

use std::{pin::pin, time::Duration};

use serde_json::{Value, json};

use crate::{api::Api, harness::*, support::*};

async fn start_server() -> Api {
    let server = Api::start_with_acls(cluster_builder("east")).await;
    register(&server.cluster, "db", 1).await;
    register(&server.cluster, "api", 2).await;
    server
}

/// Returns whether the agent has forwarded a discovery request since the last call.
fn has_forwarded(agent: &TappedAgent) -> bool {
    let sent = agent.tap.take_sent();
    sent.contains("/v1/health/") || sent.contains("/v1/catalog/")
}

#[tokio::test]
async fn an_agent_gives_the_servers_answer_to_a_stale_read_without_asking_for_it() {
    let server = start_server().await;
    let agent = TappedAgent::start(&server).await;
    let reader = Reader::create(&server, &["db"]).await;
    for token in [&server.admin_token, &reader.secret, ""] {
        for path in [
            "health/service/db?stale",
            "health/service/api?stale",
            "health/service/absent?stale",
            "health/checks/db?stale",
            "catalog/service/db?stale",
            "catalog/services?stale",
        ] {
            let read = async |node: &Api| {
                let reply = node.request_with_token(token, "GET", path, Value::Null);
                reply.await.json()
            };
            assert_eq!(read(&agent.api).await, read(&server).await, "{path}");
        }
    }
    assert!(!has_forwarded(&agent));

    agent.api.get_json("health/service/db").await;
    assert!(has_forwarded(&agent));
}

#[tokio::test]
async fn a_blocking_stale_read_waits_at_the_agent_for_a_change_to_its_service() {
    let server = start_server().await;
    let agent = TappedAgent::start(&server).await;
    let index = agent.api.get("health/service/db?stale").await.index();
    let path = format!("health/service/db?stale&index={index}");
    let mut reading = pin!(agent.api.get(&path));
    for port in [3, 4] {
        let early = tokio::time::timeout(Duration::from_millis(100), &mut reading).await;
        assert!(early.is_err(), "{early:?}");
        register(&server.cluster, "api", port).await;
        agent.catch_up().await;
    }
    register(&server.cluster, "db", 5).await;
    let reply = reading.await;
    assert_eq!(reply.json().as_array().unwrap().len(), 2);
    assert!(reply.index() > index);
    assert!(!has_forwarded(&agent));
}

#[tokio::test]
async fn a_stale_read_is_forwarded_if_the_agent_sees_less_than_its_client() {
    let server = start_server().await;
    for rules in [
        r#"service "api" { policy = "read" }"#,
        r#"service_prefix "" { policy = "read" }  service "db" { policy = "deny" }"#,
        r#"service_prefix "" { policy = "read" }  node "127.0.0.1" { policy = "deny" }"#,
    ] {
        let agent = TappedAgent::with_rules(&server, rules).await;
        let ports = agent
            .api
            .list_field("health/service/db?stale", "/Service/Port");
        assert_eq!(ports.await, json!([1]), "{rules}");
        assert!(has_forwarded(&agent), "{rules}");
        agent.api.server.shutdown(Duration::from_secs(5)).await;
    }
}
