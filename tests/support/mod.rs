//! What the test binaries share.
#![allow(dead_code, unused_imports)]

mod clock;
mod link;
mod pki;
mod ports;
mod proxies;
mod quota;
mod shared;
mod traffic;

use std::{fmt::Debug, time::Duration};

pub use clock::Clock;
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

/// Fails the test if `work` takes 60 s of real time, whatever tokio's clock is doing.
#[track_caller]
pub fn soon<T>(work: impl Future<Output = T>) -> impl Future<Output = T> {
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

/// Waits until the watched value meets `condition`.
#[track_caller]
pub fn until<T: Clone + Send + Sync + 'static>(
    watch: meshpact::Result<Watch<T>>,
    condition: impl FnMut(&T) -> bool,
) -> impl Future<Output = T> {
    soon(async move { T::clone(&*watch.unwrap().wait_for(condition).await) })
}

/// Tries `condition` until it holds, for what has no watch.
#[track_caller]
pub fn eventually(mut condition: impl AsyncFnMut() -> bool) -> impl Future<Output = ()> {
    soon(async move {
        while !condition().await {
            // Real time, so that it works on a paused clock too.
            tokio::task::spawn_blocking(|| std::thread::sleep(Duration::from_millis(2)))
                .await
                .unwrap();
        }
    })
}

/// Asserts an error's kind and words, and returns it.
#[track_caller]
pub fn refused<T: Debug>(result: meshpact::Result<T>, kind: ErrorKind, message: &str) -> Error {
    let error = result.unwrap_err();
    assert!(
        error.kind() == kind && error.to_string().contains(message),
        "wanted {kind:?} with {message:?}, got {error:?}"
    );
    error
}

pub fn entry(json: Value) -> ConfigEntry {
    ConfigEntry::from_json(json.to_string()).unwrap()
}

pub fn instance(service: &str, port: u16) -> Instance {
    Instance::new(service, format!("10.0.0.1:{port}")).unwrap()
}

pub fn limits(change: impl FnOnce(&mut Limits)) -> Limits {
    let mut limits = Limits::default();
    change(&mut limits);
    limits
}

pub fn builder(name: &str) -> ClusterBuilder {
    Cluster::builder(name).gateway("127.0.0.1:0")
}

pub async fn cluster(name: &str) -> Cluster {
    builder(name).start().await.unwrap()
}

/// Peers two clusters, which call each other by their datacenters' names.
pub async fn peer(acceptor: &Cluster, dialer: &Cluster) {
    peer_with(acceptor, dialer, dialer.datacenter().as_str().into()).await;
}

/// [`peer`] over a link that the test controls.
pub async fn peer_over_link(acceptor: &Cluster, dialer: &Cluster) -> Link {
    let link = Link::to(acceptor.peering_addr().unwrap()).await;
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
    soon(
        dialer
            .peerings()
            .establish(acceptor.datacenter().as_str(), &token),
    )
    .await
    .unwrap();
    for (local, remote) in [(acceptor, dialer), (dialer, acceptor)] {
        until(local.peerings().bundles().await, |bundles| {
            bundles
                .iter()
                .any(|bundle| bundle.peer == remote.datacenter().as_str())
        })
        .await;
    }
}

/// `east`, which issued the token, and `west`.
pub async fn peered() -> (Cluster, Cluster) {
    let east = cluster("east").await;
    let west = cluster("west").await;
    peer(&east, &west).await;
    (east, west)
}

/// Exports `service` to `peer`, and lets all of that peer's services call it.
pub async fn share(exporter: &meshpact::Mesh, service: &str, peer: &str) {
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

pub async fn status(cluster: &Cluster, peer: &str) -> Peering {
    status_when(cluster, peer, |_| true).await
}

pub async fn status_when(
    cluster: &Cluster,
    peer: &str,
    condition: impl Fn(&Peering) -> bool,
) -> Peering {
    until(cluster.peerings().get(peer).await, |peering| {
        peering.as_ref().is_some_and(&condition)
    })
    .await
    .unwrap()
}

pub async fn reaches(cluster: &Cluster, peer: &str, state: PeeringState) -> Peering {
    status_when(cluster, peer, |peering| peering.state == state).await
}

/// The names now imported from `peer`.
pub async fn imported(cluster: &Cluster, peer: &str) -> Vec<String> {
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

/// Waits until exactly `names` are imported from `peer`.
pub async fn imports_become(cluster: &Cluster, peer: &str, names: &[&str]) {
    until(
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

/// Waits until the instances of `service` are on exactly these ports.
pub async fn ports_become(mesh: &meshpact::Mesh, service: impl Into<Target>, ports: &[u16]) {
    until(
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

/// The value of the sample that is written as `series`, such as `meshpact_members{status="alive"}`.
#[track_caller]
pub fn sample(metrics: impl ToString, series: &str) -> f64 {
    let text = metrics.to_string();
    let value = text
        .lines()
        .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok());
    value.unwrap_or_else(|| panic!("no {series} in:\n{text}"))
}
