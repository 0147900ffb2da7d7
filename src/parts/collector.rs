//! The [`TrafficCollector`] trait, through which proxies report their traffic.

use crate::{
    model::{Partition, traffic::edge::Edge},
    runtime::{BoxFuture, error::Result},
};

/// A receiver of traffic reports. The collectors built into `Cluster` and `Remote` feed the
/// cluster's metrics and the server's web page. Set your own with
/// [`MeshBuilder::traffic_collector`](crate::MeshBuilder::traffic_collector).
pub trait TrafficCollector: Send + Sync + 'static {
    /// Records the traffic that a proxy in `partition` has seen. The counts in `edges` are
    /// increments since the proxy's previous report, not running totals.
    ///
    /// # Errors
    ///
    /// Fails with `Denied` if the backend refuses this process, and `Unavailable` or `TimedOut` if
    /// the backend does not respond.
    fn collect(&self, partition: Partition, edges: Vec<Edge>) -> BoxFuture<'_, Result<()>>;
}
