//! What a cluster's workloads and gateways have reported in the last hour. It is kept in memory only.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Collector, Edge, Exposition, Figures,
    edge::{Series, others_in},
};
use crate::{
    base::{BoxFuture, error::Result, ready},
    model::{Datacenter, Partition, ServiceKey},
};

pub(crate) const RETENTION: Duration = Duration::from_secs(3600);
/// The length of a slot and how far back such slots go, in seconds.
const SCALES: [(u64, u64); 2] = [(5, 60), (60, RETENTION.as_secs())];
/// In units of `Limits::max_edges`: what all may take, and what one service or one peer's callers may.
const CAPACITY: usize = 16;
const QUOTA: usize = 4;

pub(crate) struct Ledger {
    began: Instant,
    max_edges: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    histories: HashMap<Series, History>,
    /// How many series are charged to each service or peer.
    charges: HashMap<ServiceKey, usize>,
    dropped: u64,
    swept_at: u64,
    /// What the other servers have yet to hear, if there can be any.
    unshared: Option<HashMap<Series, Figures>>,
}

#[derive(Default)]
struct History {
    total: Figures,
    /// For each scale, the slots that had traffic, by the second at which they began.
    slots: [VecDeque<(u64, Figures)>; SCALES.len()],
}

impl Ledger {
    pub(crate) fn new(max_edges: usize) -> Self {
        Self { began: Instant::now(), max_edges, state: Mutex::default() }
    }

    /// `is_new` is false for what another server has passed on.
    pub(crate) fn record(&self, edges: Vec<Edge>, is_new: bool) {
        let (now, state) = (self.began.elapsed().as_secs(), &mut *self.state.lock());
        state.sweep(now);
        for (series, figures) in edges.into_iter().map(Edge::split).filter(|(_, figures)| !figures.is_empty())
        {
            if !state.histories.contains_key(&series) && !state.admit(&series, self.max_edges) {
                state.dropped += 1;
                continue;
            }
            if let Some(unshared) = state.unshared.as_mut().filter(|_| is_new) {
                unshared.entry(series.clone()).or_default().add(&figures);
            }
            state.histories.entry(series).or_default().add(now, &figures);
        }
    }

    pub(crate) fn measure(&self, cluster: &Datacenter, out: &mut Exposition) {
        let (edges, dropped) = self.read(|history| history.total.clone());
        out.traffic(cluster, edges, true);
        out.counter("reported_edges_dropped_total", "Reports of an edge for which there was no room.")
            .is(dropped);
    }

    /// Every edge that it knows, with the figures of at least the last `window`, and how long a time they are of.
    #[cfg(feature = "server")]
    pub(crate) fn window(&self, window: Duration) -> (Vec<Edge>, Duration) {
        let (age, scale) = (self.began.elapsed(), usize::from(window.as_secs() > SCALES[0].1));
        let from = age.saturating_sub(window).as_secs() / SCALES[scale].0 * SCALES[scale].0;
        let (edges, _) = self.read(|history| {
            let mut sum = Figures::default();
            history.slots[scale]
                .iter()
                .filter(|(began, _)| *began >= from)
                .for_each(|(_, slot)| sum.add(slot));
            sum
        });
        (edges, age - Duration::from_secs(from))
    }

    /// What has been reported here since the last call.
    #[cfg(feature = "server")]
    pub(crate) fn take_unshared(&self) -> Vec<Edge> {
        let unshared = self.state.lock().unshared.replace(HashMap::new());
        unshared.into_iter().flatten().map(|(series, figures)| series.with(figures)).collect()
    }

    fn read(&self, figures: impl Fn(&History) -> Figures) -> (Vec<Edge>, u64) {
        let state = &mut *self.state.lock();
        state.sweep(self.began.elapsed().as_secs());
        (
            state.histories.iter().map(|(series, history)| series.with(figures(history))).collect(),
            state.dropped,
        )
    }
}

impl Collector for Ledger {
    fn collect(&self, _: Partition, edges: Vec<Edge>) -> BoxFuture<'_, Result<()>> {
        self.record(edges, true);
        ready(Ok(()))
    }
}

impl State {
    fn admit(&mut self, series: &Series, max_edges: usize) -> bool {
        let is_within_quota =
            |payer| self.charges.get(&payer).is_none_or(|count| *count < max_edges.saturating_mul(QUOTA));
        let fits =
            self.histories.len() < max_edges.saturating_mul(CAPACITY) && payers(series).all(is_within_quota);
        if fits {
            payers(series).for_each(|payer| *self.charges.entry(payer).or_default() += 1);
        }
        fits
    }

    fn sweep(&mut self, now: u64) {
        if now < self.swept_at + SCALES[1].0 {
            return;
        }
        self.histories.retain(|_, history| {
            history.forget(now);
            !history.slots[1].is_empty()
        });
        self.unshared.iter_mut().for_each(|all| all.retain(|series, _| self.histories.contains_key(series)));
        self.charges.clear();
        self.histories.keys().flat_map(payers).for_each(|payer| *self.charges.entry(payer).or_default() += 1);
        self.swept_at = now;
    }
}

impl History {
    fn add(&mut self, now: u64, figures: &Figures) {
        self.forget(now);
        self.total.add(figures);
        for (slots, (length, _)) in self.slots.iter_mut().zip(SCALES) {
            match slots.back_mut() {
                Some((began, slot)) if now < *began + length => slot.add(figures),
                _ => slots.push_back((now / length * length, figures.clone())),
            }
        }
    }

    fn forget(&mut self, now: u64) {
        for (slots, (length, reach)) in self.slots.iter_mut().zip(SCALES) {
            slots.drain(..slots.partition_point(|(began, _)| began + length + reach <= now));
        }
    }
}

fn payers(series: &Series) -> impl Iterator<Item = ServiceKey> {
    let peer = series.source.peer.is_some().then(|| others_in(&series.source.scope()));
    peer.into_iter().chain([series.reporter()])
}
