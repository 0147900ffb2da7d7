//! Tests how the responses of Consul's health routes are read.

use meshpact::Query;
use serde_json::json;

use crate::{agent::*, support::*};

#[tokio::test]
async fn a_service_behind_a_terminating_gateway_is_reached() {
    let agent = Agent::start().await;
    let gateway = health_item(
        "terminating-gateway",
        "egress",
        agent.ca.serve_echo("db").await,
    );
    agent.set("health/connect/db", json!([gateway]));
    let web = workload(&*agent.remote().await, "web").await;
    assert!(can_call(&web, "db").await);
}

#[tokio::test]
async fn a_transparent_sidecar_with_a_wildcard_upstream_is_reached() {
    let agent = Agent::start().await;
    let mut sidecar = sidecar_item("db", agent.ca.serve_echo("db").await);
    let proxy = &mut sidecar["Service"]["Proxy"];
    proxy["Mode"] = "transparent".into();
    proxy["Upstreams"] = json!([{"DestinationName": "*", "CentrallyConfigured": true}]);
    agent.set("health/connect/db", json!([sidecar]));
    let web = workload(&*agent.remote().await, "web").await;
    assert!(can_call(&web, "db").await);
}

#[tokio::test]
async fn a_streamed_response_without_a_known_leader_is_current() {
    let agent = Agent::start().await;
    let remote = agent.remote().await;
    let watch = remote.catalog().instances(Query::new("db").mesh()).await;
    for _ in 0..3 {
        let address = agent.ca.serve_echo("db").await;
        agent.set_instance("db", address);
        wait_for_value(watch.clone(), |instances| {
            instances.iter().any(|it| it.service.port == address.port())
        })
        .await;
        assert_eq!(watch.as_ref().unwrap().stale_for(), None);
    }
    let mut full_reads = agent.requests("health/connect/db");
    full_reads.retain(|request| !request.contains("index="));
    assert_eq!(full_reads, ["GET /v1/health/connect/db"]);
}

#[tokio::test]
async fn a_streamed_response_with_a_lower_index_is_ignored() {
    let agent = Agent::start().await;
    agent.add_echo_service("db").await;
    let remote = agent.remote().await;
    let watch = remote.catalog().instances(Query::new("db").mesh()).await;

    // This is what an agent responds while its view is still loading.
    agent.set_at_first_index("health/connect/db", json!([]));
    let request_count = || agent.requests("health/connect/db").len();
    let earlier_requests = request_count();
    eventually(async || request_count() >= earlier_requests + 2).await;
    assert_eq!(watch.as_ref().unwrap().get().len(), 1);

    agent.set("health/connect/db", json!([]));
    wait_for_value(watch, |instances| instances.is_empty()).await;
}
