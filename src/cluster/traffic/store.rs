//! What a cluster's workloads and gateways have reported in the last hour. It is kept in memory only.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::quotas::Quotas;
use crate::{
    model::{
        Datacenter, Partition,
        metrics::Encoder,
        traffic::{
            edge::{Edge, Series},
            figures::Figures,
        },
    },
    parts::collector::Collector,
    runtime::{BoxFuture, error::Result, ready},
};

pub(crate) const RETENTION: Duration = Duration::from_secs(3600);
/// The length of a slot and how far back such slots go, in seconds.
const SCALES: [(u64, u64); 2] = [(5, 60), (60, RETENTION.as_secs())];

pub(crate) struct TrafficStore {
    began: Instant,
    max_edges: usize,
    state: Mutex<TrafficState>,
}

#[derive(Default)]
struct TrafficState {
    histories: HashMap<Series, History>,
    quotas: Quotas,
    dropped: u64,
    swept_at: u64,
    /// What the other servers have yet to hear, if there can be any, and since when.
    unshared: Option<HashMap<Series, (u64, Figures)>>,
}

#[derive(Default)]
struct History {
    total: Figures,
    /// For each scale, the slots that had traffic, by the second at which they began.
    slots: [VecDeque<(u64, Figures)>; SCALES.len()],
}

impl TrafficStore {
    pub(crate) fn new(max_edges: usize) -> Self {
        Self {
            began: Instant::now(),
            max_edges,
            state: Mutex::default(),
        }
    }

    /// Never returns. Reports and reads sweep too, but a quiet cluster has neither.
    pub(crate) async fn keep_tidy(self: Arc<Self>) {
        loop {
            tokio::time::sleep(RETENTION / 6).await;
            self.state.lock().sweep(self.began.elapsed().as_secs());
        }
    }

    /// `is_new` is false for what another server has passed on.
    pub(crate) fn record(&self, edges: Vec<Edge>, is_new: bool) {
        let (now, state) = (self.began.elapsed().as_secs(), &mut *self.state.lock());
        state.sweep(now);
        for (series, figures) in edges
            .into_iter()
            .map(Edge::split)
            .filter(|(_, figures)| !figures.is_empty())
        {
            if !state.histories.contains_key(&series)
                && !state.quotas.admit(&series, self.max_edges)
            {
                state.dropped += 1;
                continue;
            }
            if let Some(unshared) = state.unshared.as_mut().filter(|_| is_new) {
                unshared
                    .entry(series.clone())
                    .or_insert((now, Figures::default()))
                    .1
                    .add(&figures);
            }
            state
                .histories
                .entry(series)
                .or_default()
                .add(now, &figures);
        }
    }

    pub(crate) fn measure(&self, cluster: &Datacenter, out: &mut Encoder) {
        let (edges, dropped) = self.read(|_, history| Some(history.total.clone()));
        out.traffic(cluster, edges, true);
        out.counter(
            "reported_edges_dropped_total",
            "Reports of an edge for which there was no room.",
        )
        .is(dropped);
    }

    /// The edges whose ends are `wanted`, with the figures of at least the last `window`, and how long a time they
    /// are of.
    pub(crate) fn window(
        &self,
        window: Duration,
        wanted: impl Fn([&crate::model::ServiceKey; 2]) -> bool,
    ) -> (Vec<Edge>, Duration) {
        let (age, scale) = (
            self.began.elapsed(),
            usize::from(window.as_secs() > SCALES[0].1),
        );
        let from = age.saturating_sub(window).as_secs() / SCALES[scale].0 * SCALES[scale].0;
        let (edges, _) = self.read(|series, history| {
            wanted([&series.source, &series.destination]).then(|| {
                let mut sum = Figures::default();
                let recent = history.slots[scale]
                    .iter()
                    .filter(|(began, _)| *began >= from);
                recent.for_each(|(_, slot)| sum.add(slot));
                sum
            })
        });
        (edges, age - Duration::from_secs(from))
    }

    /// Up to `limit` of the edges that have been reported here and not taken yet. Reporters take turns, so that
    /// none can hold up the rest.
    pub(crate) fn take_unshared(&self, limit: usize) -> Vec<Edge> {
        let mut state = self.state.lock();
        let (unshared, mut turns) = (
            state.unshared.get_or_insert_default(),
            HashMap::<_, usize>::new(),
        );
        let mut waiting = Vec::from_iter(
            unshared
                .iter()
                .map(|(series, (since, _))| (0, *since, series)),
        );
        waiting.sort_by_key(|(_, since, _)| *since);
        for (turn, _, series) in &mut waiting {
            *turn = *turns
                .entry(series.reporter())
                .and_modify(|turn| *turn += 1)
                .or_default();
        }
        waiting.sort_by_key(|(turn, ..)| *turn);
        let next = Vec::from_iter(
            waiting
                .into_iter()
                .take(limit)
                .map(|(.., series)| series.clone()),
        );
        next.iter()
            .filter_map(|series| Some(series.with(unshared.remove(series)?.1)))
            .collect()
    }

    fn read(&self, figures: impl Fn(&Series, &History) -> Option<Figures>) -> (Vec<Edge>, u64) {
        let state = &mut *self.state.lock();
        state.sweep(self.began.elapsed().as_secs());
        let edges = state
            .histories
            .iter()
            .filter_map(|(series, it)| Some(series.with(figures(series, it)?)));
        (edges.collect(), state.dropped)
    }
}

impl Collector for TrafficStore {
    fn collect(&self, _: Partition, edges: Vec<Edge>) -> BoxFuture<'_, Result<()>> {
        self.record(edges, true);
        ready(Ok(()))
    }
}

impl TrafficState {
    fn sweep(&mut self, now: u64) {
        if now < self.swept_at + SCALES[1].0 {
            return;
        }
        self.histories.retain(|_, history| {
            history.forget(now);
            !history.slots[1].is_empty()
        });
        self.histories.shrink_to(2 * self.histories.len());
        self.unshared
            .iter_mut()
            .for_each(|all| all.retain(|series, _| self.histories.contains_key(series)));
        self.quotas = Quotas::used_by(self.histories.keys());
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
