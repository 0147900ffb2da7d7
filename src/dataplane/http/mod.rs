//! HTTP/1.1 and HTTP/2 building blocks. Nothing here knows about workloads.
//!
//! - Client side: `pool` holds the connections to one endpoint, and `uri` adapts a request to the
//!   connection's HTTP version. `retry`, `replay_body` and `deadlines` decide whether, and for how
//!   long, a request is tried.
//!   `carrier_pool` decides which TCP calls to an endpoint share a connection.
//! - Server side: `server` serves one connection with a `service`.
//! - `http1` and `http2` have the client and the server of each version, and `alpn` names what the
//!   two ends of a connection have agreed on.
//! - Both sides: `body` has the body type, `guards` marks a request as in progress, and
//!   `transport` has the byte streams. `fields`, `expect`, `spelling`, `xfcc` and `not_delivered`
//!   have the rules for particular headers.
//! - `grpc` enforces the deadlines of gRPC calls, and `failure` turns an error into a response.

pub(crate) mod alpn;
pub(crate) mod body;
pub(crate) mod carrier_pool;
pub(crate) mod deadlines;
pub(crate) mod expect;
pub(crate) mod failure;
pub(crate) mod fields;
pub(crate) mod grpc;
pub(crate) mod guards;
pub(crate) mod http1;
pub(crate) mod http2;
pub(crate) mod not_delivered;
pub(crate) mod pool;
pub(crate) mod replay_body;
pub(crate) mod retry;
pub(crate) mod server;
pub(crate) mod service;
pub(crate) mod spelling;
pub(crate) mod transport;
pub(crate) mod uri;
pub(crate) mod xfcc;

/// The size limit of one message's headers, and of its trailers, as HTTP/2 counts their size.
const MAX_HEADER_BYTES: u32 = 64 << 10;
/// The most fields in one HTTP/1.1 head. Each field counts as more than 32 bytes, so a message that
/// fits in [`MAX_HEADER_BYTES`] never has this many.
pub(super) const MAX_HEADER_FIELDS: usize = MAX_HEADER_BYTES as usize / 32;

/// The number of `CONNECT` requests after which the server asks the client to use a new connection.
///
/// Each tunnel has a `Permit`, the proof that its caller was granted access. If that access is
/// withdrawn, the connection closes. The server keeps each permit until the connection
/// closes. This limit bounds the memory that those permits use.
pub(super) const MAX_TUNNELS_PER_CONNECTION: usize = 1024;
