//! The [`Exports`] trait, which says which services each peer or partition may see.

use crate::{
    model::Partition,
    policy::exports::set::ExportSet,
    runtime::{BoxFuture, error::Result, watch::Watch},
};

/// Which peers and partitions get which services.
///
/// It decides what is sent to a peer, what the gateway lets through, and whose roots a service trusts.
pub trait Exports: Send + Sync + 'static {
    /// The exports of `partition`.
    fn exports(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<ExportSet>>>;
}
