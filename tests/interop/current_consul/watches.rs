//! Tests that a process with many upstreams hears of withdrawn access in time, over HTTP/1.1 and
//! over HTTP/2.

use meshpact::{Mesh, OutboundStream, Remote, Target, Workload};
use serde_json::json;

use super::{
    consul::{Consul, is_skipped, loopback},
    envoy::Envoy,
};
use crate::support::*;

/// Starts the echo service `api` in `mesh`, after it has called ten services of another process.
async fn start_busy_api(consul: &Consul, mesh: &Mesh) {
    let api = workload(mesh, "api").await;
    let upstreams = Vec::from_iter((0..10).map(|number| format!("upstream-{number}")));
    // The watches start before the services do, so that each has a change to notice.
    for upstream in &upstreams {
        api.declare_upstream(upstream.as_str()).await.unwrap();
    }
    let other_process = consul.remote().await;
    for upstream in &upstreams {
        echo_service(&other_process, upstream).await;
    }
    for upstream in &upstreams {
        eventually(async || can_call(&api, upstream.as_str()).await).await;
    }
    serve_echo(api.listen("127.0.0.1:0").await.unwrap());
}

/// Waits until `caller` can call `target`, and returns an open connection.
async fn open_connection(caller: &Workload, target: Target) -> OutboundStream {
    eventually(async || can_call(caller, &target).await).await;
    let mut connection = caller.connect(target).await.unwrap();
    assert!(echoes(&mut connection).await);
    connection
}

async fn assert_deny_is_prompt(consul: &Consul) {
    let web = workload(&*consul.remote().await, "web").await;
    let mut connection = open_connection(&web, "api".into()).await;
    let sources = json!({"Sources": [{"Name": "web", "Action": "deny"}]});
    consul.configure("service-intentions", "api", sources).await;
    assert_closes_promptly(&mut connection).await;
    assert!(!can_call(&web, "api").await);
}

#[tokio::test]
#[ignore = "needs Consul 1.14 or later and Envoy; run scripts/interop"]
async fn a_deny_and_a_withdrawn_export_close_connections_promptly() {
    if is_skipped() {
        return;
    }
    let consul = Consul::start("dc1").await;
    let east = cluster("east").await;
    consul.accept_peer(&east).await;
    let _gateway = Envoy::gateway(&consul).await;
    consul.export(&["api"], "east").await;
    start_busy_api(&consul, &*consul.remote().await).await;
    let east_web = workload(&east, "web").await;
    let mut from_peer = open_connection(&east_web, Target::peer("dc1", "api")).await;

    assert_deny_is_prompt(&consul).await;
    assert!(echoes(&mut from_peer).await);
    consul.export(&["other"], "east").await;
    assert_closes_promptly(&mut from_peer).await;
}

#[tokio::test]
#[ignore = "needs Consul 1.14 or later; run scripts/interop"]
async fn over_https_all_watches_share_one_connection() {
    if is_skipped() {
        return;
    }
    let files = PemFiles::issued_by(&TestCa::root());
    let port = free_port();
    let consul = Consul::with_https("dc1", port, &files).await;
    let link = Link::start(loopback(port)).await;
    let builder = Remote::builder().address(link.address()).ca_file(&files.ca);
    let remote = with_timeout(builder.connect()).await.unwrap();
    let while_connecting = link.accepted();

    start_busy_api(&consul, &remote).await;
    assert_deny_is_prompt(&consul).await;
    assert_eq!(link.accepted(), while_connecting);
}
