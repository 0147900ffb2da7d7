//! The API's socket: TLS if asked for, and HTTP/1.1.

use std::{convert::Infallible, net::IpAddr, pin::pin, sync::Arc, time::Duration};

use axum::{Router, response::IntoResponse};
use http::{HeaderValue, header::CONNECTION};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_util::either::Either;
use tower_service::Service;

use super::{api::Failure, guard::Guard};
use crate::{
    base::{
        admission::{self, Admission},
        capacity::Capacity,
        clock,
        error::{Result, error},
        lifecycle::{Lifecycle, Phase},
        limits::Limits,
    },
    identity::tls,
};

/// For the head of a request, and so also between requests.
const HEAD_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_HEAD_BYTES: usize = 64 << 10;
/// A busy client sends its next request within this, and is told with the answer to close. Closing under
/// it could cross a write on its way, and the client could not know whether to send that again.
const LINGER: Duration = Duration::from_millis(500);

type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

/// With `lingers`, a drain leaves clients time to move to another server without a failed request.
pub(super) fn serve(
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
    guard: Arc<Guard>,
    router: Router,
    (limits, lingers): (&Limits, bool),
    lifecycle: &Lifecycle,
) {
    let (mut admission, timeout, tasks) =
        (Admission::new(socket, limits), limits.handshake_timeout, lifecycle.clone());
    let (capacity, linger, busy) = (Capacity::new(limits), lingers.then_some(LINGER), lifecycle.busy());
    lifecycle.spawn(async move {
        let handshake = |socket| clock::within(timeout, "the handshake", open(socket, tls.clone()));
        let welcome = |(stream, local)| {
            let Ok(place) = capacity.take() else { return };
            let (conversation, busy) =
                (converse(stream, local, guard.clone(), router.clone(), linger, tasks.clone()), tasks.busy());
            tasks.spawn(async move {
                conversation.await;
                drop((place, busy));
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

async fn open(socket: TcpStream, acceptor: Option<TlsAcceptor>) -> Result<(Stream, IpAddr)> {
    let local = socket.local_addr().map_err(|cause| error!(Unavailable, "{cause}"))?.ip();
    let stream = match acceptor {
        Some(acceptor) => Either::Right(Box::new(
            acceptor.accept(socket).await.map_err(|error| tls::handshake_error(&error))?,
        )),
        None => Either::Left(admission::first_byte(socket).await?),
    };
    Ok((stream, local))
}

async fn converse(
    stream: Stream,
    local: IpAddr,
    guard: Arc<Guard>,
    router: Router,
    linger: Option<Duration>,
    lifecycle: Lifecycle,
) {
    let phase = lifecycle.phase().clone();
    let service = service_fn(move |request| {
        let (admitted, mut router, phase) = (guard.check(&request, local), router.clone(), phase.clone());
        async move {
            let mut response = match admitted {
                Ok(()) => router.call(request).await?,
                Err(error) => Failure::from(error).into_response(),
            };
            if **phase.peek() != Phase::Running {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response)
        }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(MAX_HEAD_BYTES);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    let closing = async {
        lifecycle.reached(Phase::Draining).await;
        if let Some(linger) = linger {
            tokio::time::sleep(linger).await;
        }
    };
    tokio::select! {
        biased;
        _ = &mut connection => {}
        () = closing => {
            connection.as_mut().graceful_shutdown();
            _ = connection.await;
        }
    }
}
