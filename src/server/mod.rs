//! Consul's HTTP API and DNS for a cluster.
//!
//! `node` is what every machine runs: the listeners, authorisation, local registrations with their checks, and DNS.
//! `control` adds what only a server has, and `agent` adds what a machine needs that is not a server. Each of the two
//! implements the trait `Role`, through which `node` reaches it. `ui` is the web page.

mod agent;
mod control;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
pub(crate) mod node;
mod ui;
