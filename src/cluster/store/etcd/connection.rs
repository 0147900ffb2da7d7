//! One HTTP/2 connection to one etcd member, and the authentication token used on it.

use std::{io, path::PathBuf, time::Duration};

use http::{HeaderMap, HeaderValue, Uri};
use hyper::client::conn::http2;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustls_pki_types::ServerName;
use tokio::{io::AsyncBufReadExt, time::timeout};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_util::{either::Either, sync::CancellationToken};
use tonic::{Status, body::Body};

use super::{
    failure::{EtcdFailure, needs_new_token},
    pb,
    pb::{
        auth_client::AuthClient, kv_client::KvClient, lease_client::LeaseClient,
        watch_client::WatchClient,
    },
};
use crate::{
    mesh::dialer::Dialer,
    model::{HostPort, address::DialPolicy, files::read_text},
    parts::connector::Socket,
    runtime::grpc::GrpcChannel,
    runtime::{
        error::{ErrorKind, Result, ensure, error},
        lifecycle::{Lifecycle, StopOnDrop},
        secret::Secret,
    },
    tls::provider,
};

const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
/// How long to wait for the server's first bytes after the TLS handshake (see [`tls_handshake`]).
/// etcd sends its HTTP/2 settings at once, but a proxy in front of etcd might wait for the client.
const TLS_ALERT_TIMEOUT: Duration = Duration::from_millis(250);
/// The HTTP/2 flow-control window of each stream. It is small so that a health probe does not queue
/// for long behind a large response.
const STREAM_WINDOW_BYTES: u32 = 256 << 10;
/// The HTTP/2 flow-control window of the connection. It is large so that watch streams which nobody
/// is reading cannot exhaust it.
const CONNECTION_WINDOW_BYTES: u32 = 16 << 20;
/// The limit on a key-value response, such as one page of a range.
const MAX_PAGE_BYTES: usize = 16 << 20;
/// The limit on a watch response, which is the most that etcd can send. Unlike a range, a watch
/// response cannot be requested in pages.
const MAX_WATCH_RESPONSE_BYTES: usize = i32::MAX as usize;

/// Everything that is needed to connect to one etcd member.
pub(super) struct EtcdEndpoint {
    pub(super) address: HostPort,
    /// The scheme and authority of the gRPC requests.
    pub(super) origin: Uri,
    pub(super) tls: Option<(TlsConnector, ServerName<'static>)>,
    pub(super) login: Option<Login>,
    pub(super) dialer: Dialer,
}

/// The name of an etcd user, and the file that holds the user's password.
#[derive(Clone, Debug)]
pub(super) struct Login {
    pub(super) name: String,
    pub(super) password_file: PathBuf,
}

/// An authenticated connection to one etcd member. Dropping this value closes the connection.
pub(super) struct EtcdConnection {
    channel: Mutex<Channel>,
    login: Option<Login>,
    /// This lock is held while a new token is requested. etcd's password check is deliberately
    /// slow, so concurrent requests that need a new token share a single authentication.
    auth_lock: tokio::sync::Mutex<()>,
    /// Signals that the connection has closed, or that a request has failed in the transport.
    broken: CancellationToken,
    _tasks: StopOnDrop,
}

/// A handle to the connection and its current auth token. The handle creates the clients of etcd's
/// gRPC services.
#[derive(Clone)]
pub(super) struct Channel {
    sender: http2::SendRequest<Body>,
    origin: Uri,
    token: Option<HeaderValue>,
}

/// A closure that sends one request on a [`Channel`]. It can be called again to retry the request.
pub(super) trait EtcdRequest<T>: Fn(Channel) -> Self::Future + Sync {
    type Future: Future<Output = Result<T, Status>> + Send;
}

impl<T, R: Future<Output = Result<T, Status>> + Send, F: Fn(Channel) -> R + Sync> EtcdRequest<T>
    for F
{
    type Future = R;
}

impl Login {
    /// Reads the password from its file. The file is read for every authentication, so the password
    /// can change without a restart.
    pub(super) fn read_password(&self) -> Result<Secret> {
        let text = Secret::new(read_text(&self.password_file)?);
        let password = text.expose().trim_end_matches(['\r', '\n']);
        let file = self.password_file.display();
        ensure!(
            !password.is_empty(),
            Invalid,
            "{file}: the password is empty"
        );
        ensure!(
            !password.contains('\n'),
            Invalid,
            "{file}: the password is more than one line"
        );
        Ok(Secret::new(password.into()))
    }
}

impl EtcdConnection {
    /// Connects to `endpoint`, and authenticates if the endpoint has a login.
    pub(super) async fn open(endpoint: &EtcdEndpoint, parent: &Lifecycle) -> Result<Self> {
        let socket = endpoint
            .dialer
            .dial(&endpoint.address, DialPolicy::Local, DIAL_TIMEOUT)
            .await?;
        let io = match &endpoint.tls {
            Some((connector, name)) => Either::Right(
                tls_handshake(connector, name, socket)
                    .await
                    .map_err(|error| provider::handshake_error(&error))?,
            ),
            None => Either::Left(socket),
        };
        let (tasks, stop_on_drop) = Lifecycle::new(Some(parent));
        // Keep-alive pings stay off. Only frequent pings would detect a failure quickly, and etcd
        // disconnects a client that pings that often.
        let mut builder = http2::Builder::new(tasks.clone());
        builder
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES);
        let (sender, driver) = builder
            .handshake(TokioIo::new(io))
            .await
            .map_err(|cause| error!(Unavailable, "{cause}"))?;
        let broken = CancellationToken::new();
        let cancel_on_drop = broken.clone().drop_guard();
        tasks.spawn(async move {
            _ = driver.await;
            drop(cancel_on_drop);
        });
        let connection = Self {
            channel: Mutex::new(Channel {
                sender,
                origin: endpoint.origin.clone(),
                token: None,
            }),
            login: endpoint.login.clone(),
            auth_lock: tokio::sync::Mutex::new(()),
            broken,
            _tasks: stop_on_drop,
        };
        connection
            .authenticate(None)
            .await
            .map_err(EtcdFailure::into_error)?;
        Ok(connection)
    }

    /// Sends a request. If etcd rejects the token, authenticates again and retries once. No other
    /// failure is retried.
    pub(super) async fn send<T>(&self, request: &impl EtcdRequest<T>) -> Result<T, EtcdFailure> {
        let channel = self.channel();
        let token = channel.token.clone();
        match request(channel).await {
            Err(status) if self.login.is_some() && needs_new_token(&status) => {}
            response => return response.map_err(|status| self.classify_failure(status)),
        }
        self.authenticate(token).await?;
        request(self.channel())
            .await
            .map_err(|status| self.classify_failure(status))
    }

    /// Waits until the connection can no longer be used.
    pub(super) async fn wait_until_broken(&self) {
        self.broken.cancelled().await;
    }

    fn channel(&self) -> Channel {
        self.channel.lock().clone()
    }

    /// Requests a new token, unless another request has already replaced `stale_token`.
    async fn authenticate(&self, stale_token: Option<HeaderValue>) -> Result<(), EtcdFailure> {
        let Some(login) = &self.login else {
            return Ok(());
        };
        let _auth_guard = self.auth_lock.lock().await;
        let mut channel = self.channel();
        if channel.token.take() != stale_token {
            return Ok(());
        }
        let password = login
            .read_password()
            .map_err(|error| EtcdFailure::Refused(error.with_kind(ErrorKind::Denied)))?;
        let request = pb::AuthenticateRequest {
            name: login.name.clone(),
            password: password.expose().into(),
        };
        let token = match AuthClient::with_origin(channel.grpc(), channel.origin)
            .authenticate(request)
            .await
        {
            Ok(response) => {
                let malformed = |_| {
                    EtcdFailure::NotApplied(error!(Unavailable, "etcd returned a malformed token"))
                };
                let mut token =
                    HeaderValue::try_from(response.into_inner().token).map_err(malformed)?;
                token.set_sensitive(true);
                Some(token)
            }
            // Continue without a token, so that an operator can configure the clients' users before
            // turning on authentication in etcd.
            Err(status) if status.message().contains("authentication is not enabled") => {
                tracing::warn!(user = login.name, "etcd has authentication turned off");
                None
            }
            Err(status) => {
                return Err(match self.classify_failure(status) {
                    // Only the outcome of the authentication is unknown. The caller's own request
                    // has had no effect.
                    EtcdFailure::OutcomeUnknown(error) => EtcdFailure::NotApplied(error),
                    failure => failure,
                });
            }
        };
        self.channel.lock().token = token;
        Ok(())
    }

    /// Converts `status` to a failure. A status with a source comes from the transport rather than
    /// from etcd, so it also marks the connection as broken.
    fn classify_failure(&self, status: Status) -> EtcdFailure {
        if std::error::Error::source(&status).is_some() {
            self.broken.cancel();
        }
        status.into()
    }
}

impl Channel {
    pub(super) async fn range(
        self,
        request: pb::RangeRequest,
    ) -> Result<pb::RangeResponse, Status> {
        Ok(self.kv().range(request).await?.into_inner())
    }

    pub(super) async fn txn(self, request: pb::TxnRequest) -> Result<pb::TxnResponse, Status> {
        Ok(self.kv().txn(request).await?.into_inner())
    }

    pub(super) async fn compact(self, revision: u64) -> Result<(), Status> {
        self.kv()
            .compact(pb::CompactionRequest {
                revision: revision.cast_signed(),
            })
            .await
            .map(drop)
    }

    pub(super) fn lease_client(&self) -> LeaseClient<GrpcChannel> {
        LeaseClient::with_origin(self.grpc(), self.origin.clone())
    }

    pub(super) fn watch_client(&self) -> WatchClient<GrpcChannel> {
        WatchClient::with_origin(self.grpc(), self.origin.clone())
            .max_decoding_message_size(MAX_WATCH_RESPONSE_BYTES)
    }

    fn kv(&self) -> KvClient<GrpcChannel> {
        KvClient::with_origin(self.grpc(), self.origin.clone())
            .max_decoding_message_size(MAX_PAGE_BYTES)
    }

    fn grpc(&self) -> GrpcChannel {
        let mut headers = HeaderMap::new();
        // With this header, a member that has no leader fails the request at once rather than
        // waiting for an election.
        headers.insert("hasleader", HeaderValue::from_static("true"));
        if let Some(token) = &self.token {
            headers.insert("token", token.clone());
        }
        // The closure could wrap each response body, but etcd's responses need no wrapper.
        GrpcChannel::new(self.sender.clone(), headers, |body, _| body)
    }
}

/// Performs the TLS handshake, and waits briefly to see whether the server rejects our client
/// certificate.
///
/// In TLS 1.3 the client finishes its handshake before the server has checked the client's
/// certificate. A rejection arrives as an alert on the first read, and the HTTP/2 layer would lose
/// the alert's reason.
async fn tls_handshake(
    connector: &TlsConnector,
    name: &ServerName<'static>,
    socket: Box<dyn Socket>,
) -> io::Result<TlsStream<Box<dyn Socket>>> {
    let mut stream = connector.connect(name.clone(), socket).await?;
    if let Ok(Err(error)) = timeout(TLS_ALERT_TIMEOUT, stream.fill_buf()).await {
        return Err(error);
    }
    Ok(stream)
}
