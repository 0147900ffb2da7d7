//! Services that say who they are, and ways to ask them.

use std::{collections::BTreeMap, net::SocketAddr};

use axum::{Router, extract::Request};
use bytes::Bytes;
use futures_util::stream;
use http_body::Frame;
use http_body_util::StreamBody;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use meshpact::{
    Body, Cluster, Mesh, Target, Workload,
    model::{Action, Instance, InstanceKey},
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    sync::mpsc,
};

pub use crate::support::*;

/// A cluster with a gateway, in which everything speaks HTTP and may call everything.
pub async fn permissive_http_cluster(name: &str) -> Cluster {
    let cluster = builder(name)
        .default_policy(Action::Allow)
        .start()
        .await
        .unwrap();
    configure(&cluster, [speaking("http")]).await;
    cluster
}

pub struct RunningInstance {
    pub workload: Workload,
    pub key: InstanceKey,
    pub address: SocketAddr,
}

/// An instance of `service` that is registered as `describe` leaves it.
pub async fn serve_instance(
    mesh: &Mesh,
    service: &str,
    router: Router,
    customize: impl FnOnce(&mut Instance),
) -> RunningInstance {
    let workload = workload(mesh, service).await;
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = socket.local_addr().unwrap();
    let mut instance = Instance::new(service, address).unwrap().native();
    customize(&mut instance);
    let listener = workload.listen_as(socket, instance).await.unwrap();
    let key = listener.instance().clone();
    tokio::spawn(listener.serve_http(router));
    RunningInstance {
        workload,
        key,
        address,
    }
}

pub fn responding_with(label: &'static str) -> Router {
    Router::new().fallback(async move || label)
}

/// An instance of `service` that answers every request with `label`.
pub async fn serve_label(mesh: &Mesh, service: &str, label: &'static str) -> RunningInstance {
    serve_instance(mesh, service, responding_with(label), |_| ()).await
}

/// Answers with the request's version and target, and then its headers, one to a line.
pub fn echo_head() -> Router {
    Router::new().fallback(async |request: Request| {
        let headers = request
            .headers()
            .iter()
            .map(|(name, value)| format!("{name}: {}\n", value.to_str().unwrap()));
        format!(
            "{:?} {}\n{}",
            request.version(),
            request.uri().path_and_query().unwrap(),
            headers.collect::<String>()
        )
    })
}

/// Sends each frame of the request's body straight back, trailers too.
pub fn echo_body() -> Router {
    Router::new().fallback(async |request: Request| request.into_body())
}

/// Like [`get`], but returns only the response's status.
pub async fn get_status(caller: &Workload, target: impl Into<Target>, path: &str) -> u16 {
    let (status, _) = get(caller, target, path).await;
    status
}

/// Like [`get`], but returns only the response's body.
pub async fn get_body(caller: &Workload, target: impl Into<Target>, path: &str) -> String {
    let (_, body) = get(caller, target, path).await;
    body
}

/// Like [`raw_get`], but returns only the response's status.
pub async fn raw_get_status(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    path: &str,
    headers: &str,
) -> u16 {
    let (status, _) = raw_get(stream, path, headers).await;
    status
}

/// Like [`raw_get`], but returns only the response's body.
pub async fn raw_get_body(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    path: &str,
    headers: &str,
) -> String {
    let (_, body) = raw_get(stream, path, headers).await;
    body
}

/// How many of `count` requests got each answer.
pub async fn count_responses(
    caller: &Workload,
    target: impl Into<Target>,
    count: usize,
) -> BTreeMap<String, usize> {
    let target = target.into();
    let mut counts = BTreeMap::new();
    for _ in 0..count {
        *counts
            .entry(get_body(caller, &target, "/").await)
            .or_default() += 1;
    }
    counts
}

pub fn counts<const N: usize>(counts: [(&str, usize); N]) -> BTreeMap<String, usize> {
    counts.map(|(label, count)| (label.into(), count)).into()
}

/// Waits until `target` answers with `label`.
pub async fn wait_for_body(caller: &Workload, target: impl Into<Target>, label: &str) {
    let target = target.into();
    eventually(
        async || match caller.http_client().get(&target, "/").await {
            Ok(response) => response
                .into_body()
                .bytes(1024)
                .await
                .is_ok_and(|text| text == label),
            Err(_) => false,
        },
    )
    .await;
}

/// An entry of `kind` for `name`, with `fields`.
pub fn entry_json(kind: &str, name: &str, mut fields: Value) -> Value {
    fields["Kind"] = kind.into();
    fields["Name"] = name.into();
    fields
}

pub fn resolver(name: &str, fields: Value) -> Value {
    entry_json("service-resolver", name, fields)
}

pub fn router(name: &str, routes: Value) -> Value {
    entry_json("service-router", name, json!({"Routes": routes}))
}

pub fn splitter(name: &str, splits: Value) -> Value {
    entry_json("service-splitter", name, json!({"Splits": splits}))
}

pub fn gateway_networks(networks: Value) -> Value {
    json!({"Kind": "gateway-networks", "metadata": {"v": 1}, "Networks": networks})
}

pub fn peer_through_gateways(enabled: bool) -> Value {
    json!({"Kind": "mesh", "Peering": {"PeerThroughMeshGateways": enabled}})
}

/// A body that carries what is put into the sender, and ends when that is dropped.
pub fn channel_body() -> (mpsc::Sender<Frame<Bytes>>, Body) {
    let (sender, mut frames) = mpsc::channel(1);
    let frames = stream::poll_fn(move |cx| {
        frames
            .poll_recv(cx)
            .map(|frame| frame.map(Ok::<_, std::io::Error>))
    });
    (sender, Body::wrap(StreamBody::new(frames)))
}

pub async fn http2_handshake(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> http2::SendRequest<Body> {
    let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(io))
        .await
        .unwrap();
    tokio::spawn(connection);
    sender
}
