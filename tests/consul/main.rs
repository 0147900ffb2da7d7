//! Tests of `Remote` as the client of a Consul agent. They run against a fake agent, and so need no
//! Consul. `tests/interop/current_consul` runs against a real one.
//!
//! `agent` is the fake, and `ca` issues the certificates of its cluster and of that cluster's peers.
//! Each of the other modules tests one area.
#![cfg(feature = "remote")]

#[path = "../support/mod.rs"]
mod support;

mod agent;
mod alpn;
mod ca;
mod connections;
mod entries;
mod gateways;
mod health;
mod peers;
mod permissions;
mod sidecars;
