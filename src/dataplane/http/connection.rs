//! Serving one HTTP connection, of either version.

use std::{
    convert::Infallible,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::FutureExt;
use http::{Method, Request, Response, StatusCode, Version};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use tokio::{net::TcpStream, sync::Notify};

use super::{
    CONNECTION_WINDOW, MAX_HEADER_BYTES, MAX_STREAMS, STREAM_WINDOW, TUNNELS_PER_CONNECTION,
    body::Body,
    fields::check_size,
    framing::FramingGuard,
    service::HttpService,
    transport::{Transport, reset_unless_shut_down},
    unreached::NotDelivered,
};
use crate::{
    policy::error_format::ErrorFormat,
    runtime::{
        BoxError, BoxFuture, clock,
        error::{Error, ErrorKind, Result},
        limits::Limits,
        log,
    },
};

/// Boxed, since hyper and tokio each move it several times.
pub(crate) type ResponseFuture = BoxFuture<'static, Response<Body>>;

/// What a connection has been asked, from which to tell when it should take no more requests.
#[derive(Default)]
struct ConnectionUsage {
    asked: AtomicBool,
    tunnels: AtomicUsize,
    spent: Notify,
}

impl ConnectionUsage {
    fn note(&self, method: &Method) {
        self.asked.store(true, Relaxed);
        if method == Method::CONNECT
            && self.tunnels.fetch_add(1, Relaxed) + 1 == TUNNELS_PER_CONNECTION
        {
            self.spent.notify_one();
        }
    }

    /// Resolves after a whole period without a new request.
    async fn idle(&self, period: Duration) {
        tokio::time::sleep(period).await;
        while self.asked.swap(false, Relaxed) {
            tokio::time::sleep(period).await;
        }
    }
}

/// Tells HTTP/2 from HTTP/1.1 by the first bytes, since Consul's proxies give ALPN no meaning.
/// After `closing`, requests in progress finish and no more are taken.
///
/// Not generic, so that a program holds one copy of the HTTP server however many services it has.
pub(crate) async fn serve(
    stream: Box<dyn Transport>,
    closing: BoxFuture<'_, ()>,
    handle: Box<dyn Fn(Request<Body>) -> ResponseFuture + Send>,
    limits: &Limits,
) -> Result<()> {
    let idle_timeout = limits.idle_timeout.min(clock::FOR_EVER);
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(idle_timeout);
    // Pings end the connection of a caller who does not even answer being told to go.
    builder
        .http2()
        .timer(TokioTimer::new())
        .max_concurrent_streams(MAX_STREAMS)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_header_list_size(MAX_HEADER_BYTES)
        .keep_alive_interval(idle_timeout)
        .keep_alive_timeout(idle_timeout);
    let usage = Arc::new(ConnectionUsage::default());
    let (noted, tunnelled) = (usage.clone(), Arc::new(AtomicBool::new(false)));
    let stream = FramingGuard::new(stream, tunnelled.clone());
    let service = service_fn(move |request: Request<Incoming>| {
        noted.note(request.method());
        let (is_connect, tunnelled) = (request.method() == Method::CONNECT, tunnelled.clone());
        let (is_http2, dialect) = (
            request.version() == Version::HTTP_2,
            ErrorFormat::of(request.headers()),
        );
        handle(request.map(Body::wrap)).map(move |mut response| {
            NotDelivered::write(&mut response);
            if is_http2 && let Err(error) = check_size("answer's headers", response.headers(), &[])
            {
                log::limited!(warn, %error, "an answer cannot be sent");
                response = dialect.reply(StatusCode::BAD_GATEWAY, error.to_string());
            }
            tunnelled.fetch_or(opens_a_tunnel(is_connect, &response), Relaxed);
            Ok::<_, Infallible>(response)
        })
    });
    let closing = async {
        tokio::select! {
            () = closing => {}
            () = usage.idle(idle_timeout) => {}
            () = usage.spent.notified() => {}
        }
    };
    let mut connection =
        pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    let served = tokio::select! {
        biased;
        served = &mut connection => served,
        () = closing => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    served.map_err(|error| Error::from_source(ErrorKind::Unavailable, error))
}

/// Serves a sidecar's own application, which shows no certificate and needs no permission.
pub(crate) async fn serve_plain(
    socket: TcpStream,
    service: impl HttpService,
    closing: BoxFuture<'_, ()>,
    limits: &Limits,
) -> Result<()> {
    let handle = move |request| -> ResponseFuture {
        Box::pin(service.clone().respond(request).map(or_failure))
    };
    serve(
        reset_unless_shut_down(socket),
        closing,
        Box::new(handle),
        limits,
    )
    .await
}

pub(crate) fn or_failure(outcome: Result<Response<Body>, BoxError>) -> Response<Body> {
    outcome.unwrap_or_else(|error| {
        log::limited!(warn, %error, "the service failed to answer");
        let mut response = Response::new(Body::empty());
        *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
        response
    })
}

/// Whether `response` turns its request into a tunnel.
pub(crate) fn opens_a_tunnel(was_connect: bool, response: &Response<Body>) -> bool {
    response.status() == StatusCode::SWITCHING_PROTOCOLS
        || (was_connect && response.status().is_success())
}
