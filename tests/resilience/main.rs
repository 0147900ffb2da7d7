//! Tests of the data plane under demanding callers and backends. Each file says what it covers, and
//! `harness` and `fleet` have what several of them need.

#[path = "../support/mod.rs"]
mod support;

mod balancing;
mod causes;
mod circuit_breaking;
mod differential;
mod fleet;
mod harness;
mod hashing;
mod isolation;
mod outliers;
mod proxy_settings;
mod rate_limits;
mod transparency;
