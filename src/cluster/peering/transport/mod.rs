//! Drives the peering protocol over gRPC, as the acceptor or as the dialer.

pub(crate) mod acceptor;
pub(crate) mod dialer;
mod exporter;
mod heartbeat;
pub(crate) mod importer;
mod stream;
