//! What leaves the cluster: the [`Exports`] trait, and exports read from config entries.

mod set;

use std::sync::Arc;

pub use self::set::ExportSet;
use crate::{
    base::{BoxFuture, error::Result, watch::Watch},
    config::Config,
    model::{ConfigEntry, ConfigKey, ConfigKind, Partition},
};

/// Which peers get which services.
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

/// The exports that take effect: those of `exports`, less the http-like services. A peer's calls to
/// one would have to end at the gateway, and this gateway does not open TLS.
pub(crate) async fn effective(
    exports: &dyn Exports,
    config: &dyn Config,
    partition: &Partition,
) -> Result<Watch<ExportSet>> {
    let defaults = config.entries(ConfigKind::ServiceDefaults, partition.clone()).await?;
    Ok(exports.exports(partition.clone()).await?.combine(&defaults, |set, defaults| {
        let protocol = |entry: &ConfigEntry| entry.as_defaults()?.protocol;
        let http_like =
            defaults.iter().filter(|entry| protocol(entry).is_some_and(|protocol| protocol.is_http_like()));
        set.clone().withholding(http_like.filter_map(|entry| entry.key().service()))
    }))
}
