//! Counts the traffic of a workload or gateway.
//!
//! A recorder counts each connection and request into the `meters`. Every two seconds the new counts are reported to
//! the cluster, which keeps the last hour.

pub(crate) mod meters;
pub(crate) mod recorder;
