//! HTTP/1.1 and HTTP/2 over mesh connections.

mod address;
mod application;
mod body;
mod call;
mod client;
mod connection;
mod deadlines;
mod fields;
pub(super) mod framing;
mod payload;
mod pool;
mod retry;
mod server;
mod unreached;

pub(super) use self::pool::Pool;
pub(crate) use self::{
    application::Application,
    connection::serve_plain,
    fields::remove_hop_by_hop,
    server::Respond,
    unreached::{Unanswered, Unreached},
};
pub use self::{
    body::Body,
    client::{Channel, HttpClient},
    server::HttpService,
};

/// In ALPN, "meshpact itself serves HTTP/2 here, whatever the service's protocol". Agreeing on `h2` would not
/// show that: Consul's built-in proxy does so for any service, and then passes the bytes on as they are.
pub(super) const MULTIPLEXED: &[u8] = b"meshpact-h2";
pub(super) const SERVED_PROTOCOLS: [&[u8]; 3] = [MULTIPLEXED, b"h2", b"http/1.1"];

/// How much of one HTTP/2 stream may wait for its reader.
const STREAM_WINDOW: u32 = 1 << 20;
const MAX_STREAMS: u32 = 128;
/// Enough for every stream at once, so that a slow reader holds up only its own sender.
const CONNECTION_WINDOW: u32 = MAX_STREAMS * STREAM_WINDOW;
const MAX_HEADER_BYTES: u32 = 64 << 10;
