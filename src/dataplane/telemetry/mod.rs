//! Counts the traffic of a workload or gateway.
//!
//! The types in `recorder` follow one connection or request each. They add to the counters in
//! `meters`, and write the access log. Every two seconds `meters` reports the increments to the
//! cluster, which keeps the last hour.

pub(crate) mod meters;
pub(crate) mod recorder;
