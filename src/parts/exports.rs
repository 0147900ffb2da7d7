//! The [`Exports`] trait, which says which services each peer or partition may see.

use crate::{
    model::Partition,
    policy::exports::set::ExportSet,
    runtime::{BoxFuture, error::Result, watch::Watch},
};

/// A source of exports, which say which services each peer and each other partition may use.
///
/// Exports determine which services are replicated to a peer, which connections the mesh gateway
/// lets through, and which peers' root certificates each service trusts. A caller also needs an
/// [intention](crate::parts::Intentions) that allows it.
///
/// A cluster with a custom `Exports` refuses writes of `exported-services` entries, because they
/// would have no effect.
///
/// # Errors
///
/// The `exports` method fails only if it cannot supply a first value: with `Unavailable` if the
/// backend is unreachable, or `Denied` if the backend refuses this process.
pub trait Exports: Send + Sync + 'static {
    /// Watches the exports of `partition`.
    ///
    /// Build each value with [`ExportSet::with`]. For a partition that exports nothing, return an
    /// empty [`ExportSet`] rather than an error. The mesh keeps the watch and does not poll, so
    /// publish every later change through the watch's [`Publisher`](crate::parts::Publisher).
    fn exports(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<ExportSet>>>;
}
