//! Moving bytes and requests for others: the relay, the sidecar and the mesh gateway.

mod admin;
mod buffer;
mod forward;
mod gateway;
mod relay;
mod sidecar;

#[cfg(all(fuzzing, feature = "server"))]
pub(crate) use self::gateway::client_hello::read_server_name;
pub use self::{
    admin::Admin,
    gateway::{Gateway, GatewayBuilder},
    relay::relay,
    sidecar::Sidecar,
};
