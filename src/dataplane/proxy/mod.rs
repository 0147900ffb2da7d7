//! The proxies, which carry traffic for other programs: the `sidecar` and the mesh `gateway`.
//!
//! - `relay` copies TCP streams, with buffers from `buffer`.
//! - `forwarder` proxies HTTP requests, after the host program's `layers`. `hop` has the changes
//!   that every proxy makes to a request and its response.
//! - `admin` serves a proxy's readiness and metrics.
//! - `forward` lets a host program build a reverse proxy of its own, and `normalize` makes that
//!   proxy's router see the path that the upstream will serve.
//! - `http_socket` proxies the requests of the host program's HTTP client. `redirect` keeps that
//!   client from following an HTTP redirect to another service.

pub(crate) mod admin;
#[cfg(feature = "axum")]
pub(crate) mod axum_layer;
mod buffer;
pub(crate) mod forward;
mod forwarder;
pub(crate) mod gateway;
mod hop;
#[cfg(unix)]
mod http_socket;
pub(crate) mod layers;
pub(crate) mod normalize;
#[cfg(feature = "egress")]
pub(crate) mod origin_client;
mod redirect;
pub(crate) mod relay;
pub(crate) mod sidecar;
