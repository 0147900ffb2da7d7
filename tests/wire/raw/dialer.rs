//! The scripted peer as the dialer: the side that uses a token and makes the gRPC calls.

use std::sync::Arc;

use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use meshpact::{Cluster, TokenRequest};
use rustls::{ClientConfig, RootCertStore, crypto::aws_lc_rs};
use rustls_pki_types::{CertificateDer, pem::PemObject};
use serde_json::Value;
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::{call::Outgoing, *};

/// A gRPC client that holds a peering token issued by the cluster.
pub struct Dialer {
    pub token: Value,
    pub peer_id: String,
    pub establishment_secret: String,
    pub address: std::net::SocketAddr,
    /// Extra headers to send with each call.
    pub headers: http::HeaderMap,
}

impl Dialer {
    /// Makes `cluster` generate a token, and returns a dialer that holds it.
    pub async fn with_new_token(cluster: &Cluster, request: impl Into<TokenRequest>) -> Self {
        Self::with_token(
            &cluster.peerings().generate_token(request).await.unwrap(),
            cluster.peering_addr().unwrap(),
        )
    }

    pub fn with_token(token: &meshpact::Token, address: std::net::SocketAddr) -> Self {
        let token = token_json(token.expose());
        let text = |key: &str| token[key].as_str().unwrap().to_owned();
        let peer_id = text("PeerID");
        let establishment_secret = text("EstablishmentSecret");
        Self {
            token,
            peer_id,
            establishment_secret,
            address,
            headers: Default::default(),
        }
    }

    /// Opens a TLS 1.2 connection, and verifies the server against the token's root and name.
    pub async fn handshake(&self) -> TlsStream<TcpStream> {
        let mut roots = RootCertStore::empty();
        roots
            .add(
                CertificateDer::from_pem_slice(self.token["CA"][0].as_str().unwrap().as_bytes())
                    .unwrap(),
            )
            .unwrap();
        let builder = ClientConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()));
        let builder = builder
            .with_protocol_versions(&[&rustls::version::TLS12])
            .unwrap();
        let mut config = builder.with_root_certificates(roots).with_no_client_auth();
        config.alpn_protocols = vec![b"h2".to_vec()];
        let name = self.token["ServerName"]
            .as_str()
            .unwrap()
            .to_owned()
            .try_into()
            .unwrap();
        let socket = TcpStream::connect(self.address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        with_timeout(TlsConnector::from(Arc::new(config)).connect(name, socket))
            .await
            .unwrap()
    }

    /// Calls `method` on a new connection. `send_first` queues the messages that the cluster must
    /// receive before it sends response headers.
    pub async fn call(&self, method: &str, send_first: impl FnOnce(&Outgoing)) -> Call {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.initial_stream_window_size(65_535);
        let (mut sender, connection) = builder
            .handshake(TokioIo::new(self.handshake().await))
            .await
            .unwrap();
        let connection = tokio::spawn(connection).abort_handle();
        let (outgoing, body) = Outgoing::new();
        send_first(&outgoing);
        let outgoing = (method == "StreamResources").then_some(outgoing);
        let request = http::Request::post(format!("https://east{RPC_PREFIX}{method}"));
        let mut request = request
            .header("content-type", "application/grpc")
            .header("te", "trailers");
        request.headers_mut().unwrap().extend(self.headers.clone());
        let (head, body) = with_timeout(sender.send_request(request.body(body).unwrap()))
            .await
            .unwrap()
            .into_parts();
        Call::new(outgoing, &head.headers, body, connection)
    }

    /// Exchanges the token's establishment secret for a stream secret.
    pub async fn exchange_secret(&self) -> Result<String, Code> {
        self.exchange_secret_with(&self.peer_id, &self.establishment_secret)
            .await
    }

    pub async fn exchange_secret_with(&self, peer_id: &str, secret: &str) -> Result<String, Code> {
        let request = pb::ExchangeSecretRequest {
            peer_id: peer_id.into(),
            establishment_secret: secret.into(),
        };
        let mut call = self
            .call("ExchangeSecret", |outgoing| {
                outgoing.send(&request.encode_to_vec())
            })
            .await;
        Ok(pb::ExchangeSecretResponse::decode(call.next_bytes().await?)
            .unwrap()
            .stream_secret)
    }

    /// Starts a stream with `first_message`, and reads no message from it.
    pub async fn start_stream(&self, first_message: Payload) -> Call {
        self.call("StreamResources", |outgoing| {
            outgoing.send(&encode_message(first_message))
        })
        .await
    }

    /// Opens a stream with the stream secret `secret`, and checks the cluster's subscriptions.
    pub async fn open(&self, secret: &str) -> Result<Call, Code> {
        let mut call = self
            .start_stream(open_message(&self.peer_id, secret, "far-dc"))
            .await;
        for url in [SERVICE_URL, SERVICE_LIST_URL, BUNDLE_URL] {
            let expected = pb::Request {
                accepts_patches: true,
                supports_tunnels: true,
                ..subscription(url)
            };
            assert_eq!(call.next().await?, Payload::Request(expected));
        }
        Ok(call)
    }
}
