//! Services to call, and calls to make.

use std::{net::SocketAddr, time::Duration};

use axum::{Extension, Router, extract::Request};
use meshpact::{Body, Caller, Listener, Mesh, Target, Workload};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::soon;

pub async fn workload(mesh: &Mesh, service: &str) -> Workload {
    mesh.workload(service).await.unwrap()
}

pub async fn listener(mesh: &Mesh, service: &str) -> Listener {
    workload(mesh, service)
        .await
        .listen("127.0.0.1:0")
        .await
        .unwrap()
}

/// Runs a service that sends back what it gets.
pub async fn echo_service(mesh: &Mesh, service: &str) -> SocketAddr {
    serve_echo(listener(mesh, service).await)
}

pub fn serve_echo(mut listener: Listener) -> SocketAddr {
    let address = listener.local_addr();
    tokio::spawn(async move {
        while let Ok(stream) = listener.accept().await {
            tokio::spawn(echo(stream));
        }
    });
    address
}

pub async fn echo(stream: impl AsyncRead + AsyncWrite) {
    let (mut reader, mut writer) = tokio::io::split(stream);
    _ = tokio::io::copy(&mut reader, &mut writer).await;
}

/// Whether a few bytes come back.
pub async fn echoes(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> bool {
    let mut reply = [0; 4];
    let exchange = async {
        stream.write_all(b"ping").await?;
        stream.flush().await?;
        stream.read_exact(&mut reply).await
    };
    soon(exchange).await.is_ok() && reply == *b"ping"
}

/// Whether a new connection to an echo service works.
pub async fn can_call(caller: &Workload, target: impl Into<Target>) -> bool {
    match soon(caller.connect(target)).await {
        Ok(mut stream) => echoes(&mut stream).await,
        Err(_) => false,
    }
}

/// Asserts that the stream ends within the second that is promised, and returns its error if any.
pub async fn closes_promptly(stream: &mut (impl AsyncRead + Unpin)) -> Option<std::io::Error> {
    let read = tokio::time::timeout(Duration::from_secs(1), stream.read(&mut [0])).await;
    read.expect("still open after 1 s")
        .inspect(|read| assert_eq!(*read, 0))
        .err()
}

/// Answers any request with "<caller> <version> <path and query>".
pub fn mirror() -> Router {
    Router::new().fallback(
        async |Extension(caller): Extension<Caller>, request: Request| {
            format!(
                "{caller} {:?} {}",
                request.version(),
                request.uri().path_and_query().unwrap()
            )
        },
    )
}

pub async fn http_service(mesh: &Mesh, service: &str, router: Router) -> SocketAddr {
    let listener = listener(mesh, service).await;
    let address = listener.local_addr();
    tokio::spawn(listener.serve_http(router));
    address
}

pub async fn get(caller: &Workload, target: impl Into<Target>, path: &str) -> (u16, String) {
    send(
        caller,
        target,
        http::Request::get(path).body(Body::empty()).unwrap(),
    )
    .await
}

pub async fn send(
    caller: &Workload,
    target: impl Into<Target>,
    request: http::Request<Body>,
) -> (u16, String) {
    let response = soon(caller.http_client().request(target, request))
        .await
        .unwrap();
    let status = response.status().as_u16();
    let body = soon(response.into_body().bytes(1 << 20)).await.unwrap();
    (status, String::from_utf8(body.into()).unwrap())
}

/// Sends `request` as it is written, and returns the first status and all that follows the first head.
pub async fn raw_http(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    request: &str,
) -> (u16, String) {
    let mut response = Vec::new();
    stream.write_all(request.as_bytes()).await.unwrap();
    _ = soon(stream.read_to_end(&mut response)).await;
    let response = String::from_utf8(response).unwrap();
    let (head, rest) = response
        .split_once("\r\n\r\n")
        .unwrap_or_else(|| panic!("no answer to {request:?}"));
    (head[9..12].parse().unwrap(), rest.into())
}

/// An HTTP/1.1 `GET`. Each of `headers` ends with CR LF.
pub async fn raw_get(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    path: &str,
    headers: &str,
) -> (u16, String) {
    raw_http(
        stream,
        &format!("GET {path} HTTP/1.1\r\nhost: test\r\n{headers}connection: close\r\n\r\n"),
    )
    .await
}

/// Answers `/broken` with a 500, `/private` with a 403 of its own, and all else with a 200.
pub fn fallible() -> Router {
    Router::new().fallback(async |request: Request| match request.uri().path() {
        "/broken" => (http::StatusCode::INTERNAL_SERVER_ERROR, "broken"),
        "/private" => (http::StatusCode::FORBIDDEN, "private"),
        _ => (http::StatusCode::OK, "fine"),
    })
}

/// Makes `count` requests, each of which must be answered with `status`.
pub async fn call_often(
    caller: &Workload,
    target: impl Into<Target>,
    (path, status): (&str, u16),
    count: usize,
) {
    let target = target.into();
    for _ in 0..count {
        assert_eq!(get(caller, &target, path).await.0, status);
    }
}
