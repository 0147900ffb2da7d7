//! HTTP/1.1 and HTTP/2 connections, bodies, pools and retries. Nothing here knows about workloads.

pub(crate) mod body;
pub(crate) mod deadlines;
pub(crate) mod fields;
pub(crate) mod framing;
pub(crate) mod guards;
pub(crate) mod not_delivered;
pub(crate) mod pool;
pub(crate) mod replay_body;
pub(crate) mod retry;
pub(crate) mod server;
pub(crate) mod service;
pub(crate) mod transport;
pub(crate) mod uri;
pub(crate) mod xfcc;

/// In ALPN, "meshpact itself serves HTTP/2 here, whatever the service's protocol". Agreeing on `h2` would not
/// show that: Consul's built-in proxy does so for any service, and then passes the bytes on as they are.
pub(super) const MESHPACT_H2_ALPN: &[u8] = b"meshpact-h2";
pub(super) const SERVER_ALPN_PROTOCOLS: [&[u8]; 3] = [MESHPACT_H2_ALPN, b"h2", b"http/1.1"];

/// How much of one HTTP/2 stream may wait for its reader.
const STREAM_WINDOW: u32 = 1 << 20;
const MAX_STREAMS: u32 = 128;
/// Enough for every stream at once, so that a slow reader holds up only its own sender.
const CONNECTION_WINDOW: u32 = MAX_STREAMS * STREAM_WINDOW;
const MAX_HEADER_BYTES: u32 = 64 << 10;

/// The end of a tunnel cannot be seen from here, so its permit stays as long as its connection does.
/// After this many, the caller is asked to use a new connection.
pub(super) const MAX_TUNNELS_PER_CONNECTION: usize = 1024;
