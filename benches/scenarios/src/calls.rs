//! Measures the cost of an HTTP request with and without the mesh. The client and the server share
//! one thread and keep it busy.

use std::{
    convert::Infallible,
    future::{Ready, ready},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::try_join_all;
use http::{Request, Response};
use http_body_util::{BodyExt, Empty, Full};
use hyper::{client::conn as client, server::conn as server, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use meshpact::{
    Cluster,
    model::{Protocol, policy::ServiceDefaults},
};
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};

use crate::Outcome;

const CALLERS: usize = 32;
const RESPONSE_BODY: &[u8] = b"hello, mesh\n";

#[derive(Clone)]
pub struct Hello;

pub async fn measure(duration: Duration) -> Outcome {
    let (http1, http2) = (plain_http1(duration).await?, plain_http2(duration).await?);
    let mesh = through_mesh(duration).await?;
    Ok(
        json!({"hyper_http1_us": http1, "hyper_http2_us": http2, "mesh_us": mesh, "added_us": mesh - http1.min(http2)}),
    )
}

async fn plain_http1(duration: Duration) -> Outcome<f64> {
    let mut senders = Vec::new();
    for _ in 0..CALLERS {
        let (client_socket, server_socket) = socket_pair().await?;
        tokio::spawn(
            server::http1::Builder::new().serve_connection(server_socket, service_fn(hello)),
        );
        let (sender, connection) = client::http1::handshake(client_socket).await?;
        tokio::spawn(connection);
        senders.push(sender);
    }
    time_calls(duration, senders, |mut sender| async {
        sender.ready().await?;
        let request = Request::get("/")
            .header("host", "api")
            .body(Empty::<Bytes>::new())?;
        check_response(sender.send_request(request).await?)
            .await
            .map(|()| sender)
    })
    .await
}

async fn plain_http2(duration: Duration) -> Outcome<f64> {
    let (client_socket, server_socket) = socket_pair().await?;
    tokio::spawn(
        server::http2::Builder::new(TokioExecutor::new())
            .serve_connection(server_socket, service_fn(hello)),
    );
    let (sender, connection) =
        client::http2::handshake(TokioExecutor::new(), client_socket).await?;
    tokio::spawn(connection);
    time_calls(duration, vec![sender; CALLERS], |mut sender| async {
        let request = Request::get("http://api/").body(Empty::<Bytes>::new())?;
        check_response(sender.send_request(request).await?)
            .await
            .map(|()| sender)
    })
    .await
}

async fn through_mesh(duration: Duration) -> Outcome<f64> {
    let cluster = Cluster::builder("east").start().await?;
    let defaults = ServiceDefaults::new("api").protocol(Protocol::Http);
    cluster.config().write(defaults).await?;
    cluster.intentions().allow("web", "api").await?;
    tokio::spawn(
        cluster
            .workload("api")
            .await?
            .listen("127.0.0.1:0")
            .await?
            .serve_http(Hello),
    );
    let client = cluster.workload("web").await?.http_client();
    time_calls(duration, vec![client; CALLERS], |client| async {
        check_response(client.get("api", "/").await?)
            .await
            .map(|()| client)
    })
    .await
}

/// Returns the mean time per request in microseconds. Each caller is a task that sends one request
/// after another. A first, shorter round warms up and is not counted.
async fn time_calls<C, F>(duration: Duration, mut callers: Vec<C>, call: fn(C) -> F) -> Outcome<f64>
where
    C: Send + 'static,
    F: Future<Output = Outcome<C>> + Send + 'static,
{
    let mut micros_per_call = 0.0;
    for duration in [duration / 4, duration] {
        let started = Instant::now();
        let keep_calling = move |mut caller| async move {
            let mut count = 0_u32;
            while started.elapsed() < duration {
                (caller, count) = (call(caller).await?, count + 1);
            }
            Outcome::Ok((caller, count))
        };
        let results = try_join_all(callers.into_iter().map(keep_calling).map(tokio::spawn)).await?;
        let counts: Vec<u32>;
        (callers, counts) = results.into_iter().collect::<Outcome<_>>()?;
        micros_per_call =
            started.elapsed().as_secs_f64() * 1e6 / f64::from(counts.iter().sum::<u32>());
    }
    Ok(micros_per_call)
}

/// Reads the response body, and fails unless it is the expected one.
async fn check_response<B>(response: Response<B>) -> Outcome<()>
where
    B: BodyExt<Error: std::error::Error + Send + Sync + 'static>,
{
    let body = response.into_body().collect().await?.to_bytes();
    if body == RESPONSE_BODY {
        Ok(())
    } else {
        Err(format!("a wrong answer: {body:?}").into())
    }
}

async fn socket_pair() -> Outcome<(TokioIo<TcpStream>, TokioIo<TcpStream>)> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let client_socket = TcpStream::connect(listener.local_addr()?).await?;
    let (server_socket, _) = listener.accept().await?;
    client_socket
        .set_nodelay(true)
        .and(server_socket.set_nodelay(true))?;
    Ok((TokioIo::new(client_socket), TokioIo::new(server_socket)))
}

fn hello<B>(_: Request<B>) -> Ready<Result<Response<Full<Bytes>>, Infallible>> {
    ready(Ok(Response::new(Full::from(RESPONSE_BODY))))
}

impl<B> tower_service::Service<Request<B>> for Hello {
    type Response = Response<Full<Bytes>>;
    type Error = Infallible;
    type Future = Ready<Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        hello(request)
    }
}
