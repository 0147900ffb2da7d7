//! Clusters, sidecars and applications that speak raw HTTP/1.1, for the tests in this directory.

use std::{net::SocketAddr, sync::Arc};

use meshpact::{
    Cluster, Metrics, Sidecar, Target, Workload,
    model::{Action, Instance},
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufRead, AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::Notify,
};

pub use crate::support::*;

pub const GET: &str = "GET / HTTP/1.1\r\nhost: api\r\n\r\n";

pub type Connection = BufReader<TcpStream>;

/// The sidecar of `web`, which calls the `http` service `api`.
pub struct Pair {
    pub web: TestSidecar,
    pub api: Vec<Sidecar>,
    pub cluster: Cluster,
}

impl Pair {
    pub async fn start(application: SocketAddr) -> Self {
        Self::with_instances(&[application.port()], json!({})).await
    }

    /// Starts a sidecar of `api` for each application port, with `config` as its `Proxy.Config`.
    pub async fn with_instances(application_ports: &[u16], config: Value) -> Self {
        let cluster = Cluster::builder("east").start().await.unwrap();
        configure(&cluster, [default_protocol_entry("http")]).await;
        cluster.intentions().allow("web", "api").await.unwrap();
        let mut api = Vec::new();
        for application_port in application_ports {
            let proxy = json!({"LocalServicePort": application_port, "Config": config});
            api.push(registered_sidecar(&cluster, "api", json!({"Proxy": proxy})).await);
        }
        let web = TestSidecar::outbound(&cluster, "web", json!({"DestinationName": "api"})).await;
        let pair = Self { web, api, cluster };
        let probe = workload(&pair.cluster, "web").await;
        wait_for_value(probe.resolve("api").await, |endpoints| {
            endpoints.len() == pair.api.len()
        })
        .await;
        pair
    }

    /// Opens a connection as the application `web` would, and writes `text` to it.
    pub async fn send(&self, text: &str) -> Connection {
        send_text(self.web.dial().await, text).await
    }
}

/// Starts an application that passes each connection, and its number, to `serve`.
pub async fn application<F>(serve: impl Fn(Connection, usize) -> F + Send + 'static) -> SocketAddr
where
    F: Future<Output = ()> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        for number in 0.. {
            let (socket, _) = listener.accept().await.unwrap();
            socket.set_nodelay(true).unwrap();
            tokio::spawn(serve(BufReader::new(socket), number));
        }
    });
    address
}

pub async fn write(connection: &mut Connection, text: &str) {
    connection.write_all(text.as_bytes()).await.unwrap();
}

/// Reads up to the next empty line, which ends a head or a chunked body. Returns what has arrived if
/// the connection ends first.
pub async fn read_section(connection: &mut (impl AsyncBufRead + Unpin)) -> String {
    let mut text = String::new();
    with_timeout(async {
        while !text.ends_with("\r\n\r\n") && connection.read_line(&mut text).await.unwrap_or(0) > 0
        {
        }
    })
    .await;
    text
}

#[track_caller]
pub fn assert_status(head: &str, status: u16) {
    assert!(head.starts_with(&format!("HTTP/1.1 {status} ")), "{head:?}");
}

#[track_caller]
pub fn assert_cause(head: &str, status: u16, cause: &str) {
    assert_status(head, status);
    assert!(
        head.contains(&format!("\r\nx-meshpact-error: {cause}\r\n")),
        "{head:?}"
    );
}

pub async fn dial(port: u16) -> TcpStream {
    TcpStream::connect(("127.0.0.1", port)).await.unwrap()
}

pub async fn send_text(socket: TcpStream, text: &str) -> Connection {
    let mut connection = BufReader::new(socket);
    write(&mut connection, text).await;
    connection
}

/// An application that responds with 204, but to the path `/wait` only once it is released.
pub struct WaitingApplication {
    pub address: SocketAddr,
    pub arrived: Arc<Notify>,
    pub release: Arc<Notify>,
}

impl WaitingApplication {
    pub async fn start() -> Self {
        let signals = [Arc::new(Notify::new()), Arc::new(Notify::new())];
        let [arrived, release] = signals.clone();
        let address = application(move |mut connection, _| {
            let [arrived, release] = signals.clone();
            async move {
                while let Some(path) = read_section(&mut connection).await.split(' ').nth(1) {
                    if path == "/wait" {
                        arrived.notify_one();
                        release.notified().await;
                    }
                    _ = connection
                        .write_all(b"HTTP/1.1 204 No Content\r\n\r\n")
                        .await;
                }
            }
        });
        Self {
            address: address.await,
            arrived,
            release,
        }
    }
}

/// Starts a cluster with a gateway, which allows every call and whose services speak `protocol`.
pub async fn open_cluster(name: &str, protocol: &str) -> Cluster {
    let builder = cluster_builder(name).default_policy(Action::Allow);
    let cluster = builder.start().await.unwrap();
    configure(&cluster, [default_protocol_entry(protocol)]).await;
    cluster
}

/// Starts the cluster `name` as a peer of `east`, which exports `service` to it. Returns the peer's
/// workload `web`, which keeps that cluster running, once the import has arrived.
pub async fn caller_in_peer(east: &Cluster, name: &str, service: &str) -> Workload {
    caller_in(east, &cluster(name).await, service).await
}

/// Works as [`caller_in_peer`] does, for a cluster that has been started.
pub async fn caller_in(east: &Cluster, other: &Cluster, service: &str) -> Workload {
    peer(east, other).await;
    export_and_allow(east, service, other.datacenter().as_str()).await;
    let web = workload(other, "web").await;
    let imported = web.resolve(Target::peer("east", service)).await;
    wait_for_value(imported, |endpoints| !endpoints.is_empty()).await;
    web
}

/// Returns the sum of the series of the counter `name` whose labels contain `label`.
pub fn count_of(metrics: Metrics, name: &str, label: &str) -> u64 {
    let text = metrics.to_string();
    let prefix = format!("meshpact_{name}{{");
    let series = text
        .lines()
        .filter(|line| line.starts_with(&prefix) && line.contains(label));
    series
        .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
        .sum()
}

/// Registers whatever listens on the loopback `port` as an instance of `service` that speaks mTLS.
pub async fn register_port(east: &Cluster, service: &str, port: u16) {
    let instance = Instance::new(service, SocketAddr::from(([127, 0, 0, 1], port)));
    east.catalog()
        .register(instance.unwrap().native())
        .await
        .unwrap();
}
