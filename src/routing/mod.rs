//! From instances to the endpoints that may be dialed, and which to try first. No I/O but name
//! resolution on request.

mod absence;
mod balancer;
mod endpoint;

pub use self::endpoint::Endpoint;
pub(crate) use self::{
    absence::{Link, PeerFacts, why_absent},
    balancer::Balancer,
    endpoint::{imported_endpoints, local_endpoints},
};
