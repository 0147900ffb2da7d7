//! The traffic that a cluster's workloads and gateways have reported in the last hour. It is kept
//! only in memory.
//!
//! A *series* identifies an edge by its source, its destination, and which end or gateway observed
//! the traffic. Each series has a running total, and time buckets at two resolutions. Times are
//! whole seconds since the [`TrafficStore`] was created.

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
        Datacenter, Partition, ServiceKey,
        metrics::Encoder,
        traffic::{
            edge::{Edge, Series},
            figures::Figures,
        },
    },
    parts::collector::TrafficCollector,
    runtime::{BoxFuture, error::Result, ready},
};

/// How long a series is kept after its last traffic.
pub(crate) const RETENTION: Duration = Duration::from_secs(3600);
/// The resolution for windows of up to a minute.
const FINE: Resolution = Resolution {
    bucket_secs: 5,
    retention_secs: 60,
};
/// The resolution for longer windows.
const COARSE: Resolution = Resolution {
    bucket_secs: 60,
    retention_secs: RETENTION.as_secs(),
};

/// The length of a bucket, and how long buckets of that length are kept.
#[derive(Clone, Copy)]
struct Resolution {
    bucket_secs: u64,
    retention_secs: u64,
}

/// The recent traffic of every series that has been reported.
pub(crate) struct TrafficStore {
    started_at: Instant,
    max_edges: usize,
    state: Mutex<TrafficState>,
}

#[derive(Default)]
struct TrafficState {
    histories: HashMap<Series, History>,
    quotas: Quotas,
    /// The number of reports that were dropped because a quota was full.
    dropped_reports: u64,
    /// The time of the last sweep for expired series.
    swept_at: u64,
    /// The figures that have not been passed on to the other servers yet. This is `None` until
    /// `take_unshared` is first called, so a server that has no other servers collects nothing
    /// here.
    unshared: Option<HashMap<Series, UnsharedFigures>>,
}

/// The figures of one series that have not been passed on to the other servers yet.
struct UnsharedFigures {
    /// The time of the oldest report that is included.
    since: u64,
    figures: Figures,
}

/// The traffic of one series. Only buckets that had traffic exist, and the oldest comes first.
#[derive(Default)]
struct History {
    total: Figures,
    fine: VecDeque<Bucket>,
    coarse: VecDeque<Bucket>,
}

/// The traffic of one series in the interval that begins at `start`.
struct Bucket {
    start: u64,
    figures: Figures,
}

impl TrafficStore {
    pub(crate) fn new(max_edges: usize) -> Self {
        Self {
            started_at: Instant::now(),
            max_edges,
            state: Mutex::default(),
        }
    }

    /// Drops expired series periodically. Reports and reads also drop them, but an idle cluster has
    /// no reports or reads. Never returns.
    pub(crate) async fn sweep_periodically(self: Arc<Self>) {
        loop {
            tokio::time::sleep(RETENTION / 6).await;
            self.state.lock().sweep(self.started_at.elapsed().as_secs());
        }
    }

    /// Adds traffic that a proxy has reported to this server, and queues it for the other servers.
    pub(crate) fn record_from_proxy(&self, edges: Vec<Edge>) {
        self.record(edges, true);
    }

    /// Adds traffic that another server has passed on.
    pub(crate) fn record_from_server(&self, edges: Vec<Edge>) {
        self.record(edges, false);
    }

    fn record(&self, edges: Vec<Edge>, must_share: bool) {
        let now = self.started_at.elapsed().as_secs();
        let state = &mut *self.state.lock();
        state.sweep(now);
        for (series, figures) in edges
            .into_iter()
            .map(Edge::split)
            .filter(|(_, figures)| !figures.is_empty())
        {
            if !state.histories.contains_key(&series)
                && !state.quotas.admit(&series, self.max_edges)
            {
                state.dropped_reports += 1;
                continue;
            }
            if must_share && let Some(unshared) = &mut state.unshared {
                let unshared_figures = unshared.entry(series.clone()).or_insert(UnsharedFigures {
                    since: now,
                    figures: Figures::default(),
                });
                unshared_figures.figures.add(&figures);
            }
            state
                .histories
                .entry(series)
                .or_default()
                .add(now, &figures);
        }
    }

    /// Writes the running totals as metrics.
    pub(crate) fn measure(&self, cluster: &Datacenter, out: &mut Encoder) {
        let (edges, dropped_reports) = self.read(|_, history| Some(history.total.clone()));
        // `true` marks the counts as reported to this process, rather than counted by it.
        out.traffic(cluster, edges, true);
        out.counter(
            "reported_edges_dropped_total",
            "Reports of an edge for which there was no room.",
        )
        .sample(dropped_reports);
    }

    /// Returns the edges whose source and destination pass `filter`, with their figures for at
    /// least the last `window`. Also returns the length of time that the figures cover. That can
    /// exceed `window`, because it starts at a bucket boundary.
    pub(crate) fn window(
        &self,
        window: Duration,
        filter: impl Fn([&ServiceKey; 2]) -> bool,
    ) -> (Vec<Edge>, Duration) {
        let now = self.started_at.elapsed();
        let use_fine = window.as_secs() <= FINE.retention_secs;
        let resolution = if use_fine { FINE } else { COARSE };
        let start = resolution.bucket_start(now.saturating_sub(window).as_secs());
        let (edges, _) = self.read(|series, history| {
            filter([&series.source, &series.destination]).then(|| {
                let buckets = if use_fine {
                    &history.fine
                } else {
                    &history.coarse
                };
                let mut sum = Figures::default();
                for bucket in buckets.iter().filter(|bucket| bucket.start >= start) {
                    sum.add(&bucket.figures);
                }
                sum
            })
        });
        (edges, now - Duration::from_secs(start))
    }

    /// Removes and returns up to `limit` of the edges that have not been passed on to the other
    /// servers. The edges are taken round-robin by reporter (the service that counted the traffic),
    /// oldest first, so that one reporter cannot delay the edges of the other reporters.
    pub(crate) fn take_unshared(&self, limit: usize) -> Vec<Edge> {
        let mut state = self.state.lock();
        let unshared = state.unshared.get_or_insert_default();
        let mut oldest_first: Vec<_> = unshared.iter().collect();
        oldest_first.sort_by_key(|(_, unshared_figures)| unshared_figures.since);

        // A reporter's oldest series is in round 1, its next in round 2, and so on.
        let mut rounds = HashMap::<_, usize>::new();
        let mut by_round = Vec::new();
        for (series, _) in oldest_first {
            let round = rounds.entry(series.reporter()).or_default();
            *round += 1;
            by_round.push((*round, series));
        }
        by_round.sort_by_key(|(round, _)| *round);

        let chosen: Vec<Series> = by_round
            .into_iter()
            .take(limit)
            .map(|(_, series)| series.clone())
            .collect();
        chosen
            .iter()
            .filter_map(|series| Some(series.to_edge(unshared.remove(series)?.figures)))
            .collect()
    }

    /// Returns an edge for each series for which `figures` returns `Some`, and the number of
    /// dropped reports.
    fn read(&self, figures: impl Fn(&Series, &History) -> Option<Figures>) -> (Vec<Edge>, u64) {
        let state = &mut *self.state.lock();
        state.sweep(self.started_at.elapsed().as_secs());
        let edges = state
            .histories
            .iter()
            .filter_map(|(series, history)| Some(series.to_edge(figures(series, history)?)));
        (edges.collect(), state.dropped_reports)
    }
}

impl TrafficCollector for TrafficStore {
    fn collect(&self, _: Partition, edges: Vec<Edge>) -> BoxFuture<'_, Result<()>> {
        self.record_from_proxy(edges);
        ready(Ok(()))
    }
}

impl TrafficState {
    /// Drops the series that have had no traffic within [`RETENTION`], and frees their quota. Does
    /// nothing if the last sweep was less than one coarse bucket ago.
    fn sweep(&mut self, now: u64) {
        if now < self.swept_at + COARSE.bucket_secs {
            return;
        }
        self.histories.retain(|_, history| {
            history.drop_expired(now);
            !history.coarse.is_empty()
        });
        self.histories.shrink_to(2 * self.histories.len());
        if let Some(unshared) = &mut self.unshared {
            unshared.retain(|series, _| self.histories.contains_key(series));
        }
        self.quotas = Quotas::from_series(self.histories.keys());
        self.swept_at = now;
    }
}

impl History {
    fn add(&mut self, now: u64, figures: &Figures) {
        self.drop_expired(now);
        self.total.add(figures);
        for (buckets, resolution) in [(&mut self.fine, FINE), (&mut self.coarse, COARSE)] {
            match buckets.back_mut() {
                Some(last) if now < last.start + resolution.bucket_secs => {
                    last.figures.add(figures)
                }
                _ => buckets.push_back(Bucket {
                    start: resolution.bucket_start(now),
                    figures: figures.clone(),
                }),
            }
        }
    }

    fn drop_expired(&mut self, now: u64) {
        for (buckets, resolution) in [(&mut self.fine, FINE), (&mut self.coarse, COARSE)] {
            let lifetime = resolution.bucket_secs + resolution.retention_secs;
            let expired = buckets.partition_point(|bucket| bucket.start + lifetime <= now);
            buckets.drain(..expired);
        }
    }
}

impl Resolution {
    /// Returns the start of the bucket that contains `time`.
    fn bucket_start(self, time: u64) -> u64 {
        time / self.bucket_secs * self.bucket_secs
    }
}
