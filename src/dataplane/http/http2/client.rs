//! The client's side of an HTTP/2 connection, which many requests share.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
    time::Duration,
};

use futures_util::FutureExt;
use h2::{
    Reason, RecvStream, SendStream,
    client::{ResponseFuture, SendRequest},
};
use http::{Method, Request, Response, StatusCode, Uri};
use http_body::Body as _;
use tokio::{sync::Notify, time::Instant};

use super::{
    CONNECTION_WINDOW, MAX_TUNNEL_STREAMS, REMEMBERED_RESETS, SEND_BUFFER_BYTES,
    TUNNEL_PING_TIMEOUT, broken_stream,
    byte_stream::ByteStream,
    flow_control::{CARRIER_WINDOW, FlowControl, MAX_WINDOW, SMALL_FRAME_BUDGET, TurnLimitedIo},
    flush::WriteBuffer,
    has_room_for_calls, head,
    host_connect::HostConnect,
    ping::KeepAlive,
    recv_body::Receivers,
    send_body::{Chunk, SendBody},
};
use crate::{
    dataplane::http::{
        MAX_HEADER_BYTES,
        alpn::Alpn,
        body::Body,
        expect::{ContinueSignal, hold_body},
        retry::AttemptError,
        transport::Transport,
    },
    runtime::{BoxFuture, budget::Account, error::Result, lifecycle::Lifecycle},
};

/// The most requests that share a connection. HTTP/2 recommends every server to allow this many. The
/// pool opens another connection for further requests, because they could otherwise wait for streams
/// that never end.
pub(crate) const MAX_STREAMS: usize = 100;
/// The most requests in a row that a connection sends without getting any response. A stalled server
/// reads all their cancellations at once when it resumes, and could take many more for a flood.
const MAX_UNANSWERED_REQUESTS: usize = 1000;
/// How long a connection with open streams may be silent before it is pinged, and also how long the
/// reply to the ping may take.
const PING_TIMEOUT: Duration = Duration::from_secs(20);
/// The same for a carrier. Its calls should outlast a short outage, as idle TCP connections do.
const CARRIER_PING_TIMEOUT: Duration = Duration::from_secs(120);
/// The ping interval for a server that is not meshpact. Such a server may be a gRPC server, which
/// by default closes a connection that sends pings more often than every five minutes.
const THIRD_PARTY_PING_INTERVAL: Duration = Duration::from_secs(300);

/// A connection. It closes once it has been dropped and its streams have ended.
pub(crate) struct Connection {
    sender: SendRequest<Chunk>,
    receivers: Arc<Receivers>,
    write_buffer: Weak<WriteBuffer>,
    /// The account of the caller whose requests the connection carries.
    account: Arc<Account>,
    alpn: Alpn,
    pub(crate) opened_at: Instant,
    open_streams: AtomicUsize,
    /// The number of requests since the last response.
    unanswered: AtomicUsize,
    /// Whether the connection has had a request since the last call to `take_recent_use`.
    was_used: AtomicBool,
    is_closed: AtomicBool,
    /// Notified whenever a stream ends.
    stream_ended: Arc<Notify>,
}

/// Occupies one of a connection's streams until it is dropped.
pub(super) struct StreamSlot(Arc<Connection>);

/// A stream that has been reserved for one request.
pub(crate) struct Stream {
    sender: SendRequest<Chunk>,
    slot: StreamSlot,
}

/// A request whose head has been sent.
struct PendingRequest {
    response: ResponseFuture,
    /// The sending of the request's body, until that has finished.
    upload: Option<SendBody>,
    /// The stream of a `CONNECT` request, which has no body but may be handed to the host program.
    connect_stream: Option<SendStream<Chunk>>,
    continue_signal: Option<ContinueSignal>,
}

impl Connection {
    /// Starts HTTP/2 on `io`, and reserves the first stream.
    pub(crate) async fn open(
        io: Box<dyn Transport>,
        alpn: Alpn,
        account: Arc<Account>,
        stream_ended: Arc<Notify>,
        lifecycle: &Lifecycle,
    ) -> Result<(Arc<Self>, Stream)> {
        let (connection, stream, driver) = Self::handshake(io, alpn, account, stream_ended).await?;
        lifecycle.spawn(async move {
            if let Err(error) = driver.await {
                tracing::debug!(%error, "an HTTP/2 connection has failed");
            }
        });
        Ok((connection, stream))
    }

    /// Works as [`open`](Self::open) does, but also returns the future that runs the connection.
    pub(crate) async fn handshake(
        io: Box<dyn Transport>,
        alpn: Alpn,
        account: Arc<Account>,
        stream_ended: Arc<Notify>,
    ) -> Result<(Arc<Self>, Stream, BoxFuture<'static, Result<()>>)> {
        let window = match alpn {
            Alpn::Carrier | Alpn::Tunnel => CARRIER_WINDOW,
            Alpn::Standard | Alpn::MeshpactV1 | Alpn::MeshpactV2 => MAX_WINDOW,
        };
        let (flow_control, io) = FlowControl::new(io, &account, window);
        let (sender, h2_connection) = h2::client::Builder::new()
            .enable_push(false)
            .initial_max_send_streams(MAX_STREAMS)
            .initial_window_size(flow_control.window)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_send_buffer_size(SEND_BUFFER_BYTES)
            .max_header_list_size(MAX_HEADER_BYTES)
            .max_concurrent_reset_streams(REMEMBERED_RESETS)
            .data_frame_budget(SMALL_FRAME_BUDGET)
            .handshake(io)
            .await
            .map_err(broken_stream)?;
        let connection = Arc::new(Self {
            sender: sender.clone(),
            receivers: flow_control.receivers.clone(),
            write_buffer: Arc::downgrade(&flow_control.write_buffer),
            account,
            alpn,
            opened_at: Instant::now(),
            open_streams: 1.into(),
            unanswered: 0.into(),
            was_used: true.into(),
            is_closed: false.into(),
            stream_ended,
        });
        let driver = drive(
            h2_connection,
            flow_control,
            alpn,
            Arc::downgrade(&connection),
        );
        let slot = StreamSlot(connection.clone());
        Ok((connection, Stream { sender, slot }, Box::pin(driver)))
    }

    /// Reserves a stream, unless the connection is full or takes no more requests.
    pub(crate) fn try_reserve(self: &Arc<Self>) -> Option<Stream> {
        let is_tunnel = self.alpn == Alpn::Tunnel;
        let max_streams = if is_tunnel {
            MAX_TUNNEL_STREAMS
        } else {
            MAX_STREAMS
        };
        if self.is_closed() || self.open_streams.load(Relaxed) >= max_streams {
            return None;
        }
        let mut sender = self.sender.clone();
        // A fresh handle is never pending. It has an error once the server has sent `GOAWAY`.
        if let Poll::Ready(Err(_)) = sender.poll_ready(&mut Context::from_waker(Waker::noop())) {
            self.is_closed.store(true, Relaxed);
            return None;
        }
        let limit = sender.current_max_send_streams().clamp(1, max_streams);
        let add_one = |open| (open < limit).then_some(open + 1);
        self.open_streams
            .fetch_update(Relaxed, Relaxed, add_one)
            .ok()?;
        self.was_used.store(true, Relaxed);
        // A stalled tunnel is closed within seconds, so in a tunnel these would be a mere burst of calls.
        if !is_tunnel && self.unanswered.fetch_add(1, Relaxed) >= MAX_UNANSWERED_REQUESTS {
            self.is_closed.store(true, Relaxed);
        }
        let slot = StreamSlot(self.clone());
        Some(Stream { sender, slot })
    }

    /// Returns whether the connection takes no more requests.
    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    /// Gives the connection no more requests. Those in progress go on.
    pub(crate) fn stop_reuse(&self) {
        self.is_closed.store(true, Relaxed);
    }

    pub(crate) fn has_streams(&self) -> bool {
        self.open_streams.load(Relaxed) > 0
    }

    /// Returns whether the connection has had a request since the last call.
    pub(crate) fn take_recent_use(&self) -> bool {
        self.was_used.swap(false, Relaxed)
    }

    fn decode(&self, response: Response<RecvStream>, slot: StreamSlot) -> Response<Body> {
        self.unanswered.store(0, Relaxed);
        let (mut head, stream) = response.into_parts();
        head::decode(&mut head.headers, &mut head.extensions, self.alpn);
        let length = head::stated_length(&head.headers);
        let body = self
            .receivers
            .body(stream, length, &self.account, Some(slot));
        Response::from_parts(head, body)
    }

    /// Lets the host program take over the stream of a `CONNECT` request, whose `response` is successful.
    async fn hand_to_host(
        &self,
        mut response: Response<Body>,
        stream: SendStream<Chunk>,
    ) -> Response<Body> {
        let received = std::mem::take(response.body_mut());
        if let Some((connect, upgrade)) = HostConnect::open().await {
            response.extensions_mut().insert(upgrade);
            tokio::spawn(connect.relay(received, stream, self.account.clone()));
        }
        response
    }
}

/// Runs a connection until it ends.
async fn drive(
    mut h2_connection: h2::client::Connection<TurnLimitedIo<Box<dyn Transport>>, Chunk>,
    mut flow_control: FlowControl,
    alpn: Alpn,
    connection: Weak<Connection>,
) -> Result<()> {
    let (interval, timeout) = match alpn {
        Alpn::Standard => (THIRD_PARTY_PING_INTERVAL, PING_TIMEOUT),
        Alpn::MeshpactV1 | Alpn::MeshpactV2 => (PING_TIMEOUT, PING_TIMEOUT),
        Alpn::Carrier => (CARRIER_PING_TIMEOUT, CARRIER_PING_TIMEOUT),
        Alpn::Tunnel => (TUNNEL_PING_TIMEOUT, TUNNEL_PING_TIMEOUT),
    };
    let mut keep_alive = KeepAlive::new(h2_connection.ping_pong(), interval, timeout);
    let has_streams = || {
        connection
            .upgrade()
            .is_some_and(|connection| connection.has_streams())
    };
    let outcome = poll_fn(|cx| {
        if let Poll::Ready(outcome) = Pin::new(&mut h2_connection).poll(cx) {
            return Poll::Ready(outcome.map_err(broken_stream));
        }
        if flow_control.after_poll(cx, |size| h2_connection.set_initial_window_size(size)) {
            keep_alive.record_read();
        }
        keep_alive.poll_dead(cx, has_streams).map(Err)
    })
    .await;
    if let Some(connection) = connection.upgrade() {
        connection.is_closed.store(true, Relaxed);
    }
    outcome
}

impl Stream {
    pub(crate) fn alpn(&self) -> Alpn {
        self.slot.0.alpn
    }

    /// Sends `request`. Dropping the future cancels the request. `is_reused` says whether the
    /// connection had been in the pool.
    pub(crate) fn send(
        mut self,
        request: Request<Body>,
        is_reused: bool,
    ) -> impl Future<Output = Result<Response<Body>, AttemptError>> {
        let pending = self.send_head(request);
        let slot = self.slot;
        async move {
            let mut pending = pending?;
            let response = poll_fn(|cx| pending.poll_response(cx)).await;
            let response = response.map_err(|error| AttemptError::from_http2(&error, is_reused))?;
            if let Some(signal) = pending.continue_signal {
                signal.on_response(response.status());
            }
            // The request's body may go on beside the response, as in a bidirectional gRPC call.
            if let Some(upload) = pending.upload {
                tokio::spawn(upload);
            }
            let connection = slot.0.clone();
            let response = connection.decode(response, slot);
            match pending
                .connect_stream
                .filter(|_| response.status().is_success())
            {
                Some(stream) => Ok(Box::pin(connection.hand_to_host(response, stream)).await),
                None => Ok(response),
            }
        }
    }

    /// Makes a TCP call on a carrier. Returns `None` if either end has no room for the call, or the carrier
    /// has failed. Nothing has been sent then, so the call can be made again.
    pub(crate) async fn connect(self) -> Option<ByteStream> {
        let account = self.slot.0.account.clone();
        if !has_room_for_calls(&account) {
            return None;
        }
        self.connect_for(account).await
    }

    /// Makes a TCP call whose buffers count against `account`, however much that has buffered already.
    pub(crate) async fn connect_for(mut self, account: Arc<Account>) -> Option<ByteStream> {
        let mut request = Request::new(());
        *request.method_mut() = Method::CONNECT;
        // A TLS handshake chooses the service, either around the stream or inside it.
        *request.uri_mut() = Uri::from_static("mesh:1");
        let (response, sender) = self.sender.send_request(request, false).ok()?;
        let connection = &self.slot.0;
        let received = match response.await {
            Ok(response) if response.status().is_success() => {
                Ok(connection
                    .receivers
                    .body(response.into_body(), None, &account, None))
            }
            // h2 leaves out the response if the server resets the stream right after accepting it.
            Err(error) if is_reset_after_accepting(&error) => Err(broken_stream(error)),
            _ => return None,
        };
        connection.unanswered.store(0, Relaxed);
        let mut stream =
            ByteStream::new(sender, received, connection.write_buffer.clone(), account);
        stream.slot = Some(self.slot);
        Some(stream)
    }

    fn send_head(&mut self, mut request: Request<Body>) -> Result<PendingRequest, AttemptError> {
        let connection = &self.slot.0;
        // Other HTTP/2 servers rarely say `100 Continue`, so the body does not wait for them.
        let passes_on_continue = connection.alpn == Alpn::MeshpactV2;
        let continue_signal = passes_on_continue
            .then(|| hold_body(&mut request))
            .flatten();
        let (mut head, body) = request.into_parts();
        head::encode_request(&mut head, &body, connection.alpn);
        let is_connect = head.method == Method::CONNECT;
        let is_complete = !is_connect && body.is_end_stream();
        let sent = self
            .sender
            .send_request(Request::from_parts(head, ()), is_complete);
        let (response, stream) = sent.map_err(|error| {
            connection.is_closed.store(true, Relaxed);
            AttemptError::unsent(&error)
        })?;
        let mut pending = PendingRequest {
            response,
            upload: None,
            connect_stream: None,
            continue_signal,
        };
        if is_connect {
            pending.connect_stream = Some(stream);
        } else if !is_complete {
            pending.upload = Some(SendBody::new(stream, body, connection.account.clone()));
        }
        Ok(pending)
    }
}

fn is_reset_after_accepting(error: &h2::Error) -> bool {
    error.is_reset() && error.is_remote() && error.reason() != Some(Reason::REFUSED_STREAM)
}

impl PendingRequest {
    /// Sends the request's body while it waits for the head of the response.
    fn poll_response(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Response<RecvStream>, h2::Error>> {
        if let Some(signal) = &self.continue_signal {
            while let Poll::Ready(Some(Ok(interim))) = self.response.poll_informational(cx) {
                if interim.status() == StatusCode::CONTINUE {
                    signal.release();
                }
            }
        }
        if let Some(upload) = &mut self.upload
            && upload.poll_unpin(cx).is_ready()
        {
            self.upload = None;
        }
        self.response.poll_unpin(cx)
    }
}

impl Drop for StreamSlot {
    fn drop(&mut self) {
        self.0.open_streams.fetch_sub(1, Relaxed);
        self.0.stream_ended.notify_waiters();
    }
}
