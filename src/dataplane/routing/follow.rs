//! A value compiled from watches that it picks as it goes.
//!
//! Which instances matter depends on the config entries, and opening a watch can take a request to a
//! server. So compiling notes what it lacked, a task opens that, and it is compiled again. While the
//! same watches suffice, a change arrives before its write returns, as with any other watch. Until a
//! missing one opens, it is compiled from the config entries as they were, so that health is still followed.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{
    mesh::{Mesh, configured},
    model::{ConfigEntry, ConfigKey, ConfigKind, Partition, ServiceKey, instance::Instances},
    parts::{catalog::Catalog, config::Config, exports::Exports},
    policy::{config_snapshot::ConfigReader, exports::set::ExportSet},
    runtime::{
        backoff::Backoff,
        error::{Error, Result, error},
        lifecycle::{Lifecycle, Phase},
        watch::{Input, Watch},
    },
    tls::bundle::PeerBundle,
};

/// How long a call waits for a changed configuration to load before it goes by the last one.
const CONFIG_LOAD_TIMEOUT: Duration = Duration::from_secs(1);

/// What watches are opened on.
#[derive(Clone)]
pub(crate) struct RoutingSources {
    pub(crate) catalog: Arc<dyn Catalog>,
    pub(crate) config: Arc<dyn Config>,
    pub(crate) exports: Arc<dyn Exports>,
    pub(crate) bundles: Watch<Vec<PeerBundle>>,
    pub(crate) lifecycle: Lifecycle,
}

pub(crate) struct Followed<T> {
    pub(crate) progress: Watch<LoadProgress<T>>,
    lifecycle: Lifecycle,
    _task_ends_with_this: oneshot::Sender<()>,
}

pub(crate) struct LoadProgress<T> {
    /// The last one that lacked nothing.
    pub(crate) value: Option<Arc<T>>,
    asked: HashSet<WatchKey>,
    complete: bool,
    /// Whether exactly what was asked for is open.
    settled: bool,
    failure: Option<Error>,
}

/// What compiling reads. Whatever is not open yet reads as empty, and the result is thrown away.
pub(crate) struct Reads<'a> {
    open: &'a HashMap<WatchKey, Opened>,
    asked: RefCell<HashSet<WatchKey>>,
    /// The config entries that have been read. Any that it starts with stand in for the current ones.
    rules: RefCell<Rules>,
}

#[derive(Clone, Default)]
struct Rules {
    entries: HashMap<ConfigKey, Option<ConfigEntry>>,
    groups: HashMap<Partition, Vec<ConfigEntry>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum WatchKey {
    Entry(ConfigKey),
    Groups(Partition),
    Instances(ServiceKey),
    MeshInstances(ServiceKey),
    Gateways(Partition),
    Exports(Partition),
    Bundles,
}

#[derive(Clone)]
enum Opened {
    Entry(Watch<Option<ConfigEntry>>),
    Entries(Watch<Vec<ConfigEntry>>),
    Instances(Watch<Instances>),
    Exports(Watch<ExportSet>),
    Bundles(Watch<Vec<PeerBundle>>),
}

#[derive(Default)]
struct Held {
    open: HashMap<WatchKey, Opened>,
    failure: Option<Error>,
}

impl<T: Send + Sync + 'static> Followed<T> {
    /// `compile` is also given its last result.
    pub(crate) fn new(
        origins: &RoutingSources,
        compile: impl Fn(&Reads<'_>, Option<&T>) -> T + Send + 'static,
    ) -> Self {
        let (held, mut value) = (Arc::new(Mutex::new(Held::default())), None::<Arc<T>>);
        let (shared, mut last_rules) = (held.clone(), None::<Rules>);
        let progress = Watch::unwired(move || {
            let Held { open, failure } = &*shared.lock();
            let mut compile_by = |rules| {
                let reads = Reads {
                    open,
                    asked: RefCell::default(),
                    rules: RefCell::new(rules),
                };
                let (compiled, asked) = (compile(&reads, value.as_deref()), reads.asked.take());
                let complete = asked.iter().all(|source| open.contains_key(source));
                if complete {
                    value = Some(Arc::new(compiled));
                }
                (asked, complete, reads.rules.take())
            };
            let (asked, complete, rules) = compile_by(Rules::default());
            if complete {
                last_rules = Some(rules);
            } else if let Some(rules) = &last_rules {
                compile_by(rules.clone());
            }
            let settled = complete && asked.len() == open.len();
            LoadProgress {
                value: value.clone(),
                asked,
                complete,
                settled,
                failure: failure.clone(),
            }
        });
        let ((keep, dropped), wiring) = (
            oneshot::channel(),
            keep_wired(origins.clone(), progress.clone(), held),
        );
        origins.lifecycle.spawn(async move {
            tokio::select! {
                _ = dropped => {}
                () = wiring => {}
            }
        });
        Self {
            progress,
            lifecycle: origins.lifecycle.clone(),
            _task_ends_with_this: keep,
        }
    }

    /// Reads the value, once it reflects what has been written so far.
    pub(crate) async fn read<U>(&self, read: impl FnOnce(&T) -> U) -> Result<U> {
        if !self.progress.peek().complete {
            Box::pin(self.catch_up()).await;
        }
        let progress = self.progress.peek();
        let failure = || {
            progress
                .failure
                .clone()
                .unwrap_or_else(|| error!(Unavailable, "shutting down"))
        };
        progress.value.as_deref().map(read).ok_or_else(failure)
    }

    async fn catch_up(&self) {
        let mut progress = self.progress.clone();
        let has_fallback = progress.get().value.is_some();
        tokio::select! {
            _ = progress.wait_for(|progress| progress.complete || progress.failure.is_some()) => {}
            () = tokio::time::sleep(CONFIG_LOAD_TIMEOUT), if has_fallback => {}
            () = self.lifecycle.reached(Phase::Stopped) => {}
        }
    }
}

async fn keep_wired<T: Send + Sync + 'static>(
    origins: RoutingSources,
    mut watch: Watch<LoadProgress<T>>,
    held: Arc<Mutex<Held>>,
) {
    let mut failures = 0;
    loop {
        let progress = watch.wait_for(|progress| !progress.settled).await;
        let mut open = held.lock().open.clone();
        let missing: Vec<_> = progress
            .asked
            .iter()
            .filter(|source| !open.contains_key(source))
            .collect();
        let opened = try_join_all(missing.iter().map(|source| source.open(&origins))).await;
        let added: Vec<_> = opened.iter().flatten().map(Opened::input).collect();
        let failure = opened.as_ref().err().cloned();
        failures = if failure.is_some() { failures + 1 } else { 0 };
        open.extend(
            missing
                .into_iter()
                .cloned()
                .zip(opened.into_iter().flatten()),
        );
        if progress.complete {
            open.retain(|source, _| progress.asked.contains(source));
        }
        let all = open.values().map(Opened::input).collect();
        *held.lock() = Held { open, failure };
        watch.rewire(all, &added);
        if failures > 0 {
            tokio::time::sleep(Backoff::NEARBY.delay_after(failures)).await;
        }
    }
}

impl WatchKey {
    async fn open(
        &self,
        RoutingSources {
            catalog,
            config,
            exports,
            bundles,
            ..
        }: &RoutingSources,
    ) -> Result<Opened> {
        Ok(match self.clone() {
            Self::Entry(key) => Opened::Entry(config.entry(key).await?),
            Self::Groups(partition) => {
                Opened::Entries(config.entries(ConfigKind::SamenessGroup, partition).await?)
            }
            Self::Instances(service) => Opened::Instances(catalog.instances(service).await?),
            Self::MeshInstances(service) => {
                Opened::Instances(catalog.mesh_instances(service).await?)
            }
            Self::Gateways(partition) => Opened::Instances(catalog.gateways(partition).await?),
            Self::Exports(partition) => Opened::Exports(
                configured::effective_exports(&**exports, &**config, &partition).await?,
            ),
            Self::Bundles => Opened::Bundles(bundles.clone()),
        })
    }
}

impl Opened {
    fn input(&self) -> Box<dyn Input> {
        match self {
            Self::Entry(watch) => watch.boxed(),
            Self::Entries(watch) => watch.boxed(),
            Self::Instances(watch) => watch.boxed(),
            Self::Exports(watch) => watch.boxed(),
            Self::Bundles(watch) => watch.boxed(),
        }
    }
}

macro_rules! read {
    ($reads:expr, $source:expr, $opened:ident) => {{
        let source = $source;
        let value = match $reads.open.get(&source) {
            Some(Opened::$opened(watch)) => watch.get(),
            _ => Arc::default(),
        };
        $reads.asked.borrow_mut().insert(source);
        value
    }};
}

impl Reads<'_> {
    pub(super) fn instances(&self, service: &ServiceKey) -> Arc<Instances> {
        read!(self, WatchKey::Instances(service.clone()), Instances)
    }

    pub(super) fn mesh_instances(&self, service: &ServiceKey) -> Arc<Instances> {
        read!(self, WatchKey::MeshInstances(service.clone()), Instances)
    }

    pub(super) fn gateways(&self, partition: &Partition) -> Arc<Instances> {
        read!(self, WatchKey::Gateways(partition.clone()), Instances)
    }

    pub(super) fn exports(&self, partition: &Partition) -> Arc<ExportSet> {
        read!(self, WatchKey::Exports(partition.clone()), Exports)
    }

    pub(super) fn bundles(&self) -> Arc<Vec<PeerBundle>> {
        read!(self, WatchKey::Bundles, Bundles)
    }
}

impl ConfigReader for Reads<'_> {
    fn entry(&self, key: &ConfigKey) -> Option<ConfigEntry> {
        let current = || Arc::unwrap_or_clone(read!(self, WatchKey::Entry(key.clone()), Entry));
        self.rules
            .borrow_mut()
            .entries
            .entry(key.clone())
            .or_insert_with(current)
            .clone()
    }

    fn groups(&self, partition: &Partition) -> Vec<ConfigEntry> {
        let current =
            || Arc::unwrap_or_clone(read!(self, WatchKey::Groups(partition.clone()), Entries));
        self.rules
            .borrow_mut()
            .groups
            .entry(partition.clone())
            .or_insert_with(current)
            .clone()
    }
}

impl RoutingSources {
    pub(crate) fn new(
        mesh: &Mesh,
        bundles: &Watch<Vec<PeerBundle>>,
        lifecycle: &Lifecycle,
    ) -> Self {
        Self {
            catalog: mesh.catalog_part().clone(),
            config: mesh.config_part().clone(),
            exports: mesh.exports_part().clone(),
            bundles: bundles.clone(),
            lifecycle: lifecycle.clone(),
        }
    }
}
