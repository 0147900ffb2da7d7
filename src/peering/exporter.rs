//! Follows what one peer should be sent, and offers it to that peer's session.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::{
    StreamExt,
    stream::{self, AbortHandle, BoxStream, SelectAll},
};
use parking_lot::Mutex;

use super::{
    engine::Engine,
    outbox::Offer,
    record::PeeringKey,
    session::Session,
    wire::{
        ResourceId, ResourceType,
        encode::{self, Encoded, Parties},
    },
};
use crate::{
    base::{
        clock,
        error::{Error, Result},
        watch::Watch,
    },
    catalog::Instances,
    exports,
    identity::TrustBundle,
    model::{Partition, Scope, ServiceKey},
};

/// The feeds in use, so that a service is watched and encoded once however many peers get it.
#[derive(Default)]
pub(super) struct Feeds(Mutex<HashMap<ServiceKey, Weak<Feed>>>);

struct Feed {
    plain: Watch<Offer>,
    in_mesh: Watch<bool>,
}

pub(super) struct Exporter {
    engine: Arc<Engine>,
    partition: Partition,
    parties: Arc<Parties>,
    events: SelectAll<BoxStream<'static, Event>>,
    services: BTreeMap<ServiceKey, Exported>,
    withheld: BTreeSet<ServiceKey>,
    gateways: Arc<Instances>,
    pub(super) names: Arc<[String]>,
}

struct Exported {
    feed: AbortHandle,
    /// `None` until the catalog has answered.
    in_mesh: Option<bool>,
}

pub(super) enum Event {
    Roots(Arc<TrustBundle>),
    Gateways(Arc<Instances>),
    Selection(Arc<Selection>),
    Plain(ServiceKey, Offer),
    InMesh(ServiceKey, bool),
    CatalogFailed(ServiceKey, Error),
}

#[derive(PartialEq)]
pub(super) struct Selection {
    exported: BTreeSet<ServiceKey>,
    withheld: BTreeSet<ServiceKey>,
}

impl Exporter {
    pub(super) async fn new(engine: &Arc<Engine>, key: &PeeringKey) -> Result<Self> {
        let local = &engine.local;
        let PeeringKey { partition, name } = key.clone();
        let rules = exports::effective(&*local.exports, &*local.config, &partition).await?;
        let registered = local.catalog.services(Scope::new(partition.clone(), None)).await?;
        let gateways = local.catalog.gateways(partition.clone()).await?;
        let selection = rules.combine(&registered, move |rules, registered| {
            let selected = rules.selected(&name, &partition, registered).into_iter();
            let (withheld, exported) = selected.partition(|service| rules.is_withheld(service));
            Selection { exported, withheld }
        });
        let trust_domain = local.roots.get().trust_domain().clone();
        Ok(Self {
            engine: engine.clone(),
            partition: key.partition.clone(),
            parties: Arc::new(Parties {
                trust_domain,
                datacenter: local.datacenter.clone(),
                consumer: key.name.clone(),
            }),
            gateways: gateways.get(),
            events: stream::select_all([
                values(local.roots.clone()).map(Event::Roots).boxed(),
                values(gateways).map(Event::Gateways).boxed(),
                values(selection).map(Event::Selection).boxed(),
            ]),
            services: BTreeMap::new(),
            withheld: BTreeSet::new(),
            names: Arc::default(),
        })
    }

    /// Cancel safe.
    pub(super) async fn next(&mut self) -> Option<Event> {
        self.events.next().await
    }

    pub(super) fn apply(&mut self, event: Event, session: &mut Session) {
        match event {
            Event::Roots(roots) => {
                let partition = self.partition.clone();
                session.offer(
                    ResourceType::Bundle.into(),
                    Offer::new(move || encode::bundle(&roots, &partition)),
                );
            }
            Event::Gateways(gateways) => {
                self.gateways = gateways;
                self.services.keys().for_each(|service| self.offer_sidecar(service, session));
            }
            Event::Selection(selection) => self.select(&selection, session),
            Event::Plain(service, offer) if self.services.contains_key(&service) => {
                session.offer(plain_id(&service), offer)
            }
            Event::InMesh(service, in_mesh) => {
                self.services.entry(service.clone()).and_modify(|exported| exported.in_mesh = Some(in_mesh));
                self.offer_sidecar(&service, session);
            }
            Event::CatalogFailed(service, error) => {
                session.report.set(&service.qualified_name(), Some(error.to_string()))
            }
            Event::Plain(..) => {}
        }
    }

    fn select(&mut self, selection: &Selection, session: &mut Session) {
        for (service, exported) in
            self.services.extract_if(.., |service, _| !selection.exported.contains(service))
        {
            exported.feed.abort();
            session.withdraw(&plain_id(&service), &sidecar_id(&service));
            session.report.set(&gateway_subject(&service), None);
        }
        for service in &selection.exported {
            self.services.entry(service.clone()).or_insert_with(|| {
                let (events, feed) = stream::abortable(follow(self.engine.clone(), service.clone()));
                self.events.push(events.boxed());
                Exported { feed, in_mesh: None }
            });
        }
        for service in self.withheld.symmetric_difference(&selection.withheld) {
            let reason = "not exported, because only tcp services cross a peering";
            session
                .report
                .set(&service.qualified_name(), selection.withheld.contains(service).then(|| reason.into()));
        }
        self.withheld.clone_from(&selection.withheld);
        let mut names: Vec<String> = self.services.keys().map(ServiceKey::qualified_name).collect();
        names.sort();
        self.names = names.into();
        let names = self.names.clone();
        session.offer(ResourceType::List.into(), Offer::new(move || encode::list(&names)));
    }

    /// Empty if the service is not in the mesh. That is sent too, because the peer may hold an entry
    /// from an earlier stream, and the list would not remove it.
    fn offer_sidecar(&self, service: &ServiceKey, session: &mut Session) {
        let Some(in_mesh) = self.services.get(service).and_then(|exported| exported.in_mesh) else { return };
        let problem = "peers cannot call it, because this cluster has no mesh gateway";
        session
            .report
            .set(&gateway_subject(service), (in_mesh && self.gateways.is_empty()).then(|| problem.into()));
        let (key, gateways, parties) = (service.clone(), self.gateways.clone(), self.parties.clone());
        let encode =
            move || if in_mesh { encode::synthetic(&key, &gateways, &parties) } else { Encoded::default() };
        session.offer(sidecar_id(service), Offer::new(encode));
    }
}

impl Feeds {
    async fn get(&self, engine: &Engine, service: &ServiceKey) -> Result<Arc<Feed>> {
        if let Some(feed) = self.0.lock().get(service).and_then(Weak::upgrade) {
            return Ok(feed);
        }
        let (catalog, datacenter) = (&engine.local.catalog, engine.local.datacenter.clone());
        let in_mesh = catalog.mesh_instances(service.clone()).await?.map(|instances| !instances.is_empty());
        let (instances, key) = (catalog.instances(service.clone()).await?, service.clone());
        let plain = Watch::compile(&[&instances.clone()], move || {
            let (key, instances, datacenter) = (key.clone(), instances.get(), datacenter.clone());
            Offer::new(move || encode::plain(&key, &instances, &datacenter))
        });
        let mut feeds = self.0.lock();
        if feeds.len() == feeds.capacity() {
            feeds.retain(|_, feed| feed.strong_count() > 0);
        }
        let entry = feeds.entry(service.clone()).or_default();
        let feed = entry.upgrade().unwrap_or_else(|| Arc::new(Feed { plain, in_mesh }));
        *entry = Arc::downgrade(&feed);
        Ok(feed)
    }
}

/// The events of one service. If the catalog cannot answer, that is reported and it is asked again.
fn follow(engine: Arc<Engine>, service: ServiceKey) -> impl futures_util::Stream<Item = Event> {
    let attempts = stream::iter(0..u32::MAX).then(move |failures| {
        let (engine, service) = (engine.clone(), service.clone());
        async move {
            if failures > 0 {
                tokio::time::sleep(clock::backoff(
                    Duration::from_millis(100),
                    Duration::from_secs(10),
                    failures,
                ))
                .await;
            }
            let feed = match engine.feeds.get(&engine, &service).await {
                Ok(feed) => feed,
                Err(error) => return stream::iter([Event::CatalogFailed(service, error)]).boxed(),
            };
            let key = service.clone();
            let plain =
                values(feed.plain.clone()).map(move |offer| Event::Plain(key.clone(), Offer::clone(&offer)));
            // Holds the feed, which keeps it shared.
            let in_mesh = values(feed.in_mesh.clone())
                .map(move |_| Event::InMesh(service.clone(), *feed.in_mesh.get()));
            stream::select(plain, in_mesh).boxed()
        }
    });
    attempts.flatten()
}

/// The current value, then each change.
fn values<T: Send + Sync + 'static>(watch: Watch<T>) -> impl futures_util::Stream<Item = Arc<T>> {
    stream::unfold((watch, true), async |(mut watch, first)| {
        let value = if first { watch.wait_for(|_| true).await } else { watch.changed().await };
        Some((value, (watch, false)))
    })
}

/// Apart from the service's own name, whose problem is cleared whenever it is sent.
fn gateway_subject(service: &ServiceKey) -> String {
    format!("gateway for {}", service.qualified_name())
}

fn plain_id(service: &ServiceKey) -> ResourceId {
    ResourceId::service(service.qualified_name())
}

fn sidecar_id(service: &ServiceKey) -> ResourceId {
    plain_id(&service.sibling(service.name.sidecar()))
}
