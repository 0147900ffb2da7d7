//! The server's end of an HTTP/2 connection: accepts its streams, and defends it against floods.

use std::{
    task::{Context, Poll, Waker},
    time::Duration,
};

use h2::{RecvStream, server::SendResponse};
use http::Request;

use super::{
    CONNECTION_WINDOW, REMEMBERED_RESETS, SEND_BUFFER_BYTES, broken_stream,
    flow_control::{FlowControl, MAX_RESETS_PER_TURN, SMALL_FRAME_BUDGET, TurnLimitedIo},
    ping::KeepAlive,
    send_body::Chunk,
};
use crate::{
    dataplane::http::{MAX_HEADER_BYTES, transport::Transport},
    runtime::{
        budget::Account,
        error::{Result, error},
        prefixed_io::PrefixedIo,
    },
};

/// The number of requests that a client may cancel before they are even accepted. The client is then
/// asked to use a new connection, which disturbs no request in progress. A client that goes on to twice
/// that number is flooding the server ("rapid reset"), and loses its connection.
const MAX_EARLY_RESETS: usize = 5000;

/// A connection, from which the first bytes may have been read already.
pub(crate) type ServerIo = PrefixedIo<Box<dyn Transport>>;

/// A request's head and body, and the handle through which it is answered.
pub(super) type NewStream = (Request<RecvStream>, SendResponse<Chunk>);

/// A connection. Its streams make progress only while [`poll_accept`](Self::poll_accept) is polled.
pub(super) struct Acceptor {
    connection: h2::server::Connection<TurnLimitedIo<ServerIo>, Chunk>,
    pub(super) flow_control: FlowControl,
    keep_alive: KeepAlive,
    early_resets: usize,
}

impl Acceptor {
    /// Starts HTTP/2 on `io`. A client that has been silent for `idle_timeout` is pinged, which closes
    /// the connection of one that does not even respond to `GOAWAY`.
    pub(super) async fn handshake(
        io: ServerIo,
        account: &Account,
        max_streams: u32,
        window: u32,
        idle_timeout: Duration,
    ) -> Result<Self> {
        let (flow_control, io) = FlowControl::new(io, account, window);
        let mut connection = h2::server::Builder::new()
            .max_concurrent_streams(max_streams)
            .initial_window_size(flow_control.window)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_send_buffer_size(SEND_BUFFER_BYTES)
            .max_header_list_size(MAX_HEADER_BYTES)
            .max_concurrent_reset_streams(REMEMBERED_RESETS)
            .max_pending_accept_reset_streams(MAX_RESETS_PER_TURN)
            .data_frame_budget(SMALL_FRAME_BUDGET)
            .handshake(io)
            .await
            .map_err(broken_stream)?;
        Ok(Self {
            keep_alive: KeepAlive::new(connection.ping_pong(), idle_timeout, idle_timeout),
            connection,
            flow_control,
            early_resets: 0,
        })
    }

    /// Tells the client to open no more streams. The connection ends with the last open one.
    pub(super) fn close_gracefully(&mut self) {
        self.connection.graceful_shutdown();
    }

    /// Returns the next stream, or `None` once the connection has ended.
    pub(super) fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<NewStream>>> {
        while let Poll::Ready(accepted) = self.connection.poll_accept(cx) {
            let Some((request, mut reply)) = accepted.transpose().map_err(broken_stream)? else {
                return Poll::Ready(Ok(None));
            };
            // A request that was cancelled before it could be accepted costs the service nothing.
            let reset = reply.poll_reset(&mut Context::from_waker(Waker::noop()));
            if reset.is_pending() {
                return Poll::Ready(Ok(Some((request, reply))));
            }
            self.early_resets += 1;
            if self.early_resets == MAX_EARLY_RESETS {
                self.close_gracefully();
            } else if self.early_resets == 2 * MAX_EARLY_RESETS {
                return Poll::Ready(Err(error!(
                    Unavailable,
                    "the client keeps cancelling requests after being told to stop"
                )));
            }
        }
        let set_window = |size| self.connection.set_initial_window_size(size);
        if self.flow_control.after_poll(cx, set_window) {
            self.keep_alive.record_read();
        }
        self.keep_alive.poll_dead(cx, || true).map(Err)
    }
}
