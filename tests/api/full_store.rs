//! Tests a store that is full and refuses writes. Reads must keep working, and an instance that has
//! failed must not stay passing.

use std::time::Duration;

use meshpact::{
    Cluster, Consumer, ErrorKind, Remote, Target,
    model::{Check, Health},
    parts::{MemoryStore, Store},
};
use serde_json::{Value, json};

use crate::{
    harness::*,
    sessions::{create_session, is_alive},
    support::*,
};

fn service_with_ttl(name: &str, ttl: &str) -> Value {
    json!({"Name": name, "Check": {"CheckID": name, "TTL": ttl, "Status": "passing"}})
}

fn is_writable(api: &Api) -> bool {
    metric_value(api.server.metrics(), "meshpact_store_writable") == 1.0
}

#[tokio::test]
async fn a_server_starts_on_a_full_store_serves_reads_and_reports_it_unwritable() {
    for store in [QuotaStore::default(), QuotaStore::shared()] {
        let api = Api::start_on_store(store.clone(), "a").await;
        api.put("kv/color", json!("red")).await;
        assert!(is_writable(&api));
        store.set_full(true);
        api.request("PUT", "kv/color", json!("blue"))
            .await
            .assert_status_and_body(503, "full");
        assert!(!is_writable(&api));

        api.cluster.shutdown(Duration::from_secs(5)).await;
        let api = Api::start_on_store(store.clone(), "a").await;
        assert_eq!(api.get("kv/color?raw&consistent").await.text, "red");
        assert_eq!(api.get("snapshot").await.status, 200);

        store.set_full(false);
        eventually(async || {
            is_writable(&api) && api.cluster.is_leader() && api.is_passing("consul").await
        })
        .await;
        api.put("kv/color", json!("blue")).await;
    }
}

#[tokio::test]
async fn a_failing_check_is_shown_at_once_and_stored_when_there_is_room() {
    let store = QuotaStore::default();
    let api = Api::start_on_store(store.clone(), "a").await;
    let (socket, address) = closed_port();
    let listener = socket.listen(64).unwrap();
    api.register(
        json!({"Name": "probed", "Check": {"TCP": address, "Interval": "1s", "Status": "passing"}}),
    )
    .await;
    for name in ["reported", "healthy", "recovered"] {
        api.register(service_with_ttl(name, "1h")).await;
    }
    let external = |status| {
        json!({
            "Node": "far",
            "Address": "10.0.0.9",
            "Service": {"Service": "external"},
            "Check": {"CheckID": "external", "ServiceID": "external", "Status": status},
        })
    };
    api.put("catalog/register", external("passing")).await;
    let blocking_path = format!(
        "health/service/probed?passing&index={}",
        api.get("health/service/probed?passing").await.index()
    );
    api.register(service_with_ttl("lapsed", "2s")).await;

    store.set_full(true);
    drop(listener);
    assert_eq!(api.get_json(&blocking_path).await, json!([]));
    api.request("PUT", "catalog/register", external("critical"))
        .await
        .assert_status_and_body(503, "full");
    for report in [
        "fail/reported",
        "pass/healthy",
        "fail/recovered",
        "pass/recovered",
    ] {
        api.put(&format!("agent/check/{report}"), Value::Null).await;
    }
    eventually(async || !api.is_passing("lapsed").await).await;
    let expected = [
        ("probed", false),
        ("reported", false),
        ("external", false),
        ("lapsed", false),
        ("healthy", true),
        ("recovered", true),
    ];
    for (name, is_passing) in expected {
        assert_eq!(api.is_passing(name).await, is_passing, "{name}");
    }

    store.set_full(false);
    let reader = Cluster::builder("east").store(store).start().await.unwrap();
    for (name, is_passing) in expected {
        wait_for_value(reader.catalog().instances(name).await, |instances| {
            (instances[0].health() == Health::Passing) == is_passing
        })
        .await;
    }
}

#[tokio::test]
async fn a_failure_set_through_the_rust_api_is_visible_while_the_store_is_full() {
    let store = QuotaStore::default();
    let east = Cluster::builder("east")
        .store(store.clone())
        .start()
        .await
        .unwrap();
    let db = instance("db", 1).with_health(Health::Passing);
    east.catalog().register(db.clone()).await.unwrap();
    store.set_full(true);
    let failed = Check::for_service(&db.service.id, Health::Critical);
    assert_error(
        east.catalog().set_check(&db.key(), failed).await,
        ErrorKind::Unavailable,
        "full",
    );
    assert_eq!(
        east.catalog().instances("db").await.unwrap().get()[0].health(),
        Health::Critical
    );
}

#[tokio::test]
async fn a_deregistered_instance_is_critical_until_it_can_be_removed() {
    let store = QuotaStore::default();
    let api = Api::start_on_store(store.clone(), "a").await;
    for name in ["gone", "returned"] {
        api.register(service_with_ttl(name, "1h")).await;
    }

    store.set_full(true);
    for name in ["gone", "returned"] {
        api.request(
            "PUT",
            &format!("agent/service/deregister/{name}"),
            Value::Null,
        )
        .await
        .assert_status_and_body(503, "full");
        assert!(!api.is_passing(name).await);
    }
    api.register(service_with_ttl("returned", "1h")).await;
    store.set_full(false);
    eventually(async || api.get_json("catalog/service/gone").await == json!([])).await;
    assert!(api.is_passing("returned").await);
}

#[tokio::test]
async fn a_failed_or_withdrawn_import_is_visible_at_once_and_stored_when_there_is_room() {
    let store = QuotaStore::default();
    let east = cluster("east").await;
    let west = cluster_builder("west")
        .store(store.clone())
        .start()
        .await
        .unwrap();
    peer(&east, &west).await;
    for name in ["db", "api"] {
        east.catalog()
            .register(instance(name, 1).with_health(Health::Passing))
            .await
            .unwrap();
        export_and_allow(&east, name, "west").await;
        wait_for_ports(&west, Target::peer("east", name), &[1]).await;
    }

    store.set_full(true);
    east.catalog()
        .register(instance("db", 1).with_health(Health::Critical))
        .await
        .unwrap();
    east.exports()
        .remove("api", Consumer::peer("west"))
        .await
        .unwrap();
    let wait_for_both_changes = async |cluster: &Cluster| {
        wait_for_value(
            cluster
                .catalog()
                .instances(Target::peer("east", "db"))
                .await,
            |instances| instances[0].health() == Health::Critical,
        )
        .await;
        wait_for_ports(cluster, Target::peer("east", "api"), &[]).await;
    };
    wait_for_both_changes(&west).await;

    store.set_full(false);
    let is_withdrawal_stored = async || {
        !store
            .snapshot()
            .await
            .unwrap()
            .entries
            .iter()
            .any(|entry| entry.key.ends_with(b"east/default/api"))
    };
    eventually(is_withdrawal_stored).await;
    wait_for_both_changes(&west).await;
}

#[tokio::test]
async fn a_failure_at_an_agent_reaches_a_server_that_the_agent_is_not_connected_to() {
    let store = QuotaStore::shared();
    let connected_server = Api::start_on_store(store.clone(), "a").await;
    let other_server = Api::start_on_store(store.clone(), "b").await;
    let agent = connected_server
        .start_agent(connected_server.remote_builder(), &MemoryStore::new(), "n1")
        .await;
    agent.register(service_with_ttl("db", "1h")).await;
    assert!(other_server.is_passing("db").await);
    store.set_full(true);
    agent.put("agent/check/fail/db", Value::Null).await;
    eventually(async || !other_server.is_passing("db").await).await;
}

#[tokio::test]
async fn every_server_shows_failures_from_agents_and_from_other_servers() {
    let store = QuotaStore::shared();
    let servers = [
        Api::start_on_store(store.clone(), "a").await,
        Api::start_on_store(store.clone(), "b").await,
    ];
    let addresses =
        Remote::builder().address(format!("{},{}", servers[0].address(), servers[1].address()));
    let agent = servers[0]
        .start_agent(addresses, &MemoryStore::new(), "n1")
        .await;
    for name in ["failing", "removed", "healthy"] {
        agent.register(service_with_ttl(name, "1h")).await;
    }
    servers[1]
        .register(service_with_ttl("at-server", "1h"))
        .await;
    let wait_on_all_servers = async |name: &str, is_passing: bool| {
        for server in &servers {
            eventually(async || server.is_passing(name).await == is_passing).await;
        }
    };

    store.set_full(true);
    agent.put("agent/check/fail/failing", Value::Null).await;
    wait_on_all_servers("failing", false).await;
    agent.put("agent/check/pass/failing", Value::Null).await;
    wait_on_all_servers("failing", true).await;
    agent
        .put("agent/service/deregister/removed", Value::Null)
        .await;
    wait_on_all_servers("removed", false).await;
    servers[1]
        .put("agent/check/fail/at-server", Value::Null)
        .await;
    wait_on_all_servers("at-server", false).await;

    wait_on_all_servers("healthy", true).await;
    drop(agent);
    wait_on_all_servers("healthy", false).await;
}

#[tokio::test]
async fn a_session_that_could_not_be_renewed_gets_a_full_ttl_once_the_store_has_room() {
    let clock = Clock::pause();
    let store = QuotaStore::default();
    let api = Api::start_on_store(store.clone(), "a").await;
    let id = create_session(&api, json!({"TTL": "60s"})).await;
    store.set_full(true);
    api.request("PUT", &format!("session/renew/{id}"), Value::Null)
        .await
        .assert_status_and_body(503, "full");
    clock.advance(Duration::from_secs(300)).await;

    store.set_full(false);
    api.put("kv/room", json!("again")).await;
    clock.advance(Duration::from_secs(1)).await;
    // A session lasts for twice its TTL, so this session now has 120 seconds.
    clock.advance(Duration::from_secs(100)).await;
    assert!(is_alive(&api, &id).await);
    clock.advance(Duration::from_secs(30)).await;
    eventually(async || !is_alive(&api, &id).await).await;
}
