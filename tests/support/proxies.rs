//! Sidecars in this process, with plain applications behind and in front of them.

use std::net::SocketAddr;

use axum::Router;
use meshpact::{
    Mesh, Sidecar, Watch,
    model::{Instance, Node, Service},
    parts::ConfigChange,
};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};

use super::{entry, free_port};

/// Writes the entries in one step.
pub async fn configure(mesh: &Mesh, entries: impl IntoIterator<Item = Value>) {
    try_configure(mesh, entries).await.unwrap();
}

pub async fn try_configure(
    mesh: &Mesh,
    entries: impl IntoIterator<Item = Value>,
) -> meshpact::Result<()> {
    mesh.config()
        .apply(entries.into_iter().map(entry).map(ConfigChange::put))
        .await
}

/// The entry that gives every service `protocol`.
pub fn speaking(protocol: &str) -> Value {
    json!({"Kind": "proxy-defaults", "Config": {"protocol": protocol}})
}

/// Serves `router` without TLS, in both HTTP versions.
pub async fn application(router: Router) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async { axum::serve(listener, router).await });
    address
}

/// A registered sidecar, which runs until this is dropped.
pub struct Proxied {
    pub sidecar: Sidecar,
    upstream_port: Option<u16>,
}

impl Proxied {
    /// The sidecar of `service`, whose application is at `application`.
    pub async fn inbound(mesh: &Mesh, service: &str, application: SocketAddr) -> Self {
        let proxy =
            json!({"DestinationServiceName": service, "LocalServicePort": application.port()});
        Self {
            sidecar: start_sidecar(mesh, service, proxy).await,
            upstream_port: None,
        }
    }

    /// The sidecar of `service`, which offers one `upstream`.
    pub async fn outbound(mesh: &Mesh, service: &str, mut upstream: Value) -> Self {
        let port = free_port();
        upstream["LocalBindPort"] = port.into();
        let proxy = json!({"DestinationServiceName": service, "Upstreams": [upstream]});
        Self {
            sidecar: start_sidecar(mesh, service, proxy).await,
            upstream_port: Some(port),
        }
    }

    /// A plain connection to its upstream.
    pub async fn dial(&self) -> TcpStream {
        TcpStream::connect(("127.0.0.1", self.upstream_port.unwrap()))
            .await
            .unwrap()
    }
}

async fn start_sidecar(mesh: &Mesh, service: &str, proxy: Value) -> Sidecar {
    let name = format!("{service}-sidecar-proxy");
    let port = free_port();
    let registration = json!({
        "Kind": "connect-proxy",
        "ID": format!("{name}-{port}"),
        "Service": name,
        "Address": "127.0.0.1",
        "Port": port,
        "Proxy": proxy,
    });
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

/// An application that sends back what it gets. Returns its port.
pub async fn plain_echo() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(super::echo(socket));
        }
    });
    port
}
