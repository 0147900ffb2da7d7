//! Tunnels, through which a peer calls a cluster that it cannot connect to.
//!
//! ```text
//! caller --> importer's gateway <==== tunnel ====  exporter's dial-out gateway --> service
//!                 `accept`                                   `dial`
//! ```
//!
//! The exporter's gateway dials, and the two gateways authenticate each other with mTLS. The roles then
//! swap: the importer's gateway is the HTTP/2 client, and opens a `CONNECT` stream for each call. The
//! stream carries the caller's own TLS connection, which the exporter's gateway routes by its server name
//! as it would a socket.
//!
//! The first stream of a tunnel is its `heartbeat`. `call` makes a stream behave as a socket does, and
//! `status` collects what the gateway reports about its tunnels.

pub(super) mod accept;
mod call;
pub(super) mod dial;
mod heartbeat;
pub(super) mod status;
