//! Helpers shared by all the test targets.
//!
//! This file has the helpers that wait for conditions, assert on errors, and start and peer
//! clusters. It re-exports the helpers of its submodules:
//!
//! - `clock` is a manually advanced clock, and `link` is a TCP proxy that injects network faults.
//! - `connect_proxy` is an HTTP `CONNECT` proxy.
//! - `pki` makes test certificates and raw TLS clients.
//! - `ports` reserves ports for programs that need one before they start.
//! - `traffic` runs test services and sends requests to them, and `proxies` runs sidecars.
//! - `quota` and `shared` are stores that inject faults.
//!
//! Two submodules are not re-exported: `issuer` signs JWTs and serves their keys, and `workload_api` is a
//! SPIFFE Workload API whose answers a test chooses.
//!
//! `store_contract.rs` is not a submodule: the targets that test a store include it themselves.
#![allow(dead_code, unused_imports)]

mod clock;
mod connect_proxy;
pub mod issuer;
mod link;
mod pki;
mod ports;
mod proxies;
mod quota;
mod shared;
mod traffic;
#[cfg(unix)]
pub mod workload_api;

use std::{fmt::Debug, time::Duration};

pub use clock::Clock;
pub use connect_proxy::ConnectProxy;
pub use link::Link;
use meshpact::{
    Cluster, ClusterBuilder, Consumer, Error, ErrorKind, Limits, Peering, PeeringState, Source,
    Target, TokenRequest, Watch,
    model::{ConfigEntry, Instance},
};
pub use pki::*;
pub use ports::free_port;
pub use proxies::*;
pub use quota::QuotaStore;
use serde_json::Value;
pub use shared::SharedStore;
pub use traffic::*;

/// Awaits `work`, and fails the test after 60 s of real time, even if tokio's clock is paused.
#[track_caller]
pub fn with_timeout<T>(work: impl Future<Output = T>) -> impl Future<Output = T> {
    let caller = std::panic::Location::caller();
    async move {
        let (expire, expired) = tokio::sync::oneshot::channel();
        let (_cancel, cancelled) = std::sync::mpsc::channel::<()>();
        std::thread::spawn(move || {
            _ = cancelled.recv_timeout(Duration::from_secs(60));
            _ = expire.send(());
        });
        tokio::select! {
            value = work => value,
            _ = expired => panic!("gave up waiting at {caller}"),
        }
    }
}

/// Waits until the watched value meets `condition`, and returns that value.
#[track_caller]
pub fn wait_for_value<T: Clone + Send + Sync + 'static>(
    watch: meshpact::Result<Watch<T>>,
    condition: impl FnMut(&T) -> bool,
) -> impl Future<Output = T> {
    with_timeout(async move { T::clone(&*watch.unwrap().wait_for(condition).await) })
}

/// Polls `condition` until it returns true. Use this for state that has no [`Watch`].
#[track_caller]
pub fn eventually(mut condition: impl AsyncFnMut() -> bool) -> impl Future<Output = ()> {
    with_timeout(async move {
        while !condition().await {
            // Sleep on a thread, so that polling continues while tokio's clock is paused.
            tokio::task::spawn_blocking(|| std::thread::sleep(Duration::from_millis(2)))
                .await
                .unwrap();
        }
    })
}

/// Asserts that `result` is an error of `kind` whose text contains `message`, and returns it.
#[track_caller]
pub fn assert_error<T: Debug>(
    result: meshpact::Result<T>,
    kind: ErrorKind,
    message: &str,
) -> Error {
    let error = result.unwrap_err();
    assert!(
        error.kind() == kind && error.to_string().contains(message),
        "wanted {kind:?} with {message:?}, got {error:?}"
    );
    error
}

/// Parses a config entry from JSON.
pub fn entry_from_json(json: Value) -> ConfigEntry {
    ConfigEntry::from_json(json.to_string()).unwrap()
}

/// Returns an instance of `service` at the placeholder address `10.0.0.1:<port>`.
pub fn instance(service: &str, port: u16) -> Instance {
    Instance::new(service, format!("10.0.0.1:{port}")).unwrap()
}

/// Returns the default limits with `change` applied.
pub fn limits(change: impl FnOnce(&mut Limits)) -> Limits {
    let mut limits = Limits::default();
    change(&mut limits);
    limits
}

/// Returns a builder for a cluster in the datacenter `name`, with a gateway on a loopback port.
pub fn cluster_builder(name: &str) -> ClusterBuilder {
    Cluster::builder(name).gateway("127.0.0.1:0")
}

/// Starts a cluster in the datacenter `name`, with a gateway on a loopback port.
pub async fn cluster(name: &str) -> Cluster {
    cluster_builder(name).start().await.unwrap()
}

/// Peers two clusters, and waits until each has the other's trust bundle. Each cluster uses the
/// other's datacenter name as the peer name.
pub async fn peer(acceptor: &Cluster, dialer: &Cluster) {
    peer_with(acceptor, dialer, dialer.datacenter().as_str().into()).await;
}

/// Peers two clusters as [`peer`] does, but through a [`Link`] that the test can break.
pub async fn peer_over_link(acceptor: &Cluster, dialer: &Cluster) -> Link {
    let link = Link::start(acceptor.peering_addr().unwrap()).await;
    peer_with(
        acceptor,
        dialer,
        TokenRequest::new(dialer.datacenter().as_str()).external_address(link.address()),
    )
    .await;
    link
}

async fn peer_with(acceptor: &Cluster, dialer: &Cluster, request: TokenRequest) {
    let token = acceptor.peerings().generate_token(request).await.unwrap();
    with_timeout(
        dialer
            .peerings()
            .establish(acceptor.datacenter().as_str(), &token),
    )
    .await
    .unwrap();
    for (local, remote) in [(acceptor, dialer), (dialer, acceptor)] {
        wait_for_value(local.peerings().bundles().await, |bundles| {
            bundles
                .iter()
                .any(|bundle| bundle.peer == remote.datacenter().as_str())
        })
        .await;
    }
}

/// Starts two peered clusters, and returns `east` (the acceptor) and `west` (the dialer).
pub async fn peered_clusters() -> (Cluster, Cluster) {
    let east = cluster("east").await;
    let west = cluster("west").await;
    peer(&east, &west).await;
    (east, west)
}

/// Exports `service` to `peer`, and allows all of that peer's services to call it.
pub async fn export_and_allow(exporter: &meshpact::Mesh, service: &str, peer: &str) {
    exporter
        .exports()
        .add(service, Consumer::peer(peer))
        .await
        .unwrap();
    exporter
        .intentions()
        .allow(Source::peer(peer, "*"), service)
        .await
        .unwrap();
}

/// Returns the status of the peering with `peer`, waiting for the peering to exist.
pub async fn peering_status(cluster: &Cluster, peer: &str) -> Peering {
    peering_status_when(cluster, peer, |_| true).await
}

/// Waits until the peering with `peer` meets `condition`, and returns its status.
pub async fn peering_status_when(
    cluster: &Cluster,
    peer: &str,
    condition: impl Fn(&Peering) -> bool,
) -> Peering {
    wait_for_value(cluster.peerings().get(peer).await, |peering| {
        peering.as_ref().is_some_and(&condition)
    })
    .await
    .unwrap()
}

/// Waits until the peering with `peer` is in `state`, and returns its status.
pub async fn wait_for_peering_state(cluster: &Cluster, peer: &str, state: PeeringState) -> Peering {
    peering_status_when(cluster, peer, |peering| peering.state == state).await
}

/// Returns the names of the services currently imported from `peer`.
pub async fn imported_service_names(cluster: &Cluster, peer: &str) -> Vec<String> {
    cluster
        .catalog()
        .imported_services(peer)
        .await
        .unwrap()
        .get()
        .iter()
        .map(|key| key.name.to_string())
        .collect()
}

/// Waits until the services imported from `peer` are exactly `names`, in that order.
pub async fn wait_for_imports(cluster: &Cluster, peer: &str, names: &[&str]) {
    wait_for_value(
        cluster.catalog().imported_services(peer).await,
        |services| {
            services
                .iter()
                .map(|key| key.name.as_str())
                .eq(names.iter().copied())
        },
    )
    .await;
}

/// Waits until the ports of the instances of `service` are exactly `ports`, in that order.
pub async fn wait_for_ports(mesh: &meshpact::Mesh, service: impl Into<Target>, ports: &[u16]) {
    wait_for_value(
        mesh.catalog().instances(service.into()).await,
        |instances| {
            instances
                .iter()
                .map(|instance| instance.service.port)
                .eq(ports.iter().copied())
        },
    )
    .await;
}

/// Returns the value of one series in Prometheus text output, and panics if it is absent. `series`
/// is the name with its labels, such as `meshpact_members{status="alive"}`.
#[track_caller]
pub fn metric_value(metrics: impl ToString, series: &str) -> f64 {
    let text = metrics.to_string();
    let value = text
        .lines()
        .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok());
    value.unwrap_or_else(|| panic!("no {series} in:\n{text}"))
}
