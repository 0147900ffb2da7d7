//! The API's socket: TLS if asked for, and HTTP/1.1.

use std::{convert::Infallible, net::IpAddr, path::PathBuf, pin::pin, sync::Arc, time::Duration};

use axum::{Router, response::IntoResponse};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::{RootCertStore, server::WebPkiClientVerifier};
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
        error::{Result, ResultExt, ensure, error},
        lifecycle::{Lifecycle, Phase},
        limits::Limits,
    },
    files::read_text,
    identity::{certificate, tls},
};

/// For the head of a request, and so also between requests.
const HEAD_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_HEAD_BYTES: usize = 64 << 10;

#[derive(Debug, Default)]
pub(super) struct TlsFiles {
    pub(super) pair: Option<(PathBuf, PathBuf)>,
    pub(super) client_roots: Option<PathBuf>,
}

impl TlsFiles {
    pub(super) fn acceptor(&self) -> Result<Option<TlsAcceptor>> {
        let Some((chain, key)) = &self.pair else {
            ensure!(
                self.client_roots.is_none(),
                Invalid,
                "client certificates need HTTPS; give the server a certificate and key"
            );
            return Ok(None);
        };
        let verifier = match &self.client_roots {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(path) => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(
                    certificate::from_pem(&read_text(path)?).context(path.display())?,
                );
                let verifier =
                    WebPkiClientVerifier::builder_with_provider(roots.into(), tls::provider().clone())
                        .build();
                verifier.map_err(|cause| error!(Invalid, "{}: {cause}", path.display()))?
            }
        };
        let (certificates, key) = certificate::read_pair(chain, key)?;
        let config = tls::server_builder(&Default::default())?
            .with_client_cert_verifier(verifier)
            .with_single_cert(certificates, key);
        Ok(Some(Arc::new(config.map_err(|cause| error!(Invalid, "{}: {cause}", chain.display()))?).into()))
    }
}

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
