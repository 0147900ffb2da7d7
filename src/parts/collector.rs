//! The [`Collector`] trait, through which proxies report their traffic.

use crate::{
    model::{Partition, traffic::edge::Edge},
    runtime::{BoxFuture, error::Result},
};

/// Where reports go: a cluster's ledger, or a server.
pub(crate) trait Collector: Send + Sync + 'static {
    /// `edges` holds what is new since the last report.
    fn collect(&self, partition: Partition, edges: Vec<Edge>) -> BoxFuture<'_, Result<()>>;
}
