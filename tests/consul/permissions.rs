//! Tests a token that lacks `peering:read`, as a service identity does. Consul takes seconds to
//! refuse such a token the list of peerings.

use std::time::Instant;

use meshpact::{ErrorKind, Target};
use serde_json::json;

use crate::{agent::*, ca::Ca, peers::import_db, support::*};

#[tokio::test]
async fn local_calls_do_not_wait_for_the_refusal() {
    let agent = Agent::start().await;
    agent.deny_peering_read();
    agent.add_echo_service("db").await;

    let started = Instant::now();
    let web = workload(&*agent.remote().await, "web").await;
    assert!(can_call(&web, "db").await);
    let elapsed = started.elapsed();
    assert!(elapsed < PEERING_DENIAL_DELAY, "it took {elapsed:?}");
}

#[tokio::test]
async fn the_error_of_a_call_to_a_peer_names_the_permission() {
    let agent = Agent::start().await;
    agent.deny_peering_read();
    import_db(&agent, &Ca::new("far")).await;
    let web = workload(&*agent.remote().await, "web").await;

    let call = with_timeout(web.connect(Target::peer("far", "db"))).await;
    assert_error(call, ErrorKind::NotFound, "peering:read");
}

#[tokio::test]
async fn a_pending_refusal_does_not_delay_a_deny() {
    let agent = Agent::start().await;
    agent.deny_peering_read();
    let remote = agent.remote().await;
    // With this many listeners, the intentions of the last one are polled.
    for service in ["a", "b", "c"] {
        echo_service(&remote, service).await;
    }
    let address = echo_service(&remote, "api").await;
    let mut connection = agent.ca.call("web", address).await.unwrap();

    // After a write, a new watch sends a request of its own. That saves waiting for the running
    // watch to repeat its request.
    remote.intentions().allow("web", "other").await.unwrap();
    let request_count = || agent.requests("/v1/peerings").len();
    let earlier_requests = request_count();
    let reading = tokio::spawn(async move { remote.peerings().bundles().await.is_ok() });
    eventually(async || reading.is_finished() || request_count() > earlier_requests).await;

    let sources = json!([{"Name": "web", "Action": "deny"}]);
    agent.set_entry(json!({"Kind": "service-intentions", "Name": "api", "Sources": sources}));
    assert_closes_promptly(&mut connection).await;
}
