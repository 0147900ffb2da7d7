//! Limits on the number of time series that the cluster keeps of the traffic reported to it.
//!
//! Services and peers can invent names, and so create any number of series. Separate quotas keep
//! any one service or peer from using up the room that other services and peers need.

use std::collections::HashMap;

use crate::model::{Partition, Scope, ServiceKey, traffic::edge::Series};

/// The number of series that count against each quota.
#[derive(Default)]
pub(super) struct Quotas(HashMap<QuotaScope, usize>);

/// A party that has a quota. Each series counts against the quotas of several parties.
#[derive(PartialEq, Eq, Hash)]
enum QuotaScope {
    Cluster,
    /// A partition other than the default one. The default partition is run by the cluster's
    /// owners, so only the cluster's quota applies to it.
    Partition(Partition),
    /// The service that reported the series.
    Reporter(ServiceKey),
    /// The peer that the traffic came from.
    Peer(Scope),
    /// One peer's traffic as reported by one service. Without this quota, the peer could use up the
    /// service's whole quota, and the service could use up the peer's.
    PeerAtReporter(Scope, ServiceKey),
}

impl Quotas {
    /// Counts the quota usage of the `existing` series.
    pub(super) fn from_series<'a>(existing: impl Iterator<Item = &'a Series>) -> Self {
        let mut quotas = Self::default();
        for series in existing {
            quotas.charge(series);
        }
        quotas
    }

    /// Charges a new series to all of its quotas. Returns `false`, and charges nothing, if any of
    /// them is full.
    pub(super) fn admit(&mut self, series: &Series, max_edges: usize) -> bool {
        let has_room = |scope| {
            self.0
                .get(&scope)
                .is_none_or(|used| *used < max_edges.saturating_mul(scope.max_edges_multiplier()))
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

    /// Returns the size of this quota, in multiples of `Limits::max_edges`.
    fn max_edges_multiplier(&self) -> usize {
        match self {
            Self::Cluster => 16,
            Self::Partition(_) => 8,
            Self::Reporter(_) | Self::Peer(_) => 4,
            Self::PeerAtReporter(..) => 1,
        }
    }
}
