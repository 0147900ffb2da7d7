//! Moving bytes and requests for others: the relay, the sidecar and the mesh gateway.

mod admin;
mod buffer;
mod forward;
mod gateway;
mod relay;
mod sidecar;

pub use self::{
    admin::Admin,
    gateway::{Gateway, GatewayBuilder},
    relay::relay,
    sidecar::Sidecar,
};
