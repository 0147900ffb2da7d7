//! Combines the exports of a partition with its routing entries and its catalog.
//!
//! A router, splitter or resolver can send an exported service's traffic to other services. The
//! *effective* exports let those services accept a peer's calls, although they are not exported
//! themselves. Each step is computed once for a partition, and is shared by all the workloads,
//! gateways and peering streams that need it.

use std::sync::Arc;

use futures_util::future::try_join_all;

use crate::{
    model::{Partition, Scope, ServiceKey},
    parts::{catalog::Catalog, config::Config, exports::Exports},
    policy::{
        config_snapshot::ConfigSnapshot,
        exports::{
            routing::{ExportRouting, ROUTING_KINDS, RoutingCompiler},
            set::ExportSet,
            view::{ExportExpansion, ExportView, ExportedServices},
        },
    },
    runtime::{
        error::Result,
        watch::{ByKey, Watch},
        weak_cache::WeakCache,
    },
};

/// The effective exports of each partition that is in use.
pub(crate) struct EffectiveExports {
    catalog: Arc<dyn Catalog>,
    config: Arc<dyn Config>,
    exports: Arc<dyn Exports>,
    routings: Arc<Routings>,
    declared: WeakCache<Partition, Watch<ExportSet>>,
    views: WeakCache<Partition, Watch<ExportView>>,
}

/// The compiled routing of each partition. Meshes that have the same `Config` share it.
#[derive(Default)]
pub(super) struct Routings(WeakCache<Partition, PartitionRouting>);

struct PartitionRouting {
    all: Watch<Arc<ExportRouting>>,
    routed_from: Arc<ByKey<ServiceKey, Vec<ServiceKey>>>,
}

impl EffectiveExports {
    pub(super) fn new(
        catalog: &Arc<dyn Catalog>,
        config: &Arc<dyn Config>,
        exports: &Arc<dyn Exports>,
        routings: Arc<Routings>,
    ) -> Arc<Self> {
        Arc::new(Self {
            catalog: catalog.clone(),
            config: config.clone(),
            exports: exports.clone(),
            routings,
            declared: WeakCache::default(),
            views: WeakCache::default(),
        })
    }

    pub(super) fn routings(&self) -> &Arc<Routings> {
        &self.routings
    }

    /// Returns an `EffectiveExports` that shares nothing with this one. Its first values reflect every
    /// write that has returned, whereas a shared watch of a remote backend may lag a little.
    pub(crate) fn unshared(&self) -> Arc<Self> {
        Self::new(&self.catalog, &self.config, &self.exports, Arc::default())
    }

    /// Watches the effective exports of `partition`.
    pub(crate) async fn watch(&self, partition: &Partition) -> Result<Watch<ExportSet>> {
        let routing = self.routing(partition).await?;
        let declared = self.declared(partition).await?;
        let exports = declared.combine(&routing.all, ExportSet::with_routing);
        Ok(exports.attach(routing))
    }

    /// Watches as much of the effective exports as says who may call `service`. The watch does not
    /// change with routing entries that do not lead to `service`.
    pub(crate) async fn watch_for(&self, service: &ServiceKey) -> Result<Watch<ExportSet>> {
        let (declared, routed_from) =
            tokio::try_join!(self.declared(&service.partition), self.routed_from(service))?;
        let service = service.clone();
        Ok(
            declared.combine(&routed_from, move |declared, routed_from| {
                declared.with_routing(&Arc::new(ExportRouting::leading_to(&service, routed_from)))
            }),
        )
    }

    /// Watches the other services whose discovery chains send a peer's calls to `service`.
    pub(crate) async fn routed_from(&self, service: &ServiceKey) -> Result<Watch<Vec<ServiceKey>>> {
        if let Some(from_backend) = self.config.routed_from(service.clone()).await? {
            return Ok(from_backend);
        }
        let routing = self.routing(&service.partition).await?;
        let sources = routing.routed_from.watch(service.lowercased());
        Ok(sources
            .map(|sources| sources.clone().unwrap_or_default())
            .attach(routing))
    }

    /// Watches the effective exports of `partition`, together with its registered services.
    pub(crate) async fn view(&self, partition: &Partition) -> Result<Watch<ExportView>> {
        let inputs = async {
            let scope = Scope::new(partition.clone(), None);
            tokio::try_join!(self.watch(partition), self.catalog.service_set(scope))
        };
        let combine = |(exports, registered): (Watch<_>, Watch<_>)| {
            let mut view = ExportView::new(partition.clone());
            exports.combine(&registered, move |exports, registered| {
                view.update(exports, registered);
                view.clone()
            })
        };
        let view = self.views.get_or_open(partition.clone(), inputs, combine);
        view.await.map(shared)
    }

    /// Watches the services that `partition` exports to `audience`, which is a peer or a partition.
    pub(crate) async fn services(
        &self,
        partition: &Partition,
        audience: Scope,
    ) -> Result<Watch<ExportedServices>> {
        let mut expansion = ExportExpansion::new(Some(audience));
        let view = self.view(partition).await?;
        Ok(view.map(move |view| expansion.update(view).clone()))
    }

    /// Watches the exports as the `Exports` part gives them.
    pub(crate) async fn declared(&self, partition: &Partition) -> Result<Watch<ExportSet>> {
        let opening = async { self.exports.exports(partition.clone()).await };
        let declared = self
            .declared
            .get_or_open(partition.clone(), opening, |watch| watch);
        declared.await.map(shared)
    }

    async fn routing(&self, partition: &Partition) -> Result<Arc<PartitionRouting>> {
        let entries = async {
            try_join_all(ROUTING_KINDS.map(|kind| self.config.entry_map(kind, partition.clone())))
                .await
        };
        let compile = |entries: Vec<Watch<_>>| {
            let mut compiler = RoutingCompiler::default();
            let all = Watch::derive(entries, move |entries| {
                let entries = entries.into_iter().map(Arc::unwrap_or_clone);
                let config = ConfigSnapshot::new(ROUTING_KINDS.into_iter().zip(entries));
                Arc::new(compiler.update(&config).clone())
            });
            PartitionRouting {
                routed_from: ByKey::new(all.map(|routing| routing.routed_from.clone())),
                all,
            }
        };
        let routings = &self.routings.0;
        routings
            .get_or_open(partition.clone(), entries, compile)
            .await
    }
}

/// Returns a handle to a cached watch, which keeps the watch in its cache.
fn shared<T: Send + Sync + 'static>(watch: Arc<Watch<T>>) -> Watch<T> {
    Watch::clone(&watch).attach(watch)
}
