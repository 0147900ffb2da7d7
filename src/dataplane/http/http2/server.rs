//! Serves one HTTP/2 connection. Each request runs in a task of its own.

use std::{
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::FutureExt;
use h2::{RecvStream, server::SendResponse};
use http::{Method, Request, Response, StatusCode, header::CONTENT_LENGTH};
use http_body::Body as _;
use tokio::sync::oneshot;

use super::{
    acceptor::{Acceptor, ServerIo},
    flow_control::MAX_WINDOW,
    head,
    host_connect::HostConnect,
    recv_body::Receivers,
    send_body::{Chunk, SendBody},
};
use crate::{
    dataplane::http::{
        MAX_TUNNELS_PER_CONNECTION,
        alpn::Alpn,
        body::Body,
        expect::watch_first_read,
        fields::{check_size, decoded_size},
        grpc::serve_call,
        replay_body::ReplayShare,
        server::{RecentUse, ResponseFuture, Server, finish_response},
    },
    policy::error_format::ErrorFormat,
    runtime::{
        activity::Busy,
        budget::Account,
        cause::{Cause, CauseCounts},
        error::Result,
        log,
        quota::Hold,
        ready,
        round_robin::{Turn, WorkMeter},
    },
};

/// The most concurrent streams on one connection. A gRPC client queues its further calls, so this is
/// far more than a channel normally has.
const MAX_STREAMS: u32 = 8192;
/// The size up to which a request's headers are covered by `max_streams`. Larger headers count as
/// buffered data until the response begins.
const ORDINARY_HEAD_BYTES: usize = 4 << 10;

/// One request that is being served.
struct ServedStream {
    reply: SendResponse<Chunk>,
    responding: ResponseFuture,
    /// The wait before `responding` is first polled.
    turn: Turn,
    method: Method,
    error_format: ErrorFormat,
    /// Reports the first read of the request's body, if the client is waiting for `100 Continue`.
    first_read: Option<oneshot::Receiver<()>>,
    /// The tunnel of a `CONNECT` request, and the bytes that the client sends into it.
    tunnel: Option<Box<(HostConnect, Body)>>,
    alpn: Alpn,
    account: Arc<Account>,
    causes: Arc<CauseCounts>,
    _stream_hold: Option<Hold>,
    head_hold: Option<Hold>,
    _busy: Busy,
}

/// Serves `stream` until it ends. Once `closing` resolves, the client is told to send no more
/// requests, and those in progress finish.
pub(crate) async fn serve(
    stream: ServerIo,
    closing: impl Future<Output = ()>,
    mut server: Server<'_>,
) -> Result<()> {
    let idle_timeout = server.idle_timeout();
    let account = (server.account_of)(None);
    // The handshake does not wait for the client, whose preface has been read already.
    let mut acceptor =
        Acceptor::handshake(stream, &account, MAX_STREAMS, MAX_WINDOW, idle_timeout).await?;
    let recent_use = RecentUse::default();
    let closing = async {
        tokio::select! {
            () = closing => {}
            () = recent_use.wait_until_idle(idle_timeout) => {}
        }
    };
    let mut closing = pin!(closing.fuse());
    let mut tunnels = 0;
    let mut work = WorkMeter::default();
    loop {
        let accepted = poll_fn(|cx| {
            if closing.poll_unpin(cx).is_ready() {
                acceptor.close_gracefully();
            }
            acceptor.poll_accept(cx)
        });
        let Some((request, reply)) = accepted.await? else {
            return Ok(());
        };
        recent_use.record_request();
        let mut tunnel = None;
        if request.method() == Method::CONNECT {
            tunnel = Box::pin(HostConnect::open()).await;
            tunnels += 1;
            if tunnels == MAX_TUNNELS_PER_CONNECTION {
                acceptor.close_gracefully();
            }
        }
        let receivers = &acceptor.flow_control.receivers;
        let mut stream = ServedStream::start(&mut server, receivers, request, reply, tunnel);
        stream.turn = work.start_request(&stream.account.new_requests);
        tokio::spawn(stream.run());
    }
}

impl ServedStream {
    /// Passes `request` to the server's handler, unless its caller has too many streams open.
    fn start(
        server: &mut Server<'_>,
        receivers: &Receivers,
        request: Request<RecvStream>,
        reply: SendResponse<Chunk>,
        tunnel: Option<(HostConnect, hyper::upgrade::OnUpgrade)>,
    ) -> Self {
        let (mut head, stream) = request.into_parts();
        head::decode(&mut head.headers, &mut head.extensions, server.alpn);
        let account = (server.account_of)(Some(&head.headers));
        let body = receivers.body(stream, head::stated_length(&head.headers), &account, None);
        if !body.is_end_stream() {
            head.extensions
                .insert(ReplayShare(account.replay_bytes.clone()));
        }
        let head_size = decoded_size(&head.headers);
        let head_hold =
            (head_size > ORDINARY_HEAD_BYTES).then(|| account.buffered_bytes.hold(head_size));
        let mut request = Request::from_parts(head, body);
        let tunnel = tunnel.map(|(tunnel, upgrade)| {
            request.extensions_mut().insert(upgrade);
            Box::new((tunnel, std::mem::take(request.body_mut())))
        });
        let method = request.method().clone();
        let error_format = ErrorFormat::for_request(request.headers());
        let first_read = watch_first_read(&mut request);
        let stream_hold = account.streams.try_take();
        let exceeded_limit = if stream_hold.is_none() {
            Some("max_streams")
        } else {
            (head_hold.is_some() && account.buffered_bytes.is_exceeded())
                .then_some("max_buffered_bytes")
        };
        let responding = match exceeded_limit {
            None => serve_call(request, &server.handle),
            Some(limit) => {
                log::limited!(
                    warn,
                    limit,
                    "refusing a request: its caller has used up its share"
                );
                ready(error_format.summary_response(Cause::OverBudget))
            }
        };
        Self {
            reply,
            responding,
            turn: Turn::default(),
            method,
            error_format,
            first_read,
            tunnel,
            alpn: server.alpn,
            account,
            causes: server.causes.clone(),
            _stream_hold: stream_hold,
            head_hold,
            _busy: server.activity.begin(),
        }
    }

    async fn run(mut self) {
        let Some(response) = poll_fn(|cx| self.poll_response(cx)).await else {
            return;
        };
        self.head_hold = None;
        let tunnel = self
            .tunnel
            .take()
            .filter(|_| response.status().is_success());
        let (mut head, body) = self.encode(response);
        if tunnel.is_some() {
            head.headers_mut().remove(CONTENT_LENGTH);
        }
        let is_complete = tunnel.is_none() && body.is_end_stream();
        let stream = match self.reply.send_response(head, is_complete) {
            Ok(stream) => stream,
            Err(error) => return tracing::debug!(%error, "a response could not be sent"),
        };
        if let Some(tunnel) = tunnel {
            let (tunnel, received) = *tunnel;
            Box::pin(tunnel.relay(received, stream, self.account)).await;
        } else if !is_complete {
            SendBody::new(stream, body, self.account).await;
        }
    }

    /// Waits for the handler's response. Returns `None` if the client cancels the request first.
    fn poll_response(&mut self, cx: &mut Context<'_>) -> Poll<Option<Response<Body>>> {
        if self.turn.poll(cx).is_ready()
            && let Poll::Ready(response) = self.responding.poll_unpin(cx)
        {
            return Poll::Ready(Some(response));
        }
        if let Some(first_read) = &mut self.first_read
            && let Poll::Ready(outcome) = first_read.poll_unpin(cx)
        {
            self.first_read = None;
            if outcome.is_ok() {
                let mut interim = Response::new(());
                *interim.status_mut() = StatusCode::CONTINUE;
                _ = self.reply.send_informational(interim);
            }
        }
        self.reply.poll_reset(cx).map(|_| None)
    }

    /// Returns the head and the body to send for the handler's `response`.
    fn encode(&self, mut response: Response<Body>) -> (Response<()>, Body) {
        if let Err(error) = check_size("response's headers", response.headers(), &[]) {
            log::limited!(warn, %error, "a response cannot be sent");
            response = self
                .error_format
                .summary_response(Cause::ResponseHeadersTooLarge);
        }
        finish_response(&mut response, &self.causes);
        let (mut head, body) = response.into_parts();
        let body = head::encode_response(&mut head, body, &self.method, self.alpn);
        (Response::from_parts(head, ()), body)
    }
}
