//! What a gateway lets through, compiled from the exports, the peerings and the catalog.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use tokio::sync::OnceCell;

use crate::{
    base::{
        error::{Quoted, Result, ensure, error},
        lifecycle::Phase,
        watch::{Permit, Watch},
    },
    catalog::Catalog,
    exports::ExportSet,
    mesh::Mesh,
    model::{HostPort, PeerName, ServiceKey, TrustDomain, sni::ExportedSni},
    routing::Balancer,
};

pub(super) struct Routes {
    view: Watch<View>,
    trust_domain: TrustDomain,
    catalog: Arc<dyn Catalog>,
}

struct View {
    phase: Phase,
    exports: Arc<ExportSet>,
    peers: HashSet<PeerName>,
    /// By folded name. `None` where a host's catalog has two that differ only in case.
    services: HashMap<ServiceKey, Option<Arc<Route>>>,
}

/// An exported service. Its instances are watched from its first connection until it is unexported.
struct Route {
    service: ServiceKey,
    instances: OnceCell<Watch<Instances>>,
}

pub(super) type Instances = Balancer<(HostPort, u16)>;

impl Routes {
    pub(super) async fn new(mesh: &Mesh, phase: &Watch<Phase>) -> Result<Self> {
        let (exports, registered) = (mesh.exports().watch().await?, mesh.catalog().services().await?);
        let peers = mesh
            .peerings()
            .bundles()
            .await?
            .map(|all| all.iter().map(|bundle| bundle.peer.clone()).collect::<HashSet<_>>());
        let held = (phase.clone(), exports.clone(), registered.clone(), peers.clone());
        let (partition, mut routes) =
            (mesh.parts.partition.clone(), HashMap::<ServiceKey, Arc<Route>>::new());
        let view = Watch::compile(&[phase, &exports, &registered, &peers], move || {
            let (phase, exports, registered, peers) =
                (*held.0.get(), held.1.get(), held.2.get(), held.3.get());
            let candidates: BTreeSet<ServiceKey> =
                registered.iter().cloned().chain(exports.named(&partition)).collect();
            let exported = candidates
                .into_iter()
                .filter(|service| exports.consumers().any(|peer| exports.covers(service, peer)));
            let route = |service: ServiceKey| {
                let new = || Arc::new(Route { service: service.clone(), instances: OnceCell::new() });
                (service.clone(), routes.remove(&service).unwrap_or_else(new))
            };
            routes = exported.map(route).collect();
            let mut services = HashMap::new();
            for (service, route) in &routes {
                services
                    .entry(service.folded())
                    .and_modify(|clash| *clash = None)
                    .or_insert_with(|| Some(route.clone()));
            }
            View { phase, exports, peers: HashSet::clone(&peers), services }
        });
        let trust_domain = mesh.identity().roots().await?.get().trust_domain().clone();
        Ok(Self { view, trust_domain, catalog: mesh.parts.catalog.clone() })
    }

    /// It reports the age of the routes too.
    pub(super) fn readiness(&self) -> Watch<bool> {
        self.view.map(|view| view.phase == Phase::Running)
    }

    /// Where a connection for the TLS server name `name` may go, and for how long.
    pub(super) async fn find(&self, name: &str) -> Result<(Arc<Instances>, Permit)> {
        let unknown = || error!(NotFound, "nothing is exported as {}", Quoted(name));
        let ExportedSni { service, consumer, .. } =
            ExportedSni::parse(name, &self.trust_domain).ok_or_else(unknown)?;
        let route = self.view.peek().services.get(&service).cloned().flatten().ok_or_else(unknown)?;
        let service = route.service.clone();
        let permit = self.view.permit(move |view| {
            view.phase.before(Phase::Stopped)?;
            let exported = view.peers.contains(&consumer) && view.exports.covers(&service, &consumer);
            ensure!(exported, Denied, "{service} is not exported to {consumer}");
            Ok(())
        })?;
        let instances = route.instances.get_or_try_init(|| self.watch_instances(&route.service)).await?;
        Ok((instances.get(), permit))
    }

    async fn watch_instances(&self, service: &ServiceKey) -> Result<Watch<Instances>> {
        let instances = self.catalog.mesh_instances(service.clone()).await?;
        Ok(Watch::compile(&[&instances.clone()], move || {
            let instances = instances.get();
            let healthy = instances.iter().filter(|instance| instance.weight() > 0);
            let addresses =
                healthy.filter_map(|instance| Some((instance.address().ok()?, instance.weight())));
            Balancer::new(addresses.collect(), |(_, weight)| *weight)
        }))
    }
}
