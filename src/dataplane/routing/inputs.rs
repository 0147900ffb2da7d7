//! The inputs from which a route table is compiled: where they come from, how their watches are
//! opened, and how the compiler reads them.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    sync::Arc,
};

use crate::{
    mesh::{Mesh, effective_exports::EffectiveExports},
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Locality, Partition, ServiceKey, instance::Instances,
    },
    parts::{catalog::Catalog, config::Config},
    policy::{
        config_snapshot::{ConfigReader, EntryMap, is_default_failover_group},
        exports::set::ExportSet,
    },
    runtime::{
        error::Result,
        lifecycle::Lifecycle,
        persistent_map::Projection,
        watch::{Input, Watch},
    },
    tls::bundle::PeerBundle,
};

/// The parts of the mesh on which routing opens its watches.
#[derive(Clone)]
pub(crate) struct RoutingSources {
    pub(crate) catalog: Arc<dyn Catalog>,
    pub(crate) config: Arc<dyn Config>,
    pub(crate) exports: Arc<EffectiveExports>,
    pub(crate) bundles: Watch<Vec<PeerBundle>>,
    /// Where the caller runs, if that is known.
    pub(crate) locality: Watch<Option<Locality>>,
    pub(crate) lifecycle: Lifecycle,
}

/// The compiler's access to the control plane's data. It records every input that is read.
///
/// An input whose watch is not open yet reads as empty. `dynamic_watch` then discards the compiled
/// value, opens the missing watches, and compiles again.
pub(crate) struct RoutingInputs<'a> {
    open_watches: &'a HashMap<WatchKey, OpenWatch>,
    requested_inputs: RefCell<HashSet<WatchKey>>,
    /// The config entries that have been read. If the cache starts with entries from an earlier
    /// compilation, the compiler reads those entries instead of the current ones.
    config_cache: RefCell<ConfigCache>,
}

/// The config entries that one compilation has read.
#[derive(Clone, Default)]
pub(super) struct ConfigCache {
    entries: HashMap<ConfigKey, Option<ConfigEntry>>,
    failover_groups: HashMap<Partition, Option<ConfigEntry>>,
}

/// Identifies one input of the compiler.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum WatchKey {
    Entry(ConfigKey),
    /// The sameness group that is a partition's default for failover.
    FailoverGroup(Partition),
    /// The instances that are registered under a service's own name.
    Instances(ServiceKey),
    /// The instances that accept mTLS for a service: its sidecars and its native instances.
    MeshInstances(ServiceKey),
    Gateways(Partition),
    /// The exports of a service's partition, as far as they say who may call the service.
    Exports(ServiceKey),
    /// The trust bundles of the peers.
    Bundles,
    Locality,
}

/// The open watch for a [`WatchKey`].
#[derive(Clone)]
pub(super) enum OpenWatch {
    Entry(Watch<Option<ConfigEntry>>),
    Instances(Watch<Instances>),
    Exports(Watch<ExportSet>),
    Bundles(Watch<Vec<PeerBundle>>),
    Locality(Watch<Option<Locality>>),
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
            exports: mesh.effective_exports().clone(),
            bundles: bundles.clone(),
            locality: Watch::fixed(None),
            lifecycle: lifecycle.clone(),
        }
    }
}

impl WatchKey {
    pub(super) async fn open(&self, sources: &RoutingSources) -> Result<OpenWatch> {
        let RoutingSources {
            catalog,
            config,
            exports,
            bundles,
            ..
        } = sources;
        Ok(match self.clone() {
            Self::Entry(key) => OpenWatch::Entry(config.entry(key).await?),
            Self::FailoverGroup(partition) => {
                let groups = config
                    .entry_map(ConfigKind::SamenessGroup, partition)
                    .await?;
                OpenWatch::Entry(watch_failover_group(&groups))
            }
            Self::Instances(service) => OpenWatch::Instances(catalog.instances(service).await?),
            Self::MeshInstances(service) => {
                OpenWatch::Instances(catalog.mesh_instances(service).await?)
            }
            Self::Gateways(partition) => OpenWatch::Instances(catalog.gateways(partition).await?),
            Self::Exports(service) => OpenWatch::Exports(exports.watch_for(&service).await?),
            Self::Bundles => OpenWatch::Bundles(bundles.clone()),
            Self::Locality => OpenWatch::Locality(sources.locality.clone()),
        })
    }
}

/// Watches the first of `groups` that is the default for failover.
fn watch_failover_group(groups: &Watch<EntryMap>) -> Watch<Option<ConfigEntry>> {
    let mut defaults = Projection::default();
    groups.map(move |groups| {
        let defaults = defaults.update(groups, |key, group| {
            Ok(is_default_failover_group(group).then(|| (key.clone(), group.clone())))
        });
        defaults.ok()?.values().next().cloned()
    })
}

impl OpenWatch {
    /// Returns the watch without its value type, as an input of a derived watch.
    pub(super) fn input(&self) -> Box<dyn Input> {
        match self {
            Self::Entry(watch) => watch.boxed(),
            Self::Instances(watch) => watch.boxed(),
            Self::Exports(watch) => watch.boxed(),
            Self::Bundles(watch) => watch.boxed(),
            Self::Locality(watch) => watch.boxed(),
        }
    }
}

/// Records that an input was requested, and returns its value, or an empty value if its watch is
/// not open.
macro_rules! read {
    ($inputs:expr, $key:expr, $variant:ident) => {{
        let key = $key;
        let value = match $inputs.open_watches.get(&key) {
            Some(OpenWatch::$variant(watch)) => watch.get(),
            _ => Arc::default(),
        };
        $inputs.requested_inputs.borrow_mut().insert(key);
        value
    }};
}

impl<'a> RoutingInputs<'a> {
    pub(super) fn new(
        open_watches: &'a HashMap<WatchKey, OpenWatch>,
        config_cache: ConfigCache,
    ) -> Self {
        Self {
            open_watches,
            requested_inputs: RefCell::default(),
            config_cache: RefCell::new(config_cache),
        }
    }

    /// Returns the inputs that were requested, and the config entries that were read.
    pub(super) fn finish(self) -> (HashSet<WatchKey>, ConfigCache) {
        (
            self.requested_inputs.into_inner(),
            self.config_cache.into_inner(),
        )
    }

    pub(super) fn instances(&self, service: &ServiceKey) -> Arc<Instances> {
        read!(self, WatchKey::Instances(service.clone()), Instances)
    }

    pub(super) fn mesh_instances(&self, service: &ServiceKey) -> Arc<Instances> {
        read!(self, WatchKey::MeshInstances(service.clone()), Instances)
    }

    pub(super) fn gateways(&self, partition: &Partition) -> Arc<Instances> {
        read!(self, WatchKey::Gateways(partition.clone()), Instances)
    }

    pub(super) fn exports_for(&self, service: &ServiceKey) -> Arc<ExportSet> {
        read!(self, WatchKey::Exports(service.clone()), Exports)
    }

    pub(super) fn bundles(&self) -> Arc<Vec<PeerBundle>> {
        read!(self, WatchKey::Bundles, Bundles)
    }

    pub(super) fn locality(&self) -> Arc<Option<Locality>> {
        read!(self, WatchKey::Locality, Locality)
    }
}

impl ConfigReader for RoutingInputs<'_> {
    fn entry(&self, key: &ConfigKey) -> Option<ConfigEntry> {
        let current = || Arc::unwrap_or_clone(read!(self, WatchKey::Entry(key.clone()), Entry));
        self.config_cache
            .borrow_mut()
            .entries
            .entry(key.clone())
            .or_insert_with(current)
            .clone()
    }

    fn default_failover_group(&self, partition: &Partition) -> Option<ConfigEntry> {
        let key = WatchKey::FailoverGroup(partition.clone());
        self.config_cache
            .borrow_mut()
            .failover_groups
            .entry(partition.clone())
            .or_insert_with(|| Arc::unwrap_or_clone(read!(self, key, Entry)))
            .clone()
    }
}
