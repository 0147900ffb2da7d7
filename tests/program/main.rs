//! Tests that run the `meshpact` program as real processes.
//!
//! - `commands`, `acl_and_kv`, `diagnostics`, `gitops`, `login` and `snapshot_and_ca` cover the subcommands.
//! - `node_settings`, `reload` and `membership` cover a node's files and its life in the cluster.
//! - `audit` and `supervision` cover what operators and service managers see of a process.
//! - `sidecar`, `data_plane` and `dial_out` send traffic through sidecar and gateway processes.
//! - `durability`, `faults` and `limits` cover crashes, faults of the host and abusive clients.
//! - `harness` and `node` start and control the processes.
#![cfg(all(unix, feature = "cli"))]

#[allow(dead_code)]
#[path = "../api/harness.rs"]
mod api;
#[allow(dead_code, unused_imports)]
#[path = "../wire/raw/mod.rs"]
mod raw;
#[path = "../support/mod.rs"]
mod support;

mod acl_and_kv;
mod audit;
mod commands;
mod data_plane;
mod diagnostics;
mod dial_out;
mod durability;
mod faults;
mod gitops;
mod harness;
#[cfg(target_os = "linux")]
mod limits;
mod login;
mod membership;
mod node;
mod node_settings;
mod reload;
mod sidecar;
mod snapshot_and_ca;
#[cfg(target_os = "linux")]
mod stalled_readers;
mod supervision;
