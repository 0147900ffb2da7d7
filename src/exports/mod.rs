//! What leaves the cluster: the [`Exports`] trait, and exports read from config entries.

mod routing;
mod set;

use std::sync::Arc;

pub(crate) use self::routing::Routing;
pub use self::set::ExportSet;
use crate::{
    base::{BoxFuture, error::Result, watch::Watch},
    config::{Config, Rulebook},
    model::{ConfigKey, ConfigKind, Partition},
};

/// Which peers and partitions get which services.
///
/// It decides what is sent to a peer, what the gateway lets through, and whose roots a service trusts.
pub trait Exports: Send + Sync + 'static {
    /// The exports of `partition`.
    fn exports(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<ExportSet>>>;
}

/// Exports read from the `exported-services` entry.
pub(crate) struct ConfiguredExports(pub(crate) Arc<dyn Config>);

impl Exports for ConfiguredExports {
    fn exports(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<ExportSet>>> {
        Box::pin(async move {
            let entry = self.0.entry(ConfigKey::exports(&partition)?).await?;
            let groups = self.0.entries(ConfigKind::SamenessGroup, partition).await?;
            Ok(entry.combine(&groups, |entry, groups| {
                entry.as_ref().map(|entry| ExportSet::from_entry(entry, groups)).unwrap_or_default()
            }))
        })
    }
}

/// The exports of `partition`, together with where its routing leads them.
pub(crate) async fn effective(
    exports: &dyn Exports,
    config: &dyn Config,
    partition: &Partition,
) -> Result<Watch<ExportSet>> {
    let routing = Rulebook::watch(config, partition).await?.map(|rules| Arc::new(Routing::new(rules)));
    Ok(exports.exports(partition.clone()).await?.combine(&routing, ExportSet::routed_by))
}
