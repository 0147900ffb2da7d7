//! Follows what one peer should be sent, and offers it to that peer's session.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::{
    StreamExt, stream,
    stream::{AbortHandle, BoxStream, SelectAll},
};

use crate::{
    cluster::peering::{
        context::PeeringContext,
        protocol::{
            outbox::Offer,
            session::Session,
            wire::{
                ResourceId, ResourceType, encode,
                encode::{Encoded, Offering, Parties},
            },
        },
        state::record::PeeringKey,
    },
    mesh::configured,
    model::{HostPort, Partition, Scope, ServiceKey, instance::Instances},
    policy::config_snapshot::ConfigReader,
    runtime::{
        backoff::Backoff,
        error::{Error, Result},
        watch::Watch,
    },
    tls::bundle::TrustBundle,
};

pub(super) struct Exporter {
    engine: Arc<PeeringContext>,
    partition: Partition,
    parties: Arc<Parties>,
    events: SelectAll<BoxStream<'static, Event>>,
    services: BTreeMap<ServiceKey, Exported>,
    gateways: Arc<Instances>,
    pub(crate) names: Arc<[String]>,
}

struct Exported {
    feed: AbortHandle,
    /// `None` until the catalog has answered.
    in_mesh: Option<bool>,
    offering: Result<Offering>,
}

pub(super) enum Event {
    Roots(Arc<TrustBundle>),
    Gateways(Arc<Instances>),
    Addresses(Vec<HostPort>),
    Selection(Arc<ExportPlan>),
    Plain(ServiceKey, Offer),
    InMesh(ServiceKey, bool),
    CatalogFailed(ServiceKey, Error),
}

/// What is exported, each with how it is called, or why it cannot be.
type ExportPlan = BTreeMap<ServiceKey, Result<Offering>>;

impl Exporter {
    /// Only the side that is dialed `announces` its addresses.
    pub(crate) async fn new(
        engine: &Arc<PeeringContext>,
        key: &PeeringKey,
        announces: bool,
    ) -> Result<Self> {
        let (local, audience, partition) = (&engine.local, key.scope(), key.partition.clone());
        let rules =
            configured::effective_exports(&*local.exports, &*local.config, &partition).await?;
        let registered = local
            .catalog
            .services(Scope::new(partition.clone(), None))
            .await?;
        let (gateways, addresses) = (
            engine.gateways_for(key).await?,
            engine.addresses_for(key).await?,
        );
        let selection = rules.combine(&registered, move |exports, registered| {
            let with_offering = |service: ServiceKey| {
                let protocol = exports.routing.rules.protocol(&service);
                let ends = exports.routing.ends_of(&service).cloned().transpose();
                (service, ends.map(|ends| Offering { protocol, ends }))
            };
            exports
                .selected(&audience, &partition, registered)
                .into_iter()
                .map(with_offering)
                .collect()
        });
        let addresses = values(addresses).take(if announces { usize::MAX } else { 0 });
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
                addresses
                    .map(|addresses| Event::Addresses(addresses.0.clone()))
                    .boxed(),
                values(gateways).map(Event::Gateways).boxed(),
                values(selection).map(Event::Selection).boxed(),
            ]),
            services: BTreeMap::new(),
            names: Arc::default(),
        })
    }

    /// Cancel safe.
    pub(crate) async fn next(&mut self) -> Option<Event> {
        self.events.next().await
    }

    pub(crate) fn apply(&mut self, event: Event, session: &mut Session) {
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
                self.services
                    .keys()
                    .for_each(|service| self.offer_sidecar(service, session));
            }
            // An empty list would leave the dialer with nowhere to go.
            Event::Addresses(addresses) if addresses.is_empty() => {}
            Event::Addresses(addresses) => {
                session.offer(
                    ResourceType::Addresses.into(),
                    Offer::new(move || encode::addresses(&addresses)),
                );
            }
            Event::Selection(selection) => self.select(&selection, session),
            Event::Plain(service, offer) if self.services.contains_key(&service) => {
                session.offer(plain_id(&service), offer)
            }
            Event::InMesh(service, in_mesh) => {
                self.services
                    .entry(service.clone())
                    .and_modify(|exported| exported.in_mesh = Some(in_mesh));
                self.offer_sidecar(&service, session);
            }
            Event::CatalogFailed(service, error) => session
                .report
                .set(&service.qualified_name(), Some(error.to_string())),
            Event::Plain(..) => {}
        }
    }

    fn select(&mut self, selection: &ExportPlan, session: &mut Session) {
        for (service, exported) in self
            .services
            .extract_if(.., |service, _| !selection.contains_key(service))
        {
            exported.feed.abort();
            session.withdraw(&plain_id(&service), &sidecar_id(&service));
            session.report.set(&gateway_subject(&service), None);
        }
        for (service, offering) in selection {
            let exported = self.services.entry(service.clone()).or_insert_with(|| {
                let (events, feed) =
                    stream::abortable(follow(self.engine.clone(), service.clone()));
                self.events.push(events.boxed());
                Exported {
                    feed,
                    in_mesh: None,
                    offering: offering.clone(),
                }
            });
            if exported.offering != *offering {
                exported.offering = offering.clone();
                self.offer_sidecar(service, session);
            }
        }
        let mut names: Vec<String> = self
            .services
            .keys()
            .map(ServiceKey::qualified_name)
            .collect();
        names.sort();
        self.names = names.into();
        let names = self.names.clone();
        session.offer(
            ResourceType::List.into(),
            Offer::new(move || encode::list(&names)),
        );
    }

    /// Empty if the service is not in the mesh. That is sent too, because the peer may hold an entry
    /// from an earlier stream, and the list would not remove it.
    fn offer_sidecar(&self, service: &ServiceKey, session: &mut Session) {
        let Some(Exported {
            in_mesh: Some(in_mesh),
            offering,
            ..
        }) = self.services.get(service)
        else {
            return;
        };
        let callable = offering
            .clone()
            .ok()
            .filter(|offering| *in_mesh || offering.ends.is_some());
        let problem = match offering {
            Err(error) => Some(format!("peers cannot call it: {error}")),
            Ok(_) => (callable.is_some() && self.gateways.is_empty()).then(|| {
                "peers cannot call it, because this cluster has no mesh gateway for this peer"
                    .into()
            }),
        };
        session.report.set(&gateway_subject(service), problem);
        let (key, gateways, parties) =
            (service.clone(), self.gateways.clone(), self.parties.clone());
        let encode = move || {
            callable.map_or_else(Encoded::default, |offering| {
                encode::synthetic(&key, &offering, &gateways, &parties)
            })
        };
        session.offer(sidecar_id(service), Offer::new(encode));
    }
}

/// The events of one service. If the catalog cannot answer, that is reported and it is asked again.
fn follow(
    engine: Arc<PeeringContext>,
    service: ServiceKey,
) -> impl futures_util::Stream<Item = Event> {
    let attempts = stream::iter(0..u32::MAX).then(move |failures| {
        let (engine, service) = (engine.clone(), service.clone());
        async move {
            if failures > 0 {
                tokio::time::sleep(
                    Backoff::new(Duration::from_millis(100), Duration::from_secs(10))
                        .delay_after(failures),
                )
                .await;
            }
            let feed = match engine
                .feeds
                .get(&*engine.local.catalog, &engine.local.datacenter, &service)
                .await
            {
                Ok(feed) => feed,
                Err(error) => return stream::iter([Event::CatalogFailed(service, error)]).boxed(),
            };
            let key = service.clone();
            let plain = values(feed.plain.clone())
                .map(move |offer| Event::Plain(key.clone(), Offer::clone(&offer)));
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
        let value = if first {
            watch.wait_for(|_| true).await
        } else {
            watch.changed().await
        };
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
