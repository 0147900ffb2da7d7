//! Consul's HTTP API and DNS interface for a cluster.
//!
//! - `node` is what every machine runs: the listeners, authorization, local service registrations
//!   with their health checks, and DNS.
//! - `control` adds what only a server has: ACL storage, the KV store, members and snapshots.
//! - `agent` adds what only an agent has: syncing to the servers, forwarding requests and caching.
//! - `ui` is the web UI.
//!
//! `control` and `agent` each implement the trait `NodeRole`, through which `node` calls them.

mod agent;
mod control;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
pub(crate) mod node;
mod ui;
