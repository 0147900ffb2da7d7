//! Tests calls to Consul's built-in proxy, which fails a handshake that offers only ALPN protocols that
//! it does not know.

use serde_json::json;

use super::consul::{Consul, is_skipped};
use crate::{process::Process, support::*};

#[tokio::test]
#[ignore = "needs Consul 1.14 or later; run scripts/interop"]
async fn many_calls_to_the_built_in_proxy_get_a_connection_each() {
    if is_skipped() {
        return;
    }
    let consul = Consul::start("dc1").await;
    let settings = json!({
        "DestinationServiceName": "db",
        "LocalServiceAddress": "127.0.0.1",
        "LocalServicePort": serve_plain_echo().await,
        "Config": {"bind_address": "127.0.0.1"},
    });
    let proxy = json!({
        "Kind": "connect-proxy",
        "Name": "db-proxy",
        "Address": "127.0.0.1",
        "Port": free_port(),
        "Proxy": settings,
    });
    consul.put("agent/service/register", proxy).await;
    let _proxy = Process::spawn(consul.cli("connect proxy -proxy-id db-proxy"));
    let remote = consul.remote().await;
    let web = workload(&remote, "web").await;
    eventually(async || can_call(&web, "db").await).await;
    assert_many_calls_work(&web, "db").await;
}
