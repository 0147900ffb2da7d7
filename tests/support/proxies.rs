//! In-process sidecars, the plaintext applications that they proxy, and helpers to configure them.

use std::net::SocketAddr;

use axum::Router;
use meshpact::{
    Mesh, Sidecar, Watch,
    model::{Instance, Node, Service},
    parts::ConfigChange,
};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};

use super::{entry_from_json, free_port};

/// Returns the `mesh` entry that turns `PeerThroughMeshGateways` on or off.
pub fn peer_through_gateways(enabled: bool) -> Value {
    json!({"Kind": "mesh", "Peering": {"PeerThroughMeshGateways": enabled}})
}

/// Writes the config entries atomically, and panics if they are rejected.
pub async fn configure(mesh: &Mesh, entries: impl IntoIterator<Item = Value>) {
    try_configure(mesh, entries).await.unwrap();
}

/// Writes the config entries atomically.
pub async fn try_configure(
    mesh: &Mesh,
    entries: impl IntoIterator<Item = Value>,
) -> meshpact::Result<()> {
    mesh.config()
        .apply(
            entries
                .into_iter()
                .map(entry_from_json)
                .map(ConfigChange::put),
        )
        .await
}

/// Returns a `proxy-defaults` entry that sets the protocol of every service to `protocol`.
pub fn default_protocol_entry(protocol: &str) -> Value {
    json!({"Kind": "proxy-defaults", "Config": {"protocol": protocol}})
}

/// Serves `router` over plaintext HTTP/1.1 and HTTP/2, and returns its address.
pub async fn serve_plain_http(router: Router) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async { axum::serve(listener, router).await });
    address
}

/// A sidecar that is registered in the catalog, and runs until this value is dropped.
pub struct TestSidecar {
    pub sidecar: Sidecar,
    upstream_port: Option<u16>,
}

impl TestSidecar {
    /// Starts a sidecar for `service` that forwards inbound traffic to `serve_plain_http`.
    pub async fn inbound(mesh: &Mesh, service: &str, application: SocketAddr) -> Self {
        let proxy = json!({"LocalServicePort": application.port()});
        Self {
            sidecar: start_sidecar(mesh, service, proxy).await,
            upstream_port: None,
        }
    }

    /// Starts a sidecar for `service` with one upstream, which is bound to a free local port.
    pub async fn outbound(mesh: &Mesh, service: &str, mut upstream: Value) -> Self {
        let port = free_port();
        upstream["LocalBindPort"] = port.into();
        let proxy = json!({"Upstreams": [upstream]});
        Self {
            sidecar: start_sidecar(mesh, service, proxy).await,
            upstream_port: Some(port),
        }
    }

    /// Opens a plaintext connection to the sidecar's upstream listener, as its application would.
    pub async fn dial(&self) -> TcpStream {
        self.try_dial().await.unwrap()
    }

    /// Like [`dial`](Self::dial), for a port that may reset the connection at once.
    pub async fn try_dial(&self) -> std::io::Result<TcpStream> {
        TcpStream::connect(("127.0.0.1", self.upstream_port.unwrap())).await
    }
}

async fn start_sidecar(mesh: &Mesh, service: &str, proxy: Value) -> Sidecar {
    registered_sidecar(mesh, service, json!({"Proxy": proxy})).await
}

/// Starts and registers a sidecar for `service`. `registration` has the `Proxy` block, and any other
/// fields that the test needs.
pub async fn registered_sidecar(mesh: &Mesh, service: &str, mut registration: Value) -> Sidecar {
    let name = format!("{service}-sidecar-proxy");
    let port = free_port();
    registration["Kind"] = "connect-proxy".into();
    registration["ID"] = format!("{name}-{port}").into();
    registration["Service"] = name.into();
    registration["Address"] = "127.0.0.1".into();
    registration["Port"] = port.into();
    registration["Proxy"]["DestinationServiceName"] = service.into();
    let registration: Service = serde_json::from_value(registration).unwrap();
    let sidecar = Sidecar::start(mesh, Watch::fixed(Some(registration.clone())))
        .await
        .unwrap();
    mesh.catalog()
        .register(Instance::on_node(
            Node::new("host", "127.0.0.1"),
            registration,
        ))
        .await
        .unwrap();
    sidecar
}

/// Starts a plaintext TCP echo server, and returns its port.
pub async fn serve_plain_echo() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(super::echo(socket));
        }
    });
    port
}
