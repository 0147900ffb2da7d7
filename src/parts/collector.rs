//! The [`TrafficCollector`] trait, through which proxies report their traffic.

use crate::{
    model::{Partition, traffic::edge::Edge},
    runtime::{BoxFuture, error::Result},
};

/// A receiver of traffic reports: either the in-process cluster's traffic store or a remote server.
pub(crate) trait TrafficCollector: Send + Sync + 'static {
    /// Records the traffic that a proxy in `partition` has seen. The counts in `edges` are
    /// increments since the proxy's previous report, not running totals.
    fn collect(&self, partition: Partition, edges: Vec<Edge>) -> BoxFuture<'_, Result<()>>;
}
