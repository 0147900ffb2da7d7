//! Endpoint discovery: finds the endpoints of one destination, which may be in the local partition,
//! in another partition or in a peer cluster.

use std::sync::Arc;

use super::{
    endpoint::{Endpoint, Uncompared},
    inputs::RoutingInputs,
};
use crate::{
    mesh::{Mesh, dialer::Dialer},
    model::{
        ConfigEntry, ConfigKind, Datacenter, Health, HostPort, IdMapping, Instance, Partition,
        PeerMeta, Protocol, Scope, ServiceKey, ServiceKind, SpiffeId, TrustDomain,
        address::DialPolicy,
        config::{defaults::GatewayMode, resolver::Subset},
        gateway::internal_address,
        instance::Instances,
        name::check_labels,
        sni,
        sni::ExportedSni,
        spiffe::Principal,
    },
    policy::{chain::Destination, config_snapshot::ConfigReader},
    runtime::error::{Quoted, Result, ResultExt, ensure, error},
    tls::{
        bundle::{PeerBundle, TrustBundle},
        mutual::ExpectedServer,
    },
};

/// The cluster and partition that calls are made from. Endpoints are resolved relative to it.
#[derive(Clone)]
pub(crate) struct LocalCluster {
    pub(crate) trust_domain: TrustDomain,
    id_mapping: IdMapping,
    pub(crate) datacenter: Datacenter,
    pub(crate) partition: Partition,
    pub(crate) dialer: Dialer,
}

impl LocalCluster {
    pub(crate) fn new(mesh: &Mesh, roots: &TrustBundle) -> Self {
        Self {
            trust_domain: roots.trust_domain().clone(),
            id_mapping: roots.id_mapping().clone(),
            datacenter: mesh.datacenter().clone(),
            partition: mesh.partition_name().clone(),
            dialer: mesh.dialer().clone(),
        }
    }

    /// Returns the endpoints of `destination`, or an error that says why there are none.
    ///
    /// If the gateway `mode` sends the traffic through mesh gateways, each endpoint has a gateway's
    /// address, but keeps the service's TLS server name and expected identity.
    pub(super) fn endpoints(
        &self,
        inputs: &RoutingInputs<'_>,
        destination: &Destination,
        mode: Option<GatewayMode>,
    ) -> Result<Vec<Endpoint>> {
        let service = &destination.service;
        let is_other_partition = service.partition != self.partition;
        let mut direct_endpoints = match service.peer {
            Some(_) if is_other_partition => Err(error!(
                NotFound,
                "{service} is imported from a peer of another partition"
            )),
            Some(_) => self.imported_endpoints(inputs, service),
            None if is_other_partition => self
                .check_exported(inputs, service)
                .and_then(|()| self.local_endpoints(inputs, destination)),
            None => self.local_endpoints(inputs, destination),
        }?;
        let service_key = Arc::new(service.clone());
        for endpoint in &mut direct_endpoints {
            endpoint.service = Some(service_key.clone());
        }
        let gateway_partition = match mode {
            // Only the gateways that hold a tunnel can relay such a call, and they are the endpoints.
            _ if direct_endpoints.iter().all(|endpoint| endpoint.via_tunnel) => {
                return Ok(direct_endpoints);
            }
            Some(GatewayMode::Local) if is_other_partition || service.peer.is_some() => {
                &self.partition
            }
            Some(GatewayMode::Remote) if is_other_partition => &service.partition,
            _ => return Ok(direct_endpoints),
        };
        let gateways = self
            .gateways(inputs, gateway_partition)
            .context(format_args!("{service} has no usable endpoint"))?;
        // The gateway chooses the instance, so there is one endpoint for each gateway. They all
        // take the TLS server name and the expected identity from the first direct endpoint.
        let via_gateway = |direct: &Endpoint, gateway: Endpoint| Endpoint {
            address: gateway.address,
            weight: gateway.weight,
            labels: gateway.labels,
            dial_policy: gateway.dial_policy,
            is_gateway: true,
            via_tunnel: false,
            ..direct.clone()
        };
        Ok(gateways
            .into_iter()
            .filter_map(|gateway| Some(via_gateway(direct_endpoints.first()?, gateway)))
            .collect())
    }

    /// Returns the healthy gateways of `partition` as endpoints to relay bytes to. They have no
    /// expected server identity.
    pub(super) fn gateways(
        &self,
        inputs: &RoutingInputs<'_>,
        partition: &Partition,
    ) -> Result<Vec<Endpoint>> {
        let gateways = inputs.gateways(partition);
        let entry = inputs.singleton(ConfigKind::GatewayNetworks, partition);
        let networks = entry.as_ref().and_then(ConfigEntry::as_networks);
        let healthy = gateways.iter().filter(|gateway| gateway.weight() > 0);
        let endpoints: Vec<_> = healthy
            .filter_map(|gateway| {
                Some(self.base_endpoint(internal_address(gateway, networks)?, gateway))
            })
            .collect();
        let qualifier = if networks.is_some() {
            " on a trusted network"
        } else {
            ""
        };
        ensure!(
            !endpoints.is_empty(),
            Unavailable,
            "the partition {partition} has no healthy gateway{qualifier} to go through"
        );
        Ok(endpoints)
    }

    /// Fails unless the partition of `service` exports it to the local partition.
    fn check_exported(&self, inputs: &RoutingInputs<'_>, service: &ServiceKey) -> Result<()> {
        let exports = inputs.exports_for(service);
        let audience = Scope::new(self.partition.clone(), None);
        if exports.accepts_calls_from(service, &audience) {
            return Ok(());
        }
        let name = &service.name;
        let exporter = &service.partition;
        let importer = &self.partition;
        let advice = exports
            .exported_names_routed_to(service, &audience)
            .next()
            .map_or_else(String::new, |exported| {
                format!(
                    "; it exports {}, which leads there, but {name} needs an export of its own",
                    exported.name
                )
            });
        Err(error!(
            NotFound,
            "the partition {exporter} does not export {name} to the partition {importer}{advice}"
        ))
    }

    /// Returns the endpoints for the instances of a service in this cluster, limited to the
    /// destination's subset if it has one.
    fn local_endpoints(
        &self,
        inputs: &RoutingInputs<'_>,
        destination: &Destination,
    ) -> Result<Vec<Endpoint>> {
        let Destination { service, subset } = destination;
        let mut instances = Vec::clone(&inputs.mesh_instances(service));
        ensure!(
            !instances.is_empty(),
            NotFound,
            "{service} has no instance in the mesh"
        );
        if let Some((name, _)) = subset {
            instances.retain(|instance| is_in_subset(instance, destination));
            ensure!(
                !instances.is_empty(),
                Unavailable,
                "{service} has no instance in the subset {name}"
            );
        }
        let endpoint = self.local_endpoint(destination, inputs.protocol(service));
        healthy_endpoints(service, &instances, endpoint)
    }

    /// Returns the function that gives the endpoint for an instance of `destination`, which is a
    /// service in this cluster.
    pub(super) fn local_endpoint(
        &self,
        Destination { service, subset }: &Destination,
        protocol: Protocol,
    ) -> impl Fn(&Instance) -> Result<Endpoint> + use<'_> {
        let domain = &self.trust_domain;
        let datacenter = &self.datacenter;
        let id = self.id_mapping.id_of(domain, datacenter, service);
        let expected = id.map(|id| {
            Arc::new(ExpectedServer {
                ids: vec![id],
                peer: None,
            })
        });
        let server_name = sni::internal_server_name(
            (service, subset.as_ref().map(|(name, _)| name)),
            datacenter,
            domain,
        );
        let server_name = check_labels(&server_name)
            .is_ok()
            .then(|| Arc::from(server_name));
        let service = Arc::new(service.clone());
        move |instance| {
            Ok(Endpoint {
                server_name: server_name.clone(),
                expected: expected.clone()?,
                service: Some(service.clone()),
                protocol,
                ..self.base_endpoint(instance.address()?, instance)
            })
        }
    }

    /// Returns the endpoints of a service imported from a peer, which are the gateways of the
    /// exporting cluster. If those dial out, the endpoints are the local gateways with their tunnels.
    fn imported_endpoints(
        &self,
        inputs: &RoutingInputs<'_>,
        service: &ServiceKey,
    ) -> Result<Vec<Endpoint>> {
        let instances = inputs.mesh_instances(service);
        let bundles = inputs.bundles();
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
            "{service} is unknown: the peer does not export it, or has no instance or gateway \
             for it"
        );
        ensure!(
            instances
                .iter()
                .any(|it| !it.is_via_tunnel() || it.weight() > 0),
            Unavailable,
            "{service} has no usable endpoint: the gateway of {} dials out, and has no tunnel open to \
             this cluster",
            peer.peer
        );
        healthy_endpoints(service, &instances, |instance| {
            let via_tunnel = instance.is_via_tunnel();
            let (address, dial_policy) = if via_tunnel {
                (instance.address()?, DialPolicy::Local)
            } else {
                (
                    instance.wan_address()?,
                    DialPolicy::for_peer(peer.over_loopback),
                )
            };
            dial_policy.check_literal(&address)?;
            let meta = instance.service.connect.peer_meta.as_deref();
            let meta =
                meta.ok_or_else(|| error!(Invalid, "an imported instance has no PeerMeta"))?;
            let (server_name, ids) = validate_peer_meta(meta, peer)?;
            Ok(Endpoint {
                dial_policy,
                server_name: Some(server_name),
                expected: self.expected_in(peer, ids),
                protocol: meta.protocol,
                via_tunnel,
                ..self.base_endpoint(address, instance)
            })
        })
    }

    /// Returns the endpoint to which a dial-out gateway opens a tunnel: the gateway at `address` of
    /// `peer`, whose own name for its cluster is `datacenter`.
    pub(crate) fn tunnel_endpoint(
        &self,
        peer: &PeerBundle,
        datacenter: &Datacenter,
        address: HostPort,
    ) -> Endpoint {
        let domain = peer.bundle.trust_domain();
        let partition = &peer.exported_partition;
        let id = SpiffeId::new(domain, partition, datacenter, Principal::Gateway);
        Endpoint {
            dial_policy: DialPolicy::for_peer(peer.over_loopback),
            server_name: Some(sni::tunnel_server_name(partition, domain).into()),
            expected: self.expected_in(peer, vec![id]),
            ..Endpoint::plaintext(address, Protocol::Tcp, &self.dialer)
        }
    }

    /// Returns the requirement that a server has one of `ids`, and belongs to `peer`.
    fn expected_in(&self, peer: &PeerBundle, ids: Vec<SpiffeId>) -> Arc<ExpectedServer> {
        // A peer may be another partition of this same cluster. Its certificates are then verified
        // with the local roots, and not with the peering's trust bundle.
        let is_other_cluster = *peer.bundle.trust_domain() != self.trust_domain;
        Arc::new(ExpectedServer {
            ids,
            peer: is_other_cluster.then(|| peer.peer.clone()),
        })
    }

    /// Returns an endpoint with `address`, and with the weight and labels of `instance`. The
    /// endpoint has no TLS server name or expected identity yet.
    fn base_endpoint(&self, address: HostPort, instance: &Instance) -> Endpoint {
        Endpoint {
            weight: instance.weight(),
            // An imported proxy stands for one of the peer's gateways.
            is_gateway: instance.service.kind == ServiceKind::MeshGateway
                || instance.service.peer.is_some(),
            labels: Uncompared(Arc::new(instance.into())),
            ..Endpoint::plaintext(address, Protocol::Tcp, &self.dialer)
        }
    }
}

/// Returns whether `instance` is in the subset of `destination`, or `true` if that has no subset.
pub(super) fn is_in_subset(instance: &Instance, destination: &Destination) -> bool {
    destination.subset.as_ref().is_none_or(
        |(
            _,
            Subset {
                filter,
                only_passing,
            },
        )| {
            (!only_passing || instance.health() == Health::Passing)
                && filter
                    .as_ref()
                    .is_none_or(|filter| filter.matches(instance))
        },
    )
}

/// Returns the server name and the SPIFFE IDs that a peer advertised for a service. Only values in
/// the peer's own trust domain and partition are accepted, so that a peer cannot direct calls to an
/// identity that it does not own.
fn validate_peer_meta(meta: &PeerMeta, peer: &PeerBundle) -> Result<(Arc<str>, Vec<SpiffeId>)> {
    let domain = peer.bundle.trust_domain();
    let partition = &peer.exported_partition;
    let name = meta.sni.first().map_or("", String::as_str);
    let belongs_to_peer =
        ExportedSni::parse(name, domain).is_some_and(|sni| sni.service.partition == *partition);
    ensure!(
        belongs_to_peer,
        Untrusted,
        "the server name {} is outside the peer's domain {domain}",
        Quoted(name)
    );
    let ids = meta
        .spiffe_ids
        .iter()
        .filter_map(|id| id.parse::<SpiffeId>().ok())
        .filter_map(|id| Some(peer.bundle.id_mapping().resolve(&id).ok()?.into_owned()));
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

/// Converts the healthy instances to endpoints, and skips the instances that cannot be converted.
/// Fails with the last error if no endpoint remains.
fn healthy_endpoints(
    service: &ServiceKey,
    instances: &Instances,
    endpoint: impl Fn(&Instance) -> Result<Endpoint>,
) -> Result<Vec<Endpoint>> {
    let mut last_error = error!(
        Unavailable,
        "none of its {} instances is healthy",
        instances.len()
    );
    let healthy = instances.iter().filter(|instance| instance.weight() > 0);
    let endpoints: Vec<_> = healthy
        .filter_map(|instance| endpoint(instance).map_err(|error| last_error = error).ok())
        .collect();
    if endpoints.is_empty() {
        Err(last_error.context(format_args!("{service} has no usable endpoint")))
    } else {
        Ok(endpoints)
    }
}
