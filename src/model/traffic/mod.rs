//! The traffic between services, as proxies report it and as the HTTP API returns it.
//!
//! `edge` identifies the two services and the *observer*, which is the party that counted their
//! traffic. `figures` holds the counters, which include a `histogram` of latencies and a count for
//! each `status_class`. `limit_kind` names the limits for which a destination refuses traffic, and
//! `call_event` names a caller's retries, overflows and ejections.

pub(crate) mod call_event;
pub(crate) mod edge;
pub(crate) mod figures;
pub(crate) mod histogram;
pub(crate) mod limit_kind;
pub(crate) mod status_class;
