//! From config entries and instances to the endpoints that may be dialed, and which to try first.

mod absence;
mod backend;
mod balancer;
mod branch;
mod dial;
mod endpoint;
mod follow;
mod table;

pub use self::endpoint::Endpoint;
pub(crate) use self::{
    absence::{Link, PeerFacts, why_absent},
    backend::{Backend, Load},
    branch::Branch,
    endpoint::Home,
    follow::{Followed, Origins},
    table::{Table, Vantage},
};
