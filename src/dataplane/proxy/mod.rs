//! The proxies, which carry traffic for other programs: the `sidecar` and the mesh `gateway`.
//!
//! Both use `relay` to copy TCP streams, with buffers from `buffer`, and `forward` to proxy HTTP
//! requests. `admin` serves their readiness and metrics.

pub(crate) mod admin;
mod buffer;
mod forward;
pub(crate) mod gateway;
pub(crate) mod relay;
pub(crate) mod sidecar;
