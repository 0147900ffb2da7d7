//! Counts and traces the traffic of a workload or gateway.
//!
//! The types in `recorder` follow one connection or request each. They add to the counters in
//! `meters`, and write the access log. Every two seconds `meters` reports the increments to the
//! cluster, which keeps the last hour.
//!
//! `trace` puts each request in a trace, using the W3C headers that `trace_context` reads and
//! writes. `otel` describes the request to the host program's OpenTelemetry layer.

pub(crate) mod meters;
#[cfg_attr(not(feature = "opentelemetry"), path = "otel_disabled.rs")]
mod otel;
pub(crate) mod recorder;
pub(crate) mod trace;
mod trace_context;
