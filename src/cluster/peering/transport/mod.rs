//! Runs the peering protocol over gRPC.
//!
//! `acceptor` serves the peering port, and `dialer` connects to a peer's port. Once a stream is
//! open, either role passes it to the `stream` module, which drives the protocol's `Session`. The
//! stream's `exporter` feeds local changes into the session, and its `importer` stores what the
//! peer sends. `heartbeat` detects a peer's server that has stopped responding.

pub(crate) mod acceptor;
pub(crate) mod dialer;
mod exporter;
mod heartbeat;
pub(crate) mod importer;
mod service_list;
mod stream;
