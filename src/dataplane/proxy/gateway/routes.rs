//! What a gateway lets through, compiled from the exports, the peerings, the networks and the catalog.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

use super::siblings::Siblings;
use crate::{
    dataplane::workload::upstream::Upstreams,
    mesh::{Mesh, refusals::TokenStatus},
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Datacenter, Partition, PeerName, Protocol, Scope,
        ServiceKey, TrustDomain, name::SubsetName, peering::status::Peering, sni, sni::ExportedSni,
    },
    parts::peering_streams::StreamRoute,
    policy::{config_snapshot::ConfigReader, exports::set::ExportSet},
    runtime::{
        error::{Quoted, Result, ensure, error},
        lifecycle::Phase,
        watch::{Permit, Watch},
    },
    tls::bundle::PeerBundle,
};

/// How long a caller may know of an import before this gateway does.
const IMPORT_LAG: Duration = Duration::from_secs(2);

pub(super) struct Routes {
    view: Watch<RoutesView>,
    siblings: Siblings,
}

/// Leave to use a passage, for as long as both permits hold.
pub(super) struct AuthorizedRoute {
    pub(super) passage: GatewayRoute,
    pub(super) permit: Permit,
    /// The export of the partition that it leads to, if that is another.
    pub(super) export: Option<Permit>,
}

/// The listener at which a connection came in, and from where.
#[derive(Clone, Copy)]
pub(super) struct ConnectionInfo {
    pub(super) address: IpAddr,
    pub(super) source: IpAddr,
    /// Whether it is the one that the gateway was told to bind, and not one for a network.
    pub(super) is_main: bool,
}

/// Where a TLS server name leads.
#[derive(Clone)]
pub(super) enum GatewayRoute {
    Export {
        service: ServiceKey,
        consumer: PeerName,
        protocol: Protocol,
    },
    Internal {
        service: ServiceKey,
        subset: Option<SubsetName>,
    },
    Import(ServiceKey),
    /// Another partition's service, folded, with any subset in front of its name.
    Sibling(ServiceKey),
    /// A peering port. Several peerings can be with one cluster.
    Stream(Vec<StreamRoute>),
}

#[derive(Clone)]
struct RouteScope {
    trust_domain: TrustDomain,
    datacenter: Datacenter,
    partition: Partition,
    lists_siblings: bool,
}

struct RoutesView {
    place: RouteScope,
    phase: Phase,
    standing: TokenStatus,
    exports: Arc<ExportSet>,
    peers: Arc<Vec<PeerBundle>>,
    networks: Arc<Option<ConfigEntry>>,
    streams: Arc<Vec<StreamRoute>>,
    /// Folded.
    imports: Arc<HashSet<ServiceKey>>,
    /// By folded name. `None` where a host's catalog has two that differ only in case.
    services: Arc<HashMap<ServiceKey, Option<ServiceKey>>>,
}

impl Routes {
    pub(super) async fn new(
        mesh: &Mesh,
        phase: &Watch<Phase>,
        networks: &Watch<Option<ConfigEntry>>,
    ) -> Result<Self> {
        let trust_domain = mesh.identity().roots().await?.get().trust_domain().clone();
        let partition = mesh.partition_name().clone();
        let siblings = Siblings::new(mesh).await?;
        let place = RouteScope {
            trust_domain,
            datacenter: mesh.datacenter().clone(),
            partition: partition.clone(),
            lists_siblings: siblings.are_listed(),
        };
        let (exports, peers) = (
            mesh.exports().watch().await?,
            mesh.peerings().bundles().await?,
        );
        let streams = match mesh.streams_part() {
            Some(streams) => streams.routes(partition.clone()).await?,
            None => Watch::fixed(Vec::new()),
        };
        let (home, lists) = (
            partition.clone(),
            mesh.peerings().list().await?.map(|all| imported_names(all)),
        );
        let imports = lists.map(move |lists| import_keys(&home, lists));
        let standing = mesh.refusals().standing_of(&partition, None);
        let services = exports.combine(
            &mesh.catalog().services().await?,
            move |exports, registered| by_folded_name(exports, &partition, registered),
        );
        let access = (phase.clone(), standing, exports, peers, networks.clone());
        let destinations = (streams, imports, services);
        let view = Watch::compile(
            (access, destinations),
            move |((phase, standing, exports, peers, networks), (streams, imports, services))| {
                RoutesView {
                    place: place.clone(),
                    phase: *phase,
                    standing: *standing,
                    exports,
                    peers,
                    networks,
                    streams,
                    imports,
                    services,
                }
            },
        );
        Ok(Self { view, siblings })
    }

    /// It reports the age of the routes too.
    pub(super) fn readiness(&self) -> Watch<bool> {
        self.view
            .map(|view| view.phase == Phase::Running && view.standing == TokenStatus::Good)
    }

    /// Never returns. Has `arrivals` forget each service once it is unexported.
    pub(super) async fn tidy(&self, arrivals: &[&Upstreams]) {
        let mut changes = self.view.clone();
        loop {
            let view = changes.changed().await;
            let is_exported = |service: &ServiceKey| {
                view.peers
                    .iter()
                    .any(|it| view.exports.covers(service, &it.peer))
            };
            arrivals
                .iter()
                .for_each(|upstreams| upstreams.retain(is_exported));
        }
    }

    /// Where a connection for the TLS server name `name` may go, and for how long.
    pub(super) async fn find(&self, name: &str, door: ConnectionInfo) -> Result<AuthorizedRoute> {
        let passage = self.view.peek().passage(name);
        let passage =
            passage.ok_or_else(|| error!(NotFound, "nothing is reached as {}", Quoted(name)))?;
        if let GatewayRoute::Import(service) = &passage
            && self.view.peek().check_inside(door).is_ok()
        {
            _ = tokio::time::timeout(
                IMPORT_LAG,
                self.view
                    .clone()
                    .wait_for(|view| view.imports.contains(service)),
            )
            .await;
        }
        let kept = passage.clone();
        let permit = self.view.permit(move |view| view.allows(&kept, door))?;
        let export = match &passage {
            GatewayRoute::Sibling(named) => Some(Box::pin(self.siblings.permit(named)).await?),
            _ => None,
        };
        Ok(AuthorizedRoute {
            passage,
            permit,
            export,
        })
    }
}

impl GatewayRoute {
    pub(super) fn is_own_peering_port(&self) -> bool {
        matches!(self, Self::Stream(routes) if routes.iter().any(|route| route.is_own))
    }
}

impl RoutesView {
    fn passage(&self, name: &str) -> Option<GatewayRoute> {
        let RouteScope {
            trust_domain,
            datacenter,
            partition,
            ..
        } = &self.place;
        if let Some(ExportedSni {
            service, consumer, ..
        }) =
            ExportedSni::parse(name, trust_domain).filter(|sni| sni.service.partition == *partition)
        {
            let service = self.services.get(&service)?.clone()?;
            return Some(GatewayRoute::Export {
                protocol: self.exports.routing.rules.protocol(&service),
                service,
                consumer,
            });
        }
        if let Some(named) = sni::parse_internal(name, datacenter, trust_domain) {
            return if named.partition == *partition {
                self.internal(&named)
            } else {
                Some(GatewayRoute::Sibling(named))
            };
        }
        // Nothing that a peer says can come before our own port, nor a token's name before an import.
        self.stream(name, true)
            .or_else(|| self.import(name))
            .or_else(|| self.stream(name, false))
    }

    fn stream(&self, name: &str, is_own: bool) -> Option<GatewayRoute> {
        let fits = |route: &&StreamRoute| {
            route.is_own == is_own && route.server_name.eq_ignore_ascii_case(name)
        };
        let routes: Vec<_> = self.streams.iter().filter(fits).cloned().collect();
        (!routes.is_empty()).then_some(GatewayRoute::Stream(routes))
    }

    fn import(&self, name: &str) -> Option<GatewayRoute> {
        self.peers.iter().find_map(|peer| {
            let theirs = ExportedSni::parse(name, peer.bundle.trust_domain())?.service;
            let scope = Scope::new(self.place.partition.clone(), Some(peer.peer.clone()));
            (theirs.partition == peer.exported_partition)
                .then(|| GatewayRoute::Import(scope.service(theirs.namespace, theirs.name)))
        })
    }

    /// `v1.web` is a service of that name or a subset of `web`. If it is both, it leads nowhere.
    fn internal(&self, named: &ServiceKey) -> Option<GatewayRoute> {
        let known = |folded: &ServiceKey| self.services.get(folded).cloned().flatten();
        let as_subset =
            as_subset(named, &self.exports, known).map(|(service, subset)| (service, Some(subset)));
        let (service, subset) = known(named).map(|service| (service, None)).xor(as_subset)?;
        Some(GatewayRoute::Internal { service, subset })
    }

    fn allows(&self, passage: &GatewayRoute, door: ConnectionInfo) -> Result<()> {
        self.phase.before(Phase::Stopped)?;
        self.standing.check_admits()?;
        let networks = Option::as_ref(&self.networks).and_then(ConfigEntry::as_networks);
        let is_open = door.is_main
            || networks.is_some_and(|networks| networks.containing(door.address).is_some());
        ensure!(
            is_open,
            Denied,
            "{} is no longer in a network",
            door.address
        );
        match passage {
            GatewayRoute::Export {
                service, consumer, ..
            } => {
                let exported = self.peers.iter().any(|it| it.peer == *consumer)
                    && self.exports.covers(service, consumer);
                ensure!(exported, Denied, "{service} is not exported to {consumer}");
            }
            GatewayRoute::Internal { service, .. } => {
                self.check_inside(door)?;
                // Without networks anyone may be at the door, so it opens only for what has been exported.
                let mut siblings = self
                    .exports
                    .audiences(&self.place.partition)
                    .filter(|it| it.peer.is_none());
                let is_shared = networks.is_some()
                    || siblings.any(|sibling| self.exports.admits(service, &sibling));
                ensure!(
                    is_shared,
                    Denied,
                    "{service} is not exported to another partition"
                );
            }
            GatewayRoute::Import(service) => {
                self.check_inside(door)?;
                ensure!(
                    self.imports.contains(service),
                    Denied,
                    "{service} is not imported"
                );
            }
            GatewayRoute::Sibling(_) => {
                self.check_inside(door)?;
                // Or any stranger could have the gateway look up partitions that do not exist.
                let is_safe = self.place.lists_siblings || networks.is_some();
                ensure!(
                    is_safe,
                    Denied,
                    "this gateway relays to other partitions only from a trusted network"
                );
            }
            GatewayRoute::Stream(routes) => {
                let stands = |route: &StreamRoute| {
                    self.streams
                        .iter()
                        .any(|it| it.server_name == route.server_name)
                };
                ensure!(
                    routes.iter().any(stands),
                    Denied,
                    "that peering does not go through gateways"
                );
                if !passage.is_own_peering_port() {
                    self.check_inside(door)?;
                }
            }
        }
        Ok(())
    }

    fn check_inside(
        &self,
        ConnectionInfo {
            address, source, ..
        }: ConnectionInfo,
    ) -> Result<()> {
        let networks = Option::as_ref(&self.networks).and_then(ConfigEntry::as_networks);
        let is_trusted = |ip| {
            networks.is_none_or(|networks| {
                networks
                    .containing(ip)
                    .is_some_and(|network| network.trusted)
            })
        };
        ensure!(
            is_trusted(address),
            Denied,
            "{address} is on no trusted network, so it admits only exports and peering streams"
        );
        // A host calls any of its other addresses from that address, but all of 127.0.0.0/8 from 127.0.0.1.
        let is_from_itself =
            address.to_canonical().is_loopback() && source.to_canonical() == Ipv4Addr::LOCALHOST;
        // A NAT can bring anyone to a trusted address.
        ensure!(
            is_from_itself || is_trusted(source),
            Denied,
            "{source} is on no trusted network, so it is admitted only to exports and peering streams"
        );
        Ok(())
    }
}

/// `named` read as `<subset>.<service>`, if that service is `known` and has that subset.
pub(super) fn as_subset(
    named: &ServiceKey,
    exports: &ExportSet,
    known: impl Fn(&ServiceKey) -> Option<ServiceKey>,
) -> Option<(ServiceKey, SubsetName)> {
    let (subset, name) = named.name.as_str().split_once('.')?;
    let (subset, service) = (
        subset.parse().ok()?,
        known(&named.sibling(name.parse().ok()?))?,
    );
    let resolver = exports.routing.rules.entry(&ConfigKey::for_service(
        ConfigKind::ServiceResolver,
        &service,
    ))?;
    resolver
        .as_resolver()?
        .subsets
        .contains_key(&subset)
        .then_some((service, subset))
}

/// The exported names, and the other services where they are in nobody's way.
fn by_folded_name(
    exports: &ExportSet,
    home: &Partition,
    registered: &[ServiceKey],
) -> HashMap<ServiceKey, Option<ServiceKey>> {
    let exported: BTreeSet<_> = exports
        .audiences(home)
        .flat_map(|audience| exports.selected(&audience, home, registered))
        .collect();
    let mut services: HashMap<_, _> = registered
        .iter()
        .map(|service| (service.folded(), Some(service.clone())))
        .collect();
    let mut seen = HashSet::new();
    for service in exported {
        services.insert(
            service.folded(),
            seen.insert(service.folded()).then_some(service),
        );
    }
    services
}

/// Apart from the rest of the status, which changes with every message.
fn imported_names(peerings: &[Peering]) -> Vec<(PeerName, Arc<[String]>)> {
    peerings
        .iter()
        .map(|peering| (peering.name.clone(), peering.imported_services.clone()))
        .collect()
}

fn import_keys(home: &Partition, lists: &[(PeerName, Arc<[String]>)]) -> HashSet<ServiceKey> {
    let key = |peer: &PeerName, listed: &String| {
        let mut parts = listed.rsplit('/');
        let (name, namespace) = (
            parts.next()?.parse().ok()?,
            parts.next().unwrap_or("default").parse().ok()?,
        );
        Some(
            Scope::new(home.clone(), Some(peer.clone()))
                .service(namespace, name)
                .folded(),
        )
    };
    lists
        .iter()
        .flat_map(|(peer, names)| names.iter().filter_map(move |listed| key(peer, listed)))
        .collect()
}
