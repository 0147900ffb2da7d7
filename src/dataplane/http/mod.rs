//! HTTP/1.1 and HTTP/2 building blocks. Nothing here knows about workloads.
//!
//! - Client side: `pool` holds the connections to one endpoint, and `uri` adapts a request to the
//!   connection's HTTP version. `retry`, `replay_body` and `deadlines` decide whether, and for how
//!   long, a request is tried.
//! - Server side: `server` serves one connection with a `service`, and `framing` rejects requests
//!   of ambiguous length.
//! - Both sides: `body` has the body type, `guards` marks a request as in progress, and
//!   `transport` has the byte streams. `fields`, `xfcc` and `not_delivered` have the rules for
//!   particular headers.
//! - HTTP/1.1 only: `keep_alive` and `expect` handle the headers of those names, `trailers` writes
//!   trailers, and `early_response` protects a response that precedes the end of its request.
//! - `grpc` enforces the deadlines of gRPC calls, and `failure` turns an error into a response.

pub(crate) mod body;
pub(crate) mod deadlines;
mod early_response;
pub(crate) mod expect;
pub(crate) mod failure;
pub(crate) mod fields;
pub(crate) mod framing;
pub(crate) mod grpc;
pub(crate) mod guards;
mod keep_alive;
pub(crate) mod not_delivered;
pub(crate) mod pool;
pub(crate) mod replay_body;
pub(crate) mod retry;
pub(crate) mod server;
pub(crate) mod service;
mod trailers;
pub(crate) mod transport;
pub(crate) mod uri;
pub(crate) mod xfcc;

/// The ALPN protocol which means that meshpact itself serves HTTP/2 on this connection, whatever
/// the service's protocol is.
///
/// Negotiating `h2` would not prove that: Consul's built-in proxy accepts `h2` for any service, and
/// then passes the bytes to the application unchanged.
pub(super) const MESHPACT_H2_ALPN: &[u8] = b"meshpact-h2";
/// The ALPN protocols that a workload's HTTP server accepts, in order of preference.
pub(super) const SERVER_ALPN_PROTOCOLS: [&[u8]; 3] = [MESHPACT_H2_ALPN, b"h2", b"http/1.1"];

/// The HTTP/2 flow-control window of one stream: how many bytes may be buffered for its reader.
const STREAM_WINDOW: u32 = 1 << 20;
/// The most concurrent streams that the server allows on one HTTP/2 connection.
const MAX_STREAMS: u32 = 128;
/// The HTTP/2 flow-control window of a connection. It covers every stream's window at once, so that
/// a slow reader blocks only its own stream.
const CONNECTION_WINDOW: u32 = MAX_STREAMS * STREAM_WINDOW;
/// The size limit of one message's headers, and of its trailers, as HTTP/2 counts their size.
const MAX_HEADER_BYTES: u32 = 64 << 10;
/// The most fields in one HTTP/1.1 head. Each field counts as more than 32 bytes, so a message that
/// fits in [`MAX_HEADER_BYTES`] never has this many.
pub(super) const MAX_HEADER_FIELDS: usize = MAX_HEADER_BYTES as usize / 32;

/// The number of `CONNECT` requests after which the server asks the client to use a new connection.
///
/// Each tunnel has a `Permit`, the proof that its caller was granted access. If that access is
/// withdrawn, the connection closes. The server cannot see when a tunnel ends, so it keeps the
/// permit until the connection closes. This limit bounds the memory that those permits use.
pub(super) const MAX_TUNNELS_PER_CONNECTION: usize = 1024;
