//! The API's socket: TLS if asked for, and HTTP/1.1.

use std::{convert::Infallible, net::IpAddr, pin::pin, sync::Arc, time::Duration};

use axum::{Router, response::IntoResponse};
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

type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

pub(super) fn serve(
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
    guard: Arc<Guard>,
    router: Router,
    limits: &Limits,
    lifecycle: &Lifecycle,
) {
    let (mut admission, timeout, tasks) =
        (Admission::new(socket, limits), limits.handshake_timeout, lifecycle.clone());
    let capacity = Capacity::new(limits);
    lifecycle.spawn(async move {
        let accepting = async {
            loop {
                let (stream, local) = admission
                    .next(|socket| clock::within(timeout, "the handshake", open(socket, tls.clone())))
                    .await;
                let Ok(place) = capacity.take() else { continue };
                let conversation = converse(stream, local, guard.clone(), router.clone(), tasks.clone());
                tasks.spawn(async move {
                    conversation.await;
                    drop(place);
                });
            }
        };
        tokio::select! {
            () = tasks.reached(Phase::Draining) => {}
            () = accepting => {}
        }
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

async fn converse(stream: Stream, local: IpAddr, guard: Arc<Guard>, router: Router, lifecycle: Lifecycle) {
    let _busy = lifecycle.busy();
    let service = service_fn(move |request| {
        let (admitted, mut router) = (guard.check(&request, local), router.clone());
        async move {
            match admitted {
                Ok(()) => router.call(request).await,
                Err(error) => Ok::<_, Infallible>(Failure::from(error).into_response()),
            }
        }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(MAX_HEAD_BYTES);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        biased;
        _ = &mut connection => {}
        () = lifecycle.reached(Phase::Draining) => {
            connection.as_mut().graceful_shutdown();
            _ = connection.await;
        }
    }
}
