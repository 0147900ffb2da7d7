//! Tests of the data plane that send real traffic between clusters, sidecars and gateways, all
//! running in this process.
//!
//! - `routing`, `retries`, `failover` and `ejection` cover the choice of an endpoint.
//! - `proxying`, `messages` and `resets` cover what proxies do to HTTP messages and TCP streams.
//! - `multiplexing` covers the TCP calls that share a connection.
//! - `across_peers`, `custom_accept`, `gateway_access`, `gateway_modes`, `networks` and
//!   `partitions` cover traffic through mesh gateways.
//! - `dial_out` covers the tunnels of gateways that dial out.
//! - `validation`, `plan`, `plan_warnings`, `why` and `metrics` cover what an operator is told.
//! - `harness` holds the helpers that these modules share.

#[path = "../support/mod.rs"]
mod support;

mod across_peers;
mod custom_accept;
mod dial_out;
mod ejection;
mod failover;
mod gateway_access;
mod gateway_modes;
mod harness;
mod messages;
mod metrics;
mod multiplexing;
mod networks;
mod partitions;
mod plan;
mod plan_warnings;
mod proxying;
mod resets;
mod retries;
mod routing;
mod validation;
mod why;
