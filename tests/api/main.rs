//! Tests of the HTTP API and of its client, `Remote`, over real sockets.
//!
//! `harness` starts an in-process server and sends requests to it. `released` uses the whole public
//! Rust API, and is compiled but never run. Each of the other modules tests one area.
#![cfg(feature = "server")]

#[path = "../support/mod.rs"]
mod support;

mod acl;
mod acl_boundaries;
mod acl_matrix;
mod acl_mesh;
mod agent_endpoints;
mod agents;
mod blocking;
mod catalog;
mod check_results;
mod checks;
mod consul_clients;
mod consul_parity;
mod conventions;
mod dns;
mod filters;
mod full_store;
mod graph;
mod guards;
mod harness;
mod kv;
mod login;
mod node_tokens;
mod ordinary_ids;
mod other_users;
mod partitions;
mod policy;
mod refused_token;
#[cfg(all(feature = "cli", feature = "axum", feature = "rustls_0_23"))]
mod released;
mod remote;
mod scripted_server;
mod servers;
mod sessions;
mod snapshots;
mod startup;
mod tls_reload;
mod why;
