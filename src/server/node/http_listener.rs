//! The API's socket: TLS if asked for, and HTTP/1.1.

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
    api::reply::ErrorResponse,
    browser_guard::BrowserGuard,
    connection_limiter::{ConnectionLimiter, ConnectionSlot},
    local_user::{LocalUser, UNPRIVILEGED_HEADER},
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
    tls::provider,
};

const MAX_HEAD_BYTES: usize = 64 << 10;
/// The first byte from a client that mistakes this port for one with TLS.
const TLS_HANDSHAKE: u8 = 22;
/// A busy client sends its next request within this, and is told with the answer to close. Closing under
/// it could cross a write on its way, and the client could not know whether to send that again.
const LINGER: Duration = Duration::from_millis(500);

type ApiStream = PrefixedIo<Either<TcpStream, Box<TlsStream<TcpStream>>>>;

#[derive(Clone, Copy)]
struct Addresses {
    local: SocketAddr,
    peer: SocketAddr,
}

/// What all connections share.
struct HttpContext {
    pub(crate) guard: Arc<BrowserGuard>,
    router: Router,
    idle_timeout: Duration,
    linger: Option<Duration>,
    lifecycle: Lifecycle,
}

/// With `lingers`, a drain leaves clients time to move to another server without a failed request.
pub(crate) fn serve(
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
    guard: Arc<BrowserGuard>,
    router: Router,
    (limits, shed, lingers): (&Limits, &ShedCounter, bool),
    lifecycle: &Lifecycle,
) {
    let (mut admission, timeout, tasks) = (
        HandshakeAcceptor::new(socket, limits),
        limits.handshake_timeout,
        lifecycle.clone(),
    );
    let (crowd, linger, busy) = (
        ConnectionLimiter::new("api", limits, shed),
        lingers.then_some(LINGER),
        lifecycle.busy(),
    );
    let idle_timeout = limits.idle_timeout.min(clock::FOR_EVER);
    let front = Arc::new(HttpContext {
        guard,
        router,
        idle_timeout,
        linger,
        lifecycle: lifecycle.clone(),
    });
    lifecycle.spawn(async move {
        let handshake =
            |socket| clock::within(timeout, "the first request", open(socket, tls.clone()));
        let welcome = |(stream, addresses)| {
            let Some(seat) = crowd.seat() else { return };
            let (front, busy) = (front.clone(), tasks.busy());
            tasks.spawn(async move {
                converse(&front, stream, addresses, seat).await;
                drop(busy);
            });
        };
        let accepting = async {
            loop {
                welcome(admission.next(handshake).await);
            }
        };
        tokio::select! {
            () = tasks.reached(Phase::Draining) => {}
            () = accepting => {}
        }
        if let Some(linger) = linger {
            _ = tokio::time::timeout(linger, admission.close(handshake, welcome)).await;
        }
        drop(busy);
    });
}

async fn open(socket: TcpStream, acceptor: Option<TlsAcceptor>) -> Result<(ApiStream, Addresses)> {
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
            seen: first_head(&mut io).await?.into(),
            io,
            _held: (),
        },
        addresses,
    ))
}

/// Reads until hyper has enough to answer, so that a slow client is bounded as a handshake is.
async fn first_head(io: &mut (impl AsyncRead + Unpin)) -> Result<Vec<u8>> {
    let mut seen = Vec::with_capacity(512);
    loop {
        let start = seen.len().saturating_sub(2);
        let read = io
            .read_buf(&mut seen)
            .await
            .map_err(|cause| error!(Unavailable, "{cause}"))?;
        ensure!(read > 0, Unavailable, "closed before a request");
        // Empty lines may precede a request, and end nothing.
        seen.drain(
            ..seen
                .iter()
                .take_while(|byte| b"\r\n".contains(byte))
                .count(),
        );
        let has_ended = [&b"\n\r\n"[..], b"\n\n"]
            .iter()
            .any(|end| memchr::memmem::find(&seen[start..], end).is_some());
        if has_ended || seen.first() == Some(&TLS_HANDSHAKE) || seen.len() >= MAX_HEAD_BYTES {
            return Ok(seen);
        }
    }
}

async fn converse(
    front: &HttpContext,
    stream: ApiStream,
    Addresses { local, peer }: Addresses,
    seat: ConnectionSlot,
) {
    let HttpContext {
        guard,
        router,
        idle_timeout,
        linger,
        lifecycle,
    } = front;
    let phase = lifecycle.phase();
    let user = if guard.identifies_users {
        LocalUser::of_connection(local, peer)
    } else {
        LocalUser::Owner
    };
    let service = service_fn(|mut request: http::Request<_>| {
        let is_unprivileged = request.headers().contains_key(UNPRIVILEGED_HEADER);
        request.extensions_mut().insert(if is_unprivileged {
            LocalUser::Other
        } else {
            user
        });
        request.extensions_mut().insert(seat.clone());
        let (admitted, mut router, seat) =
            (guard.check(&request, local.ip()), router.clone(), &seat);
        async move {
            let mut response = match admitted {
                Ok(()) => router.call(request).await?,
                Err(error) => ErrorResponse::from(error).into_response(),
            };
            if **phase.peek() != Phase::Running || seat.is_leaving() {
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
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    let draining = async {
        lifecycle.reached(Phase::Draining).await;
        if let Some(linger) = linger {
            tokio::time::sleep(*linger).await;
        }
    };
    let crowded_out = async {
        seat.wanted().await;
        tokio::time::sleep(LINGER).await;
    };
    let patience = tokio::select! {
        biased;
        _ = &mut connection => return,
        () = draining => clock::FOR_EVER,
        () = crowded_out => LINGER,
    };
    connection.as_mut().graceful_shutdown();
    _ = tokio::time::timeout(patience, connection).await;
}
