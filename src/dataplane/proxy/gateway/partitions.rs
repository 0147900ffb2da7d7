//! Tracks what the cluster's other partitions export to the gateway's partition. The gateway relays
//! a connection to another partition only for such a service.

use std::{collections::HashMap, sync::Arc};

use arc_swap::ArcSwap;

use super::service_index::parse_subset;
use crate::{
    mesh::{Mesh, configured},
    model::{ConfigKind, Partition, Scope, ServiceKey},
    parts::{config::Config, exports::Exports},
    policy::exports::set::ExportSet,
    runtime::{
        error::{Error, Result, error},
        watch::{Permit, Watch},
    },
};

pub(super) struct OtherPartitions {
    exports: Arc<dyn Exports>,
    config: Arc<dyn Config>,
    /// The gateway's partition, as a consumer of exports.
    local: Scope,
    /// Every partition that can have exports, or `None` if the backend cannot list them.
    listed: Option<Watch<Vec<Partition>>>,
    /// The exports of other partitions. A partition is added only if it exports to the gateway's
    /// partition when it is looked up, so clients cannot fill the map with invented names.
    cached: ArcSwap<HashMap<Partition, Watch<ExportSet>>>,
    /// Allows only one look-up at a time.
    lookup_lock: tokio::sync::Mutex<()>,
}

impl OtherPartitions {
    pub(super) async fn new(mesh: &Mesh) -> Result<Self> {
        let exports_are_config_entries = mesh.reads_entries_of(ConfigKind::ExportedServices);
        Ok(Self {
            exports: mesh.exports_part().clone(),
            config: mesh.config_part().clone(),
            local: Scope::new(mesh.partition_name().clone(), None),
            listed: mesh
                .config_part()
                .partitions()
                .await?
                .filter(|_| exports_are_config_entries),
            cached: ArcSwap::default(),
            lookup_lock: tokio::sync::Mutex::default(),
        })
    }

    /// Returns whether the partitions can be listed, so that a nonexistent partition is refused
    /// without a look-up.
    pub(super) fn are_listed(&self) -> bool {
        self.listed.is_some()
    }

    /// Returns a permit that lasts while `named`, the service or subset from a TLS server name, is
    /// exported to the gateway's partition.
    pub(super) async fn permit(&self, named: &ServiceKey) -> Result<Permit> {
        let exports = self
            .exports_of(&named.partition)
            .await?
            .ok_or_else(|| not_exported(named))?;
        let named = named.clone();
        let local = self.local.clone();
        exports.permit(move |exports| {
            let exported = |name: &ServiceKey| {
                exports
                    .is_exported_to_ignoring_case(name, &local)
                    .then(|| name.clone())
            };
            let found =
                exported(&named).is_some() || parse_subset(&named, exports, exported).is_some();
            found.then_some(()).ok_or_else(|| not_exported(&named))
        })
    }

    /// Returns the exports of `partition`, from the cache if possible. Returns `None` if it is not
    /// cached and exports nothing to the gateway's partition.
    async fn exports_of(&self, partition: &Partition) -> Result<Option<Watch<ExportSet>>> {
        let cached = || self.cached.load().get(partition).cloned();
        let is_nonexistent = || {
            self.listed
                .as_ref()
                .is_some_and(|listed| !listed.peek().contains(partition))
        };
        if cached().is_some() || is_nonexistent() {
            return Ok(cached());
        }
        let _guard = self.lookup_lock.lock().await;
        if cached().is_none() {
            let declared = self.exports.exports(partition.clone()).await?;
            if declared
                .get()
                .audiences(partition)
                .any(|audience| audience == self.local)
            {
                let exports =
                    configured::effective_exports(&*self.exports, &*self.config, partition).await?;
                let mut all = HashMap::clone(&self.cached.load());
                all.insert(partition.clone(), exports);
                self.cached.store(Arc::new(all));
            }
        }
        Ok(cached())
    }
}

fn not_exported(named: &ServiceKey) -> Error {
    error!(Denied, "{named} is not exported to this partition")
}
