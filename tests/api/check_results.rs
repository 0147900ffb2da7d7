//! Tests when health checks run, and which of their results are written to the store.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use axum::Router;
use meshpact::parts::{MemoryStore, Store};
use serde_json::{Value, json};

use crate::{harness::*, support::*};

fn service_with_ttl(name: &str, ttl: &str) -> Value {
    json!({"Name": name, "Check": {"CheckID": name, "TTL": ttl}})
}

#[tokio::test]
async fn a_change_of_output_alone_is_stored_later_and_a_change_of_status_at_once() {
    let clock = Clock::pause();
    let store = MemoryStore::new();
    let api = Api::start_on_store(store.clone(), "a").await;
    api.register(service_with_ttl("db", "1h")).await;
    let report = async |verb: &str, note: &str| {
        api.put(&format!("agent/check/{verb}/db?note={note}"), Value::Null)
            .await
    };
    let stored_output = async || api.list_field("health/checks/db", "/Output").await;
    report("pass", "first").await;
    report("pass", "second").await;

    let revision = store.snapshot().await.unwrap().revision;
    for count in 0..20 {
        report("pass", &count.to_string()).await;
    }
    assert_eq!(store.snapshot().await.unwrap().revision, revision);
    assert_eq!(stored_output().await, json!(["second"]));
    assert_eq!(api.get_json("agent/checks").await["db"]["Output"], "19");

    report("warn", "slow").await;
    assert_eq!(stored_output().await, json!(["slow"]));
    clock.advance(Duration::from_secs(301)).await;
    report("warn", "slower").await;
    assert_eq!(stored_output().await, json!(["slower"]));
}

#[tokio::test]
async fn a_ttl_that_expired_while_its_server_was_down_is_critical_at_startup() {
    let clock = Clock::pause();
    let store = MemoryStore::new();
    let api = Api::start_on_store(store.clone(), "a").await;
    for (name, ttl) in [("short", "60s"), ("long", "100s")] {
        api.register(service_with_ttl(name, ttl)).await;
    }
    clock.advance(Duration::from_secs(50)).await;
    for name in ["short", "long"] {
        api.put(&format!("agent/check/pass/{name}"), Value::Null)
            .await;
    }
    api.cluster.shutdown(Duration::ZERO).await;
    clock.advance(Duration::from_secs(70)).await;

    let api = Api::start_on_store(store.clone(), "a").await;
    assert_eq!(
        [
            api.check_status("short").await,
            api.check_status("long").await
        ],
        ["critical", "passing"]
    );
    // The restart did not reset the TTL of `long`, which has 30 of its 100 seconds left.
    clock.advance(Duration::from_secs(31)).await;
    api.wait_for_check_status("long", "critical").await;

    api.put("agent/service/deregister/short", Value::Null).await;
    api.put("agent/check/deregister/long", Value::Null).await;
    let has_report_times = async || {
        store
            .snapshot()
            .await
            .unwrap()
            .entries
            .iter()
            .any(|entry| entry.key.starts_with(b"ttl/"))
    };
    eventually(async || !has_report_times().await).await;
}

#[tokio::test]
async fn a_restarted_agent_never_reports_an_expired_ttl_check_as_passing() {
    let server = Api::start("east").await;
    let store = MemoryStore::new();
    let agent = server
        .start_agent(server.remote_builder(), &store, "n1")
        .await;
    agent.register(service_with_ttl("db", "1s")).await;
    agent.put("agent/check/pass/db", Value::Null).await;
    let expires_at = tokio::time::Instant::now() + Duration::from_secs(1);
    agent.server.shutdown(Duration::from_secs(5)).await;
    tokio::time::sleep_until(expires_at).await;

    let mut has_passed = false;
    let ever_passed =
        server
            .cluster
            .catalog()
            .instances("db")
            .await
            .unwrap()
            .map(move |instances| {
                has_passed |= instances
                    .iter()
                    .any(|instance| instance.health() == meshpact::model::Health::Passing);
                has_passed
            });
    let _agent = server
        .start_agent(server.remote_builder(), &store, "n1")
        .await;
    assert_eq!(
        server.list_field("health/checks/db", "/Status").await,
        json!(["critical"])
    );
    assert!(!*ever_passed.get());
}

#[tokio::test]
async fn the_first_probes_of_one_registrations_checks_are_staggered() {
    const CHECKS: usize = 12;
    let probe_times = Arc::new(Mutex::new(Vec::new()));
    let recorded = probe_times.clone();
    let address = serve_plain_http(
        Router::new().fallback(async move || recorded.lock().unwrap().push(Instant::now())),
    )
    .await;
    let api = Api::start("east").await;
    let check = |number| {
        json!({
            "Name": format!("c{number}"),
            "HTTP": format!("http://{address}/"),
            "Interval": "1h",
        })
    };
    let registered_at = Instant::now();
    let checks: Vec<_> = (0..CHECKS).map(check).collect();
    api.register(json!({"Name": "api", "Checks": checks})).await;
    eventually(async || api.is_passing("api").await).await;

    let probe_times = probe_times.lock().unwrap();
    assert_eq!(probe_times.len(), CHECKS);
    for (number, time) in probe_times.iter().enumerate() {
        assert!(
            *time - registered_at >= Duration::from_millis(30) * number as u32,
            "probe {number} came early"
        );
    }
}
