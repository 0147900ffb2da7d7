//! Peering with other implementations. These tests are ignored by default: `scripts/interop` runs them.

mod python_driver;
mod python_peer;
