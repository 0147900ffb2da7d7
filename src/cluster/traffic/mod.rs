//! The traffic figures that the cluster's proxies have reported.
//!
//! `store` keeps the last hour of each series, and `quotas` limits how many series it admits.

mod quotas;
pub(crate) mod store;
