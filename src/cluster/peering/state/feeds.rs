//! The encoded instances of each exported service, shared by the streams of all peers.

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

/// The feeds in use, so that a service is watched and encoded once however many peers get it.
#[derive(Default)]
pub(crate) struct ServiceFeeds(Mutex<HashMap<ServiceKey, Weak<ServiceFeed>>>);

impl ServiceFeeds {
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
        let encoded = Watch::compile(instances, move |instances| {
            let key = key.clone();
            let datacenter = datacenter.clone();
            LazyResource::new(move || encode::service_instances(&key, &instances, &datacenter))
        });
        let mut feeds = self.0.lock();
        if feeds.len() == feeds.capacity() {
            feeds.retain(|_, feed| feed.strong_count() > 0);
        }
        let entry = feeds.entry(service.clone()).or_default();
        let feed = entry.upgrade().unwrap_or_else(|| {
            Arc::new(ServiceFeed {
                instances: encoded,
                in_mesh,
            })
        });
        *entry = Arc::downgrade(&feed);
        Ok(feed)
    }
}

pub(crate) struct ServiceFeed {
    pub(crate) instances: Watch<LazyResource>,
    pub(crate) in_mesh: Watch<bool>,
}
