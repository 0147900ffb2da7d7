//! The `meshpact` program, as real processes.
#![cfg(all(unix, feature = "cli"))]

#[path = "../support/mod.rs"]
mod support;

mod commands;
mod data_plane;
mod durability;
mod harness;
mod insight;
mod operators;
mod sidecar;
mod upkeep;
