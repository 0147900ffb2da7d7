//! A failover tier: the backends of one destination, and the order in which a call tries them.

use std::{collections::BTreeMap, sync::Arc};

use tokio::time::Instant;

use super::{
    backend::Backend,
    balancer::Balancer,
    call::Call,
    hash_table::{Algorithm, HashTable, Member, TableSpec},
};
use crate::{
    model::{Locality, config::resolver::Balancing},
    policy::chain::ChainSplit,
};

/// The number of endpoints that a call tries in one failover tier before it moves to the next tier.
pub(super) const MAX_ATTEMPTS_PER_TIER: usize = 4;
/// The most endpoints in a Maglev table. A larger tier uses a ring, because a peer can choose its
/// addresses so that each endpoint takes a pass over the whole table while the table is filled.
const MAX_MAGLEV_MEMBERS: usize = 512;

/// Backends that take calls at the same time. They belong to one destination, which is the primary
/// or one failover target, and are at the same distance from the caller if that matters.
pub(super) struct Tier<P> {
    /// All the backends of the destination, if they are divided among tiers by distance.
    at_any_distance: Option<Arc<[Arc<Backend<P>>]>>,
    balancer: Balancer<Arc<Backend<P>>>,
    /// The table that maps a key to an index among the backends, if calls can have a key.
    pub(super) hash_table: Option<Arc<HashTable>>,
}

impl<P> Tier<P> {
    /// Creates the tiers of a destination's `backends`, the nearest to `locality` first. Without a
    /// locality there is only one tier.
    ///
    /// If a tier needs a hash table, it shares a matching one from `hash_tables`. Otherwise it
    /// builds the table, and adds it there.
    pub(super) fn by_distance(
        backends: Vec<Arc<Backend<P>>>,
        locality: Option<&Locality>,
        split: &ChainSplit,
        hash_tables: &mut Vec<Arc<HashTable>>,
    ) -> Vec<Self> {
        if backends.is_empty() {
            return Vec::new();
        }
        let Some(locality) = locality else {
            return vec![Self::new(backends, None, split, hash_tables)];
        };
        let all = Some(Arc::from(backends.as_slice()));
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for backend in backends {
            let distance = locality.distance_to(backend.labels.lock().locality.as_ref());
            groups.entry(distance).or_default().push(backend);
        }
        let tier = |backends| Self::new(backends, all.clone(), split, hash_tables);
        groups.into_values().map(tier).collect()
    }

    fn new(
        mut backends: Vec<Arc<Backend<P>>>,
        at_any_distance: Option<Arc<[Arc<Backend<P>>]>>,
        split: &ChainSplit,
        hash_tables: &mut Vec<Arc<HashTable>>,
    ) -> Self {
        let algorithm = match split.balancing {
            _ if split.hash_policies.is_empty() || backends.len() < 2 => None,
            Balancing::Maglev if backends.len() <= MAX_MAGLEV_MEMBERS => Some(Algorithm::Maglev),
            Balancing::RingHash | Balancing::Maglev => Some(Algorithm::Ring {
                points_per_member: split.ring.points_per_endpoint(backends.len()),
            }),
            Balancing::RoundRobin
            | Balancing::Random
            | Balancing::LeastRequest(_)
            | Balancing::PeakEwma => None,
        };
        let hash_table = algorithm.map(|algorithm| {
            // Catalogs may list the same instances in different orders.
            backends.sort_by_cached_key(|backend| {
                (
                    backend.endpoint.address().clone(),
                    backend.endpoint.weight(),
                )
            });
            let members = backends.iter().map(|backend| {
                let endpoint = &backend.endpoint;
                Member::new(&endpoint.address().to_string(), endpoint.weight())
            });
            let spec = TableSpec {
                algorithm,
                members: members.collect(),
            };
            if let Some(table) = hash_tables.iter().find(|table| table.spec == spec) {
                return table.clone();
            }
            let table = Arc::new(HashTable::new(spec));
            hash_tables.push(table.clone());
            table
        });
        Self {
            at_any_distance,
            balancer: Balancer::new(backends, |backend| backend.endpoint.weight().into()),
            hash_table,
        }
    }

    pub(super) fn backends(&self) -> &[Arc<Backend<P>>] {
        self.balancer.items()
    }

    /// Returns all the backends of the tier's destination, at any distance.
    pub(super) fn destination(&self) -> &[Arc<Backend<P>>] {
        self.at_any_distance.as_deref().unwrap_or(self.backends())
    }

    /// Returns the backends in the order in which to try them, possibly with repeats.
    ///
    /// The order starts with several picks by the balancing policy, and then lists every backend.
    /// The repeated picks spread an ejected endpoint's share over all the other endpoints, where a
    /// single pick would send that share to the head of the list. For a call with a `hash_key`, the
    /// picks are the hash table's ranking, which is the same for every caller.
    pub(super) fn in_order(
        &self,
        balancing: Balancing,
        call: &Call<'_>,
    ) -> impl Iterator<Item = &Arc<Backend<P>>>
    where
        P: Default,
    {
        let balancer = &self.balancer;
        let mut ranking = call
            .hash_key
            .zip(self.hash_table.as_deref())
            .map(|(key, table)| table.ranking(key));
        let mut picks = 0..MAX_ATTEMPTS_PER_TIER;
        let choose = move || {
            if let Some(ranking) = &mut ranking {
                return balancer.items().get(ranking.next()?);
            }
            picks.next()?;
            match balancing {
                Balancing::RoundRobin => balancer.next(),
                Balancing::Random | Balancing::RingHash | Balancing::Maglev => balancer.random(),
                Balancing::LeastRequest(choices) => (0..choices)
                    .filter_map(|_| balancer.random())
                    .min_by_key(|backend| backend.load().count()),
                Balancing::PeakEwma => self.cheaper_of_two(call),
            }
        };
        std::iter::from_fn(choose).chain(balancer.items())
    }

    /// Draws two different backends, and returns the one that should serve a call sooner.
    fn cheaper_of_two(&self, call: &Call<'_>) -> Option<&Arc<Backend<P>>>
    where
        P: Default,
    {
        let backends = self.backends();
        let count = backends.len();
        if count < 2 {
            return backends.first();
        }
        let first = fastrand::usize(..count);
        let second = (first + fastrand::usize(1..count)) % count;
        let now = Instant::now();
        let cost = |backend: &Backend<P>| {
            let state = backend.state_for(call);
            let latency = state.peak_ewma.lock().cost(backend.load().count(), now);
            latency / f64::from(backend.endpoint.weight().max(1))
        };
        let pair = [&backends[first], &backends[second]];
        pair.into_iter().min_by(|a, b| cost(a).total_cmp(&cost(b)))
    }
}
