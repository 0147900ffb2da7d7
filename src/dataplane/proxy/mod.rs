//! Moving bytes and requests for others: the relay, the sidecar and the mesh gateway.

pub(crate) mod admin;
mod buffer;
mod forward;
pub(crate) mod gateway;
pub(crate) mod relay;
pub(crate) mod sidecar;
