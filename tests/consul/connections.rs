//! Tests that a process with many watches needs few of the agent's connections, and still sees
//! changes in time.

use std::net::SocketAddr;

use meshpact::Sidecar;
use serde_json::json;

use crate::{agent::Agent, sidecars::*, support::*};

const UPSTREAMS: [&str; 10] = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j"];

/// Starts a sidecar, and calls each of its [`UPSTREAMS`].
async fn start_busy_sidecar(agent: &Agent) -> (Sidecar, SocketAddr) {
    for service in UPSTREAMS {
        agent.add_echo_service(service).await;
    }
    let proxy = json!({"Upstreams": UPSTREAMS.map(upstream)});
    let (sidecar, address) = start_sidecar(agent, proxy).await;
    for service in UPSTREAMS {
        assert!(reaches(&sidecar, service).await, "{service}");
    }
    (sidecar, address)
}

#[tokio::test]
async fn ten_upstreams_are_followed_over_at_most_six_connections() {
    let agent = Agent::start().await;
    let (sidecar, _) = start_busy_sidecar(&agent).await;
    agent.set_entry(json!({"Kind": "service-defaults", "Name": "other"}));
    for service in UPSTREAMS {
        agent.set(&format!("health/connect/{service}"), json!([]));
    }
    for service in UPSTREAMS {
        eventually(async || !reaches(&sidecar, service).await).await;
    }
    let peak = agent.connections.peak();
    assert!(peak <= 6, "{peak} connections were open at once");
}

#[tokio::test]
async fn a_deny_closes_a_connection_promptly_despite_ten_upstreams() {
    let agent = Agent::start().await;
    let (_sidecar, address) = start_busy_sidecar(&agent).await;
    let mut connection = agent.ca.call("api", address).await.unwrap();

    let sources = json!([{"Name": "api", "Action": "deny"}]);
    agent.set_entry(json!({"Kind": "service-intentions", "Name": "web", "Sources": sources}));
    assert_closes_promptly(&mut connection).await;
    assert!(agent.ca.call("api", address).await.is_none());
}

#[tokio::test]
async fn a_deny_is_prompt_for_a_listener_that_opens_after_the_upstreams() {
    let agent = Agent::start().await;
    let remote = agent.remote().await;
    let web = workload(&remote, "web").await;
    for service in UPSTREAMS {
        agent.add_echo_service(service).await;
        assert!(can_call(&web, service).await, "{service}");
    }
    let address = echo_service(&remote, "late").await;
    let mut connection = agent.ca.call("api", address).await.unwrap();

    let sources = json!([{"Name": "api", "Action": "deny"}]);
    agent.set_entry(json!({"Kind": "service-intentions", "Name": "late", "Sources": sources}));
    assert_closes_promptly(&mut connection).await;
}
