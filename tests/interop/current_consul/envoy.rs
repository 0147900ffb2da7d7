//! Envoy sidecars and mesh gateways that get their configuration from Consul.

use std::net::SocketAddr;

use serde_json::{Value, json};
use tokio::net::TcpStream;

use super::consul::{Consul, loopback};
use crate::{
    process::{Process, command, installed_path, run},
    support::{echoes, eventually, free_port},
};

/// A proxy that is registered with Consul, and runs until this value is dropped.
pub struct Envoy {
    upstream: Option<SocketAddr>,
    _process: Process,
}

impl Envoy {
    /// Starts a mesh gateway, under a name other than the usual `mesh-gateway`.
    pub async fn gateway(consul: &Consul) -> Self {
        let port = free_port();
        let wan = json!({"Address": "127.0.0.1", "Port": port});
        let service =
            json!({"Kind": "mesh-gateway", "Name": "edge", "TaggedAddresses": {"wan": wan}});
        Self::start(consul, service, port, "-gateway mesh -proxy-id edge").await
    }

    /// Registers the plaintext application at `app_port` as `service`, and starts its sidecar. The
    /// sidecar's one upstream is the service `upstream` of `peer`.
    pub async fn sidecar(
        consul: &Consul,
        service: &str,
        app_port: u16,
        upstream: &str,
        peer: &str,
    ) -> Self {
        let app = json!({"Name": service, "Address": "127.0.0.1", "Port": app_port});
        consul.put("agent/service/register", app).await;
        let upstream_port = free_port();
        let name = format!("{service}-sidecar-proxy");
        let proxy = json!({
            "DestinationServiceName": service,
            "DestinationServiceID": service,
            "LocalServiceAddress": "127.0.0.1",
            "LocalServicePort": app_port,
            "Upstreams": [{
                "DestinationName": upstream,
                "DestinationPeer": peer,
                "LocalBindAddress": "127.0.0.1",
                "LocalBindPort": upstream_port,
            }],
        });
        let sidecar = json!({"Kind": "connect-proxy", "Name": name, "Proxy": proxy});
        let mut envoy =
            Self::start(consul, sidecar, free_port(), &format!("-proxy-id {name}")).await;
        envoy.upstream = Some(loopback(upstream_port));
        envoy
    }

    /// Registers the proxy `service` at `port`, and starts Envoy. `flags` tell `consul connect envoy`
    /// which proxy that is.
    async fn start(consul: &Consul, mut service: Value, port: u16, flags: &str) -> Self {
        service["Address"] = "127.0.0.1".into();
        service["Port"] = port.into();
        consul.put("agent/service/register", service).await;
        let admin = loopback(free_port());
        let xds = consul.xds;
        let args = format!("connect envoy -bootstrap {flags} -admin-bind {admin} -grpc-addr {xds}");
        let bootstrap = run(consul.cli(&args)).await.unwrap();
        let mut envoy = command(installed_path("MESHPACT_ENVOY"));
        envoy.args(
            "--concurrency 1 --disable-hot-restart --log-level warn --config-path".split(' '),
        );
        envoy.arg(consul.write_file(&format!("envoy-{port}.json"), &bootstrap));
        let mut process = Process::spawn(envoy);
        eventually(async || {
            process.assert_running();
            TcpStream::connect(admin).await.is_ok()
        })
        .await;
        Self {
            upstream: None,
            _process: process,
        }
    }

    /// Returns the local address of the sidecar's upstream.
    pub fn upstream(&self) -> SocketAddr {
        self.upstream.unwrap()
    }

    /// Returns whether the sidecar's upstream echoes.
    pub async fn reaches_upstream(&self) -> bool {
        match TcpStream::connect(self.upstream()).await {
            Ok(mut stream) => echoes(&mut stream).await,
            Err(_) => false,
        }
    }
}
