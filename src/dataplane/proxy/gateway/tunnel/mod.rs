//! Tunnels, through which a peer calls a cluster that it cannot connect to.
//!
//! ```text
//! caller --> importer's gateway <==== tunnel ====  exporter's dial-out gateway --> service
//!                 `accept`                            `dial` and `outbound`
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
mod outbound;
pub(super) mod status;

use std::sync::Arc;

use crate::{mesh::Mesh, model::PeerName, runtime::budget::Account};

/// Returns an account for the buffers of one call in a tunnel with `peer`.
///
/// A gateway cannot see who the caller is. So each call has an account of its own, which keeps stalled calls
/// from slowing the others down, and only the peer's total is limited.
fn new_call_account(mesh: &Mesh, peer: &PeerName) -> Arc<Account> {
    mesh.caller_budget()
        .account(("tunnel", peer), fastrand::u64(..))
}
