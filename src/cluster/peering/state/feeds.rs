//! The feeds of the exported services, which the streams of all peers share.
//!
//! A *feed* is a pair of catalog watches on one service: its encoded instances, and whether the
//! service accepts mesh connections.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{
    cluster::peering::protocol::{outbox::LazyResource, wire::encode::ServiceEncoder},
    model::{Datacenter, ServiceKey},
    parts::catalog::Catalog,
    runtime::{error::Result, watch::Watch, weak_cache::WeakCache},
};

/// A cache of the feeds that are in use, so that a service is watched and encoded once however many
/// peers import it.
#[derive(Default)]
pub(crate) struct ServiceFeeds(WeakCache<ServiceKey, ServiceFeed>);

impl ServiceFeeds {
    /// Returns the feed of `service`, and starts watching the catalog if no stream has the feed
    /// yet.
    pub(crate) async fn get(
        &self,
        catalog: &dyn Catalog,
        datacenter: &Datacenter,
        service: &ServiceKey,
    ) -> Result<Arc<ServiceFeed>> {
        let watches = async {
            let mesh_instances = catalog.mesh_instances(service.clone()).await?;
            Ok((mesh_instances, catalog.instances(service.clone()).await?))
        };
        let feed = self
            .0
            .get_or_open(service.clone(), watches, |(mesh, instances)| {
                let encoder = Arc::new(Mutex::new(ServiceEncoder::new(service, datacenter)));
                ServiceFeed {
                    in_mesh: mesh.map(|instances| !instances.is_empty()),
                    instances: Watch::derive_always(instances, move |instances| {
                        let encoder = encoder.clone();
                        LazyResource::new(move || encoder.lock().encode(instances))
                    }),
                }
            });
        feed.await
    }
}

/// The watches on one exported service.
pub(crate) struct ServiceFeed {
    /// The service's instances, as a resource to send.
    pub(crate) instances: Watch<LazyResource>,
    /// Whether any instance accepts mesh connections, through a sidecar or natively.
    pub(crate) in_mesh: Watch<bool>,
}
