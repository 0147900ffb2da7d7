//! Runs the kubelet's probes against the application, whose ports the firewall has closed.
//!
//! Anyone on the network can reach the port that does this. A client can only choose among the pod's own probes,
//! and learns only whether one passed.

use std::{collections::BTreeMap, net::Ipv4Addr, sync::Arc, time::Duration};

use http::{Request, StatusCode, header::HOST};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{body::Bytes, client::conn, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use meshpact::Result;
use rustls::{
    DigitallySignedStruct, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
};

use super::serve::{response, serve_connections};
use crate::error::invalid;

/// The kubelet's own timeout is usually far shorter, and ends a probe by closing its connection.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(300);
/// A gRPC message that holds a `HealthCheckResponse` with the status `SERVING`.
const SERVING: [u8; 7] = [0, 0, 0, 0, 2, 0x08, 1];

type Outcome = Result<bool, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Serialize, Deserialize)]
pub(super) struct Probe {
    port: u16,
    action: Action,
}

#[derive(Serialize, Deserialize)]
enum Action {
    Tcp,
    Http {
        path: String,
        headers: Vec<(String, String)>,
        is_tls: bool,
    },
    Grpc {
        service: String,
    },
}

impl Probe {
    /// Reads a probe of a container. Returns `None` if it does not reach the pod over the network.
    pub(super) fn from_spec(
        spec: &Value,
        resolve_port: impl Fn(&Value) -> Option<u16>,
    ) -> Result<Option<Self>> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let (handler, action) = if let Some(handler) = spec.get("httpGet") {
            let headers = handler["httpHeaders"].as_array().into_iter().flatten();
            let action = Action::Http {
                path: format!("/{}", text(&handler["path"]).trim_start_matches('/')),
                headers: headers
                    .map(|header| (text(&header["name"]), text(&header["value"])))
                    .collect(),
                is_tls: handler["scheme"] == "HTTPS",
            };
            (handler, action)
        } else if let Some(handler) = spec.get("grpc") {
            let service = text(&handler["service"]);
            if service.len() > 127 {
                return Err(invalid("the name of its service is over 127 bytes"));
            }
            (handler, Action::Grpc { service })
        } else if let Some(handler) = spec.get("tcpSocket") {
            (handler, Action::Tcp)
        } else {
            return Ok(None);
        };
        if !text(&handler["host"]).is_empty() {
            return Ok(None);
        }
        let port = resolve_port(&handler["port"])
            .ok_or_else(|| invalid("its port is not one of the container's"))?;
        Ok(Some(Self { port, action }))
    }

    async fn run(&self) -> Outcome {
        let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).await?;
        match &self.action {
            Action::Tcp => Ok(true),
            Action::Http {
                path,
                headers,
                is_tls: false,
            } => self.http(socket, path, headers).await,
            Action::Http {
                path,
                headers,
                is_tls: true,
            } => {
                let config = rustls::ClientConfig::builder_with_provider(default_provider().into())
                    .with_safe_default_protocol_versions()?
                    .dangerous();
                let config = config.with_custom_certificate_verifier(Arc::new(AnyCertificate));
                let connector =
                    tokio_rustls::TlsConnector::from(Arc::new(config.with_no_client_auth()));
                let stream = connector
                    .connect(ServerName::from(Ipv4Addr::LOCALHOST), socket)
                    .await?;
                self.http(stream, path, headers).await
            }
            Action::Grpc { service } => grpc(socket, service).await,
        }
    }

    /// Passes on any status from 200 to 399, as the kubelet does. Unlike the kubelet, it follows no redirect.
    async fn http(
        &self,
        socket: impl AsyncRead + AsyncWrite + Unpin,
        path: &str,
        headers: &[(String, String)],
    ) -> Outcome {
        let mut request = Request::get(path).body(String::new())?;
        for (name, value) in headers {
            request
                .headers_mut()
                .append(http::HeaderName::try_from(name)?, value.try_into()?);
        }
        request
            .headers_mut()
            .entry(HOST)
            .or_insert(format!("127.0.0.1:{}", self.port).try_into()?);
        request
            .headers_mut()
            .entry(http::header::USER_AGENT)
            .or_insert("kube-probe/meshpact".try_into()?);
        let (mut sender, connection) = conn::http1::handshake(TokioIo::new(socket)).await?;
        let exchange = async {
            Ok((200..400).contains(&sender.send_request(request).await?.status().as_u16()))
        };
        with_connection(connection, exchange).await
    }
}

/// Calls `grpc.health.v1.Health/Check`.
async fn grpc(socket: TcpStream, service: &str) -> Outcome {
    // The frame's header, and then field 1 of the request. Each length fits in one byte.
    let length = service.len() as u8;
    let message = [&[0, 0, 0, 0, length + 2, 0x0a, length], service.as_bytes()].concat();
    let request = Request::post("http://127.0.0.1/grpc.health.v1.Health/Check")
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .body(Full::new(Bytes::from(message)))?;
    let (mut sender, connection) =
        conn::http2::handshake(TokioExecutor::new(), TokioIo::new(socket)).await?;
    let exchange = async {
        let body = Limited::new(sender.send_request(request).await?.into_body(), 1024)
            .collect()
            .await?;
        let is_ok = body
            .trailers()
            .and_then(|it| it.get("grpc-status"))
            .is_some_and(|it| it == "0");
        Ok(is_ok && body.to_bytes() == SERVING[..])
    };
    with_connection(connection, exchange).await
}

/// Drives `connection` until `exchange` has finished.
async fn with_connection(
    connection: impl Future,
    exchange: impl Future<Output = Outcome>,
) -> Outcome {
    let mut exchange = std::pin::pin!(exchange);
    tokio::select! {
        outcome = &mut exchange => outcome,
        _ = connection => exchange.await,
    }
}

/// Answers a request for the path of one of `probes` with that probe's outcome. Never returns.
pub(super) async fn serve(listener: TcpListener, probes: BTreeMap<String, Probe>) {
    let probes = Arc::new(probes);
    let service = service_fn(move |request| {
        let probes = probes.clone();
        async move {
            let Some(probe) = probes.get(request.uri().path()) else {
                return response(StatusCode::NOT_FOUND, String::new());
            };
            let has_passed = probe.run().await.unwrap_or(false);
            response(
                if has_passed {
                    StatusCode::OK
                } else {
                    StatusCode::SERVICE_UNAVAILABLE
                },
                String::new(),
            )
        }
    });
    serve_connections(listener, |socket| {
        let connection = http1::Builder::new()
            .keep_alive(false)
            .serve_connection(TokioIo::new(socket), service.clone());
        tokio::time::timeout(CONNECTION_TIMEOUT, connection)
    })
    .await;
}

/// Accepts any certificate, as the kubelet does for a probe. The connection never leaves the pod.
#[derive(Debug)]
struct AnyCertificate;

type SignatureCheck = Result<HandshakeSignatureValid, rustls::Error>;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> SignatureCheck {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> SignatureCheck {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        default_provider()
            .signature_verification_algorithms
            .supported_schemes()
    }
}
