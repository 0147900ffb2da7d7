//! Moving bytes for others: the relay, and the mesh gateway.

mod buffer;
mod client_hello;
mod gateway;
mod gateway_routes;
mod relay;

pub use self::{
    gateway::{Gateway, GatewayBuilder},
    relay::relay,
};
