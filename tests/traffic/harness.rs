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
pub async fn open(name: &str) -> Cluster {
    let cluster = builder(name)
        .default_policy(Action::Allow)
        .start()
        .await
        .unwrap();
    configure(&cluster, [speaking("http")]).await;
    cluster
}

pub struct Running {
    pub workload: Workload,
    pub key: InstanceKey,
    pub address: SocketAddr,
}

/// An instance of `service` that is registered as `describe` leaves it.
pub async fn serve(
    mesh: &Mesh,
    service: &str,
    router: Router,
    describe: impl FnOnce(&mut Instance),
) -> Running {
    let (workload, socket) = (
        workload(mesh, service).await,
        TcpListener::bind("127.0.0.1:0").await.unwrap(),
    );
    let address = socket.local_addr().unwrap();
    let mut instance = Instance::new(service, address).unwrap().native();
    describe(&mut instance);
    let listener = workload.listen_as(socket, instance).await.unwrap();
    let key = listener.instance().clone();
    tokio::spawn(listener.serve_http(router));
    Running {
        workload,
        key,
        address,
    }
}

pub fn saying(label: &'static str) -> Router {
    Router::new().fallback(async move || label)
}

/// An instance of `service` that answers every request with `label`.
pub async fn labelled(mesh: &Mesh, service: &str, label: &'static str) -> Running {
    serve(mesh, service, saying(label), |_| ()).await
}

/// Answers with the request's version and target, and then its headers, one to a line.
pub fn reflector() -> Router {
    Router::new().fallback(async |request: Request| {
        let headers = request
            .headers()
            .iter()
            .map(|(name, value)| format!("{name}: {}\n", value.to_str().unwrap()));
        format!(
            "{:?} {}\n{}",
            request.version(),
            request.uri().path_and_query().unwrap(),
            String::from_iter(headers)
        )
    })
}

/// Sends each frame of the request's body straight back, trailers too.
pub fn echoing() -> Router {
    Router::new().fallback(async |request: Request| request.into_body())
}

/// How many of `count` requests got each answer.
pub async fn tally(
    caller: &Workload,
    target: impl Into<Target>,
    count: usize,
) -> BTreeMap<String, usize> {
    let (target, mut tally) = (target.into(), BTreeMap::new());
    for _ in 0..count {
        *tally.entry(get(caller, &target, "/").await.1).or_default() += 1;
    }
    tally
}

pub fn counts<const N: usize>(counts: [(&str, usize); N]) -> BTreeMap<String, usize> {
    counts.map(|(label, count)| (label.into(), count)).into()
}

/// Waits until `target` answers with `label`.
pub async fn answers(caller: &Workload, target: impl Into<Target>, label: &str) {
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
pub fn about(kind: &str, name: &str, mut fields: Value) -> Value {
    (fields["Kind"], fields["Name"]) = (kind.into(), name.into());
    fields
}

pub fn resolver(name: &str, fields: Value) -> Value {
    about("service-resolver", name, fields)
}

pub fn router(name: &str, routes: Value) -> Value {
    about("service-router", name, json!({"Routes": routes}))
}

pub fn splitter(name: &str, splits: Value) -> Value {
    about("service-splitter", name, json!({"Splits": splits}))
}

pub fn networks(networks: Value) -> Value {
    json!({"Kind": "gateway-networks", "metadata": {"v": 1}, "Networks": networks})
}

pub fn through_gateways(enabled: bool) -> Value {
    json!({"Kind": "mesh", "Peering": {"PeerThroughMeshGateways": enabled}})
}

/// A body that carries what is put into the sender, and ends when that is dropped.
pub fn piped() -> (mpsc::Sender<Frame<Bytes>>, Body) {
    let (sender, mut frames) = mpsc::channel(1);
    let frames = stream::poll_fn(move |cx| {
        frames
            .poll_recv(cx)
            .map(|frame| frame.map(Ok::<_, std::io::Error>))
    });
    (sender, Body::wrap(StreamBody::new(frames)))
}

pub async fn http2_over(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> http2::SendRequest<Body> {
    let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(io))
        .await
        .unwrap();
    tokio::spawn(connection);
    sender
}
