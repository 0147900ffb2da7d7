//! What other partitions export to ours, which is all that a gateway relays to them.

use std::{collections::HashMap, sync::Arc};

use arc_swap::ArcSwap;

use super::routes::as_subset;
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

pub(super) struct Siblings {
    exports: Arc<dyn Exports>,
    config: Arc<dyn Config>,
    /// Our partition, as an audience.
    home: Scope,
    /// Every partition that can have exports, where those can be listed.
    listed: Option<Watch<Vec<Partition>>>,
    /// Only partitions that were exporting to ours when first named, so no caller can fill it.
    known: ArcSwap<HashMap<Partition, Watch<ExportSet>>>,
    /// One look-up at a time.
    turn: tokio::sync::Mutex<()>,
}

impl Siblings {
    pub(super) async fn new(mesh: &Mesh) -> Result<Self> {
        let are_entries = mesh.reads_entries_of(ConfigKind::ExportedServices);
        Ok(Self {
            exports: mesh.exports_part().clone(),
            config: mesh.config_part().clone(),
            home: Scope::new(mesh.partition_name().clone(), None),
            listed: mesh
                .config_part()
                .partitions()
                .await?
                .filter(|_| are_entries),
            known: ArcSwap::default(),
            turn: tokio::sync::Mutex::default(),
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
        let (named, home) = (named.clone(), self.home.clone());
        exports.permit(move |exports| {
            let exported =
                |name: &ServiceKey| exports.reaches_folded(name, &home).then(|| name.clone());
            let found =
                exported(&named).is_some() || as_subset(&named, exports, exported).is_some();
            found.then_some(()).ok_or_else(|| not_exported(&named))
        })
    }

    /// `None` if it exports nothing to ours.
    async fn exports_of(&self, partition: &Partition) -> Result<Option<Watch<ExportSet>>> {
        let known = || self.known.load().get(partition).cloned();
        let is_invented = || {
            self.listed
                .as_ref()
                .is_some_and(|listed| !listed.peek().contains(partition))
        };
        if known().is_some() || is_invented() {
            return Ok(known());
        }
        let _turn = self.turn.lock().await;
        if known().is_none() {
            let plain = self.exports.exports(partition.clone()).await?;
            if plain
                .get()
                .audiences(partition)
                .any(|audience| audience == self.home)
            {
                let exports =
                    configured::effective_exports(&*self.exports, &*self.config, partition).await?;
                let mut all = HashMap::clone(&self.known.load());
                all.insert(partition.clone(), exports);
                self.known.store(Arc::new(all));
            }
        }
        Ok(known())
    }
}

fn not_exported(named: &ServiceKey) -> Error {
    error!(Denied, "{named} is not exported to this partition")
}
