//! From instances to the endpoints that may be dialed, and which to try first. No I/O but name
//! resolution on request.

mod balancer;
mod endpoint;

pub use self::endpoint::Endpoint;
pub(crate) use self::{
    balancer::Balancer,
    endpoint::{imported_endpoints, local_endpoints},
};
