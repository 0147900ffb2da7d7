//! A gateway's routing table: where each TLS server name leads, and who may use that route. It is
//! compiled from the exports, the peerings, the networks and the catalog.

use std::{net::Ipv4Addr, sync::Arc, time::Duration};

use super::{
    partitions::OtherPartitions,
    preload,
    service_index::{ImportIndex, parse_subset},
};
use crate::{
    dataplane::workload::{caller::SocketEnds, upstream::Upstreams},
    mesh::{Mesh, refusals::TokenStatus},
    model::{
        ConfigEntry, Datacenter, Partition, PeerName, Protocol, Scope, ServiceKey, TrustDomain,
        name::SubsetName, sni, sni::ExportedSni, tunnel::TunnelRole,
    },
    parts::peering_streams::StreamRoute,
    policy::{
        config_snapshot::ConfigReader,
        exports::view::{ExportView, ServiceSet},
    },
    runtime::{
        error::{Quoted, Result, ensure, error},
        lifecycle::{Lifecycle, Phase},
        watch::{Permit, Watch},
    },
    tls::bundle::PeerBundle,
};

/// How long a connection waits for the gateway to learn of an imported service. A caller may learn
/// of an import slightly before the gateway does.
const IMPORT_WAIT_TIMEOUT: Duration = Duration::from_secs(2);

/// The routing table of one gateway, which follows changes in the control plane.
pub(super) struct Routes {
    view: Watch<RoutesView>,
    other_partitions: OtherPartitions,
}

/// A route that a connection may use until either of its permits is revoked.
pub(super) struct AuthorizedRoute {
    pub(super) route: GatewayRoute,
    /// The permit that is revoked when the connection may no longer use the route.
    pub(super) permit: Permit,
    /// A second permit, which only a route to another partition has. It is revoked when that
    /// partition stops exporting the service to the gateway's partition.
    pub(super) export_permit: Option<Permit>,
}

/// How a connection has reached the gateway.
#[derive(Clone)]
pub(super) enum Origin {
    Listener(ConnectionInfo),
    /// The connection is a call in a tunnel that this gateway has opened to the peer.
    Tunnel(PeerName),
}

impl Origin {
    /// Returns the addresses of the connection's socket. A call in a tunnel has no socket of its own.
    pub(super) fn socket_ends(&self) -> Option<SocketEnds> {
        match self {
            Self::Listener(connection) => Some(connection.ends),
            Self::Tunnel(_) => None,
        }
    }
}

/// The addresses of an accepted connection, and which listener accepted it.
#[derive(Clone, Copy)]
pub(super) struct ConnectionInfo {
    pub(super) ends: SocketEnds,
    /// Whether the connection arrived at the listener on the gateway's bind address, and not at an
    /// additional listener for a network.
    pub(super) is_main: bool,
}

/// Where a connection goes, as determined by its TLS server name.
#[derive(Clone)]
pub(super) enum GatewayRoute {
    /// From the peer `consumer` to a service that this partition exports to it.
    Export {
        service: ServiceKey,
        consumer: PeerName,
        protocol: Protocol,
    },
    /// From inside the cluster to a service in this partition.
    Internal {
        service: ServiceKey,
        subset: Option<SubsetName>,
    },
    /// From inside the cluster to a service that is imported from a peer. The name is lowercased.
    Import(ServiceKey),
    /// From inside the cluster to a service in another partition. The name is lowercased, and may
    /// start with `<subset>.`.
    OtherPartition(ServiceKey),
    /// To a peering port: this cluster's or a peer's. There can be several routes, because several
    /// peerings can be with the same cluster.
    PeeringStream(Vec<StreamRoute>),
    /// From a peer's dial-out gateway to this gateway itself, to open a tunnel.
    Tunnel,
}

/// The facts about the gateway that do not change while it runs.
#[derive(Clone)]
struct RouteScope {
    trust_domain: TrustDomain,
    datacenter: Datacenter,
    partition: Partition,
    /// Whether the control plane can list the cluster's partitions.
    can_list_partitions: bool,
    /// The server name with which peers open tunnels, or `None` if the gateway accepts none.
    tunnel_name: Option<String>,
}

/// A snapshot of everything that the routes depend on.
struct RoutesView {
    scope: RouteScope,
    phase: Phase,
    token_status: TokenStatus,
    /// The exports, and the local services.
    local: Arc<ExportView>,
    /// The trust bundle of each peer.
    peers: Arc<Vec<PeerBundle>>,
    /// The partition's `gateway-networks` entry, if it has one.
    networks: Arc<Option<ConfigEntry>>,
    /// The peering ports to which the gateway may relay peering streams.
    streams: Arc<Vec<StreamRoute>>,
    /// The imported services, with lowercased names.
    imports: Arc<ServiceSet>,
}

impl Routes {
    pub(super) async fn new(
        mesh: &Mesh,
        lifecycle: &Lifecycle,
        networks: &Watch<Option<ConfigEntry>>,
        role: TunnelRole,
    ) -> Result<Self> {
        let trust_domain = mesh.identity().roots().await?.get().trust_domain().clone();
        let partition = mesh.partition_name().clone();
        let other_partitions = OtherPartitions::new(mesh).await?;
        let scope = RouteScope {
            tunnel_name: (role == TunnelRole::Accepts)
                .then(|| sni::tunnel_server_name(&partition, &trust_domain)),
            trust_domain,
            datacenter: mesh.datacenter().clone(),
            partition: partition.clone(),
            can_list_partitions: other_partitions.can_list(),
        };
        let local = mesh.effective_exports().view(&partition).await?;
        let peers = mesh.peerings().bundles().await?;
        let streams = match mesh.streams_part() {
            Some(streams) => streams.routes(partition.clone()).await?,
            None => Watch::fixed(Vec::new()),
        };
        let mut import_index = ImportIndex::new(partition.clone());
        let peerings = mesh.peerings().list().await?;
        let imports = peerings.map(move |peerings| import_index.update(peerings));
        preload::start(mesh, &local, &peers, &imports, lifecycle).await?;
        // This watches whether the control plane accepts the gateway's ACL token. The service
        // argument is `None` for a gateway.
        let token_status = mesh.refusals().watch_status(&partition, None);
        let access = (
            lifecycle.phase().clone(),
            token_status,
            local,
            peers,
            networks.clone(),
        );
        let destinations = (streams, imports);
        let view = Watch::derive_always(
            (access, destinations),
            move |((phase, token_status, local, peers, networks), (streams, imports))| RoutesView {
                scope: scope.clone(),
                phase: *phase,
                token_status: *token_status,
                local,
                peers,
                networks,
                streams,
                imports,
            },
        );
        Ok(Self {
            view,
            other_partitions,
        })
    }

    /// Returns whether the gateway is running and the control plane accepts its ACL token. The
    /// watch is derived from the routes, so it counts as stale whenever the routes do.
    pub(super) fn readiness(&self) -> Watch<bool> {
        self.view
            .map(|view| view.phase == Phase::Running && view.token_status == TokenStatus::Accepted)
    }

    /// Removes each service from `caches` once it is no longer exported to any peer. Never returns.
    pub(super) async fn evict_unexported(&self, caches: &[&Upstreams]) {
        // The view also changes with every new name and route, which withdraw no export.
        let mut changes = self.view.map(|view| {
            let exports = view.local.exports.with_routing(&Arc::default());
            (exports, view.peers.clone())
        });
        loop {
            let (exports, peers) = &*changes.changed().await;
            let is_exported = |service: &ServiceKey| {
                let mut peers = peers.iter();
                peers.any(|bundle| exports.covers(service, &bundle.peer))
            };
            for upstreams in caches {
                upstreams.retain(is_exported);
            }
        }
    }

    /// Finds the route for the TLS server name `name`, and checks that `origin` may use it.
    pub(super) async fn find(&self, name: &str, origin: Origin) -> Result<AuthorizedRoute> {
        let route = self.view.peek().parse_route(name);
        let route =
            route.ok_or_else(|| error!(NotFound, "no route for the name {}", Quoted(name)))?;
        if let GatewayRoute::Import(service) = &route
            && let Origin::Listener(connection) = origin
            && self.view.peek().check_trusted_network(connection).is_ok()
        {
            _ = tokio::time::timeout(
                IMPORT_WAIT_TIMEOUT,
                self.view
                    .clone()
                    .wait_for(|view| view.imports.contains_key(service)),
            )
            .await;
        }
        let checked_route = route.clone();
        let permit = self
            .view
            .permit(move |view| view.check_access(&checked_route, &origin))?;
        let export_permit = match &route {
            GatewayRoute::OtherPartition(sni_service) => {
                Some(Box::pin(self.other_partitions.permit(sni_service)).await?)
            }
            _ => None,
        };
        Ok(AuthorizedRoute {
            route,
            permit,
            export_permit,
        })
    }
}

impl GatewayRoute {
    /// Returns the peer that the route is for, if it leads to an exported service.
    pub(super) fn consumer(&self) -> Option<&PeerName> {
        match self {
            Self::Export { consumer, .. } => Some(consumer),
            _ => None,
        }
    }

    /// Returns whether the route leads to this cluster's peering port, and not to a peer's.
    pub(super) fn is_own_peering_port(&self) -> bool {
        matches!(self, Self::PeeringStream(routes) if routes.iter().any(|route| route.is_own))
    }
}

impl RoutesView {
    /// Parses the TLS server name `name` into a route, without checking access.
    fn parse_route(&self, name: &str) -> Option<GatewayRoute> {
        let RouteScope {
            trust_domain,
            datacenter,
            partition,
            tunnel_name,
            ..
        } = &self.scope;
        if tunnel_name
            .as_ref()
            .is_some_and(|it| it.eq_ignore_ascii_case(name))
        {
            return Some(GatewayRoute::Tunnel);
        }
        if let Some(ExportedSni {
            service, consumer, ..
        }) =
            ExportedSni::parse(name, trust_domain).filter(|sni| sni.service.partition == *partition)
        {
            let service = self.local.find(&service)?;
            return Some(GatewayRoute::Export {
                protocol: self.local.exports.routing.config.protocol(&service),
                service,
                consumer,
            });
        }
        if let Some(sni_service) = sni::parse_internal(name, datacenter, trust_domain) {
            return if sni_service.partition == *partition {
                self.internal_route(&sni_service)
            } else {
                Some(GatewayRoute::OtherPartition(sni_service))
            };
        }
        // The order matters. This cluster's own peering port comes first, so that no name from a
        // peer can shadow it. Imports come next, so that a server name from a peering token cannot
        // shadow an import.
        self.peering_stream_route(name, true)
            .or_else(|| self.import_route(name))
            .or_else(|| self.peering_stream_route(name, false))
    }

    /// Returns the route to the peering port whose server name is `name`. Searches this cluster's
    /// ports if `is_own` is true, and the peers' ports otherwise.
    fn peering_stream_route(&self, name: &str, is_own: bool) -> Option<GatewayRoute> {
        let matches = |route: &&StreamRoute| {
            route.is_own == is_own && route.server_name.eq_ignore_ascii_case(name)
        };
        let routes: Vec<_> = self.streams.iter().filter(matches).cloned().collect();
        (!routes.is_empty()).then_some(GatewayRoute::PeeringStream(routes))
    }

    /// Returns the route to an imported service, if `name` is in a peer's trust domain and in the
    /// partition that the peer exports from.
    fn import_route(&self, name: &str) -> Option<GatewayRoute> {
        self.peers.iter().find_map(|peer| {
            let service = ExportedSni::parse(name, peer.bundle.trust_domain())?.service;
            let scope = Scope::new(self.scope.partition.clone(), Some(peer.peer.clone()));
            (service.partition == peer.exported_partition)
                .then(|| GatewayRoute::Import(scope.service(service.namespace, service.name)))
        })
    }

    /// Returns the route to a service in this partition. A name such as `v1.web` can be a service
    /// with that name or the subset `v1` of `web`. If both exist, the name is ambiguous and has no
    /// route.
    fn internal_route(&self, sni_service: &ServiceKey) -> Option<GatewayRoute> {
        let find_service = |lowercased: &ServiceKey| self.local.find(lowercased);
        let with_subset = parse_subset(sni_service, &self.local.exports, find_service)
            .map(|(service, subset)| (service, Some(subset)));
        let (service, subset) = find_service(sni_service)
            .map(|service| (service, None))
            .xor(with_subset)?;
        Some(GatewayRoute::Internal { service, subset })
    }

    /// Checks that a connection from `origin` may use `route`. The route's permit repeats this check
    /// whenever the view changes.
    fn check_access(&self, route: &GatewayRoute, origin: &Origin) -> Result<()> {
        self.phase.ensure_before(Phase::Stopped)?;
        self.token_status.ensure_not_locked_out()?;
        match (origin, route) {
            (Origin::Listener(connection), _) => self.check_listener_access(route, *connection),
            (
                Origin::Tunnel(peer),
                GatewayRoute::Export {
                    service, consumer, ..
                },
            ) if consumer == peer => self.check_exported(service, consumer),
            (Origin::Tunnel(peer), _) => Err(error!(
                Denied,
                "the tunnel to {peer} leads only to the services that are exported to {peer}"
            )),
        }
    }

    fn check_exported(&self, service: &ServiceKey, consumer: &PeerName) -> Result<()> {
        let is_exported = self.peers.iter().any(|bundle| bundle.peer == *consumer)
            && self.local.exports.covers(service, consumer);
        ensure!(
            is_exported,
            Denied,
            "{service} is not exported to {consumer}"
        );
        Ok(())
    }

    fn check_listener_access(
        &self,
        route: &GatewayRoute,
        connection: ConnectionInfo,
    ) -> Result<()> {
        let networks = Option::as_ref(&self.networks).and_then(ConfigEntry::as_networks);
        let address = connection.ends.local.ip();
        let is_listener_valid = connection.is_main
            || networks.is_some_and(|networks| networks.network_containing(address).is_some());
        ensure!(
            is_listener_valid,
            Denied,
            "{} is no longer in a network",
            address
        );
        match route {
            GatewayRoute::Export {
                service, consumer, ..
            } => self.check_exported(service, consumer)?,
            // `Workload::accept_tunnel` decides who may open a tunnel.
            GatewayRoute::Tunnel => {}
            GatewayRoute::Internal { service, .. } => {
                self.check_trusted_network(connection)?;
                // Without a `gateway-networks` entry the client could be anyone, so allow only
                // services that are exported to another partition.
                let mut consumers = self
                    .local
                    .exports
                    .audiences(&self.scope.partition)
                    .filter(|audience| audience.peer.is_none());
                let is_allowed = networks.is_some()
                    || consumers
                        .any(|consumer| self.local.exports.accepts_calls_from(service, &consumer));
                ensure!(
                    is_allowed,
                    Denied,
                    "{service} is not exported to another partition"
                );
            }
            GatewayRoute::Import(service) => {
                self.check_trusted_network(connection)?;
                ensure!(
                    self.imports.contains_key(service),
                    Denied,
                    "{service} is not imported"
                );
            }
            GatewayRoute::OtherPartition(_) => {
                self.check_trusted_network(connection)?;
                // Without a `gateway-networks` entry, the check above passes any client. Such a
                // client could make the gateway look up partitions that do not exist, unless the
                // gateway can check the name against the list of partitions.
                let is_safe = self.scope.can_list_partitions || networks.is_some();
                ensure!(
                    is_safe,
                    Denied,
                    "this gateway relays to other partitions only from a trusted network"
                );
            }
            GatewayRoute::PeeringStream(routes) => {
                let still_exists = |stream: &StreamRoute| {
                    self.streams
                        .iter()
                        .any(|current| current.server_name == stream.server_name)
                };
                ensure!(
                    routes.iter().any(still_exists),
                    Denied,
                    "that peering does not go through gateways"
                );
                if !route.is_own_peering_port() {
                    self.check_trusted_network(connection)?;
                }
            }
        }
        Ok(())
    }

    /// Checks that the connection comes from inside the cluster: both its local and its source
    /// address are on trusted networks. Without a `gateway-networks` entry, every address passes.
    fn check_trusted_network(&self, connection: ConnectionInfo) -> Result<()> {
        let address = connection.ends.local.ip();
        let source = connection.ends.remote.ip();
        let networks = Option::as_ref(&self.networks).and_then(ConfigEntry::as_networks);
        let is_trusted = |ip| {
            networks.is_none_or(|networks| {
                networks
                    .network_containing(ip)
                    .is_some_and(|network| network.trusted)
            })
        };
        ensure!(
            is_trusted(address),
            Denied,
            "{address} is on no trusted network, so it admits only exports and peering streams"
        );
        // A connection from this machine normally has `address` as its source, which has just
        // passed. But any address in 127.0.0.0/8 is reached from 127.0.0.1, so accept that source.
        let is_from_this_machine =
            address.to_canonical().is_loopback() && source.to_canonical() == Ipv4Addr::LOCALHOST;
        // Check the source too, because a NAT can forward anyone to a trusted address.
        ensure!(
            is_from_this_machine || is_trusted(source),
            Denied,
            "{source} is on no trusted network, so it is admitted only to exports and peering \
             streams"
        );
        Ok(())
    }
}
