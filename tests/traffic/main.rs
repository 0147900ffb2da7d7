//! The data plane, with real traffic: routing, failover, HTTP in proxies, partitions and gateway networks.

#[path = "../support/mod.rs"]
mod support;

mod across_peers;
mod custom_accept;
mod ejection;
mod failover;
mod gateway_access;
mod gateway_modes;
mod harness;
mod messages;
mod metrics;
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
