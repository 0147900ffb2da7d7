//! Tracks what the cluster's other partitions export to the gateway's partition. The gateway relays
//! a connection to another partition only for such a service.

use std::{collections::HashMap, sync::Arc};

use arc_swap::ArcSwap;

use super::service_index::parse_subset;
use crate::{
    mesh::{Mesh, effective_exports::EffectiveExports},
    model::{ConfigKind, Partition, Scope, ServiceKey},
    policy::exports::set::ExportSet,
    runtime::{
        error::{Error, Result, error},
        watch::{Permit, Watch},
    },
};

/// Looks up and caches the exports of the cluster's other partitions.
pub(super) struct OtherPartitions {
    exports: Arc<EffectiveExports>,
    /// The gateway's partition, as a consumer of exports.
    local_scope: Scope,
    /// The partitions that have config entries, and so can have exports. It is `None` if the config
    /// cannot list them, or if a custom `Exports` supplies exports without any entry.
    partition_list: Option<Watch<Vec<Partition>>>,
    /// The exports of other partitions. A partition is added only if it exports to the gateway's
    /// partition when it is looked up, so clients cannot fill the map with invented names.
    cache: ArcSwap<HashMap<Partition, Watch<ExportSet>>>,
    /// The lock that allows only one look-up of an uncached partition at a time.
    lookup_lock: tokio::sync::Mutex<()>,
}

impl OtherPartitions {
    pub(super) async fn new(mesh: &Mesh) -> Result<Self> {
        let exports_are_config_entries = mesh.reads_entries_of(ConfigKind::ExportedServices);
        Ok(Self {
            exports: mesh.effective_exports().clone(),
            local_scope: Scope::new(mesh.partition_name().clone(), None),
            partition_list: mesh
                .config_part()
                .partitions()
                .await?
                .filter(|_| exports_are_config_entries),
            cache: ArcSwap::default(),
            lookup_lock: tokio::sync::Mutex::default(),
        })
    }

    /// Returns whether the partitions can be listed, so that a nonexistent partition is refused
    /// without a look-up.
    pub(super) fn can_list(&self) -> bool {
        self.partition_list.is_some()
    }

    /// Returns a permit that lasts while `named`, the service or subset from a TLS server name, is
    /// exported to the gateway's partition.
    pub(super) async fn permit(&self, named: &ServiceKey) -> Result<Permit> {
        let exports = self
            .exports_of(&named.partition)
            .await?
            .ok_or_else(|| not_exported(named))?;
        let named = named.clone();
        let local_scope = self.local_scope.clone();
        exports.permit(move |exports| {
            let find_exported = |name: &ServiceKey| {
                exports
                    .is_exported_to_ignoring_case(name, &local_scope)
                    .then(|| name.clone())
            };
            let is_exported = find_exported(&named).is_some()
                || parse_subset(&named, exports, find_exported).is_some();
            is_exported
                .then_some(())
                .ok_or_else(|| not_exported(&named))
        })
    }

    /// Returns the exports of `partition`, from the cache if possible. Returns `None` if the
    /// partition is not cached and exports nothing to the gateway's partition.
    async fn exports_of(&self, partition: &Partition) -> Result<Option<Watch<ExportSet>>> {
        let cached_exports = || self.cache.load().get(partition).cloned();
        let is_nonexistent = || {
            self.partition_list
                .as_ref()
                .is_some_and(|partition_list| !partition_list.peek().contains(partition))
        };
        if cached_exports().is_some() || is_nonexistent() {
            return Ok(cached_exports());
        }
        let _guard = self.lookup_lock.lock().await;
        if cached_exports().is_none() {
            let declared_exports = self.exports.declared(partition).await?;
            if declared_exports
                .get()
                .audiences(partition)
                .any(|audience| audience == self.local_scope)
            {
                // A router, splitter or resolver can send an exported service's traffic to other
                // services. The effective exports cover those services too.
                let exports = self.exports.watch(partition).await?;
                let mut updated_cache = HashMap::clone(&self.cache.load());
                updated_cache.insert(partition.clone(), exports);
                self.cache.store(Arc::new(updated_cache));
            }
        }
        Ok(cached_exports())
    }
}

fn not_exported(named: &ServiceKey) -> Error {
    error!(Denied, "{named} is not exported to this partition")
}
