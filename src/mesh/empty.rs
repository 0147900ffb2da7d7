//! [`Empty`], the default `Config` and `Peerings` of a mesh that is built from parts.

use crate::{
    model::{ConfigEntry, ConfigKind, Partition, peering::status::Peering},
    parts::{config::Config, peerings::Peerings},
    runtime::{BoxFuture, error::Result, ready, watch::Watch},
    tls::bundle::PeerBundle,
};

/// A read-only part that has no config entries and no peerings.
pub(super) struct Empty;

impl Config for Empty {
    fn entries(
        &self,
        _: ConfigKind,
        _: Partition,
    ) -> BoxFuture<'_, Result<Watch<Vec<ConfigEntry>>>> {
        empty_list()
    }
}

impl Peerings for Empty {
    fn list(&self, _: Partition) -> BoxFuture<'_, Result<Watch<Vec<Peering>>>> {
        empty_list()
    }

    fn bundles(&self, _: Partition) -> BoxFuture<'_, Result<Watch<Vec<PeerBundle>>>> {
        empty_list()
    }
}

fn empty_list<'a, T: Send + Sync + 'static>() -> BoxFuture<'a, Result<Watch<Vec<T>>>> {
    ready(Ok(Watch::fixed(Vec::new())))
}
