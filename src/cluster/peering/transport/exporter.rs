//! Watches everything that one peer should receive, and queues each change in that peer's
//! [`Session`].

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::{
    Stream, StreamExt, stream,
    stream::{AbortHandle, BoxStream, SelectAll},
};

use crate::{
    cluster::peering::{
        context::PeeringContext,
        gateways::AdvertisedGateways,
        protocol::{
            outbox::LazyResource,
            session::Session,
            wire::{
                ResourceId, ResourceType, encode,
                encode::{Encoded, ExportScope},
            },
        },
        state::{feeds::ServiceFeed, record::PeeringKey},
    },
    model::{HostPort, Partition, ServiceKey, peering::status::gateway_problem_subject},
    policy::exports::view::{ExportedServices, ServiceRouting},
    runtime::{
        backoff::Backoff,
        error::{Error, Result},
    },
    tls::bundle::TrustBundle,
};

/// The delays between attempts to watch a service in the catalog. They are long because every
/// exported service of every stream retries separately, which multiplies the load on the catalog.
const CATALOG_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));

const LACKS_GATEWAY: &str =
    "peers cannot call it, because this cluster has no mesh gateway for this peer";
const LACKS_TUNNELS: &str = "the peer cannot call it, because this cluster's gateways only dial out, \
                             and the peer does not support tunnels (it is Consul, or an older meshpact)";
const LACKS_NAMESPACES: &str = "not sent, because the peer may have no namespaces; if it has, give the \
                                peering the metadata namespaces=true";

/// The sending side of one stream. The stream's driver waits for an event with
/// [`next`](Self::next), and passes the event to [`apply`](Self::apply).
pub(super) struct Exporter {
    context: Arc<PeeringContext>,
    partition: Partition,
    export_scope: Arc<ExportScope>,
    events: SelectAll<BoxStream<'static, ExportEvent>>,
    services: BTreeMap<ServiceKey, ExportedService>,
    /// The plan that `services` follows, or `None` until the first one has arrived.
    plan: Option<Arc<ExportedServices>>,
    /// Whether the peer can tell `shop/cart` from `cart`. Consul's Community Edition would mix them up.
    peer_has_namespaces: bool,
    gateways: Arc<AdvertisedGateways>,
    /// The sorted, qualified names of the services that are currently exported.
    pub(crate) exported_names: Vec<String>,
}

/// The exporter's state for one service.
struct ExportedService {
    /// Stops the service's events when the service is no longer exported.
    watcher: AbortHandle,
    /// Whether any instance accepts mesh connections, or `None` until the catalog has responded.
    in_mesh: Option<bool>,
    /// The service's routing, or the reason why peers cannot send requests to it.
    routing: Result<ServiceRouting>,
}

/// A change to something that the peer should receive.
pub(super) enum ExportEvent {
    Roots(Arc<TrustBundle>),
    Gateways(Arc<AdvertisedGateways>),
    Addresses(Vec<HostPort>),
    /// The set of exported services, or the routing of one of them, has changed.
    Plan(Arc<ExportedServices>),
    /// The instances of a service have changed.
    Instances(ServiceKey, LazyResource),
    /// The service now has (`true`) or lacks (`false`) an instance that accepts mesh connections.
    InMesh(ServiceKey, bool),
    /// The catalog could not start a watch on a service.
    CatalogFailed(ServiceKey, Error),
}

impl Exporter {
    /// Starts watching what is exported to the peer `key`. `advertise_addresses` says whether to
    /// send the peer the addresses at which to dial us. Only the acceptor sets it, because only the
    /// acceptor is dialed.
    pub(crate) async fn new(
        context: &Arc<PeeringContext>,
        key: &PeeringKey,
        advertise_addresses: bool,
    ) -> Result<Self> {
        let local = &context.local;
        let plan = local.exports.services(&key.partition, key.scope()).await?;
        let gateways = context.watch_advertised_gateways(key).await?;
        let addresses = context.watch_advertised_addresses(key).await?;
        let addresses =
            addresses
                .into_stream()
                .take(if advertise_addresses { usize::MAX } else { 0 });
        let roots = local.roots.get();
        Ok(Self {
            context: context.clone(),
            partition: key.partition.clone(),
            export_scope: Arc::new(ExportScope {
                trust_domain: roots.trust_domain().clone(),
                id_mapping: roots.id_mapping().clone(),
                datacenter: local.datacenter.clone(),
                consumer: key.name.clone(),
            }),
            gateways: gateways.get(),
            events: stream::select_all([
                local
                    .roots
                    .clone()
                    .into_stream()
                    .map(ExportEvent::Roots)
                    .boxed(),
                addresses
                    .map(|advertised| ExportEvent::Addresses(advertised.addresses.clone()))
                    .boxed(),
                gateways.into_stream().map(ExportEvent::Gateways).boxed(),
                plan.into_stream().map(ExportEvent::Plan).boxed(),
            ]),
            services: BTreeMap::new(),
            plan: None,
            peer_has_namespaces: false,
            exported_names: Vec::new(),
        })
    }

    /// Waits for the next change. This method is cancel safe.
    pub(crate) async fn next(&mut self) -> Option<ExportEvent> {
        self.events.next().await
    }

    /// Queues the resources that `event` affects in `session`.
    pub(crate) fn apply(&mut self, event: ExportEvent, session: &mut Session) {
        match event {
            ExportEvent::Roots(roots) => {
                let partition = self.partition.clone();
                session.upsert(
                    ResourceType::Bundle.into(),
                    LazyResource::new(move || encode::bundle(&roots, &partition)),
                );
            }
            ExportEvent::Gateways(gateways) => {
                if gateways.has_dial_out_gateway {
                    session.subscribe_to_gateways();
                }
                let addresses = gateways.tunnel_addresses();
                session.upsert(
                    ResourceType::Gateways.into(),
                    LazyResource::new(move || encode::addresses(&addresses)),
                );
                self.gateways = gateways;
                for service in self.services.keys() {
                    self.export_sidecars(service, session);
                }
            }
            // Never send an empty list, which would leave the dialer with no address to dial.
            ExportEvent::Addresses(addresses) if addresses.is_empty() => {}
            ExportEvent::Addresses(addresses) => {
                session.upsert(
                    ResourceType::Addresses.into(),
                    LazyResource::new(move || encode::addresses(&addresses)),
                );
            }
            ExportEvent::Plan(plan) => self.apply_plan(plan, session),
            ExportEvent::Instances(service, resource) => {
                if self.services.contains_key(&service) {
                    session.upsert(service_resource_id(&service), resource);
                }
            }
            ExportEvent::InMesh(service, in_mesh) => {
                if let Some(exported) = self.services.get_mut(&service) {
                    exported.in_mesh = Some(in_mesh);
                }
                self.export_sidecars(&service, session);
            }
            ExportEvent::CatalogFailed(service, error) => session
                .report
                .set(&service.qualified_name(), Some(error.to_string())),
        }
    }

    /// Returns whether the peer is told to call this cluster through the tunnels of its dial-out
    /// gateways.
    pub(crate) fn uses_tunnels(&self, session: &Session) -> bool {
        self.gateways.has_dial_out_gateway && session.peer_supports_tunnels() == Some(true)
    }

    /// Starts or stops sending the services outside the default namespace.
    pub(crate) fn set_peer_has_namespaces(&mut self, has_namespaces: bool, session: &mut Session) {
        if std::mem::replace(&mut self.peer_has_namespaces, has_namespaces) != has_namespaces
            && let Some(plan) = self.plan.clone()
        {
            let services = plan.keys().filter(|it| !it.namespace.is_default());
            let services = services.map(|service| (service, plan.get(service)));
            self.update_services(services, false, session);
        }
    }

    fn apply_plan(&mut self, plan: Arc<ExportedServices>, session: &mut Session) {
        let previous = self.plan.replace(plan.clone());
        let is_first = previous.is_none();
        let previous = previous.unwrap_or_default();
        let changes = plan.changes_since(&previous);
        self.update_services(changes.map(|it| (it.key, it.new)), is_first, session);
    }

    /// Starts, updates or withdraws each of `services`, whose routing is `None` if it is no longer
    /// exported. Queues the service list if that changes it, or if the list `is_first`.
    fn update_services<'a>(
        &mut self,
        services: impl Iterator<Item = (&'a ServiceKey, Option<&'a Result<ServiceRouting>>)>,
        is_first: bool,
        session: &mut Session,
    ) {
        let mut added = Vec::new();
        let mut withdrawn = Vec::new();
        for (service, routing) in services {
            let fits_peer = self.peer_has_namespaces || service.namespace.is_default();
            match (
                routing.filter(|_| fits_peer),
                self.services.get_mut(service),
            ) {
                (Some(routing), Some(exported)) => {
                    exported.routing = routing.clone();
                    self.export_sidecars(service, session);
                }
                (Some(routing), None) => {
                    session.report.set(&service.qualified_name(), None);
                    self.start_exporting(service, routing.clone());
                    added.push(service.qualified_name());
                }
                (None, _) => {
                    self.withdraw(service, session);
                    withdrawn.push(service.qualified_name());
                    let problem = routing.map(|_| LACKS_NAMESPACES.into());
                    session.report.set(&service.qualified_name(), problem);
                }
            }
        }
        if !is_first && added.is_empty() && withdrawn.is_empty() {
            return;
        }
        let names = &mut self.exported_names;
        // From the end, so that withdrawing everything moves nothing.
        for name in withdrawn.into_iter().rev() {
            if let Ok(position) = names.binary_search(&name) {
                names.remove(position);
            }
        }
        added.sort();
        for name in added {
            names.insert(names.partition_point(|other| *other < name), name);
        }
        let list = encode::list(names);
        session.upsert(ResourceType::List.into(), LazyResource::new(move || list));
    }

    fn start_exporting(&mut self, service: &ServiceKey, routing: Result<ServiceRouting>) {
        let (events, watcher) =
            stream::abortable(watch_service(self.context.clone(), service.clone()));
        self.events.push(events.boxed());
        let exported = ExportedService {
            watcher,
            in_mesh: None,
            routing,
        };
        self.services.insert(service.clone(), exported);
    }

    fn withdraw(&mut self, service: &ServiceKey, session: &mut Session) {
        if let Some(exported) = self.services.remove(service) {
            exported.watcher.abort();
        }
        session.withdraw(&service_resource_id(service), &sidecar_resource_id(service));
        session.report.set(&gateway_problem_subject(service), None);
    }

    /// Queues the service's `<name>-sidecar-proxy` resource, which points the peer at our mesh
    /// gateways.
    ///
    /// The resource is empty if the service cannot be reached through the mesh. The empty resource
    /// is still sent, because the peer may hold sidecars from an earlier stream, and a service list
    /// that still names the service would not remove them.
    fn export_sidecars(&self, service: &ServiceKey, session: &mut Session) {
        let Some(ExportedService {
            in_mesh: Some(in_mesh),
            routing,
            ..
        }) = self.services.get(service)
        else {
            return;
        };
        // A service with no mesh instances of its own is still reachable if it has a discovery
        // chain, which can route requests to other services.
        let reachable_routing = routing
            .clone()
            .ok()
            .filter(|routing| *in_mesh || routing.targets.is_some());
        let with_tunnel = self.uses_tunnels(session);
        let has_gateway = with_tunnel || !self.gateways.listening.is_empty();
        let problem = match routing {
            Err(error) => Some(format!("peers cannot call it: {error}")),
            Ok(_) if has_gateway || reachable_routing.is_none() => None,
            Ok(_) if self.gateways.has_dial_out_gateway => Some(LACKS_TUNNELS.into()),
            Ok(_) => Some(LACKS_GATEWAY.into()),
        };
        session
            .report
            .set(&gateway_problem_subject(service), problem);
        let key = service.clone();
        let gateways = self.gateways.clone();
        let export_scope = self.export_scope.clone();
        let encode = move || {
            reachable_routing.map_or_else(Encoded::default, |routing| {
                let listening = &gateways.listening;
                encode::synthetic_sidecars(&key, &routing, listening, with_tunnel, &export_scope)
            })
        };
        session.upsert(sidecar_resource_id(service), LazyResource::new(encode));
    }
}

/// Returns the events of one service. If the catalog cannot start the watch, the stream yields the
/// error and tries again.
fn watch_service(
    context: Arc<PeeringContext>,
    service: ServiceKey,
) -> impl Stream<Item = ExportEvent> {
    let attempts = stream::unfold((CATALOG_BACKOFF, false), move |(mut backoff, is_retry)| {
        let context = context.clone();
        let service = service.clone();
        async move {
            if is_retry {
                backoff.wait().await;
            }
            let local = &context.local;
            let feed = context
                .feeds
                .get(&*local.catalog, &local.datacenter, &service)
                .await;
            let events = match feed {
                Ok(feed) => feed_events(feed, service).boxed(),
                Err(error) => stream::iter([ExportEvent::CatalogFailed(service, error)]).boxed(),
            };
            Some((events, (backoff, true)))
        }
    });
    // The events of a successful attempt never end, so only a failure leads to another attempt.
    attempts.flatten()
}

/// Returns the current state of `feed` and every later change. The stream never ends.
fn feed_events(feed: Arc<ServiceFeed>, service: ServiceKey) -> impl Stream<Item = ExportEvent> {
    let key = service.clone();
    let instances =
        feed.instances.clone().into_stream().map(move |resource| {
            ExportEvent::Instances(key.clone(), LazyResource::clone(&resource))
        });
    // This closure owns the feed, which keeps the feed cached for other streams to share.
    let in_mesh = feed
        .in_mesh
        .clone()
        .into_stream()
        .map(move |_| ExportEvent::InMesh(service.clone(), *feed.in_mesh.get()));
    stream::select(instances, in_mesh)
}

fn service_resource_id(service: &ServiceKey) -> ResourceId {
    ResourceId::service(service.qualified_name())
}

fn sidecar_resource_id(service: &ServiceKey) -> ResourceId {
    service_resource_id(&service.with_name(service.name.sidecar()))
}
