//! Who may add how many series to a ledger. Services and peers can make names up, and must not crowd out others.

use std::collections::HashMap;

use crate::model::{Partition, Scope, ServiceKey, traffic::edge::Series};

#[derive(Default)]
pub(super) struct Quotas(HashMap<QuotaScope, usize>);

#[derive(PartialEq, Eq, Hash)]
enum QuotaScope {
    Cluster,
    /// Other than the default one, whose owners are the cluster's.
    Partition(Partition),
    Reporter(ServiceKey),
    Peer(Scope),
    /// Either of the two could otherwise spend the other's quota.
    PeerAtReporter(Scope, ServiceKey),
}

impl Quotas {
    pub(super) fn used_by<'a>(existing: impl Iterator<Item = &'a Series>) -> Self {
        let mut quotas = Self::default();
        for series in existing {
            quotas.charge(series);
        }
        quotas
    }

    pub(super) fn admit(&mut self, series: &Series, max_edges: usize) -> bool {
        let has_room = |scope| {
            self.0
                .get(&scope)
                .is_none_or(|used| *used < max_edges.saturating_mul(scope.quota()))
        };
        let fits = QuotaScope::for_series(series).all(has_room);
        if fits {
            self.charge(series);
        }
        fits
    }

    fn charge(&mut self, series: &Series) {
        for scope in QuotaScope::for_series(series) {
            *self.0.entry(scope).or_default() += 1;
        }
    }
}

impl QuotaScope {
    /// Returns every quota that `series` counts against.
    fn for_series(series: &Series) -> impl Iterator<Item = Self> {
        let reporter = series.reporter();
        let partition =
            (!reporter.partition.is_default()).then(|| Self::Partition(reporter.partition.clone()));
        let peer = series.source.peer.is_some().then(|| series.source.scope());
        let peer_scopes = peer.map(|peer| {
            [
                Self::PeerAtReporter(peer.clone(), reporter.clone()),
                Self::Peer(peer),
            ]
        });
        [Self::Cluster, Self::Reporter(reporter)]
            .into_iter()
            .chain(partition)
            .chain(peer_scopes.into_iter().flatten())
    }

    /// In units of `Limits::max_edges`.
    fn quota(&self) -> usize {
        match self {
            Self::Cluster => 16,
            Self::Partition(_) => 8,
            Self::Reporter(_) | Self::Peer(_) => 4,
            Self::PeerAtReporter(..) => 1,
        }
    }
}
