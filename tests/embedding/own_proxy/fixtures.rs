//! An application to put behind a proxy, and an HTTP/1.1 client that sends requests as they are
//! written.

use std::{collections::BTreeMap, net::SocketAddr};

use axum::{Json, Router, extract::Request, response::IntoResponse, routing::get};
use http::{Response, StatusCode};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo},
};
use meshpact::{
    Body, Cluster, Forward, Mesh,
    model::{Instance, Protocol, Proxy, ServiceKind, policy::ServiceDefaults},
};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};

use crate::support::{echo, echoes, free_port, with_timeout};

/// A request as the application received it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Received {
    pub path_and_query: String,
    /// The values of a repeated header are joined with ` | `.
    headers: BTreeMap<String, String>,
    pub body: String,
}

impl Received {
    /// Reads the response of [`application`], which must be a 200.
    pub async fn from_response(response: Response<Body>) -> Self {
        let (status, text) = status_and_text(response).await;
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }
}

/// Returns an application that has a WebSocket echo at `/ws`, and responds to any other request with
/// what it [`Received`].
pub fn application() -> Router {
    Router::new()
        .route("/ws", get(echo_websocket))
        .fallback(describe)
}

async fn describe(head: http::request::Parts, body: String) -> Json<Received> {
    let joined = |name| {
        let values = head.headers.get_all(name).iter();
        values
            .map(|value| value.to_str().unwrap())
            .collect::<Vec<_>>()
            .join(" | ")
    };
    Json(Received {
        path_and_query: head.uri.path_and_query().unwrap().to_string(),
        headers: head
            .headers
            .keys()
            .map(|name| (name.to_string(), joined(name)))
            .collect(),
        body,
    })
}

/// Switches protocols whether or not the request asks for that. The echo does not parse frames.
async fn echo_websocket(request: Request) -> impl IntoResponse {
    tokio::spawn(async {
        if let Ok(upgraded) = hyper::upgrade::on(request).await {
            echo(TokioIo::new(upgraded)).await;
        }
    });
    (StatusCode::SWITCHING_PROTOCOLS, WEBSOCKET_HEADERS)
}

const WEBSOCKET_HEADERS: [(&str, &str); 2] = [("connection", "upgrade"), ("upgrade", "websocket")];

/// Opens the WebSocket of [`application`] over `stream`, and asserts that bytes travel both ways.
/// Returns the headers of the response.
pub async fn assert_websocket_echoes(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> http::HeaderMap {
    let response = exchange(stream, request("/ws", &WEBSOCKET_HEADERS)).await;
    assert_eq!(response.status(), 101);
    let headers = response.headers().clone();
    assert_eq!(headers["upgrade"], "websocket");
    let upgraded = with_timeout(hyper::upgrade::on(response)).await.unwrap();
    assert!(echoes(&mut TokioIo::new(upgraded)).await);
    headers
}

/// Returns a `GET` request for the host `test`.
pub fn request(path: &str, headers: &[(&str, &str)]) -> http::Request<Body> {
    let mut request = http::Request::get(path).header("host", "test");
    for (name, value) in headers {
        request = request.header(*name, *value);
    }
    request.body(Body::empty()).unwrap()
}

/// Sends `request` over `stream` as HTTP/1.1.
pub async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: http::Request<Body>,
) -> Response<Body> {
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.unwrap();
    tokio::spawn(connection.with_upgrades());
    with_timeout(sender.send_request(request))
        .await
        .unwrap()
        .map(Body::wrap)
}

/// Sends `request` over a new plaintext connection.
pub async fn send_to(address: SocketAddr, request: http::Request<Body>) -> Response<Body> {
    exchange(TcpStream::connect(address).await.unwrap(), request).await
}

pub async fn status_and_text(response: Response<Body>) -> (u16, String) {
    let status = response.status().as_u16();
    let body = with_timeout(response.into_body().bytes(1 << 20))
        .await
        .unwrap();
    (status, String::from_utf8(body.into()).unwrap())
}

/// Returns a proxy to a plaintext server outside the mesh.
pub fn forward_to(address: SocketAddr) -> Forward<Client<HttpConnector, Body>> {
    let client = Client::builder(TokioExecutor::new()).build_http();
    Forward::new(client)
        .origin(&format!("http://{address}"))
        .unwrap()
}

/// Starts a cluster without a gateway, in which `web` may call the HTTP service `api`.
pub async fn http_cluster() -> Cluster {
    let mesh = Cluster::builder("east").start().await.unwrap();
    declare_http(&mesh, "api").await;
    mesh.intentions().allow("web", "api").await.unwrap();
    mesh
}

pub async fn declare_http(mesh: &Mesh, service: &str) {
    let defaults = ServiceDefaults::new(service).protocol(Protocol::Http);
    mesh.config().write(defaults).await.unwrap();
}

/// Returns the catalog entry of a sidecar on a free port, after `configure` has set up its proxy.
pub fn sidecar_instance(service: &str, configure: impl FnOnce(&mut Proxy)) -> Instance {
    let mut proxy = Proxy::new(service.parse().unwrap());
    proxy.destination_service_id = service.into();
    configure(&mut proxy);
    let address = format!("127.0.0.1:{}", free_port());
    let mut instance = Instance::new(&format!("{service}-sidecar-proxy"), address).unwrap();
    instance.service.kind = ServiceKind::ConnectProxy;
    instance.service.proxy = Some(proxy.into());
    instance
}
