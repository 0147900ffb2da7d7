//! The peering port: TLS, HTTP/2 and the two RPCs.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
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
    sync::{mpsc, oneshot},
};
use tokio_rustls::TlsAcceptor;
use tonic::{Code, Request, Response, Status, Streaming};
use tower_service::Service;

use super::{
    heartbeat,
    heartbeat::Heartbeat,
    importer::Importer,
    stream::{PING_AFTER, PING_TIMEOUT, PeeringStream, unavailable},
};
use crate::{
    cluster::peering::{
        context::PeeringContext,
        protocol::{
            session::GOODBYE_TIMEOUT,
            wire::{
                LEADER_ADDRESS_URL, MAX_RECEIVE_BYTES, pb,
                pb::{
                    peer_stream_service_server::{PeerStreamService, PeerStreamServiceServer},
                    replication_message::Payload as Message,
                },
            },
        },
        state::record::{PeeringKey, PeeringRecord, PeeringStage, refused_token},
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

/// The most that is read from a caller who has shown no secret yet.
const MAX_FIRST_MESSAGE_BYTES: usize = 64 << 10;

/// Serves the peering RPCs on connections from anywhere.
#[derive(Clone)]
pub(crate) struct PeeringPort {
    engine: Arc<PeeringContext>,
    tls: TlsAcceptor,
    pub(crate) credential: Watch<Credential>,
}

/// The RPCs of one connection.
#[derive(Clone)]
struct Rpcs {
    engine: Arc<PeeringContext>,
    open_streams: Arc<Publisher<usize>>,
}

impl PeeringPort {
    pub(crate) fn new(engine: &Arc<PeeringContext>, credential: Watch<Credential>) -> Result<Self> {
        Ok(Self {
            engine: engine.clone(),
            tls: Arc::new(mutual::peering_server(&credential)?).into(),
            credential,
        })
    }

    pub(crate) fn listen(&self, listener: TcpListener) {
        let (port, mut admission) = (
            self.clone(),
            HandshakeAcceptor::new(listener, &self.engine.local.limits),
        );
        self.engine.lifecycle.spawn(async move {
            loop {
                let connection = admission.next(|socket| port.clone().admit(socket)).await;
                port.engine.lifecycle.spawn(connection);
            }
        });
    }

    /// Serves a connection until it has opened a stream, and returns the rest of the work. Up to then
    /// it counts as a handshake, and is limited in time and number like one.
    pub(crate) async fn admit(
        self,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<BoxFuture<'static, ()>> {
        let timeout = self.engine.local.limits.handshake_timeout;
        let (tasks, owner) = Lifecycle::new(Some(&self.engine.lifecycle));
        let rpcs = Rpcs {
            engine: self.engine,
            open_streams: Arc::new(Publisher::new(0)),
        };
        let mut open_streams = rpcs.open_streams.watch();
        let opening = async {
            let io = self
                .tls
                .accept(io)
                .await
                .map_err(|error| provider::handshake_error(&error))?;
            let mut builder = http2::Builder::new(tasks);
            builder
                .timer(TokioTimer::new())
                .keep_alive_interval(PING_AFTER)
                .keep_alive_timeout(PING_TIMEOUT);
            builder.max_concurrent_streams(8);
            let service = hyper::service::service_fn(move |request| rpcs.clone().route(request));
            let mut connection = Box::pin(builder.serve_connection(TokioIo::new(io), service));
            tokio::select! {
                _ = &mut connection => Err(error!(Unavailable, "closed without opening a stream")),
                _ = open_streams.changed() => Ok(connection),
            }
        };
        let connection = clock::within(timeout, "opening a peering stream", opening).await?;
        Ok(Box::pin(async move {
            let idle = async {
                loop {
                    open_streams.wait_for(|open| *open == 0).await;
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
                () = idle => {}
            }
            drop(owner);
        }))
    }
}

impl Rpcs {
    async fn route(
        self,
        request: http::Request<Incoming>,
    ) -> Result<http::Response<tonic::body::Body>, std::convert::Infallible> {
        let streams = request.uri().path().ends_with("/StreamResources");
        let limit = if streams {
            MAX_RECEIVE_BYTES
        } else {
            MAX_FIRST_MESSAGE_BYTES
        };
        let ((head, body), has_pulse) = (request.into_parts(), self.engine.servers.are_several());
        let body = SmallFirstMessage {
            body: Heartbeat::new(body, &head.headers),
            prefix: Vec::new(),
        };
        let mut server = PeerStreamServiceServer::new(self).max_decoding_message_size(limit);
        let mut response = server.call(http::Request::from_parts(head, body)).await?;
        if has_pulse {
            heartbeat::promise(response.headers_mut());
        }
        Ok(response)
    }

    /// The code makes a dialer try the next server at once.
    fn not_leading(&self) -> Status {
        const WORDS: &str = "this server is not the leader";
        let roster = self.engine.servers.roster().get();
        let address = roster
            .leading()
            .and_then(|it| it.addresses.first())
            .map(ToString::to_string);
        let hint = pb::LeaderAddress {
            address: address.unwrap_or_default(),
        };
        let details = pb::StatusDetails {
            code: Code::FailedPrecondition.into(),
            message: WORDS.into(),
            details: vec![pb::Resource {
                type_url: LEADER_ADDRESS_URL.into(),
                value: hint.encode_to_vec().into(),
            }],
        };
        Status::with_details(
            Code::FailedPrecondition,
            WORDS,
            details.encode_to_vec().into(),
        )
    }

    fn find(&self, peer_id: &str) -> Option<PeeringKey> {
        self.engine
            .table
            .find(|_, row| row.record.id.eq_ignore_ascii_case(peer_id))
    }

    /// Changes the record of the peering `peer_id`. `None` if there is no such peering.
    async fn change<T>(
        &self,
        peer_id: &str,
        change: impl Fn(&mut PeeringRecord) -> Result<T>,
    ) -> Result<Option<(PeeringKey, T)>, Status> {
        if !is_uuid(peer_id) {
            return Err(Status::internal("PeerID: is not a UUID"));
        }
        // The token may have come from another server a moment ago.
        let replica = &self.engine.servers.replica;
        replica.sync().await.map_err(|error| status_of(&error))?;
        let Some(key) = self.find(peer_id) else {
            return Ok(None);
        };
        let stored = key.stored("record");
        let changed = replica.write(|writer| {
            let record = writer.get::<PeeringRecord>(&stored)?;
            let Some(mut record) = record.filter(|record| record.id.eq_ignore_ascii_case(peer_id))
            else {
                return Ok(None);
            };
            let value = change(&mut record)?;
            writer.put(&stored, &record).map(|()| Some(value))
        });
        Ok(changed
            .await
            .map_err(|error| status_of(&error))?
            .map(|value| (key, value)))
    }

    /// Checks an `Open`. `None` means that the peering is being deleted.
    async fn open(&self, open: pb::Open) -> Result<Option<PeeringStream>, Status> {
        let remote = open.remote.unwrap_or_default();
        let (remote, secret) = (
            RemoteCluster::sanitized(&remote.partition, &remote.datacenter),
            Secret::new(open.stream_secret),
        );
        let opened = self.change(&open.peer_id, |record| {
            let epoch = record.epoch;
            if record.stage == PeeringStage::Live {
                record.open(&secret, &remote)?;
            }
            Ok((record.clone(), record.epoch != epoch))
        });
        let unknown = || {
            Status::invalid_argument("PeerID: there is no such peering; it may have been deleted")
        };
        let (key, (record, new_token)) = opened.await?.ok_or_else(unknown)?;
        match record.stage {
            PeeringStage::Deleting => return Ok(None),
            PeeringStage::Terminated => {
                return Err(Status::aborted("the peering has been terminated"));
            }
            PeeringStage::Live => {}
        }
        // A stream under the old secret has just lost its right to the seat, and is on its way out.
        let (seat, connected) = self
            .engine
            .table
            .read(&key, |row| (row.seat.clone(), row.activity.connected))
            .ok_or_else(unknown)?;
        let taken = || Status::unknown("a stream is already connected for this peering");
        if connected && !new_token {
            return Err(taken());
        }
        let seat = tokio::time::timeout(GOODBYE_TIMEOUT, seat.lock_owned())
            .await
            .map_err(|_| taken())?;
        Ok(Some(PeeringStream::new(
            Importer::new(&self.engine, &key, &record),
            None,
            seat,
        )))
    }
}

#[tonic::async_trait]
impl PeerStreamService for Rpcs {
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
                .slots()
                .ok_or_else(refused_token)?
                .exchange(&secret, clock::now())
        };
        let (_, secret) = self
            .change(&peer_id, exchange)
            .await?
            .ok_or_else(|| status_of(&refused_token()))?;
        Ok(Response::new(pb::ExchangeSecretResponse {
            stream_secret: secret.expose().into(),
        }))
    }

    async fn stream_resources(
        &self,
        request: Request<Streaming<pb::ReplicationMessage>>,
    ) -> Result<Response<Self::StreamResourcesStream>, Status> {
        let term = self
            .engine
            .servers
            .term()
            .ok_or_else(|| self.not_leading())?;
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
        let link = tokio::select! {
            biased;
            () = term.reached(Phase::Stopped) => return Err(self.not_leading()),
            link = self.open(open) => link?,
        };
        let Some(mut link) = link else {
            let goodbye = [
                Ok(Message::Terminated(pb::Terminated {}).into()),
                Err(Status::aborted("the peering is being deleted")),
            ];
            return Ok(Response::new(futures_util::stream::iter(goodbye).boxed()));
        };
        let ((outgoing, mut messages), (ended, ending)) = (mpsc::channel(1), oneshot::channel());
        let rpcs = self.clone();
        rpcs.open_streams.update(|open| Some(open + 1));
        self.engine.lifecycle.spawn(async move {
            let outcome = tokio::select! {
                biased;
                () = term.reached(Phase::Stopped) => Err(rpcs.not_leading()),
                outcome = link.run(incoming, outgoing) => outcome,
            };
            drop(link);
            rpcs.open_streams.update(|open| Some(open - 1));
            _ = ended.send(outcome);
        });
        let messages = futures_util::stream::poll_fn(move |cx| messages.poll_recv(cx)).map(Ok);
        let status = futures_util::stream::once(ending)
            .filter_map(|ending| std::future::ready(ending.ok().and_then(Result::err).map(Err)));
        Ok(Response::new(messages.chain(status).boxed()))
    }
}

fn status_of(error: &Error) -> Status {
    match error.kind() {
        ErrorKind::Denied => Status::permission_denied(error.to_string()),
        ErrorKind::Invalid => Status::invalid_argument(error.to_string()),
        _ => unavailable(error),
    }
}

/// Refuses a call whose first message is large. tonic has one limit for a whole stream, and sets
/// memory aside as soon as it has read a length.
struct SmallFirstMessage {
    body: Heartbeat,
    /// Up to the five bytes that precede a gRPC message: a flag, and its length.
    prefix: Vec<u8>,
}

impl Body for SmallFirstMessage {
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
            let missing = 5 - self.prefix.len();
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
