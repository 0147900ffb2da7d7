//! The counters of one workload or gateway. Counting is one look-up in an immutable map, and atomic additions.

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
use tokio::{sync::Mutex, time::Instant};

use crate::{
    mesh::Mesh,
    model::{
        Datacenter, Partition, ServiceKey,
        metrics::Metrics,
        traffic::{
            edge::{Observer, Series, others_in},
            figures::{BOUNDS, Figures},
        },
    },
    parts::collector::Collector,
    runtime::{
        capacity::ShedCounter,
        clock,
        lifecycle::{Lifecycle, Phase},
    },
};

const REPORT_INTERVAL: Duration = Duration::from_secs(2);
const REPORT_TIMEOUT: Duration = Duration::from_secs(10);
const LAST_REPORT_TIMEOUT: Duration = Duration::from_secs(1);
/// An edge with no traffic and no open connection for this long is forgotten.
const MAX_IDLE: Duration = Duration::from_secs(3600);

pub(crate) struct Meters {
    /// By the hash of their series, so that a look-up clones no name.
    known: ArcSwap<HashMap<u64, Arc<Meter>>>,
    hasher: RandomState,
    limit: usize,
    partition: Partition,
    collector: Option<Arc<dyn Collector>>,
    /// What each has been reported as, and when that last changed.
    reported: Mutex<HashMap<u64, (Figures, Instant)>>,
    pub(crate) shed: ShedCounter,
}

pub(crate) struct Meter {
    pub(crate) series: Series,
    pub(crate) counts: Counts,
}

#[derive(Default)]
pub(crate) struct Counts {
    pub(crate) connections: AtomicU64,
    pub(crate) requests: AtomicU64,
    pub(crate) errors: AtomicU64,
    pub(crate) denials: AtomicU64,
    pub(crate) bytes_sent: AtomicU64,
    pub(crate) bytes_received: AtomicU64,
    latency_micros: AtomicU64,
    latency_buckets: [AtomicU64; BOUNDS.len() + 1],
}

impl Meters {
    /// They are reported until `lifecycle` stops, and once more then.
    pub(crate) fn start(mesh: &Mesh, lifecycle: &Lifecycle) -> Arc<Self> {
        let partition = mesh.partition_name();
        let limit = mesh.limits().max_edges;
        let collector = mesh.collector_part().cloned();
        let (known, hasher, reported, shed) = Default::default();
        let meters = Arc::new(Self {
            known,
            hasher,
            limit,
            partition: partition.clone(),
            collector,
            reported,
            shed,
        });
        let (this, stopped) = (meters.clone(), lifecycle.reached(Phase::Stopped));
        // Not tied to the lifecycle, because its last step comes after that has stopped.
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

    pub(crate) fn of(
        &self,
        observer: Observer,
        source: &ServiceKey,
        destination: &ServiceKey,
    ) -> Arc<Meter> {
        let (id, known) = (
            self.hasher.hash_one((observer, source, destination)),
            self.known.load(),
        );
        let is_it = |meter: &&Arc<Meter>| {
            meter.series.source == *source && meter.series.destination == *destination
        };
        if let Some(meter) = known.get(&id).filter(is_it) {
            return meter.clone();
        }
        // A peer can make up callers without end, and must not crowd out everyone else.
        let of_this_peer = || {
            known
                .values()
                .filter(|meter| meter.series.source.peer == source.peer)
                .count()
        };
        let has_room =
            known.len() < self.limit && (source.peer.is_none() || of_this_peer() < self.limit / 2);
        let end = |service: &ServiceKey, own: Observer| match has_room || observer == own {
            true => service.clone(),
            false => others_in(&service.scope()),
        };
        let (source, destination) = (
            end(source, Observer::Source),
            end(destination, Observer::Destination),
        );
        self.add(Series {
            observer,
            source,
            destination,
        })
    }

    /// `rest` with these added. Holding it keeps nothing running.
    pub(crate) fn beside(self: &Arc<Self>, rest: Metrics, cluster: &Datacenter) -> Metrics {
        let (this, cluster) = (self.clone(), cluster.clone());
        rest.and(move |out| {
            let edges = this
                .known
                .load()
                .values()
                .map(|it| it.series.with(it.counts.read()))
                .collect();
            out.traffic(&cluster, edges, false);
            out.shed(&this.shed);
        })
    }

    /// The last report, which holds up a shutdown only briefly.
    pub(crate) async fn flush(&self) {
        _ = tokio::time::timeout(LAST_REPORT_TIMEOUT, self.report()).await;
    }

    fn add(&self, series: Series) -> Arc<Meter> {
        let id = self
            .hasher
            .hash_one((series.observer, &series.source, &series.destination));
        if let Some(meter) = self.known.load().get(&id) {
            return meter.clone();
        }
        let mut meter = Arc::new(Meter {
            series,
            counts: Counts::default(),
        });
        self.known.rcu(|known| {
            let mut known = HashMap::clone(known);
            meter = known.entry(id).or_insert_with(|| meter.clone()).clone();
            known
        });
        meter
    }

    /// A report that fails is not repeated: it may have arrived, and a gap misleads less than a spike.
    async fn report(&self) {
        let (mut reported, mut news, mut idle) =
            (self.reported.lock().await, Vec::new(), Vec::new());
        for (id, meter) in self.known.load().iter() {
            let (figures, now) = (meter.counts.read(), Instant::now());
            let (last, changed) = reported
                .entry(*id)
                .or_insert_with(|| (Figures::default(), now));
            if figures != *last {
                news.push(meter.series.with(figures.since(last)));
                (*last, *changed) = (figures, now);
            } else if now - *changed >= MAX_IDLE && Arc::strong_count(meter) == 1 {
                idle.push(*id);
            }
        }
        if !idle.is_empty() {
            idle.iter().for_each(|id| _ = reported.remove(id));
            reported.shrink_to_fit();
            self.known.rcu(|known| {
                let mut known = HashMap::clone(known);
                idle.iter().for_each(|id| _ = known.remove(id));
                known.shrink_to_fit();
                known
            });
        }
        if let Some(collector) = self.collector.as_ref().filter(|_| !news.is_empty()) {
            let sending = collector.collect(self.partition.clone(), news);
            if let Err(error) = clock::within(REPORT_TIMEOUT, "reporting traffic", sending).await {
                tracing::debug!(%error, "some traffic is missing from the cluster's graph");
            }
        }
    }
}

impl Counts {
    pub(crate) fn time(&self, latency: Duration) {
        let micros = latency.as_micros() as u64;
        self.latency_buckets[BOUNDS.partition_point(|bound| *bound < micros)].fetch_add(1, Relaxed);
        self.latency_micros.fetch_add(micros, Relaxed);
    }

    fn read(&self) -> Figures {
        Figures {
            // These two first, so that they are never ahead of the calls that they are a part of.
            errors: self.errors.load(Relaxed),
            denials: self.denials.load(Relaxed),
            connections: self.connections.load(Relaxed),
            requests: self.requests.load(Relaxed),
            bytes_sent: self.bytes_sent.load(Relaxed),
            bytes_received: self.bytes_received.load(Relaxed),
            latency_micros: self.latency_micros.load(Relaxed),
            latency_buckets: array::from_fn(|at| self.latency_buckets[at].load(Relaxed)),
        }
    }
}

