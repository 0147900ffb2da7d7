//! Test services, and helpers that send connections and requests to them.

use std::{net::SocketAddr, time::Duration};

use axum::{Extension, Router, extract::Request};
use meshpact::{Body, Caller, Listener, Mesh, Target, Workload};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::with_timeout;

pub async fn workload(mesh: &Mesh, service: &str) -> Workload {
    mesh.workload(service).await.unwrap()
}

/// Creates a workload for `service`, and opens a registered listener on a loopback port.
pub async fn listener(mesh: &Mesh, service: &str) -> Listener {
    workload(mesh, service)
        .await
        .listen("127.0.0.1:0")
        .await
        .unwrap()
}

/// Starts a TCP echo service in the mesh, and returns its address.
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

/// Writes to an echo service without reading, until a write has waited for `write_timeout`. Every buffer in
/// both directions is then full.
pub async fn write_until_stalled(
    stream: &mut (impl AsyncWrite + Unpin),
    write_timeout: Duration,
) -> std::io::Result<()> {
    while let Ok(written) =
        tokio::time::timeout(write_timeout, stream.write_all(&[0; 1 << 16])).await
    {
        written?;
    }
    Ok(())
}

/// Writes a few bytes to `stream`, and returns whether they are echoed back.
pub async fn echoes(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> bool {
    let mut reply = [0; 4];
    let exchange = async {
        stream.write_all(b"ping").await?;
        stream.flush().await?;
        stream.read_exact(&mut reply).await
    };
    with_timeout(exchange).await.is_ok() && reply == *b"ping"
}

/// Returns whether `caller` can connect to the echo service `target` and get its bytes echoed.
pub async fn can_call(caller: &Workload, target: impl Into<Target>) -> bool {
    match with_timeout(caller.connect(target)).await {
        Ok(mut stream) => echoes(&mut stream).await,
        Err(_) => false,
    }
}

/// Opens so many calls at once that `caller` tries to multiplex them, and asserts that each echoes.
pub async fn assert_many_calls_work(caller: &Workload, target: impl Into<Target>) {
    let target = target.into();
    let calls = (0..40).map(|_| caller.connect(&target));
    let calls = with_timeout(futures_util::future::try_join_all(calls)).await;
    for stream in &mut calls.unwrap() {
        assert!(echoes(stream).await);
    }
}

/// Asserts that `stream` closes within 1 s, the promised deadline for revoking access. Returns
/// the read error, or `None` if the stream ended cleanly.
pub async fn assert_closes_promptly(
    stream: &mut (impl AsyncRead + Unpin),
) -> Option<std::io::Error> {
    let read = tokio::time::timeout(Duration::from_secs(1), stream.read(&mut [0])).await;
    read.expect("still open after 1 s")
        .inspect(|read| assert_eq!(*read, 0))
        .err()
}

/// Returns a router that responds to every request with `<caller> <version> <path and query>`.
pub fn request_info_router() -> Router {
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

/// Serves `router` in the mesh as `service`, and returns its address.
pub async fn http_service(mesh: &Mesh, service: &str, router: Router) -> SocketAddr {
    let listener = listener(mesh, service).await;
    let address = listener.local_addr();
    tokio::spawn(listener.serve_http(router));
    address
}

/// Sends a `GET` through the mesh, and returns the response's status and body.
pub async fn get(caller: &Workload, target: impl Into<Target>, path: &str) -> (u16, String) {
    send(
        caller,
        target,
        http::Request::get(path).body(Body::empty()).unwrap(),
    )
    .await
}

/// Sends `request` through the mesh, and returns the response's status and body.
pub async fn send(
    caller: &Workload,
    target: impl Into<Target>,
    request: http::Request<Body>,
) -> (u16, String) {
    let response = with_timeout(caller.http_client().request(target, request))
        .await
        .unwrap();
    let status = response.status().as_u16();
    let body = with_timeout(response.into_body().bytes(1 << 20))
        .await
        .unwrap();
    (status, String::from_utf8(body.into()).unwrap())
}

/// Writes `request` verbatim, and reads until the stream closes. Returns the status of the first
/// response and everything after that response's headers.
pub async fn raw_http(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    request: &str,
) -> (u16, String) {
    let mut response = Vec::new();
    stream.write_all(request.as_bytes()).await.unwrap();
    _ = with_timeout(stream.read_to_end(&mut response)).await;
    let response = String::from_utf8(response).unwrap();
    let (head, rest) = response
        .split_once("\r\n\r\n")
        .unwrap_or_else(|| panic!("no answer to {request:?}"));
    (head[9..12].parse().unwrap(), rest.into())
}

/// Sends an HTTP/1.1 `GET` with [`raw_http`]. Each line of `headers` must end with CRLF.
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

/// Returns a router that responds with 500 for `/broken`, 403 for `/private` and otherwise 200. The
/// 403 comes from the application, not from an intention.
pub fn error_status_router() -> Router {
    Router::new().fallback(async |request: Request| match request.uri().path() {
        "/broken" => (http::StatusCode::INTERNAL_SERVER_ERROR, "broken"),
        "/private" => (http::StatusCode::FORBIDDEN, "private"),
        _ => (http::StatusCode::OK, "fine"),
    })
}

/// Sends `count` `GET` requests for `path`, and asserts that each response has `status`.
pub async fn get_repeatedly(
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
