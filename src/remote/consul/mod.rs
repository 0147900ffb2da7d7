//! The parts of [`Remote`](super::Remote) that exist for Consul.
//!
//! Consul stores much that a meshpact server would refuse. [`entries`] and [`services`] keep what can
//! be used of it, so that it affects only the calls that depend on it, and never widens access.
//! [`bundles`] and [`gateways`] work out what Consul's HTTP API has no route for.

mod bundles;
pub(super) mod entries;
mod gateways;
pub(super) mod services;
