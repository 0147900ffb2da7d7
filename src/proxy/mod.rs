//! Moving bytes for others: the relay, the sidecar and the mesh gateway.

mod admin;
mod buffer;
mod client_hello;
mod gateway;
mod gateway_routes;
mod gateway_tap;
mod relay;
mod sidecar;

pub use self::{
    admin::Admin,
    gateway::{Gateway, GatewayBuilder},
    relay::relay,
    sidecar::Sidecar,
};
