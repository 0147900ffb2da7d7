//! Serves one HTTP/1.1 or HTTP/2 connection.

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
use http::{HeaderValue, Method, Request, Response, StatusCode, Version, header::CONNECTION};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use tokio::{sync::Notify, time::timeout};

use super::{
    CONNECTION_WINDOW, MAX_HEADER_BYTES, MAX_HEADER_FIELDS, MAX_STREAMS,
    MAX_TUNNELS_PER_CONNECTION, STREAM_WINDOW,
    body::Body,
    fields::check_size,
    framing::FramingGuard,
    grpc::serve_call,
    not_delivered::NotDelivered,
    service::HttpService,
    trailers::{TrailerSlot, TrailerWriter},
    transport::{Transport, reset_unless_shut_down},
};
use crate::{
    parts::connector::Socket,
    policy::error_format::ErrorFormat,
    runtime::{
        BoxFuture, clock,
        error::{Error, ErrorKind, Result},
        limits::Limits,
        log,
    },
};

/// The future of a response. It is boxed because hyper and tokio each move it several times, and
/// moving a large future is expensive.
pub(crate) type ResponseFuture = BoxFuture<'static, Response<Body>>;

/// How long a closing server still accepts new requests on a connection, unless it uses HTTP/2.
///
/// Only HTTP/2 can tell a client which requests were not processed. On an HTTP/1.1 connection, or a
/// connection whose version is not known yet, a request may already be on its way, and the client
/// could not safely send it again.
const CLOSING_GRACE_PERIOD: Duration = Duration::from_millis(500);

/// Tracks a connection's requests, to decide when the connection should stop accepting new
/// requests: when it is idle, or has opened too many tunnels.
#[derive(Default)]
struct ConnectionUsage {
    /// Whether a request has arrived since the last idle check.
    has_recent_request: AtomicBool,
    /// Keeps a permit once the connection has had an HTTP/2 request.
    http2_request: Notify,
    /// Whether the server is closing, in which case each HTTP/1.1 response ends its connection.
    is_closing: AtomicBool,
    connect_requests: AtomicUsize,
    tunnel_limit_reached: Notify,
}

impl ConnectionUsage {
    fn record_request(&self, method: &Method, is_http2: bool) {
        self.has_recent_request.store(true, Relaxed);
        if is_http2 {
            self.http2_request.notify_one();
        }
        if method == Method::CONNECT
            && self.connect_requests.fetch_add(1, Relaxed) + 1 == MAX_TUNNELS_PER_CONNECTION
        {
            self.tunnel_limit_reached.notify_one();
        }
    }

    /// Resolves once a whole `period` has passed without a new request.
    async fn wait_until_idle(&self, period: Duration) {
        tokio::time::sleep(period).await;
        while self.has_recent_request.swap(false, Relaxed) {
            tokio::time::sleep(period).await;
        }
    }
}

/// Serves HTTP on `stream` until the connection ends. Once `closing` resolves, requests in progress
/// finish, and new ones are accepted for at most `CLOSING_GRACE_PERIOD`.
///
/// The HTTP version is detected from the first bytes, because Consul's proxies do not use ALPN to
/// indicate it.
///
/// This function is not generic, so that a program contains one copy of the HTTP server however
/// many service types it has.
pub(crate) async fn serve(
    stream: Box<dyn Transport>,
    closing: BoxFuture<'_, ()>,
    handle: Box<dyn Fn(Request<Body>) -> ResponseFuture + Send>,
    limits: &Limits,
) -> Result<()> {
    let idle_timeout = limits.idle_timeout.min(clock::EFFECTIVELY_FOREVER);
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .max_headers(MAX_HEADER_FIELDS)
        .header_read_timeout(idle_timeout);
    // Keep-alive pings close the connection of a client that does not even respond to GOAWAY.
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
    let service_usage = usage.clone();
    let is_tunnel = Arc::new(AtomicBool::new(false));
    // `FramingGuard` prevents request smuggling: it makes hyper reject an HTTP/1.1 request whose
    // length is ambiguous.
    let stream = FramingGuard::new(stream, is_tunnel.clone());
    let trailer_slot = Arc::new(TrailerSlot::default());
    let stream = TrailerWriter::new(stream, trailer_slot.clone());
    let service = service_fn(move |request: Request<Incoming>| {
        let is_connect = request.method() == Method::CONNECT;
        let is_tunnel = is_tunnel.clone();
        let is_http2 = request.version() == Version::HTTP_2;
        let trailer_slot = (!is_http2).then(|| trailer_slot.clone());
        let usage = service_usage.clone();
        usage.record_request(request.method(), is_http2);
        let error_format = ErrorFormat::for_request(request.headers());
        serve_call(request.map(Body::wrap), &handle).map(move |mut response| {
            // If the request never reached the application, tell the caller so in a header.
            NotDelivered::sync_header(&mut response);
            if is_http2 && let Err(error) = check_size("answer's headers", response.headers(), &[])
            {
                log::limited!(warn, %error, "a response cannot be sent");
                response = error_format.error_response(StatusCode::BAD_GATEWAY, error.to_string());
            }
            if opens_tunnel(is_connect, &response) {
                is_tunnel.store(true, Relaxed);
            } else if !is_http2 && usage.is_closing.load(Relaxed) {
                response
                    .headers_mut()
                    .insert(CONNECTION, HeaderValue::from_static("close"));
            }
            if let Some(trailer_slot) = trailer_slot {
                trailer_slot.divert(response.body_mut());
            }
            Ok::<_, Infallible>(response)
        })
    });
    let closing = async {
        tokio::select! {
            () = closing => {
                usage.is_closing.store(true, Relaxed);
                // The grace period ends at once if the connection has had an HTTP/2 request.
                _ = Box::pin(timeout(CLOSING_GRACE_PERIOD, usage.http2_request.notified())).await;
            }
            () = usage.wait_until_idle(idle_timeout) => {}
            () = usage.tunnel_limit_reached.notified() => {}
        }
    };
    let mut connection =
        pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    let result = tokio::select! {
        biased;
        () = closing => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
        result = &mut connection => result,
    };
    result.map_err(|error| Error::from_source(ErrorKind::Unavailable, error))
}

/// Serves a connection from a sidecar's own application, which uses no TLS and needs no
/// authorization.
pub(crate) async fn serve_plaintext(
    socket: impl Socket + 'static,
    service: impl HttpService,
    closing: BoxFuture<'_, ()>,
    limits: &Limits,
) -> Result<()> {
    let handle =
        move |request| -> ResponseFuture { Box::pin(respond_or_500(service.clone(), request)) };
    serve(
        reset_unless_shut_down(socket),
        closing,
        Box::new(handle),
        limits,
    )
    .await
}

/// Calls `service`. If it fails or panics, logs that and returns an empty 500, or `INTERNAL` to a
/// gRPC call.
pub(crate) fn respond_or_500<S: HttpService>(
    service: S,
    request: Request<Body>,
) -> impl Future<Output = Response<Body>> + Send + use<S> {
    let error_format = ErrorFormat::for_request(request.headers());
    service.respond(request).map(move |outcome| {
        outcome.unwrap_or_else(|error| {
            log::limited!(warn, %error, "the service returned an error instead of a response");
            error_format.error_response(StatusCode::INTERNAL_SERVER_ERROR, "")
        })
    })
}

/// Returns whether `response` turns its request into a tunnel, by an upgrade or a successful
/// `CONNECT`.
pub(crate) fn opens_tunnel(was_connect: bool, response: &Response<Body>) -> bool {
    response.status() == StatusCode::SWITCHING_PROTOCOLS
        || (was_connect && response.status().is_success())
}
