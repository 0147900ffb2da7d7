//! Tests against a Consul that has peering, which is version 1.14 or later, and against Envoy as
//! that Consul configures it.
//!
//! `scripts/interop` cannot install such a Consul. The tests run only if `MESHPACT_CURRENT_CONSUL`
//! has its path, and otherwise report that they were skipped.
//!
//! `consul` starts the servers, and `envoy` starts their proxies. Each of the other modules tests one
//! area.

mod acl;
mod builtin_proxy;
mod consul;
mod embedded;
mod envoy;
#[cfg(unix)]
mod moving;
mod peering;
mod watches;
