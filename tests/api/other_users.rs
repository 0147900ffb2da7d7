//! Tests what a durable server without ACLs refuses to the other users of its machine.
//!
//! These tests run as a single user. They mark their requests with the header that an agent adds
//! when it forwards another user's request. The interop tests use a real second user.

use std::time::Duration;

use meshpact::{Cluster, Server, parts::MemoryStore};
use serde_json::{Value, json};

use crate::{harness::*, support::*};

/// Sends a request that the server or agent treats as coming from another local user.
async fn as_other_user(api: &Api, method: &str, path: &str, body: Value) -> Reply {
    send_request(
        api.address(),
        method,
        path,
        &[("x-meshpact-unprivileged", "1")],
        body.to_string(),
    )
    .await
}

#[tokio::test]
async fn keys_and_access_are_closed_to_them_and_discovery_and_locks_are_open() {
    let server = Api::start_on_store(QuotaStore::default(), "a").await;
    let agent = server
        .start_agent(server.remote_builder(), &MemoryStore::new(), "n1")
        .await;
    let allow = json!({
        "Kind": "service-intentions", "Name": "db",
        "Sources": [{"Name": "*", "Action": "allow"}],
    });
    let proxy = json!({
        "Service": "p", "Kind": "connect-proxy", "Port": 1,
        "Proxy": {"DestinationServiceName": "db"},
    });
    let sidecar = json!({"Port": 1, "Check": {"TTL": "1h"}});
    let refused = [
        ("GET", "snapshot", Value::Null),
        ("GET", "agent/connect/ca/leaf/db", Value::Null),
        ("PUT", "config", allow),
        ("DELETE", "config/service-intentions/db", Value::Null),
        ("POST", "peering/token", json!({"PeerName": "west"})),
        ("POST", "meshpact/ca/rotate", json!({})),
        ("POST", "meshpact/sign", json!({})),
        ("PUT", "snapshot", Value::Null),
        (
            "PUT",
            "agent/service/register",
            json!({"Name": "db", "Connect": {"SidecarService": sidecar}}),
        ),
        (
            "PUT",
            "agent/service/register",
            json!({"Name": "db", "Port": 1, "Connect": {"Native": true}}),
        ),
        (
            "PUT",
            "catalog/register",
            json!({"Node": "x", "Address": "10.0.0.1", "Service": proxy}),
        ),
        (
            "PUT",
            "agent/service/register",
            json!({"ID": "db-sidecar-proxy", "Name": "squatter"}),
        ),
        ("PUT", "agent/service/deregister/db", Value::Null),
        ("PUT", "catalog/deregister", json!({"Node": "x"})),
    ];
    let allowed = [
        (
            "PUT",
            "agent/service/register",
            json!({"Name": "pg", "Check": {"TTL": "1h"}}),
        ),
        ("PUT", "agent/check/pass/service:pg", Value::Null),
        ("GET", "health/service/pg", Value::Null),
        ("PUT", "session/create", json!({})),
        ("PUT", "kv/leader", json!(1)),
        ("GET", "kv/leader", Value::Null),
        ("GET", "connect/ca/roots", Value::Null),
    ];
    for node in [&server, &agent] {
        for (method, path, body) in refused.clone() {
            as_other_user(node, method, path, body.clone())
                .await
                .assert_status_and_body(403, "--acl");
            assert_ne!(
                node.request(method, path, body).await.status,
                403,
                "{method} {path} as the owner"
            );
        }
        for (method, path, body) in allowed.clone() {
            assert_eq!(
                as_other_user(node, method, path, body).await.status,
                200,
                "{method} {path}"
            );
        }
    }
}

/// Returns the state that the agent `agent_id` would send for a node with `services`.
fn node_state(agent_id: &str, address: &str, services: &[&Value]) -> Value {
    let services: Vec<_> = services
        .iter()
        .map(|service| json!({"Service": service, "Checks": []}))
        .collect();
    json!({
        "AgentID": agent_id, "Address": address, "Port": 1, "Version": "",
        "Checks": [], "Services": services,
    })
}

#[tokio::test]
async fn other_users_cannot_change_mesh_instances_through_their_node() {
    let server = Api::start_on_store(QuotaStore::default(), "a").await;
    let sidecar = json!({
        "ID": "sidecar", "Service": "sidecar", "Kind": "connect-proxy", "Port": 1,
        "Proxy": {"DestinationServiceName": "db"},
    });
    let gateway = json!({"ID": "gateway", "Service": "gateway", "Kind": "mesh-gateway", "Port": 1});
    let native =
        json!({"ID": "native", "Service": "native", "Port": 1, "Connect": {"Native": true}});
    // Each instance is alone on a node, which has the instance's name.
    let instances = [sidecar, gateway, native];
    for service in &instances {
        let path = format!("meshpact/node/{}", json_string(&service["ID"]));
        let response = server
            .put(&path, node_state("1", "10.0.0.1", &[service]))
            .await;
        assert_eq!(response["Refused"], json!({}));
    }
    // Once the leases have lapsed, another agent can take over the nodes.
    let clock = Clock::pause();
    let all_failed = eventually(async || {
        metric_value(
            server.server.metrics(),
            "meshpact_members{status=\"failed\"}",
        ) == 3.0
    });
    clock.run(Duration::from_secs(1), all_failed).await;

    for service in &instances {
        let name = json_string(&service["ID"]);
        let node_path = format!("meshpact/node/{name}");
        let leave_path = format!("{node_path}?id=1");
        let force_leave_path = format!("agent/force-leave/{name}");
        let ordinary = json!({"ID": name, "Service": name});
        let requests = [
            // Delete the instance, replace it, or move it to another address.
            ("PUT", &*node_path, node_state("2", "10.0.0.1", &[])),
            ("PUT", &node_path, node_state("1", "10.0.0.1", &[])),
            ("PUT", &node_path, node_state("2", "10.0.0.1", &[&ordinary])),
            ("PUT", &node_path, node_state("2", "10.0.0.2", &[service])),
            ("DELETE", &leave_path, Value::Null),
            ("PUT", &force_leave_path, Value::Null),
            ("PUT", "catalog/deregister", json!({"Node": name})),
            (
                "PUT",
                "catalog/deregister",
                json!({"Node": name, "ServiceID": name}),
            ),
            (
                "PUT",
                "catalog/register",
                json!({"Node": name, "Address": "10.0.0.2"}),
            ),
            (
                "PUT",
                "catalog/register",
                json!({"Node": name, "Address": "10.0.0.1", "Service": ordinary}),
            ),
        ];
        let listing = format!("catalog/node/{name}");
        let before = server.get_json(&listing).await;
        for (method, path, body) in requests {
            let request = format!("{method} {path} {body}");
            let response = as_other_user(&server, method, path, body).await;
            assert_eq!(response.status, 403, "{request}");
            assert_eq!(server.get_json(&listing).await, before, "{request}");
        }

        // Another user may still add an ordinary service, and the owner may take over the node.
        let registration =
            json!({"Node": name, "Address": "10.0.0.1", "Service": {"Service": "pg"}});
        as_other_user(&server, "PUT", "catalog/register", registration)
            .await
            .json();
        server
            .put(&node_path, node_state("2", "10.0.0.2", &[]))
            .await;
        assert_eq!(server.get_json(&listing).await["Services"], json!({}));
    }

    // A node that has only ordinary services stays open to other users.
    let ordinary = json!({"ID": "pg", "Service": "pg"});
    let allowed = [
        (
            "PUT",
            "meshpact/node/n1",
            node_state("3", "10.0.0.3", &[&ordinary]),
        ),
        (
            "PUT",
            "catalog/register",
            json!({"Node": "n1", "Address": "10.0.0.4"}),
        ),
        ("DELETE", "meshpact/node/n1?id=3", Value::Null),
    ];
    for (method, path, body) in allowed {
        as_other_user(&server, method, path, body).await.json();
    }
}

#[tokio::test]
async fn a_health_check_cannot_fetch_a_key_for_them() {
    let server = Api::start_on_store(QuotaStore::default(), "a").await;
    let agent = server
        .start_agent(server.remote_builder(), &MemoryStore::new(), "n1")
        .await;
    for (name, target) in [("direct", &server), ("through-agent", &agent)] {
        let url = format!("http://{}/v1/agent/connect/ca/leaf/db", target.address());
        let header = json!({"Connection": ["x-meshpact-unprivileged"]});
        let check = json!({"Name": name, "HTTP": url, "Header": header, "Interval": "1h"});
        as_other_user(&server, "PUT", "agent/check/register", check)
            .await
            .json();
        let output = async || json_string(&server.get_json("agent/checks").await[name]["Output"]);
        eventually(async || !output().await.is_empty()).await;
        assert!(
            output().await.contains("403 Forbidden"),
            "{}",
            output().await
        );
    }
}

#[tokio::test]
async fn an_in_memory_or_insecure_server_does_not_restrict_other_users() {
    let cluster = Cluster::builder("east")
        .store(QuotaStore::default())
        .start()
        .await
        .unwrap();
    let server = Server::builder(&cluster)
        .insecure_without_acl()
        .bind("127.0.0.1:0")
        .await
        .unwrap();
    for api in [
        Api {
            cluster,
            server,
            admin_token: String::new(),
        },
        Api::start("east").await,
    ] {
        assert_eq!(
            as_other_user(&api, "GET", "snapshot", Value::Null)
                .await
                .status,
            200
        );
    }
}
