//! The HTTP/2 `client` and `server`, which are built directly on the h2 crate.
//!
//! Many callers' requests share one connection, so no request may harm the connection or hold much
//! memory. That takes control over flow-control windows and buffered frames, which hyper does not
//! give.
//!
//! - `acceptor` accepts the streams of a server's connection.
//! - `flow_control` measures what a connection has buffered, and adapts its windows to the budget.
//! - `recv_body` and `send_body` move one message's body.
//! - `head` adapts a message's head to HTTP/2, and back.
//! - `ping` detects a dead connection, and `linger` closes a live one without losing data.
//! - `host_connect` carries the bytes of a host program's `CONNECT` request.
//! - `carrier` serves the mesh's own TCP calls. Each is a `byte_stream`, which learns from `flush` when
//!   its data has been written. The tunnels of dial-out gateways are carriers too.

mod acceptor;
pub(crate) mod byte_stream;
pub(crate) mod carrier;
pub(crate) mod client;
mod flow_control;
mod flush;
mod head;
mod host_connect;
mod linger;
mod ping;
pub(super) mod recv_body;
mod send_body;
pub(super) mod server;

use std::time::Duration;

use crate::runtime::{
    budget::Account,
    error::{Error, ErrorKind, error},
    log,
};

/// The flow-control window of a connection. It is too large ever to fill, so that slow readers block
/// only their own streams. The windows of the streams and the callers' budgets bound the memory.
const CONNECTION_WINDOW: u32 = 1 << 30;
/// The most data of one stream that may wait in h2 to be written.
const SEND_BUFFER_BYTES: usize = 64 << 10;
/// The number of streams that h2 remembers having reset, so that it can ignore their late frames.
const REMEMBERED_RESETS: usize = 4096;
/// The most calls in one tunnel. A call that finds no room cannot get a connection of its own, as it can
/// beside a carrier, so a gateway opens its next tunnel much earlier: see its `CALLS_PER_TUNNEL`.
const MAX_TUNNEL_STREAMS: usize = 32_768;
/// How long a tunnel may be silent before it is pinged, and also how long the reply may take.
const TUNNEL_PING_TIMEOUT: Duration = Duration::from_secs(3);
/// A caller is backed up once this much of its data is waiting. A few fast streams have less.
const BACKED_UP_BYTES: usize = 4 << 20;

/// Returns whether a caller has so much data waiting that saving memory matters more than speed.
fn is_backed_up(account: &Account) -> bool {
    account.buffered_bytes.used() >= BACKED_UP_BYTES
}

/// Returns whether a caller's further TCP calls may be streams. A stream is reset once its caller has too
/// much buffered, while a dedicated connection only waits. So new streams stop long before that point.
fn has_room_for_calls(account: &Account) -> bool {
    let share = &account.buffered_bytes;
    share.used() <= share.limit() / 16
}

fn broken_stream(error: h2::Error) -> Error {
    Error::from_source(ErrorKind::Unavailable, error)
}

/// Logs and returns the error of a stream that is ended because its caller has too much buffered.
fn over_budget() -> Error {
    let error = error!(
        Unavailable,
        "the caller's unread data has exceeded its share of max_buffered_bytes"
    );
    log::limited!(warn, %error, "resetting a stream");
    error
}
