//! The peering port, on which the side that generated a token accepts the dialer. It serves TLS,
//! HTTP/2 and the two RPCs `ExchangeSecret` and `StreamResources`.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use http_body::{Body, Frame};
use hyper::{body::Incoming, server::conn::http2};
use hyper_util::rt::{TokioIo, TokioTimer};
use prost::Message as _;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    sync::oneshot,
};
use tokio_rustls::TlsAcceptor;
use tonic::{Code, Request, Response, Status, Streaming};
use tower_service::Service;

use super::{
    heartbeat,
    heartbeat::IdleTimeoutBody,
    importer::Importer,
    stream::{PING_INTERVAL, PING_TIMEOUT, PeeringStream, outgoing_channel, unavailable_status},
};
use crate::{
    cluster::peering::{
        context::PeeringContext,
        protocol::{
            session::PROBE_TIMEOUT,
            wire::{
                LEADER_ADDRESS_URL, MAX_RECEIVE_BYTES, pb,
                pb::{
                    peer_stream_service_server::{PeerStreamService, PeerStreamServiceServer},
                    replication_message::Payload as Message,
                },
            },
        },
        state::record::{PeeringKey, PeeringRecord, PeeringStage, token_refused_error},
    },
    model::{name::is_uuid, peering::remote::RemoteCluster},
    runtime::{
        BoxFuture,
        accept::HandshakeAcceptor,
        clock,
        error::{Error, ErrorKind, Result, error},
        lifecycle::{Lifecycle, Phase},
        secret::Secret,
        watch::{Publisher, Watch},
    },
    tls::{credential::Credential, mutual, provider},
};

/// The limit on the first message of an RPC, which is read before the client has authenticated.
const MAX_FIRST_MESSAGE_BYTES: usize = 64 << 10;
/// The size of the prefix of a gRPC message: a compression flag and a four-byte length.
const GRPC_PREFIX_BYTES: usize = 5;
/// How long a new stream waits for the peering's previous stream to end.
const OLD_STREAM_TIMEOUT: Duration = PROBE_TIMEOUT.saturating_add(Duration::from_secs(1));

/// Serves the peering RPCs, on connections from its own listener or from the embedding program.
#[derive(Clone)]
pub(crate) struct PeeringPort {
    context: Arc<PeeringContext>,
    tls: TlsAcceptor,
    /// The certificate and key that the port presents, once it has them.
    pub(crate) credential: Watch<Option<Credential>>,
}

/// Handles the RPCs of one connection.
#[derive(Clone)]
struct PeerStreamHandler {
    context: Arc<PeeringContext>,
    /// The number of authenticated peering streams on the connection.
    open_streams: Arc<Publisher<usize>>,
}

#[cfg(feature = "testing")]
impl crate::cluster::Cluster {
    /// Makes each disconnected dialer of this cluster try again without waiting for its backoff.
    pub(crate) fn redial_peers(&self) {
        if let Some(port) = &self.inner.peering_port {
            port.context.redial_requests.send_replace(());
        }
    }
}

impl PeeringPort {
    pub(crate) fn new(
        context: &Arc<PeeringContext>,
        credential: Watch<Option<Credential>>,
    ) -> Result<Self> {
        Ok(Self {
            context: context.clone(),
            tls: Arc::new(mutual::peering_server(&credential)?).into(),
            credential,
        })
    }

    /// Spawns a task that accepts and serves connections from `listener`.
    pub(crate) fn listen(&self, listener: TcpListener) {
        let port = self.clone();
        let mut acceptor = HandshakeAcceptor::new(listener, &self.context.local.limits);
        self.context.lifecycle.spawn(async move {
            loop {
                let connection = acceptor
                    .next(|socket| port.clone().accept_connection(socket))
                    .await;
                port.context.lifecycle.spawn(connection);
            }
        });
    }

    /// Serves a connection until the client has opened an authenticated peering stream, and returns
    /// a future that serves the rest of the connection.
    ///
    /// Everything before the stream is authenticated counts as the handshake, so the limits on the
    /// duration and number of handshakes apply to unauthenticated clients.
    pub(crate) async fn accept_connection(
        self,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<BoxFuture<'static, ()>> {
        let timeout = self.context.local.limits.handshake_timeout;
        let (tasks, stop_on_drop) = Lifecycle::new(Some(&self.context.lifecycle));
        let handler = PeerStreamHandler {
            context: self.context,
            open_streams: Arc::new(Publisher::new(0)),
        };
        let mut open_streams = handler.open_streams.watch();
        let opening = async {
            let io = self
                .tls
                .accept(io)
                .await
                .map_err(|error| provider::handshake_error(&error))?;
            // `tasks` is hyper's executor, so the connection's tasks end with `stop_on_drop`.
            let mut builder = http2::Builder::new(tasks);
            builder
                .timer(TokioTimer::new())
                .keep_alive_interval(PING_INTERVAL)
                .keep_alive_timeout(PING_TIMEOUT);
            builder.max_concurrent_streams(8);
            let service = hyper::service::service_fn(move |request| handler.clone().route(request));
            let mut connection = Box::pin(builder.serve_connection(TokioIo::new(io), service));
            tokio::select! {
                _ = &mut connection => {
                    Err(error!(Unavailable, "the client closed without opening a stream"))
                }
                _ = open_streams.changed() => Ok(connection),
            }
        };
        let connection = clock::with_timeout(timeout, "opening a peering stream", opening).await?;
        Ok(Box::pin(async move {
            // Close the connection once it has had no stream for the length of the handshake
            // timeout.
            let idle_timeout = async {
                loop {
                    open_streams.wait_for(|count| *count == 0).await;
                    if tokio::time::timeout(timeout, open_streams.changed())
                        .await
                        .is_err()
                    {
                        break;
                    }
                }
            };
            tokio::select! {
                _ = connection => {}
                () = idle_timeout => {}
            }
            drop(stop_on_drop);
        }))
    }
}

impl PeerStreamHandler {
    /// Passes an HTTP request to the generated gRPC server, with the size limits and the idle
    /// timeout applied to its body.
    async fn route(
        self,
        request: http::Request<Incoming>,
    ) -> Result<http::Response<tonic::body::Body>, std::convert::Infallible> {
        let is_stream_rpc = request.uri().path().ends_with("/StreamResources");
        let limit = if is_stream_rpc {
            MAX_RECEIVE_BYTES
        } else {
            MAX_FIRST_MESSAGE_BYTES
        };
        let (head, body) = request.into_parts();
        let sends_fast_heartbeats = self.context.election.is_store_shared();
        let body = FirstMessageLimit {
            body: IdleTimeoutBody::new(body, &head.headers),
            prefix: Vec::new(),
        };
        let mut server = PeerStreamServiceServer::new(self).max_decoding_message_size(limit);
        let mut response = server.call(http::Request::from_parts(head, body)).await?;
        if sends_fast_heartbeats {
            heartbeat::advertise_fast_heartbeats(response.headers_mut());
        }
        Ok(response)
    }

    /// Returns the status with which a follower refuses a stream. The code `FailedPrecondition`
    /// makes the dialer try the next server at once, and the details give the leader's address.
    fn not_leader_status(&self) -> Status {
        const MESSAGE: &str = "this server is not the leader";
        let server_list = self.context.election.server_list().get();
        let address = server_list
            .leader_record()
            .and_then(|leader| leader.addresses.first())
            .map(ToString::to_string);
        let hint = pb::LeaderAddress {
            address: address.unwrap_or_default(),
        };
        let details = pb::StatusDetails {
            code: Code::FailedPrecondition.into(),
            message: MESSAGE.into(),
            details: vec![pb::Resource {
                type_url: LEADER_ADDRESS_URL.into(),
                value: hint.encode_to_vec().into(),
            }],
        };
        Status::with_details(
            Code::FailedPrecondition,
            MESSAGE,
            details.encode_to_vec().into(),
        )
    }

    /// Returns the key of the peering whose record has the ID `peer_id`.
    fn find_peering(&self, peer_id: &str) -> Option<PeeringKey> {
        self.context
            .table
            .find(|_, row| row.record.id.eq_ignore_ascii_case(peer_id))
    }

    /// Runs `change` on the record of the peering `peer_id` in a transaction. Returns the peering's
    /// key and the result of `change`, or `None` if there is no such peering.
    async fn update_record<T: Send>(
        &self,
        peer_id: &str,
        change: impl Fn(&mut PeeringRecord) -> Result<T> + Sync,
    ) -> Result<Option<(PeeringKey, T)>, Status> {
        if !is_uuid(peer_id) {
            return Err(Status::internal("PeerID: is not a UUID"));
        }
        // Catch up with the store first: another server may have generated the token a moment ago.
        let replica = &self.context.election.replica;
        replica.sync().await.map_err(|error| to_status(&error))?;
        let Some(key) = self.find_peering(peer_id) else {
            return Ok(None);
        };
        let record_key = key.store_key("record");
        let write = replica.write(|writer| {
            let record = writer.get::<PeeringRecord>(&record_key)?;
            let Some(mut record) = record.filter(|record| record.id.eq_ignore_ascii_case(peer_id))
            else {
                return Ok(None);
            };
            let value = change(&mut record)?;
            writer.put(&record_key, &record).map(|()| Some(value))
        });
        Ok(write
            .await
            .map_err(|error| to_status(&error))?
            .map(|value| (key, value)))
    }

    /// Authenticates a dialer's `Open` message, and takes the peering's stream lock. Returns `None`
    /// if the peering is being deleted.
    async fn open_stream(&self, open: pb::Open) -> Result<Option<PeeringStream>, Status> {
        let remote = open.remote.unwrap_or_default();
        let remote = RemoteCluster::sanitized(&remote.partition, &remote.datacenter);
        let secret = Secret::new(open.stream_secret);
        let authentication = self.update_record(&open.peer_id, |record| {
            let epoch = record.epoch;
            if record.stage == PeeringStage::Live {
                record.authenticate_stream(&secret, &remote)?;
            }
            Ok((record.clone(), record.epoch != epoch))
        });
        let no_such_peering = || {
            Status::invalid_argument("PeerID: there is no such peering; it may have been deleted")
        };
        let (key, (record, is_new_token)) = authentication.await?.ok_or_else(no_such_peering)?;
        match record.stage {
            PeeringStage::Deleting => return Ok(None),
            PeeringStage::Terminated => {
                return Err(Status::aborted("the peering has been terminated"));
            }
            PeeringStage::Live => {}
        }
        let stream_lock = self
            .context
            .table
            .read(&key, |row| {
                // The first stream from a new token raises the record's `epoch`, which ends any
                // stream that is still connected. Otherwise that stream ends only if it is silent.
                if row.activity.connected && !is_new_token {
                    row.redialed.notify_one();
                }
                row.stream_lock.clone()
            })
            .ok_or_else(no_such_peering)?;
        let stream_guard = tokio::time::timeout(OLD_STREAM_TIMEOUT, stream_lock.lock_owned())
            .await
            .map_err(|_| Status::unknown("a stream is already connected for this peering"))?;
        Ok(Some(PeeringStream::new(
            Importer::new(&self.context, &key, &record),
            // A dialer passes its token's peer ID here. `None` selects the acceptor's role.
            None,
            stream_guard,
        )))
    }
}

#[tonic::async_trait]
impl PeerStreamService for PeerStreamHandler {
    type StreamResourcesStream = BoxStream<'static, Result<pb::ReplicationMessage, Status>>;

    async fn exchange_secret(
        &self,
        request: Request<pb::ExchangeSecretRequest>,
    ) -> Result<Response<pb::ExchangeSecretResponse>, Status> {
        let pb::ExchangeSecretRequest {
            peer_id,
            establishment_secret,
        } = request.into_inner();
        let secret = Secret::new(establishment_secret);
        let exchange = |record: &mut PeeringRecord| {
            record
                .acceptor_secrets_mut()
                .ok_or_else(token_refused_error)?
                .exchange(&secret, clock::now())
        };
        let (_, secret) = self
            .update_record(&peer_id, exchange)
            .await?
            .ok_or_else(|| to_status(&token_refused_error()))?;
        Ok(Response::new(pb::ExchangeSecretResponse {
            stream_secret: secret.expose().into(),
        }))
    }

    async fn stream_resources(
        &self,
        request: Request<Streaming<pb::ReplicationMessage>>,
    ) -> Result<Response<Self::StreamResourcesStream>, Status> {
        let term = self
            .context
            .election
            .term()
            .ok_or_else(|| self.not_leader_status())?;
        let mut incoming = request.into_inner();
        let open = match incoming
            .message()
            .await?
            .and_then(|message| message.payload)
        {
            Some(Message::Open(open)) if !open.peer_id.is_empty() => open,
            _ => {
                return Err(Status::invalid_argument(
                    "the first message must be an Open with a PeerID",
                ));
            }
        };
        let stream = tokio::select! {
            biased;
            () = term.reached(Phase::Stopped) => return Err(self.not_leader_status()),
            stream = self.open_stream(open) => stream?,
        };
        let Some(mut stream) = stream else {
            let termination = [
                Ok(Message::Terminated(pb::Terminated {}).into()),
                Err(Status::aborted("the peering is being deleted")),
            ];
            return Ok(Response::new(
                futures_util::stream::iter(termination).boxed(),
            ));
        };
        let (outgoing, messages) = outgoing_channel();
        let (outcome_sender, outcome_receiver) = oneshot::channel();
        let handler = self.clone();
        handler.open_streams.update(|count| Some(count + 1));
        self.context.lifecycle.spawn(async move {
            let outcome = tokio::select! {
                biased;
                () = term.reached(Phase::Stopped) => Err(handler.not_leader_status()),
                outcome = stream.run(incoming, outgoing) => outcome,
            };
            drop(stream);
            handler.open_streams.update(|count| Some(count - 1));
            _ = outcome_sender.send(outcome);
        });
        // If the stream failed, end the response with its status after the last message.
        let status = futures_util::stream::once(outcome_receiver)
            .filter_map(|outcome| std::future::ready(outcome.ok().and_then(Result::err).map(Err)));
        Ok(Response::new(messages.map(Ok).chain(status).boxed()))
    }
}

/// Converts `error` to the status that the dialer receives. Only `Denied` and `Invalid` errors keep
/// their message.
fn to_status(error: &Error) -> Status {
    match error.kind() {
        ErrorKind::Denied => Status::permission_denied(error.to_string()),
        ErrorKind::Invalid => Status::invalid_argument(error.to_string()),
        _ => unavailable_status(error),
    }
}

/// A request body that fails if its first gRPC message is longer than [`MAX_FIRST_MESSAGE_BYTES`].
///
/// tonic has a single size limit for all messages of a stream, and allocates a message's buffer as
/// soon as it has read the length. Without this check, an unauthenticated client could make us
/// allocate up to [`MAX_RECEIVE_BYTES`].
struct FirstMessageLimit {
    body: IdleTimeoutBody,
    /// The first [`GRPC_PREFIX_BYTES`] of the body, or as many of them as have arrived.
    prefix: Vec<u8>,
}

impl Body for FirstMessageLimit {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if let Some(data) = frame
            .as_ref()
            .and_then(|frame| frame.as_ref().ok()?.data_ref())
        {
            let missing = GRPC_PREFIX_BYTES - self.prefix.len();
            self.prefix.extend(data.iter().take(missing));
        }
        Poll::Ready(match self.prefix[..] {
            [_, a, b, c, d]
                if u32::from_be_bytes([a, b, c, d]) as usize > MAX_FIRST_MESSAGE_BYTES =>
            {
                Some(Err(Status::resource_exhausted(
                    "the first message is over 64 KiB",
                )))
            }
            _ => frame,
        })
    }
}
