//! Cluster peering, as Consul 1.14 and later speak it.
//!
//! From the bottom up: `protocol` is the replication stream as a state machine, `state` is what is stored about each
//! peering, `context` is what all streams share, and `transport` drives the protocol over gRPC. `supervisor` runs the
//! streams on the leader, and `service` implements the `Peerings` trait.

pub(crate) mod context;
mod gateways;
pub(crate) mod protocol;
pub(crate) mod service;
pub(crate) mod state;
mod supervisor;
pub(crate) mod transport;
