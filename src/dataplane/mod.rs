//! Everything that carries traffic: routing, HTTP, workloads, and the sidecar and gateway proxies.
//!
//! The data plane reads the mesh through the traits in `parts`, and does not know which backend implements them.

pub(crate) mod http;
pub(crate) mod proxy;
pub(crate) mod routing;
mod telemetry;
mod why;
pub(crate) mod workload;
