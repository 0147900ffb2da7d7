//! Everything that carries traffic: routing, HTTP, workloads, and the sidecar and gateway proxies.
//!
//! From the lowest layer to the highest:
//!
//! - `routing` compiles config entries and instances into route tables, and picks endpoints.
//! - `http` has the HTTP client pool, the HTTP server, bodies, timeouts and retry rules.
//! - `telemetry` counts connections and requests, and writes the access log.
//! - `workload` combines these with mTLS and intentions, for one service identity.
//! - `proxy` builds the sidecar and the mesh gateway on top of workloads.
//!
//! `why` runs the routing code without sending traffic, to explain why a call would fail. `why_call`
//! tests that explanation with a real connection.
//!
//! The data plane reads the mesh through the traits in `parts`, and does not know which control
//! plane implements them.
//!
//! These files use the following terms:
//!
//! - A *call* is either a TCP connection or an HTTP request.
//! - The *host program* is the program that embeds this library.
//! - A *peer* is a peered cluster, and not the other end of a connection.
//! - A *view* is a local copy of control plane data, which a `Watch` keeps current.
//! - A *permit* (`Permit`) is proof that access was granted. It is revoked if a later change
//!   withdraws that access, and its holder then ends the connection or request.
//! - A *slot* (`ConnectionPermit`) counts one open connection against the connection limit.

pub(crate) mod http;
pub(crate) mod proxy;
pub(crate) mod routing;
mod telemetry;
mod why;
mod why_call;
pub(crate) mod workload;
