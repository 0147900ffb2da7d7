//! Who may add how many series to a ledger. Services and peers can make names up, and must not crowd out others.

use std::collections::HashMap;

use crate::model::{Partition, Scope, ServiceKey, traffic::edge::Series};

#[derive(Default)]
pub(super) struct Quotas(HashMap<Payer, usize>);

#[derive(PartialEq, Eq, Hash)]
enum Payer {
    Cluster,
    /// Other than the default one, whose owners are the cluster's.
    Partition(Partition),
    Reporter(ServiceKey),
    Peer(Scope),
    /// Either of the two could otherwise spend the other's quota.
    PeerAtReporter(Scope, ServiceKey),
}

impl Quotas {
    pub(super) fn used_by<'a>(all: impl Iterator<Item = &'a Series>) -> Self {
        let mut quotas = Self::default();
        all.for_each(|series| quotas.charge(series));
        quotas
    }

    pub(super) fn admit(&mut self, series: &Series, max_edges: usize) -> bool {
        let has_room = |payer| {
            self.0
                .get(&payer)
                .is_none_or(|used| *used < max_edges.saturating_mul(payer.quota()))
        };
        let fits = Payer::of(series).all(has_room);
        if fits {
            self.charge(series);
        }
        fits
    }

    fn charge(&mut self, series: &Series) {
        Payer::of(series).for_each(|payer| *self.0.entry(payer).or_default() += 1);
    }
}

impl Payer {
    fn of(series: &Series) -> impl Iterator<Item = Self> {
        let reporter = series.reporter();
        let partition =
            (!reporter.partition.is_default()).then(|| Self::Partition(reporter.partition.clone()));
        let peer = series.source.peer.is_some().then(|| series.source.scope());
        let of_peer = peer.map(|peer| {
            [
                Self::PeerAtReporter(peer.clone(), reporter.clone()),
                Self::Peer(peer),
            ]
        });
        [Self::Cluster, Self::Reporter(reporter)]
            .into_iter()
            .chain(partition)
            .chain(of_peer.into_iter().flatten())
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
