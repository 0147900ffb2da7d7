//! The subcommands. Each file defines one subcommand's flags, and a `run` function that handles it.
//!
//! `server`, `agent`, `sidecar`, `gateway` and `demo` run until they get a signal. `tls` only writes
//! files. The other subcommands are clients of the HTTP API, which print a result and exit. No subcommand imports
//! another. Their shared code is in the modules beside `main.rs`.

pub mod acl;
pub mod agent;
pub mod ca;
pub mod config;
pub mod demo;
pub mod exports;
pub mod gateway;
pub mod intention;
pub mod kv;
pub mod node;
pub mod peering;
pub mod server;
pub mod services;
pub mod sidecar;
pub mod snapshot;
pub mod tls;
pub mod why;
