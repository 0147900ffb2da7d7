//! Working with other implementations. These tests are ignored by default: `scripts/interop` runs them.

#[cfg(feature = "cli")]
mod consul_agent;
#[cfg(feature = "cli")]
mod consul_cli;
#[cfg(feature = "cli")]
mod envoy;
#[cfg(feature = "cli")]
mod host;
#[cfg(feature = "cli")]
mod process;
mod python_driver;
mod python_peer;
#[cfg(all(feature = "cli", unix))]
mod quickstart;
#[cfg(feature = "cli")]
#[path = "../support/mod.rs"]
mod support;
