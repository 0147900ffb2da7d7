//! The feeds of the exported services, which the streams of all peers share.
//!
//! A *feed* is a pair of catalog watches on one service: its encoded instances, and whether the
//! service accepts mesh connections.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use crate::{
    cluster::peering::protocol::{outbox::LazyResource, wire::encode},
    model::{Datacenter, ServiceKey},
    parts::catalog::Catalog,
    runtime::{error::Result, watch::Watch},
};

/// A cache of the feeds that are in use, so that a service is watched and encoded once however many
/// peers import it.
#[derive(Default)]
pub(crate) struct ServiceFeeds(Mutex<HashMap<ServiceKey, Weak<ServiceFeed>>>);

impl ServiceFeeds {
    /// Returns the feed of `service`, and starts watching the catalog if no stream has the feed
    /// yet.
    pub(crate) async fn get(
        &self,
        catalog: &dyn Catalog,
        datacenter: &Datacenter,
        service: &ServiceKey,
    ) -> Result<Arc<ServiceFeed>> {
        if let Some(feed) = self.0.lock().get(service).and_then(Weak::upgrade) {
            return Ok(feed);
        }
        let datacenter = datacenter.clone();
        let in_mesh = catalog
            .mesh_instances(service.clone())
            .await?
            .map(|instances| !instances.is_empty());
        let instances = catalog.instances(service.clone()).await?;
        let key = service.clone();
        let encoded_instances = Watch::derive_always(instances, move |instances| {
            let key = key.clone();
            let datacenter = datacenter.clone();
            LazyResource::new(move || encode::service_instances(&key, &instances, &datacenter))
        });
        let mut feeds = self.0.lock();
        // Remove unused entries only when the map would otherwise grow, to amortise the cost.
        if feeds.len() == feeds.capacity() {
            feeds.retain(|_, feed| feed.strong_count() > 0);
        }
        // Another stream may have created the feed while we waited for the catalog.
        let entry = feeds.entry(service.clone()).or_default();
        let feed = entry.upgrade().unwrap_or_else(|| {
            Arc::new(ServiceFeed {
                instances: encoded_instances,
                in_mesh,
            })
        });
        *entry = Arc::downgrade(&feed);
        Ok(feed)
    }
}

/// The watches on one exported service.
pub(crate) struct ServiceFeed {
    /// The service's instances, as a resource to send.
    pub(crate) instances: Watch<LazyResource>,
    /// Whether any instance accepts mesh connections, through a sidecar or natively.
    pub(crate) in_mesh: Watch<bool>,
}
