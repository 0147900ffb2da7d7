//! The traffic that the cluster's proxies have reported.

mod quotas;
pub(crate) mod store;
