//! Tests sidecars whose registration has settings that the agent merged in from config entries.

use std::net::SocketAddr;

use meshpact::Sidecar;
use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::{agent::Agent, support::*};

/// Returns an upstream for `service` on a free loopback port.
pub fn upstream(service: &str) -> Value {
    json!({"DestinationName": service, "LocalBindAddress": "127.0.0.1", "LocalBindPort": free_port()})
}

/// Starts a sidecar for an echo application named `web`, with the settings in `proxy`. Also returns
/// the address of its mesh port.
pub async fn start_sidecar(agent: &Agent, mut proxy: Value) -> (Sidecar, SocketAddr) {
    let port = free_port();
    proxy["DestinationServiceName"] = "web".into();
    proxy["DestinationServiceID"] = "web".into();
    proxy["LocalServiceAddress"] = "127.0.0.1".into();
    proxy["LocalServicePort"] = serve_plain_echo().await.into();
    let registration = json!({
        "Kind": "connect-proxy",
        "ID": "web-sidecar-proxy",
        "Service": "web-sidecar-proxy",
        "Address": "127.0.0.1",
        "Port": port,
        "Proxy": proxy,
    });
    agent.set("agent/services", json!({"web-sidecar-proxy": registration}));
    agent.set("agent/service/web-sidecar-proxy", registration);
    let remote = agent.remote().await;
    let starting = async { Sidecar::start(&remote, remote.sidecar_for("web").await?).await };
    let sidecar = with_timeout(starting).await;
    let sidecar = sidecar.unwrap_or_else(|error| panic!("{proxy}: {error}"));
    (sidecar, ([127, 0, 0, 1], port).into())
}

/// Returns whether the echo service `upstream` responds through `sidecar`.
pub async fn reaches(sidecar: &Sidecar, upstream: &str) -> bool {
    let address = sidecar.upstream_addr(upstream).unwrap().to_string();
    match TcpStream::connect(address).await {
        Ok(mut stream) => echoes(&mut stream).await,
        Err(_) => false,
    }
}

#[tokio::test]
async fn a_central_setting_that_only_envoy_has_does_not_stop_a_sidecar() {
    let agent = Agent::start().await;
    agent.add_echo_service("db").await;
    for mut proxy in [
        json!({"Expose": {"Checks": true}}),
        json!({"Mode": "transparent"}),
        json!({"TransparentProxy": {"DialedDirectly": true}}),
        json!({"MutualTLSMode": "permissive"}),
        json!({"AccessLogs": {"Enabled": true}}),
        json!({"EnvoyExtensions": [{"Name": "builtin/property-override"}]}),
        json!({"Config": {"protocol": "https"}}),
    ] {
        proxy["Upstreams"] = json!([upstream("db")]);
        let (sidecar, address) = start_sidecar(&agent, proxy.clone()).await;
        assert!(reaches(&sidecar, "db").await, "{proxy}");
        assert!(agent.ca.call("api", address).await.is_some(), "{proxy}");
    }
}

#[tokio::test]
async fn an_unusable_upstream_leaves_the_others_working() {
    let agent = Agent::start().await;
    agent.add_echo_service("db").await;
    let mut local = upstream("db");
    local["Datacenter"] = "dc1".into();
    let mut federated = upstream("federated");
    federated["Datacenter"] = "dc2".into();
    let central =
        ["*", "central"].map(|name| json!({"DestinationName": name, "CentrallyConfigured": true}));
    let proxy = json!({"Upstreams": [central[0], central[1], federated, local]});
    let (sidecar, _) = start_sidecar(&agent, proxy).await;

    assert!(reaches(&sidecar, "db").await);
    assert_eq!(sidecar.upstream_addr("central"), None);
    assert_eq!(sidecar.upstream_addr("federated"), None);
}
