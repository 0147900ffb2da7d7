//! Watches the instances of every service that a gateway exports or imports, before anyone calls it.
//!
//! A gateway compiles a service's routes at the first connection. With a remote control plane, that
//! would fail during an outage unless the service's instances are being watched already. The routing
//! entries need no such help, because the gateway watches all of them for its exports.

use std::{collections::HashMap, sync::Arc};

use futures_util::future::try_join_all;

use crate::{
    mesh::Mesh,
    model::{ServiceKey, instance::Instances},
    parts::catalog::Catalog,
    policy::exports::view::{ExportExpansion, ExportView, ServiceSet},
    runtime::{
        backoff::Backoff, error::Result, lifecycle::Lifecycle, log, persistent_map::PersistentMap,
        watch::Watch,
    },
    tls::bundle::PeerBundle,
};

/// The watches for one map of services.
struct Preloader<V> {
    catalog: Arc<dyn Catalog>,
    /// Returns the services whose instances take the calls to a service.
    targets: fn(&ServiceKey, &V) -> Vec<ServiceKey>,
    loaded: Arc<PersistentMap<ServiceKey, V>>,
    watches: HashMap<ServiceKey, Vec<Watch<Instances>>>,
}

/// Loads the instances behind the current exports and imports, and then follows their changes for as
/// long as `lifecycle` runs.
pub(super) async fn start(
    mesh: &Mesh,
    local: &Watch<ExportView>,
    peers: &Watch<Vec<PeerBundle>>,
    imports: &Watch<ServiceSet>,
    lifecycle: &Lifecycle,
) -> Result<()> {
    let partition = mesh.partition_name().clone();
    let mut expansion = ExportExpansion::new(None);
    let exported = local.combine(peers, move |local, peers| {
        let has_consumer = !peers.is_empty()
            || (local.exports.audiences(&partition)).any(|audience| audience.peer.is_none());
        let services = has_consumer.then(|| expansion.update(local).clone());
        services.unwrap_or_default()
    });
    let exports = follow(mesh, exported, lifecycle, |service, routing| {
        // Another partition's callers run the discovery chain themselves, and name the service.
        let chain_targets = routing
            .iter()
            .flat_map(|routing| &routing.targets)
            .flatten();
        chain_targets.chain([service]).cloned().collect()
    });
    let imports = follow(mesh, imports.clone(), lifecycle, |service, ()| {
        vec![service.clone()]
    });
    tokio::try_join!(exports, imports).map(drop)
}

async fn follow<V: PartialEq + Send + Sync + 'static>(
    mesh: &Mesh,
    mut services: Watch<PersistentMap<ServiceKey, V>>,
    lifecycle: &Lifecycle,
    targets: fn(&ServiceKey, &V) -> Vec<ServiceKey>,
) -> Result<()> {
    let mut preloader = Preloader {
        catalog: mesh.catalog_part().clone(),
        targets,
        loaded: Arc::default(),
        watches: HashMap::new(),
    };
    let mut outcome = preloader.load(services.wait_for(|_| true).await).await;
    // Only an outage holds up the gateway's start. One service that the catalog refuses must not.
    if outcome.as_ref().is_err_and(|error| error.is_transient()) {
        return outcome;
    }
    lifecycle.spawn(async move {
        let mut backoff = Backoff::NEARBY;
        loop {
            if let Err(error) = outcome {
                log::limited!(warn, %error, "cannot watch a service that the gateway serves");
                backoff.wait().await;
            } else {
                backoff.reset();
                services.changed().await;
            }
            outcome = preloader.load(services.get()).await;
        }
    });
    Ok(())
}

impl<V: PartialEq> Preloader<V> {
    /// Opens and closes watches for the differences between `wanted` and what is loaded. If one cannot
    /// be opened, the others still are, and the next call tries again.
    async fn load(&mut self, wanted: Arc<PersistentMap<ServiceKey, V>>) -> Result<()> {
        let opening = wanted.changes_since(&self.loaded).map(|change| {
            let targets = change.new.map(|value| (self.targets)(change.key, value));
            let watches = targets.into_iter().flatten();
            let watches = try_join_all(watches.map(|target| self.catalog.mesh_instances(target)));
            let service = change.key.clone();
            async move { (service, watches.await) }
        });
        let opened = futures_util::future::join_all(opening.collect::<Vec<_>>()).await;
        let mut outcome = Ok(());
        for (service, watches) in opened {
            match watches {
                Ok(watches) => _ = self.watches.insert(service, watches),
                Err(error) => outcome = Err(error),
            }
        }
        if outcome.is_ok() {
            let changes = wanted.changes_since(&self.loaded);
            for removed in changes.filter(|change| change.new.is_none()) {
                self.watches.remove(removed.key);
            }
            self.loaded = wanted;
        }
        outcome
    }
}
