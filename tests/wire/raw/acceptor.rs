//! The scripted peer as the acceptor: the side that issues the token and serves the gRPC calls.

use std::{
    convert::Infallible,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
};

use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use meshpact::{Cluster, Token};
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::mpsc, task::AbortHandle};
use tokio_rustls::TlsAcceptor;

use super::{call::Outgoing, *};

/// A gRPC server that hands each incoming call to the test.
pub struct Acceptor {
    pub address: String,
    pub identity: Identity,
    calls: mpsc::UnboundedReceiver<(String, Call)>,
    connections: Arc<AtomicUsize>,
}

impl Acceptor {
    pub const PEER_ID: &str = "33333333-3333-4333-8333-333333333333";
    pub const STREAM_SECRET: &str = "44444444-4444-4444-8444-444444444444";

    pub async fn start(identity: &Identity) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let tls = TlsAcceptor::from(identity.server.clone());
        let (call_sender, calls) = mpsc::unbounded_channel();
        let connections = Arc::new(AtomicUsize::new(0));
        let counter = connections.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                counter.fetch_add(1, Ordering::Relaxed);
                _ = socket.set_nodelay(true);
                let Ok(io) = tls.accept(socket).await else {
                    continue;
                };
                let call_sender = call_sender.clone();
                let task = Arc::new(OnceLock::<AbortHandle>::new());
                let service_task = task.clone();
                let service = service_fn(move |request: http::Request<Incoming>| {
                    let (outgoing, body) = Outgoing::new();
                    let (head, incoming) = request.into_parts();
                    let call = Call::new(
                        Some(outgoing),
                        &head.headers,
                        incoming,
                        service_task.get().unwrap().clone(),
                    );
                    _ = call_sender.send((head.uri.path().to_owned(), call));
                    let response =
                        http::Response::builder().header("content-type", "application/grpc");
                    std::future::ready(Ok::<_, Infallible>(response.body(body).unwrap()))
                });
                let mut builder = http2::Builder::new(TokioExecutor::new());
                builder.initial_stream_window_size(65_535);
                _ = task.set(
                    tokio::spawn(builder.serve_connection(TokioIo::new(io), service))
                        .abort_handle(),
                );
            }
        });
        Self {
            address,
            identity: identity.clone(),
            calls,
            connections,
        }
    }

    /// Returns the JSON of a peering token for this acceptor.
    pub fn token(&self) -> Value {
        json!({
            "CA": [self.identity.root],
            "ServerAddresses": [self.address],
            "ServerName": format!("server.far-dc.peering.{}", self.identity.domain),
            "PeerID": Self::PEER_ID,
            "EstablishmentSecret": "55555555-5555-4555-8555-555555555555",
        })
    }

    /// Returns how many TCP connections have been accepted so far.
    pub fn connections(&self) -> usize {
        self.connections.load(Ordering::Relaxed)
    }

    /// Waits for the next call, and asserts that it is to `method`.
    pub async fn call(&mut self, method: &str) -> Call {
        let (path, call) = with_timeout(self.calls.recv()).await.unwrap();
        assert_eq!(path, format!("{RPC_PREFIX}{method}"));
        call
    }

    /// Makes `cluster` establish the peering `name` with `token`, and responds to its secret
    /// exchange.
    pub async fn establish(&mut self, cluster: &Cluster, name: &'static str, token: &Value) {
        establish_in_background(cluster, name, parse_token(token).unwrap());
        self.grant_secret(Self::STREAM_SECRET).await;
    }

    /// Waits for an `ExchangeSecret` call, and responds with `secret` as the stream secret.
    pub async fn grant_secret(&mut self, secret: &str) {
        let mut call = self.call("ExchangeSecret").await;
        call.next_bytes().await.unwrap();
        call.outgoing().send(
            &pb::ExchangeSecretResponse {
                stream_secret: secret.into(),
            }
            .encode_to_vec(),
        );
        call.finish(Code::Ok, "");
    }

    /// Waits for the next stream, and checks its `Open` message and the cluster's subscriptions.
    pub async fn accept_stream(&mut self) -> Call {
        let mut call = self.call("StreamResources").await;
        assert_eq!(
            call.next().await,
            Ok(open_message(Self::PEER_ID, Self::STREAM_SECRET, "east"))
        );
        for url in [SERVICE_URL, SERVICE_LIST_URL, BUNDLE_URL, ADDRESSES_URL] {
            assert_eq!(
                call.next_request().await,
                pb::Request {
                    peer_id: Self::PEER_ID.into(),
                    accepts_patches: true,
                    supports_tunnels: true,
                    ..subscription(url)
                }
            );
        }
        call
    }
}

/// Runs `Peerings::establish` in a task, because it waits for an exchange of roots that most tests
/// never complete.
pub fn establish_in_background(
    cluster: &Cluster,
    name: &'static str,
    token: Token,
) -> tokio::task::JoinHandle<meshpact::Result<()>> {
    let peerings = cluster.peerings();
    tokio::spawn(async move { peerings.establish(name, &token).await })
}
