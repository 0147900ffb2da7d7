//! Tests the `/v1/agent/` endpoints, which manage the services and checks on a server's own node.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::{harness::*, support::*};

const SECOND: Duration = Duration::from_secs(1);

/// Returns the registration of a `db` instance with a sidecar. The sidecar's TTL check replaces its
/// default check, which would dial the port that the server assigns.
fn db_with_sidecar(id: &str) -> Value {
    let sidecar = json!({"Check": {"TTL": "1h"}});
    json!({
        "Name": "db",
        "ID": id,
        "Port": 1,
        "Tags": ["t"],
        "Meta": {"k": "v"},
        "Connect": {"SidecarService": sidecar},
    })
}

#[tokio::test]
async fn a_sidecar_inherits_from_its_service_and_keeps_the_lowest_free_port() {
    let api = Api::start("east").await;
    let sidecar_port = async |id| {
        api.get_json(&format!("agent/service/{id}-sidecar-proxy"))
            .await["Port"]
            .take()
    };
    for id in ["a", "b"] {
        api.register(db_with_sidecar(id)).await;
    }
    let sidecar = api.get_json("agent/service/a-sidecar-proxy").await;
    for (pointer, value) in [
        ("/Kind", json!("connect-proxy")),
        ("/Service", json!("db-sidecar-proxy")),
        ("/Port", json!(21000)),
        ("/Tags", json!(["t"])),
        ("/Meta", json!({"k": "v"})),
        ("/Proxy/DestinationServiceName", json!("db")),
        ("/Proxy/DestinationServiceID", json!("a")),
        ("/Proxy/LocalServiceAddress", json!("127.0.0.1")),
        ("/Proxy/LocalServicePort", json!(1)),
    ] {
        assert_eq!(sidecar.pointer(pointer), Some(&value), "{pointer}");
    }
    api.put("agent/service/deregister/a", Value::Null).await;
    api.register(db_with_sidecar("b")).await;
    assert_eq!(
        api.list_field("health/connect/db", "/Service/Port").await,
        json!([21001])
    );

    join_all(["c", "d", "e"].map(|id| api.register(db_with_sidecar(id)))).await;
    let mut ports = join_all(["c", "d", "e"].map(&sidecar_port)).await;
    ports.sort_by_key(Value::as_u64);
    assert_eq!(ports, [21000, 21002, 21003]);
}

#[tokio::test]
async fn a_sidecar_gets_a_tcp_check_and_an_alias_check_of_its_service() {
    let api = Api::start("east").await;
    let (socket, address) = closed_port();
    let sidecar = json!({"SidecarService": {"Port": address.port()}});
    api.register(json!({
        "Name": "db",
        "Address": "127.0.0.1",
        "Port": 1,
        "Check": {"TTL": "1h"},
        "Connect": sidecar,
    }))
    .await;
    let tcp_check = "service:db-sidecar-proxy:1";
    let alias_check = "service:db-sidecar-proxy:2";
    assert_eq!(
        [
            api.check_status(tcp_check).await,
            api.check_status(alias_check).await
        ],
        ["critical", "critical"]
    );
    let _listener = socket.listen(16).unwrap();
    api.wait_for_check_status(tcp_check, "passing").await;
    for (verb, status) in [
        ("pass", "passing"),
        ("warn", "warning"),
        ("fail", "critical"),
    ] {
        api.put(&format!("agent/check/{verb}/service:db"), Value::Null)
            .await;
        api.wait_for_check_status(alias_check, status).await;
    }
    api.request("PUT", &format!("agent/check/pass/{tcp_check}"), Value::Null)
        .await
        .assert_status_and_body(400, "not a TTL check");
}

#[tokio::test]
async fn registering_again_keeps_statuses_and_unmentioned_checks() {
    let api = Api::start("east").await;
    let db = json!({"Name": "db", "Checks": [{"TTL": "1h"}]});
    api.register(db.clone()).await;
    api.put(
        "agent/check/register",
        json!({"Name": "disk", "ServiceID": "db", "TTL": "1h"}),
    )
    .await;
    api.put(
        "agent/check/update/service:db",
        json!({"Status": "warning", "Output": "slow"}),
    )
    .await;
    api.request("PUT", "agent/check/update/disk", json!({"Status": "fine"}))
        .await
        .assert_status_and_body(400, "Status");
    api.register(db.clone()).await;
    assert_eq!(
        [
            api.check_status("service:db").await,
            api.check_status("disk").await
        ],
        ["warning", "critical"]
    );
    let conflicting_service = json!({"Name": "web", "Check": {"CheckID": "disk", "TTL": "1h"}});
    api.request("PUT", "agent/service/register", conflicting_service)
        .await
        .assert_status_and_body(409, "another service");
    api.put("agent/service/register?replace-existing-checks", db)
        .await;
    assert_eq!(
        api.list_field("health/checks/db", "/Output").await,
        json!(["slow"])
    );
    api.put("agent/check/deregister/service:db", Value::Null)
        .await;
    api.request("PUT", "agent/check/pass/service:db", Value::Null)
        .await
        .assert_status_and_body(404, "no check");
}

#[tokio::test]
async fn a_ttl_expires_and_a_service_that_stays_critical_is_deregistered() {
    let clock = Clock::pause();
    let api = Api::start("east").await;
    api.register(
        json!({"Name": "db", "Check": {"TTL": "10s", "DeregisterCriticalServiceAfter": "1s"}}),
    )
    .await;
    for _ in 0..10 {
        api.put("agent/check/pass/service:db", Value::Null).await;
        clock.advance(9 * SECOND).await;
        assert_eq!(api.check_status("service:db").await, "passing");
    }
    clock.advance(2 * SECOND).await;
    api.wait_for_check_status("service:db", "critical").await;
    // `DeregisterCriticalServiceAfter` is raised from one second to its minimum of a minute.
    clock.advance(58 * SECOND).await;
    assert_eq!(
        api.check_status("service:db").await,
        "critical",
        "the floor is a minute"
    );
    clock.advance(3 * SECOND).await;
    eventually(async || api.get_json("agent/services").await == json!({})).await;
}

#[tokio::test]
async fn a_ttl_expires_after_its_service_has_moved_to_another_namespace() {
    let clock = Clock::pause();
    let api = Api::start("east").await;
    for namespace in ["b", "a", "c"] {
        let check = json!({"TTL": "10s", "Status": "passing"});
        api.register(json!({"Name": "db", "Namespace": namespace, "Check": check}))
            .await;
        let status = async || {
            api.list_field(&format!("health/checks/db?ns={namespace}"), "/Status")
                .await
        };
        clock.advance(9 * SECOND).await;
        assert_eq!(status().await, json!(["passing"]));
        clock.advance(2 * SECOND).await;
        eventually(async || status().await == json!(["critical"])).await;
        api.put(
            &format!("agent/service/deregister/db?ns={namespace}"),
            Value::Null,
        )
        .await;
    }
}

#[tokio::test]
async fn a_tcp_check_changes_status_only_after_enough_consecutive_results() {
    let clock = Clock::pause();
    let api = Api::start("east").await;
    let (socket, address) = closed_port();
    let listener = socket.listen(16).unwrap();
    let check =
        json!({"TCP": address, "Interval": "5s", "Timeout": "1h", "SuccessBeforePassing": 3});
    api.register(json!({"Name": "up", "Check": check})).await;
    for _ in 0..2 {
        clock.run(SECOND / 10, listener.accept()).await.unwrap();
        assert_eq!(api.check_status("service:up").await, "critical");
    }
    clock.run(SECOND / 10, listener.accept()).await.unwrap();
    api.wait_for_check_status("service:up", "passing").await;

    let (_reserved, closed_address) = closed_port();
    let start = tokio::time::Instant::now();
    let check = json!({
        "TCP": closed_address,
        "Interval": "5s",
        "Status": "passing",
        "FailuresBeforeCritical": 3,
    });
    api.register(json!({"Name": "down", "Check": check})).await;
    clock
        .run(
            SECOND / 10,
            api.wait_for_check_status("service:down", "critical"),
        )
        .await;
    assert!(start.elapsed() >= 10 * SECOND);
}

#[tokio::test]
async fn alias_checks_that_refer_to_each_other_converge() {
    let api = Api::start("east").await;
    let alias = |id: &str, service: &str| json!({"CheckID": id, "AliasService": service});
    let ttl_check = json!({"CheckID": "own", "TTL": "1h"});
    api.register(json!({"Name": "a", "Checks": [alias("a-b", "b"), ttl_check]}))
        .await;
    api.register(json!({"Name": "b", "Checks": [alias("b-a", "a")]}))
        .await;
    for (verb, status) in [
        ("pass", "passing"),
        ("fail", "critical"),
        ("pass", "passing"),
    ] {
        api.put(&format!("agent/check/{verb}/own"), Value::Null)
            .await;
        api.wait_for_check_status("a-b", status).await;
        api.wait_for_check_status("b-a", status).await;
    }
}

#[tokio::test]
async fn a_sidecar_lookup_by_service_name_fails_and_suggests_the_id() {
    let api = Api::start("east").await;
    api.register(db_with_sidecar("db-1")).await;
    assert_error(
        api.remote().await.sidecar_for("db").await,
        meshpact::ErrorKind::NotFound,
        r#"has the ID "db-1""#,
    );
}
