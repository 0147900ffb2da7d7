//! What a durable server without ACLs keeps from the other users of its machine.
//!
//! These tests run as one user, so they mark their requests as an agent marks those of another user. The interop
//! tests have a real one.

use meshpact::{Cluster, Server, parts::MemoryStore};
use serde_json::{Value, json};

use crate::{harness::*, support::*};

async fn as_other_user(api: &Api, method: &str, path: &str, body: Value) -> Reply {
    exchange(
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
    let server = Api::on_store(QuotaStore::default(), "a").await;
    let agent = server
        .start_agent(server.as_server(), &MemoryStore::new(), "n1")
        .await;
    let allow = json!({"Kind": "service-intentions", "Name": "db", "Sources": [{"Name": "*", "Action": "allow"}]});
    let proxy = json!({"Service": "p", "Kind": "connect-proxy", "Port": 1, "Proxy": {"DestinationServiceName": "db"}});
    let sidecar = json!({"Port": 1, "Check": {"TTL": "1h"}});
    let closed = [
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
    let open = [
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
        for (method, path, body) in closed.clone() {
            as_other_user(node, method, path, body.clone())
                .await
                .is(403, "--acl");
            assert_ne!(
                node.call(method, path, body).await.status,
                403,
                "{method} {path} as the owner"
            );
        }
        for (method, path, body) in open.clone() {
            assert_eq!(
                as_other_user(node, method, path, body).await.status,
                200,
                "{method} {path}"
            );
        }
    }
}

#[tokio::test]
async fn a_health_check_cannot_fetch_a_key_for_them() {
    let server = Api::on_store(QuotaStore::default(), "a").await;
    let agent = server
        .start_agent(server.as_server(), &MemoryStore::new(), "n1")
        .await;
    for (name, target) in [("direct", &server), ("through-agent", &agent)] {
        let url = format!("http://{}/v1/agent/connect/ca/leaf/db", target.address());
        let header = json!({"Connection": ["x-meshpact-unprivileged"]});
        let check = json!({"Name": name, "HTTP": url, "Header": header, "Interval": "1h"});
        as_other_user(&server, "PUT", "agent/check/register", check)
            .await
            .json();
        let output = async || text(&server.read("agent/checks").await[name]["Output"]);
        eventually(async || !output().await.is_empty()).await;
        assert!(
            output().await.contains("403 Forbidden"),
            "{}",
            output().await
        );
    }
}

#[tokio::test]
async fn a_server_in_memory_or_one_that_opts_out_is_open_to_them() {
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
            admin: String::new(),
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
