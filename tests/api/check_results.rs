//! When checks run, and which of their results are stored.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use axum::Router;
use meshpact::parts::{MemoryStore, Store};
use serde_json::{Value, json};

use crate::{harness::*, support::*};

fn with_ttl(name: &str, ttl: &str) -> Value {
    json!({"Name": name, "Check": {"CheckID": name, "TTL": ttl}})
}

#[tokio::test]
async fn a_change_of_output_alone_is_deferred_and_a_change_of_status_is_not() {
    let clock = Clock::stop();
    let store = MemoryStore::new();
    let api = Api::on_store(store.clone(), "a").await;
    api.register(with_ttl("db", "1h")).await;
    let report = async |verb: &str, note: &str| {
        api.put(&format!("agent/check/{verb}/db?note={note}"), Value::Null)
            .await
    };
    let stored_output = async || api.column("health/checks/db", "/Output").await;
    report("pass", "first").await;
    report("pass", "second").await;

    let revision = store.snapshot().await.unwrap().revision;
    for count in 0..20 {
        report("pass", &count.to_string()).await;
    }
    assert_eq!(store.snapshot().await.unwrap().revision, revision);
    assert_eq!(stored_output().await, json!(["second"]));
    assert_eq!(api.read("agent/checks").await["db"]["Output"], "19");

    report("warn", "slow").await;
    assert_eq!(stored_output().await, json!(["slow"]));
    clock.advance(Duration::from_secs(301)).await;
    report("warn", "slower").await;
    assert_eq!(stored_output().await, json!(["slower"]));
}

#[tokio::test]
async fn a_ttl_that_lapsed_while_its_server_was_down_is_critical_from_the_start() {
    let clock = Clock::stop();
    let store = MemoryStore::new();
    let api = Api::on_store(store.clone(), "a").await;
    for (name, ttl) in [("short", "60s"), ("long", "100s")] {
        api.register(with_ttl(name, ttl)).await;
    }
    clock.advance(Duration::from_secs(50)).await;
    for name in ["short", "long"] {
        api.put(&format!("agent/check/pass/{name}"), Value::Null)
            .await;
    }
    api.cluster.shutdown(Duration::ZERO).await;
    clock.advance(Duration::from_secs(70)).await;

    let api = Api::on_store(store.clone(), "a").await;
    assert_eq!(
        [api.check("short").await, api.check("long").await],
        ["critical", "passing"]
    );
    // The restart has not given the other check its full time again.
    clock.advance(Duration::from_secs(31)).await;
    api.check_becomes("long", "critical").await;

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
async fn an_agent_never_tells_the_servers_that_a_lapsed_ttl_is_passing() {
    let server = Api::start("east").await;
    let store = MemoryStore::new();
    let agent = server.start_agent(server.as_server(), &store, "n1").await;
    agent.register(with_ttl("db", "1s")).await;
    agent.put("agent/check/pass/db", Value::Null).await;
    let lapses = tokio::time::Instant::now() + Duration::from_secs(1);
    agent.server.shutdown(Duration::from_secs(5)).await;
    tokio::time::sleep_until(lapses).await;

    let mut has_passed = false;
    let has_passed = server
        .cluster
        .catalog()
        .instances("db")
        .await
        .unwrap()
        .map(move |all| {
            has_passed |= all
                .iter()
                .any(|instance| instance.health() == meshpact::model::Health::Passing);
            has_passed
        });
    let _agent = server.start_agent(server.as_server(), &store, "n1").await;
    assert_eq!(
        server.column("health/checks/db", "/Status").await,
        json!(["critical"])
    );
    assert!(!*has_passed.get());
}

#[tokio::test]
async fn the_checks_of_one_registration_are_spread_out() {
    const CHECKS: usize = 12;
    let probes = Arc::new(Mutex::new(Vec::new()));
    let recorded = probes.clone();
    let address = application(
        Router::new().fallback(async move || recorded.lock().unwrap().push(Instant::now())),
    )
    .await;
    let api = Api::start("east").await;
    let check = |number| json!({"Name": format!("c{number}"), "HTTP": format!("http://{address}/"), "Interval": "1h"});
    let registered = Instant::now();
    api.register(json!({"Name": "api", "Checks": Vec::from_iter((0..CHECKS).map(check))}))
        .await;
    eventually(async || api.is_passing("api").await).await;

    let probes = probes.lock().unwrap();
    assert_eq!(probes.len(), CHECKS);
    for (number, time) in probes.iter().enumerate() {
        assert!(
            *time - registered >= Duration::from_millis(30) * number as u32,
            "probe {number} came early"
        );
    }
}
