//! The data plane, with real traffic: routing, failover, HTTP in proxies, partitions and gateway networks.

#[path = "../support/mod.rs"]
mod support;

mod across_peers;
mod counting;
mod ejection;
mod failover;
mod gateway_guards;
mod gateway_modes;
mod harness;
mod messages;
mod networks;
mod own_tls;
mod partitions;
mod plan;
mod plan_warnings;
mod proxying;
mod resets;
mod retries;
mod routing;
mod validation;
mod why;
