//! The code that servers and agents both run.
//!
//! - `server` has the public `Server`, and `builder` its settings. `address` picks a server's
//!   default address, and `tls` opens its certificate files.
//! - `config` is what a node loads from its files, and `loader` applies that at startup and at each
//!   reload.
//! - `listeners` binds the sockets and starts serving them. `http_listener` runs the HTTP
//!   connections, with the help of `connection_limiter`, `browser_guard` and `local_user`.
//! - `api` authorizes HTTP requests and has the shared handlers. `auth` evaluates ACL rules.
//! - `registry` holds the services that are registered on this node, and runs their health checks.
//!   It measures deadlines on the clock in `running_clock`.
//! - `dns` serves the catalog over DNS.
//! - `metrics` counts the requests, the DNS queries and the checks.
//! - `protocol` and `member` define the messages that agents and servers exchange.

pub(crate) mod address;
pub(crate) mod api;
pub(crate) mod auth;
mod browser_guard;
pub(crate) mod builder;
pub(crate) mod config;
mod connection_limiter;
pub(crate) mod dns;
mod http_listener;
pub(crate) mod listeners;
pub(crate) mod loader;
pub(crate) mod local_user;
pub(crate) mod member;
pub(crate) mod metrics;
pub(crate) mod protocol;
pub(crate) mod registry;
pub(crate) mod running_clock;
pub(crate) mod server;
mod tls;
