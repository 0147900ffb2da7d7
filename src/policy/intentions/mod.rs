//! Which callers may reach a service, and with which requests.

pub(crate) mod cases;
pub(crate) mod decision;
pub(crate) mod normalize;
mod path;
mod permission;
pub(crate) mod policy;
mod readings;
