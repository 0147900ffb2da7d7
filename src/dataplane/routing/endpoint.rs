//! Where to dial, what name to send, and who must answer.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use tokio::net::TcpStream;

use super::follow::Reads;
use crate::{
    mesh::{Mesh, dialer::Dialer},
    model::{
        ConfigEntry, ConfigKind, Datacenter, Health, HostPort, Instance, Partition, PeerMeta,
        Protocol, Scope, ServiceKey, SpiffeId, TrustDomain,
        address::Reach,
        config::{defaults::GatewayMode, resolver::Subset},
        gateway::inside_address,
        instance::Instances,
        name::check_labels,
        sni,
        sni::ExportedSni,
    },
    policy::{chain::Destination, config_snapshot::ConfigReader},
    runtime::error::{Quoted, Result, ResultExt, ensure, error},
    tls::{bundle::PeerBundle, mutual::ExpectedServer},
};

/// One healthy place at which a service can be reached: an instance, or a gateway of its cluster.
///
/// Two are equal only if they also expect the same identity, so one can be the key of a connection pool.
/// Its address alone cannot: many services share a gateway.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    address: HostPort,
    weight: u16,
    reach: Reach,
    server_name: Option<Arc<str>>,
    pub(crate) expected: Arc<ExpectedServer>,
    /// `None` for a place at which no service of the mesh is expected.
    pub(crate) service: Option<Arc<ServiceKey>>,
    protocol: Protocol,
    dialer: Dialer,
}

/// Where calls are made from.
#[derive(Clone)]
pub(crate) struct LocalCluster {
    pub(crate) trust_domain: TrustDomain,
    pub(crate) datacenter: Datacenter,
    pub(crate) partition: Partition,
    pub(crate) dialer: Dialer,
}

impl Endpoint {
    /// Its address as registered. To dial a host name, use [`socket_addrs`](Self::socket_addrs).
    pub fn address(&self) -> &HostPort {
        &self.address
    }

    /// Resolves the address, and leaves out what a peer may not send us to: link-local addresses, and
    /// loopback unless the peering itself runs over loopback.
    pub async fn socket_addrs(&self) -> Result<Vec<SocketAddr>> {
        self.dialer
            .resolve(&self.address, self.reach)
            .await
            .context(format_args!("cannot reach {}", self.address))
    }

    /// The TLS server name to send, by which a gateway routes.
    pub fn server_name(&self) -> Option<&str> {
        self.server_name.as_deref()
    }

    /// Its share of the traffic.
    pub fn weight(&self) -> u16 {
        self.weight
    }

    /// What the service speaks.
    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    pub(crate) async fn dial(&self, timeout: Duration) -> Result<TcpStream> {
        self.dialer.dial(&self.address, self.reach, timeout).await
    }

    /// A sidecar's own application, which is spoken to without TLS.
    pub(crate) fn plain(address: HostPort, protocol: Protocol, dialer: &Dialer) -> Self {
        let (expected, dialer) = (Arc::default(), dialer.clone());
        Self {
            address,
            weight: 1,
            reach: Reach::Local,
            server_name: None,
            expected,
            service: None,
            protocol,
            dialer,
        }
    }

    pub(super) fn with_weight(&self, weight: u16) -> Self {
        Self {
            weight,
            ..self.clone()
        }
    }
}

impl LocalCluster {
    /// The endpoints of `destination`, or why there are none.
    pub(super) fn endpoints(
        &self,
        reads: &Reads<'_>,
        destination: &Destination,
        mode: Option<GatewayMode>,
    ) -> Result<Vec<Endpoint>> {
        let service = &destination.service;
        let is_sibling = service.partition != self.partition;
        let mut direct = match service.peer {
            Some(_) if is_sibling => Err(error!(
                NotFound,
                "{service} is a peer's of another partition"
            )),
            Some(_) => self.imported(reads, service),
            None if is_sibling => self
                .check_exported(reads, service)
                .and_then(|()| self.own(reads, destination)),
            None => self.own(reads, destination),
        }?;
        let shared = Arc::new(service.clone());
        direct
            .iter_mut()
            .for_each(|endpoint| endpoint.service = Some(shared.clone()));
        let through = match mode {
            Some(GatewayMode::Local) if is_sibling || service.peer.is_some() => &self.partition,
            Some(GatewayMode::Remote) if is_sibling => &service.partition,
            _ => return Ok(direct),
        };
        let gateways = self
            .gateways(reads, through)
            .context(format_args!("{service} has no usable endpoint"))?;
        let via = |first: &Endpoint,
                   Endpoint {
                       address,
                       weight,
                       reach,
                       ..
                   }| Endpoint {
            address,
            weight,
            reach,
            ..first.clone()
        };
        Ok(gateways
            .into_iter()
            .filter_map(|gateway| Some(via(direct.first()?, gateway)))
            .collect())
    }

    /// The gateways of `partition`, as places to relay to: no server is expected there.
    pub(super) fn gateways(
        &self,
        reads: &Reads<'_>,
        partition: &Partition,
    ) -> Result<Vec<Endpoint>> {
        let (gateways, entry) = (
            reads.gateways(partition),
            reads.only(ConfigKind::GatewayNetworks, partition),
        );
        let networks = entry.as_ref().and_then(ConfigEntry::as_networks);
        let healthy = gateways.iter().filter(|gateway| gateway.weight() > 0);
        let endpoints: Vec<_> = healthy
            .filter_map(|gateway| Some(self.endpoint(inside_address(gateway, networks)?, gateway)))
            .collect();
        let place = if networks.is_some() {
            " on a trusted network"
        } else {
            ""
        };
        ensure!(
            !endpoints.is_empty(),
            Unavailable,
            "the partition {partition} has no healthy gateway{place} to go through"
        );
        Ok(endpoints)
    }

    fn check_exported(&self, reads: &Reads<'_>, service: &ServiceKey) -> Result<()> {
        let (exports, audience) = (
            reads.exports(&service.partition),
            Scope::new(self.partition.clone(), None),
        );
        if exports.admits(service, &audience) {
            return Ok(());
        }
        let (name, theirs, ours) = (&service.name, &service.partition, &self.partition);
        let advice = exports
            .exported_ways_to(service, &audience)
            .next()
            .map_or_else(String::new, |front| {
                format!(
                    "; it exports {}, which leads there, but {name} needs an export of its own",
                    front.name
                )
            });
        Err(error!(
            NotFound,
            "the partition {theirs} does not export {name} to the partition {ours}{advice}"
        ))
    }

    fn own(
        &self,
        reads: &Reads<'_>,
        Destination { service, subset }: &Destination,
    ) -> Result<Vec<Endpoint>> {
        let (mut instances, protocol) = (
            Vec::clone(&reads.mesh_instances(service)),
            reads.protocol(service),
        );
        ensure!(
            !instances.is_empty(),
            NotFound,
            "{service} has no instance in the mesh"
        );
        if let Some((
            name,
            Subset {
                filter,
                only_passing,
            },
        )) = subset
        {
            instances.retain(|instance| {
                (!only_passing || instance.health() == Health::Passing)
                    && filter
                        .as_ref()
                        .is_none_or(|filter| filter.accepts(instance))
            });
            ensure!(
                !instances.is_empty(),
                Unavailable,
                "{service} has no instance in the subset {name}"
            );
        }
        let (domain, datacenter) = (&self.trust_domain, &self.datacenter);
        let expected = Arc::new(ExpectedServer {
            ids: vec![SpiffeId::for_service(domain, datacenter, service)],
            peer: None,
        });
        let server_name = sni::internal(
            (service, subset.as_ref().map(|(name, _)| name)),
            datacenter,
            domain,
        );
        let server_name = check_labels(&server_name)
            .is_ok()
            .then(|| Arc::from(server_name));
        usable(service, &instances, |instance| {
            let (server_name, expected) = (server_name.clone(), expected.clone());
            Ok(Endpoint {
                server_name,
                expected,
                protocol,
                ..self.endpoint(instance.address()?, instance)
            })
        })
    }

    /// The gateways of the exporting cluster.
    fn imported(&self, reads: &Reads<'_>, service: &ServiceKey) -> Result<Vec<Endpoint>> {
        let (instances, bundles) = (reads.mesh_instances(service), reads.bundles());
        let peer = bundles
            .iter()
            .find(|bundle| Some(&bundle.peer) == service.peer.as_ref())
            .ok_or_else(|| {
                error!(
                    NotFound,
                    "{service} is unknown: there is no such peering, or it has not connected"
                )
            })?;
        ensure!(
            !instances.is_empty(),
            NotFound,
            "{service} is unknown: the peer does not export it, or has no instance or gateway for it"
        );
        let reach = Reach::of_peer(peer.over_loopback);
        // Our own roots vouch for a partition of this cluster, whether or not it is a peer.
        let voucher = (*peer.bundle.trust_domain() != self.trust_domain).then(|| peer.peer.clone());
        usable(service, &instances, |instance| {
            let address = instance.wan_address()?;
            reach.check_literal(&address)?;
            let meta = instance.service.connect.peer_meta.as_deref();
            let meta = meta.ok_or_else(|| error!(Invalid, "an entry has no PeerMeta"))?;
            let (server_name, ids) = within_peering(meta, peer)?;
            Ok(Endpoint {
                reach,
                server_name: Some(server_name),
                expected: Arc::new(ExpectedServer {
                    ids,
                    peer: voucher.clone(),
                }),
                protocol: meta.protocol,
                ..self.endpoint(address, instance)
            })
        })
    }

    fn endpoint(&self, address: HostPort, instance: &Instance) -> Endpoint {
        Endpoint::plain(address, Protocol::Tcp, &self.dialer).with_weight(instance.weight())
    }
}

/// Keeps only the names and identities that are the peer's to give.
fn within_peering(meta: &PeerMeta, peer: &PeerBundle) -> Result<(Arc<str>, Vec<SpiffeId>)> {
    let (domain, partition) = (peer.bundle.trust_domain(), &peer.exported_partition);
    let name = meta.sni.first().map_or("", String::as_str);
    let own_name =
        ExportedSni::parse(name, domain).is_some_and(|sni| sni.service.partition == *partition);
    ensure!(
        own_name,
        Untrusted,
        "the server name {} is outside the peer's domain {domain}",
        Quoted(name)
    );
    let ids = meta
        .spiffe_ids
        .iter()
        .filter_map(|id| id.parse::<SpiffeId>().ok());
    let ids: Vec<_> = ids
        .filter(|id| id.trust_domain() == domain && id.partition() == partition)
        .collect();
    ensure!(
        !ids.is_empty(),
        Untrusted,
        "none of its SPIFFE IDs is in the peer's domain {domain}"
    );
    Ok((name.into(), ids))
}

fn usable(
    service: &ServiceKey,
    instances: &Instances,
    endpoint: impl Fn(&Instance) -> Result<Endpoint>,
) -> Result<Vec<Endpoint>> {
    let mut why_not = error!(Unavailable, "none of its {} is healthy", instances.len());
    let healthy = instances.iter().filter(|instance| instance.weight() > 0);
    let endpoints: Vec<_> = healthy
        .filter_map(|instance| endpoint(instance).map_err(|error| why_not = error).ok())
        .collect();
    if endpoints.is_empty() {
        Err(why_not.context(format_args!("{service} has no usable endpoint")))
    } else {
        Ok(endpoints)
    }
}

impl LocalCluster {
    pub(crate) fn new(mesh: &Mesh, trust_domain: &TrustDomain) -> Self {
        Self {
            trust_domain: trust_domain.clone(),
            datacenter: mesh.datacenter().clone(),
            partition: mesh.partition_name().clone(),
            dialer: mesh.dialer().clone(),
        }
    }
}
