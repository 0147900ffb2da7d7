//! The traffic between services, as proxies report it and as the HTTP API returns it.
//!
//! `edge` identifies the two services and the observer, and `figures` holds the counters.

pub(crate) mod edge;
pub(crate) mod figures;
