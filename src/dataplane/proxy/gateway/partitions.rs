//! What other partitions export to ours, which is all that a gateway relays to them.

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
    /// Our partition, as an audience.
    local: Scope,
    /// Every partition that can have exports, where those can be listed.
    listed: Option<Watch<Vec<Partition>>>,
    /// Only partitions that were exporting to ours when first named, so no caller can fill it.
    cached: ArcSwap<HashMap<Partition, Watch<ExportSet>>>,
    /// One look-up at a time.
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

    /// Whether an invented partition is refused without a look-up.
    pub(super) fn are_listed(&self) -> bool {
        self.listed.is_some()
    }

    /// Holds while the service or subset that a TLS server name has `named` is exported to our partition.
    pub(super) async fn permit(&self, named: &ServiceKey) -> Result<Permit> {
        let exports = self
            .exports_of(&named.partition)
            .await?
            .ok_or_else(|| not_exported(named))?;
        let named = named.clone();
        let local = self.local.clone();
        exports.permit(move |exports| {
            let exported =
                |name: &ServiceKey| exports.reaches_folded(name, &local).then(|| name.clone());
            let found =
                exported(&named).is_some() || parse_subset(&named, exports, exported).is_some();
            found.then_some(()).ok_or_else(|| not_exported(&named))
        })
    }

    /// `None` if it exports nothing to ours.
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
