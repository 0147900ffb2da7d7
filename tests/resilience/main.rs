//! Tests of the data plane under demanding callers and backends.
//!
//! - `hashing` covers the load balancers that keep a key at one instance.
//! - `rate_limits` covers the limits that a service sets on its callers.
//! - `transparency` covers HTTP that must have the same outcome through a proxy as without one.

#[path = "../support/mod.rs"]
mod support;

mod hashing;
mod rate_limits;
mod transparency;
