//! Tests that run the `meshpact` program as real processes.
//!
//! - `commands`, `acl_and_kv`, `diagnostics` and `snapshot_ca_agent` cover the subcommands.
//! - `sidecar` and `data_plane` send traffic through sidecar and gateway processes.
//! - `durability`, `faults` and `limits` cover crashes, faults of the host and abusive clients.
//! - `harness` starts and controls the processes.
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
mod commands;
mod data_plane;
mod diagnostics;
mod durability;
mod faults;
mod harness;
#[cfg(target_os = "linux")]
mod limits;
mod sidecar;
mod snapshot_ca_agent;
#[cfg(target_os = "linux")]
mod stalled_readers;
