//! From config entries and instances to the endpoints that may be dialed, and which to try first.

pub(crate) mod backend;
mod balancer;
pub(crate) mod diagnose;
mod dial;
pub(crate) mod discovery;
pub(crate) mod dynamic_watch;
pub(crate) mod endpoint;
pub(crate) mod inputs;
pub(crate) mod table;
pub(crate) mod target;
mod upstream_settings;
