//! The traffic counters of one workload or gateway, and the task that reports them to the cluster.
//!
//! An edge is a pair of a source and a destination service. There is one meter for each `Series`,
//! which is an edge together with the observer (source, gateway or destination) that counts it.
//! Counting takes one look-up in an immutable map, and atomic additions.

use std::{
    array,
    hash::BuildHasher,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use foldhash::{HashMap, quality::RandomState};
use http::StatusCode;
use tokio::{sync::Mutex, time::Instant};

use crate::{
    mesh::Mesh,
    model::{
        Datacenter, Partition, ServiceKey,
        metrics::Metrics,
        traffic::{
            call_event::CallEventCounts,
            edge::{Observer, Series, other_placeholder},
            figures::{Figures, LATENCY_BOUNDS_MICROS},
            limit_kind::LimitKind,
            status_class::StatusClass,
        },
    },
    parts::collector::TrafficCollector,
    runtime::{
        capacity::ShedCounter,
        cause::CauseCounts,
        clock,
        lifecycle::{Lifecycle, Phase},
    },
};

/// How often the counters' increments are reported to the cluster.
const REPORT_INTERVAL: Duration = Duration::from_secs(2);
const REPORT_TIMEOUT: Duration = Duration::from_secs(10);
/// The timeout of the report that is sent at shutdown.
const FINAL_REPORT_TIMEOUT: Duration = Duration::from_secs(1);
/// A meter is removed once it has had no traffic and no open connection for this long.
const METER_IDLE_TIMEOUT: Duration = Duration::from_secs(3600);

/// All the meters of one workload or gateway.
pub(crate) struct Meters {
    /// The meters, keyed by the hash of their series so that a look-up does not have to clone any
    /// name.
    by_hash: ArcSwap<HashMap<u64, Arc<Meter>>>,
    hasher: RandomState,
    /// The number of meters beyond which new edges are merged into an `(other)` series.
    max_meters: usize,
    partition: Partition,
    /// The receiver of the reports, or `None` if the control plane does not collect traffic.
    collector: Option<Arc<dyn TrafficCollector>>,
    /// The totals of each meter at the last report, and the time when those totals last changed.
    last_reported: Mutex<HashMap<u64, (Figures, Instant)>>,
    /// Counts the connections that were refused because a connection limit was reached.
    pub(crate) shed: ShedCounter,
    /// Counts the responses that the HTTP servers have made up themselves.
    pub(crate) causes: Arc<CauseCounts>,
}

/// The counters of one edge.
pub(crate) struct Meter {
    pub(crate) series: Series,
    pub(crate) counts: Counts,
}

/// The running totals of one edge. [`Figures`] is a snapshot of them, and documents each one.
#[derive(Default)]
pub(crate) struct Counts {
    pub(crate) connections: AtomicU64,
    pub(crate) requests: AtomicU64,
    pub(crate) errors: AtomicU64,
    pub(crate) denials: AtomicU64,
    pub(crate) bytes_sent: AtomicU64,
    pub(crate) bytes_received: AtomicU64,
    responses: [AtomicU64; StatusClass::ALL.len()],
    /// The refusals by each limit. Unlike the other totals, they are not reported to the cluster.
    limited: [AtomicU64; LimitKind::ALL.len()],
    /// The caller's retries, overflows and ejections, which are not reported either.
    pub(crate) events: Arc<CallEventCounts>,
    latency_micros: AtomicU64,
    latency_buckets: [AtomicU64; LATENCY_BOUNDS_MICROS.len() + 1],
}

impl Meters {
    /// Creates the meters, and starts a task that reports them periodically until `lifecycle`
    /// stops, and once more after that.
    pub(crate) fn start(mesh: &Mesh, lifecycle: &Lifecycle) -> Arc<Self> {
        let partition = mesh.partition_name();
        let max_meters = mesh.limits().max_edges;
        let collector = mesh.collector_part().cloned();

        let meters = Arc::new(Self {
            by_hash: ArcSwap::default(),
            hasher: RandomState::default(),
            max_meters,
            partition: partition.clone(),
            collector,
            last_reported: Mutex::default(),
            shed: ShedCounter::default(),
            causes: Arc::default(),
        });
        let this = meters.clone();
        let stopped = lifecycle.reached(Phase::Stopped);
        // The task is not spawned on the lifecycle, because the final report is sent after the
        // lifecycle has stopped.
        tokio::spawn(async move {
            let reporting = async {
                loop {
                    tokio::time::sleep(REPORT_INTERVAL).await;
                    this.report().await;
                }
            };
            tokio::select! {
                () = stopped => this.flush().await,
                () = reporting => {}
            }
        });
        meters
    }

    /// Returns the meter for an edge, and creates it if necessary.
    ///
    /// Once there are `max_meters` meters, a new edge does not get its own meter. Its source and
    /// destination are replaced by the placeholder `(other)`, except that the observer keeps its
    /// own name if it is the source or the destination.
    pub(crate) fn meter(
        &self,
        observer: Observer,
        source: &ServiceKey,
        destination: &ServiceKey,
    ) -> Arc<Meter> {
        let id = self.hasher.hash_one((observer, source, destination));
        let by_hash = self.by_hash.load();
        let is_same_edge = |meter: &&Arc<Meter>| {
            meter.series.source == *source && meter.series.destination == *destination
        };
        if let Some(meter) = by_hash.get(&id).filter(is_same_edge) {
            return meter.clone();
        }
        // A peer can invent any number of caller names, so each peer may use only half of the
        // meters.
        let meters_of_peer = || {
            by_hash
                .values()
                .filter(|meter| meter.series.source.peer == source.peer)
                .count()
        };
        let has_room = by_hash.len() < self.max_meters
            && (source.peer.is_none() || meters_of_peer() < self.max_meters / 2);
        let name_or_others = |service: &ServiceKey, side: Observer| {
            if has_room || observer == side {
                service.clone()
            } else {
                other_placeholder(&service.scope())
            }
        };
        let source = name_or_others(source, Observer::Source);
        let destination = name_or_others(destination, Observer::Destination);
        self.get_or_insert(Series {
            observer,
            source,
            destination,
        })
    }

    /// Returns `metrics` with the traffic counters added. Holding the result does not keep any task
    /// running.
    pub(crate) fn add_to(self: &Arc<Self>, metrics: Metrics, cluster: &Datacenter) -> Metrics {
        let this = self.clone();
        let cluster = cluster.clone();
        metrics.with_collector(move |out| {
            let mut edges = Vec::new();
            for meter in this.by_hash.load().values() {
                let edge = meter.series.to_edge(meter.counts.read());
                for limit in LimitKind::ALL {
                    let count = meter.counts.limited[limit as usize].load(Relaxed);
                    if count > 0 {
                        out.limited(&cluster, &edge, limit, count);
                    }
                }
                for (event, count) in meter.counts.events.non_zero() {
                    out.call_events(&cluster, &edge, event, count);
                }
                edges.push(edge);
            }
            // The address identifies these meters, so that merged `Metrics` count them only once.
            out.identify_counters(Arc::as_ptr(&this).addr());
            // `false` says that this process counted the traffic itself, and was not sent reports.
            out.traffic(&cluster, edges, false);
            out.connections_shed(&this.shed);
            out.proxy_responses(&this.causes);
        })
    }

    /// Sends the final report, with a short timeout so that it cannot hold up a shutdown for long.
    pub(crate) async fn flush(&self) {
        _ = tokio::time::timeout(FINAL_REPORT_TIMEOUT, self.report()).await;
    }

    fn get_or_insert(&self, series: Series) -> Arc<Meter> {
        let id = self
            .hasher
            .hash_one((series.observer, &series.source, &series.destination));
        if let Some(meter) = self.by_hash.load().get(&id) {
            return meter.clone();
        }
        let mut meter = Arc::new(Meter {
            series,
            counts: Counts::default(),
        });
        self.by_hash.rcu(|by_hash| {
            let mut by_hash = HashMap::clone(by_hash);
            meter = by_hash.entry(id).or_insert_with(|| meter.clone()).clone();
            by_hash
        });
        meter
    }

    /// Sends the increments since the last report to the collector, and removes idle meters. An
    /// open connection holds a reference to its meter, so a meter that is shared is not idle.
    ///
    /// A failed report is not retried. It may have arrived after all, and a gap in the cluster's
    /// traffic graph is less misleading than traffic that is counted twice.
    async fn report(&self) {
        let mut last_reported = self.last_reported.lock().await;
        let mut increments = Vec::new();
        let mut idle_ids = Vec::new();
        for (id, meter) in self.by_hash.load().iter() {
            let figures = meter.counts.read();
            let now = Instant::now();
            let (last_figures, changed_at) = last_reported
                .entry(*id)
                .or_insert_with(|| (Figures::default(), now));
            if figures != *last_figures {
                increments.push(meter.series.to_edge(figures.since(last_figures)));
                *last_figures = figures;
                *changed_at = now;
            } else if now - *changed_at >= METER_IDLE_TIMEOUT && Arc::strong_count(meter) == 1 {
                idle_ids.push(*id);
            }
        }
        if !idle_ids.is_empty() {
            for id in &idle_ids {
                last_reported.remove(id);
            }
            last_reported.shrink_to_fit();
            self.by_hash.rcu(|by_hash| {
                let mut by_hash = HashMap::clone(by_hash);
                for id in &idle_ids {
                    by_hash.remove(id);
                }
                by_hash.shrink_to_fit();
                by_hash
            });
        }
        if let Some(collector) = self.collector.as_ref().filter(|_| !increments.is_empty()) {
            let sending = collector.collect(self.partition.clone(), increments);
            if let Err(error) =
                clock::with_timeout(REPORT_TIMEOUT, "reporting traffic", sending).await
            {
                tracing::debug!(%error, "some traffic is missing from the cluster's graph");
            }
        }
    }
}

impl Counts {
    pub(crate) fn record_status(&self, status: StatusCode) {
        self.responses[StatusClass::from(status).index()].fetch_add(1, Relaxed);
    }

    pub(crate) fn record_limited(&self, limit: LimitKind) {
        self.limited[limit as usize].fetch_add(1, Relaxed);
    }

    pub(crate) fn record_latency(&self, latency: Duration) {
        let micros = latency.as_micros() as u64;
        self.latency_buckets[LATENCY_BOUNDS_MICROS.partition_point(|bound| *bound < micros)]
            .fetch_add(1, Relaxed);
        self.latency_micros.fetch_add(micros, Relaxed);
    }

    fn read(&self) -> Figures {
        Figures {
            // Read errors and denials first, so that they never exceed the totals that include
            // them.
            errors: self.errors.load(Relaxed),
            denials: self.denials.load(Relaxed),
            connections: self.connections.load(Relaxed),
            requests: self.requests.load(Relaxed),
            bytes_sent: self.bytes_sent.load(Relaxed),
            bytes_received: self.bytes_received.load(Relaxed),
            responses: array::from_fn(|class| self.responses[class].load(Relaxed)),
            latency_micros: self.latency_micros.load(Relaxed),
            latency_buckets: array::from_fn(|bucket| self.latency_buckets[bucket].load(Relaxed)),
        }
    }
}
