//! Cluster peering, compatible with Consul 1.14 and later.
//!
//! Each peering has two roles. The *acceptor* generates a token and listens on its peering port.
//! The *dialer* is given the token, exchanges the token's one-time secret for a long-lived stream
//! secret, and then keeps one bidirectional gRPC stream open to the acceptor. Over that stream each
//! side sends its CA roots and the services that it exports.
//!
//! Throughout this module, "we" and "our" mean the local cluster, and "the peer" is the other one.
//!
//! The modules, from the bottom up:
//!
//! - `protocol`: the stream's messages and state machine, without I/O.
//! - `state`: what is stored about each peering, and the in-memory tables built from the store.
//! - `context` and `gateways`: the `PeeringContext` that all streams share, and its methods that
//!   find the mesh gateways.
//! - `transport`: runs the protocol over gRPC, in either role.
//! - `supervisor`: the leader's background tasks for each peering.
//! - `tunnel_tracker`: every server's task that follows the tunnels of the gateways.
//! - `service`: the operations that an operator requests, behind the `Peerings` trait.
//!   `trust_domains` refuses a token whose trust domain is already in use.

pub(crate) mod context;
mod gateways;
pub(crate) mod protocol;
pub(crate) mod service;
pub(crate) mod state;
mod supervisor;
pub(crate) mod transport;
mod trust_domains;
pub(crate) mod tunnel_tracker;
