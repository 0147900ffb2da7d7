//! The traffic counters (*figures*) that the cluster's workloads and gateways have reported.
//!
//! A *series* is the traffic from one source to one destination, as counted by one observer.
//! `store` keeps the last hour of each series, and `quotas` limits how many series the store
//! admits.

mod quotas;
pub(crate) mod store;
