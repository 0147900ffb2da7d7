//! The HTTP/1.1 `client` and `server`, which are built on hyper.
//!
//! hyper is made for the two ends of a call, and drops some things that a proxy has to pass on. The
//! other files restore those things by wrapping the connection that hyper reads and writes:
//!
//! - `client_io` and `server_io` are the two wrappers. Both use `rewrite` to change a head.
//! - `framing` rejects requests of ambiguous length.
//! - `half_close` tells a client that has finished sending from a client that has left.
//! - `trailers` writes trailers.
//! - `early_response` protects a response that precedes the end of its request.
//!
//! `keep_alive` reads the header of that name.

pub(super) mod client;
mod client_io;
mod early_response;
pub(crate) mod framing;
mod half_close;
mod keep_alive;
mod rewrite;
pub(super) mod server;
mod server_io;
mod trailers;

/// The size limit of hyper's read buffer and of its write queue. It bounds what a stalled message
/// costs, and leaves room for the largest head that the mesh forwards.
pub(super) const MAX_BUFFER_BYTES: usize = 80 << 10;

/// The most bytes that hyper gets from one read. A stalled body holds about three of hyper's read
/// buffers, which hyper doubles in size whenever a read fills one. This keeps them at 32 KiB.
const MAX_READ_BYTES: u64 = (32 << 10) - 64;
