//! Helpers for the traffic tests: HTTP services whose responses identify them, clients that count
//! those responses, and builders for the JSON of config entries.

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

/// Starts a cluster with a gateway, whose default protocol is HTTP and whose default intention
/// policy is allow.
pub async fn permissive_http_cluster(name: &str) -> Cluster {
    let cluster = cluster_builder(name)
        .default_policy(Action::Allow)
        .start()
        .await
        .unwrap();
    configure(&cluster, [default_protocol_entry("http")]).await;
    cluster
}

/// A service instance that is registered in the catalog and is serving HTTP.
pub struct RunningInstance {
    pub workload: Workload,
    pub key: InstanceKey,
    pub address: SocketAddr,
}

/// Serves `router` as an instance of `service`. `customize` can edit the instance before it is
/// registered.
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

/// Returns a router that responds to every request with `label` as the body.
pub fn responding_with(label: &'static str) -> Router {
    Router::new().fallback(async move || label)
}

/// Starts an instance of `service` that responds to every request with `label` as the body.
pub async fn serve_label(mesh: &Mesh, service: &str, label: &'static str) -> RunningInstance {
    serve_instance(mesh, service, responding_with(label), |_| ()).await
}

/// Returns a router whose response body lists the request's HTTP version and target, and then its
/// headers, one per line.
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

/// Returns a router that sends each frame of the request body straight back, including trailers.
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

/// Sends `count` requests to `target`, and returns how many times each response body was seen.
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

/// Builds the map that a test expects from [`count_responses`].
pub fn counts<const N: usize>(counts: [(&str, usize); N]) -> BTreeMap<String, usize> {
    counts.map(|(label, count)| (label.into(), count)).into()
}

/// Repeats a request to `target` until the response body is `label`.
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

/// Returns the JSON of a config entry: `fields` with `Kind` and `Name` added.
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

/// Returns a sender and a body that streams the frames sent on it. The body ends when the sender is
/// dropped.
pub fn channel_body() -> (mpsc::Sender<Frame<Bytes>>, Body) {
    let (sender, mut frames) = mpsc::channel(1);
    let frames = stream::poll_fn(move |cx| {
        frames
            .poll_recv(cx)
            .map(|frame| frame.map(Ok::<_, std::io::Error>))
    });
    (sender, Body::wrap(StreamBody::new(frames)))
}

/// Opens an HTTP/2 client connection over `io`, and drives it in a background task.
pub async fn http2_handshake(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> http2::SendRequest<Body> {
    let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(io))
        .await
        .unwrap();
    tokio::spawn(connection);
    sender
}
