//! Accepts connections to the HTTP API, and serves HTTP/1.1 on them, over TLS if that is
//! configured.

use std::{convert::Infallible, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use axum::{Router, response::IntoResponse};
use http::{HeaderValue, header::CONNECTION};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_util::either::Either;
use tower_service::Service;

use super::{
    api::{audit::Client, reply::ErrorResponse},
    browser_guard::BrowserGuard,
    connection_limiter::{ConnectionLimiter, ConnectionSlot},
    local_user::{LocalUser, UNPRIVILEGED_HEADER},
    metrics::ResponseCounts,
};
use crate::{
    runtime::{
        accept::HandshakeAcceptor,
        capacity::ShedCounter,
        clock,
        error::{Result, ensure, error},
        lifecycle::{Lifecycle, Phase},
        limits::Limits,
        prefixed_io::PrefixedIo,
    },
    tls::{certificate::ParsedCertificate, provider},
};

/// The size limit for a request line and its headers.
const MAX_HEAD_BYTES: usize = 64 << 10;
/// The first byte of a TLS ClientHello, as sent by a client that wrongly expects TLS on this port.
const TLS_HANDSHAKE_RECORD: u8 = 22;
/// How long a connection stays open after the server has decided to close it.
///
/// A busy client sends its next request within this time, and gets `Connection: close` with the
/// response. Closing at once could race with a write request that is already in flight, and the
/// client would not know whether it is safe to send that request again.
const LINGER_TIMEOUT: Duration = Duration::from_millis(500);

/// A plain or TLS connection, which first replays the bytes that `handshake` has already read.
type ApiStream = PrefixedIo<Either<TcpStream, Box<TlsStream<TcpStream>>>>;

/// The two ends of an accepted connection.
#[derive(Clone, Copy)]
struct Addresses {
    local: SocketAddr,
    /// The client's address. It has nothing to do with cluster peering.
    peer: SocketAddr,
}

/// The state that all connections share.
struct HttpContext {
    guard: BrowserGuard,
    router: Router,
    counts: Arc<ResponseCounts>,
    idle_timeout: Duration,
    /// How long connections stay open after a drain starts. With `None`, they start to close at
    /// once.
    linger: Option<Duration>,
    lifecycle: Lifecycle,
}

/// The HTTP API's socket, and what to serve on it.
pub(super) struct HttpListener {
    pub(super) socket: TcpListener,
    pub(super) tls: Option<TlsAcceptor>,
    pub(super) guard: BrowserGuard,
    pub(super) router: Router,
    pub(super) counts: Arc<ResponseCounts>,
    /// Whether a drain gives clients time to move to another server without a failed request.
    pub(super) lingers_on_drain: bool,
}

impl HttpListener {
    /// Spawns the task that accepts connections until `lifecycle` starts to drain.
    pub(super) fn serve(self, limits: &Limits, shed: &ShedCounter, lifecycle: &Lifecycle) {
        let tls = self.tls;
        let mut acceptor = HandshakeAcceptor::new(self.socket, limits);
        let handshake_timeout = limits.handshake_timeout;
        let limiter = ConnectionLimiter::new("api", limits, shed);
        let drain_guard = lifecycle.drain_guard();
        let context = Arc::new(HttpContext {
            guard: self.guard,
            router: self.router,
            counts: self.counts,
            idle_timeout: limits.idle_timeout.min(clock::EFFECTIVELY_FOREVER),
            linger: self.lingers_on_drain.then_some(LINGER_TIMEOUT),
            lifecycle: lifecycle.clone(),
        });
        lifecycle.spawn(async move {
            let lifecycle = &context.lifecycle;
            let timed_handshake = |socket| {
                clock::with_timeout(
                    handshake_timeout,
                    "the first request",
                    handshake(socket, tls.clone()),
                )
            };
            let spawn_connection = |(stream, addresses)| {
                let Some(slot) = limiter.try_acquire() else {
                    return;
                };
                let context = context.clone();
                let drain_guard = lifecycle.drain_guard();
                lifecycle.spawn(async move {
                    serve_connection(&context, stream, addresses, slot).await;
                    drop(drain_guard);
                });
            };
            let accept_loop = async {
                loop {
                    spawn_connection(acceptor.next(timed_handshake).await);
                }
            };
            tokio::select! {
                () = lifecycle.reached(Phase::Draining) => {}
                () = accept_loop => {}
            }
            if let Some(linger) = context.linger {
                // Stop listening, but still serve the clients that have already connected.
                let closing = acceptor.close(timed_handshake, spawn_connection);
                _ = tokio::time::timeout(linger, closing).await;
            }
            drop(drain_guard);
        });
    }
}

/// Runs the TLS handshake, if TLS is configured, and waits for the headers of the first request.
async fn handshake(
    socket: TcpStream,
    acceptor: Option<TlsAcceptor>,
) -> Result<(ApiStream, Addresses)> {
    let addresses = socket.local_addr().and_then(|local| {
        Ok(Addresses {
            local,
            peer: socket.peer_addr()?,
        })
    });
    let addresses = addresses.map_err(|cause| error!(Unavailable, "{cause}"))?;
    let mut io = match acceptor {
        Some(acceptor) => Either::Right(Box::new(
            acceptor
                .accept(socket)
                .await
                .map_err(|error| provider::handshake_error(&error))?,
        )),
        None => Either::Left(socket),
    };
    Ok((
        PrefixedIo {
            prefix: read_first_request_head(&mut io).await?.into(),
            io,
            _guard: (),
        },
        addresses,
    ))
}

/// Reads until hyper has enough bytes to respond: a complete request head, or input that hyper will
/// reject. This read counts as part of the handshake, so the limits on handshakes also apply to a
/// client that sends its first request slowly.
async fn read_first_request_head(io: &mut (impl AsyncRead + Unpin)) -> Result<Vec<u8>> {
    let mut buffer = Vec::with_capacity(512);
    loop {
        // The blank line that ends the headers may be split across two reads.
        let search_from = buffer.len().saturating_sub(2);
        let bytes_read = io
            .read_buf(&mut buffer)
            .await
            .map_err(|cause| error!(Unavailable, "{cause}"))?;
        ensure!(
            bytes_read > 0,
            Unavailable,
            "the client closed the connection before sending a request"
        );
        // Skip empty lines before the request line. HTTP allows them, and they do not end the
        // headers.
        let leading_newlines = buffer
            .iter()
            .take_while(|byte| b"\r\n".contains(byte))
            .count();
        buffer.drain(..leading_newlines);
        let is_head_complete = [&b"\n\r\n"[..], b"\n\n"]
            .iter()
            .any(|end| memchr::memmem::find(&buffer[search_from..], end).is_some());
        if is_head_complete
            || buffer.first() == Some(&TLS_HANDSHAKE_RECORD)
            || buffer.len() >= MAX_HEAD_BYTES
        {
            return Ok(buffer);
        }
    }
}

/// Serves requests on one connection until the client closes it, the server drains, or the
/// connection is evicted to make room for another.
async fn serve_connection(
    context: &HttpContext,
    stream: ApiStream,
    Addresses { local, peer }: Addresses,
    slot: ConnectionSlot,
) {
    let HttpContext {
        guard,
        router,
        counts,
        idle_timeout,
        linger,
        lifecycle,
    } = context;
    let phase = lifecycle.phase();
    let user = if guard.identifies_users {
        LocalUser::from_connection(local, peer)
    } else {
        LocalUser::Owner
    };
    let client = Client {
        address: peer,
        certificate_subject: client_certificate_subject(&stream),
    };
    let service = service_fn(|mut request: http::Request<_>| {
        // Servers and agents set this header on requests that they send on behalf of another user.
        let is_unprivileged = request.headers().contains_key(UNPRIVILEGED_HEADER);
        request.extensions_mut().insert(if is_unprivileged {
            LocalUser::Other
        } else {
            user
        });
        request.extensions_mut().insert(slot.clone());
        request.extensions_mut().insert(client.clone());
        let guard_result = guard.check(&request, local.ip());
        let mut router = router.clone();
        let slot = &slot;
        async move {
            let mut response = match guard_result {
                Ok(()) => router.call(request).await?,
                Err(error) => ErrorResponse::from(error).into_response(),
            };
            counts.count_api_response(response.status());
            if **phase.peek() != Phase::Running || slot.is_evicted() {
                response
                    .headers_mut()
                    .insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response)
        }
    });
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(*idle_timeout)
        .max_buf_size(MAX_HEAD_BYTES);
    let mut connection = pin!(
        builder
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades()
    );
    let draining = async {
        lifecycle.reached(Phase::Draining).await;
        if let Some(linger) = linger {
            tokio::time::sleep(*linger).await;
        }
    };
    let evicted = async {
        slot.evicted().await;
        tokio::time::sleep(LINGER_TIMEOUT).await;
    };
    let close_timeout = tokio::select! {
        biased;
        _ = &mut connection => return,
        () = draining => clock::EFFECTIVELY_FOREVER,
        () = evicted => LINGER_TIMEOUT,
    };
    connection.as_mut().graceful_shutdown();
    _ = tokio::time::timeout(close_timeout, connection).await;
}

fn client_certificate_subject(stream: &ApiStream) -> Option<Arc<str>> {
    let Either::Right(tls) = &stream.io else {
        return None;
    };
    let (_, connection) = tls.get_ref();
    let certificate = ParsedCertificate::new(connection.peer_certificates()?.first()?).ok()?;
    Some(certificate.0.subject().to_string().into())
}
