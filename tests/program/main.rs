//! The `meshpact` program, as real processes.
#![cfg(all(unix, feature = "cli"))]

#[allow(dead_code)]
#[path = "../api/harness.rs"]
mod api;
#[allow(dead_code, unused_imports)]
#[path = "../wire/raw/mod.rs"]
mod raw;
#[path = "../support/mod.rs"]
mod support;

mod commands;
mod data_plane;
mod durability;
mod harness;
mod insight;
#[cfg(target_os = "linux")]
mod limits;
mod mishaps;
mod operators;
mod sidecar;
mod upkeep;
