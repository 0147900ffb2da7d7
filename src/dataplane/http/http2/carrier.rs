//! The server's end of a *carrier*: an HTTP/2 connection that carries the TCP calls of one caller.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, Weak},
};

use futures_util::FutureExt;
use h2::{Reason, server::SendResponse};
use http::{Method, Response};

use super::{
    MAX_TUNNEL_STREAMS, TUNNEL_PING_TIMEOUT, acceptor::Acceptor, byte_stream::ByteStream,
    flow_control::CARRIER_WINDOW, flush::WriteBuffer, has_room_for_calls, send_body::Chunk,
};
use crate::{
    dataplane::http::{body::Body, transport::Transport},
    runtime::{
        budget::Account, clock, error::Result, limits::Limits, prefixed_io::PrefixedIo,
        round_robin::WorkMeter,
    },
};

/// The most calls on one carrier. It is above a client's own limit, which then needs no queue.
const MAX_CALLS: u32 = 256;

/// A call that has not been answered. Dropping it refuses the call, which the caller then makes on
/// another connection.
pub(crate) struct IncomingCall {
    reply: Reply,
    received: Body,
    write_buffer: Weak<WriteBuffer>,
    account: Arc<Account>,
}

/// Refuses its stream when it is dropped, unless it has answered.
struct Reply {
    sender: SendResponse<Chunk>,
    has_answered: bool,
}

/// What a connection is for.
pub(crate) enum CarrierKind<'a> {
    /// The calls are one caller's, and share the connection's account.
    Shared,
    /// The connection is a tunnel, whose calls come from many callers. The function returns a new account
    /// for each call.
    Tunnel(&'a (dyn Fn() -> Arc<Account> + Sync)),
}

/// Passes each call on `io` to `on_call`, until the connection ends. Once `closing` resolves, the client
/// is told to make no more calls, and those in progress go on.
pub(crate) async fn serve(
    io: Box<dyn Transport>,
    kind: CarrierKind<'_>,
    account: Arc<Account>,
    limits: &Limits,
    closing: impl Future<Output = ()>,
    mut on_call: impl FnMut(IncomingCall),
) -> Result<()> {
    let io = PrefixedIo {
        prefix: Default::default(),
        io,
        _guard: (),
    };
    let (max_calls, idle_timeout) = match kind {
        CarrierKind::Shared => (
            MAX_CALLS,
            limits.idle_timeout.min(clock::EFFECTIVELY_FOREVER),
        ),
        CarrierKind::Tunnel(_) => (MAX_TUNNEL_STREAMS as u32, TUNNEL_PING_TIMEOUT),
    };
    let handshake = Box::pin(Acceptor::handshake(
        io,
        &account,
        max_calls,
        CARRIER_WINDOW,
        idle_timeout,
    ));
    let mut acceptor =
        clock::with_timeout(limits.handshake_timeout, "the HTTP/2 handshake", handshake).await?;
    let mut closing = pin!(closing.fuse());
    let mut work = WorkMeter::default();
    loop {
        let accepted = poll_fn(|cx| {
            if closing.poll_unpin(cx).is_ready() {
                acceptor.close_gracefully();
            }
            acceptor.poll_accept(cx)
        });
        let Some((request, sender)) = accepted.await? else {
            return Ok(());
        };
        let reply = Reply {
            sender,
            has_answered: false,
        };
        let call_account = match kind {
            CarrierKind::Shared => account.clone(),
            CarrierKind::Tunnel(new_account) => new_account(),
        };
        if request.method() != Method::CONNECT || !has_room_for_calls(&call_account) {
            continue;
        }
        let buffers = &acceptor.flow_control;
        let call = IncomingCall {
            reply,
            received: buffers
                .receivers
                .body(request.into_body(), None, &call_account, None),
            write_buffer: Arc::downgrade(&buffers.write_buffer),
            account: call_account,
        };
        let mut turn = work.start_request(&account.new_requests);
        poll_fn(|cx| turn.poll(cx)).await;
        on_call(call);
    }
}

impl IncomingCall {
    /// Answers the call. Returns `None` if the caller has given up meanwhile.
    pub(crate) fn accept(mut self) -> Option<ByteStream> {
        let sender = self
            .reply
            .sender
            .send_response(Response::new(()), false)
            .ok()?;
        self.reply.has_answered = true;
        Some(ByteStream::new(
            sender,
            Ok(self.received),
            self.write_buffer,
            self.account,
        ))
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        if !self.has_answered {
            self.sender.send_reset(Reason::REFUSED_STREAM);
        }
    }
}
