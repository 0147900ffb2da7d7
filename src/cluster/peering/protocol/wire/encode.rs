//! Encodes the resources that are sent to a peer. Fields are copied one by one, so anything that
//! this file does not mention never leaves the cluster.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use prost::{Message, encoding};

use super::pb;
use crate::{
    model::{
        Datacenter, HostPort, IdMapping, Instance, Locality, Node, Partition, PeerName, Service,
        ServiceKey, ServiceKind, SpiffeId, TrustDomain, instance::Instances, is_default,
        service::ServicePort, sni::ExportedSni, spiffe::Principal,
    },
    policy::exports::view::ServiceRouting,
    runtime::{
        error::{Quoted, Result, ResultExt},
        persistent_map::differing_ranges,
    },
    tls::bundle::TrustBundle,
};

/// A resource that is ready to send. The default value is a service with no instances.
#[derive(Debug, Default)]
pub(crate) struct Encoded {
    pub(crate) bytes: Bytes,
    /// The reason why part of the resource was left out, or `None` if the resource is complete.
    pub(crate) problem: Option<String>,
}

/// Identifies the exporting cluster and the peer that it exports to.
pub(crate) struct ExportScope {
    pub(crate) trust_domain: TrustDomain,
    pub(crate) id_mapping: IdMapping,
    pub(crate) datacenter: Datacenter,
    pub(crate) consumer: PeerName,
}

/// Encodes the list of the exported services' qualified names.
pub(crate) fn list(names: &[String]) -> Encoded {
    // This is an `ExportedServiceList`, which would need a copy of every name.
    let mut bytes = Vec::new();
    encoding::string::encode_repeated(1, names, &mut bytes);
    Encoded {
        bytes: bytes.into(),
        problem: None,
    }
}

/// Encodes our roots, and the partition that we export from.
pub(crate) fn bundle(bundle: &TrustBundle, partition: &Partition) -> Encoded {
    let id_mapping = Some(bundle.id_mapping()).filter(|mapping| !is_default(*mapping));
    encode_message(&pb::TrustBundle {
        id_mapping: id_mapping.map(ToString::to_string).unwrap_or_default(),
        trust_domain: bundle.trust_domain().to_string(),
        root_pems: bundle.to_pem(),
        exported_partition: partition_name(partition),
    })
}

/// Encodes the addresses of this cluster's peering ports, or of its gateways.
pub(crate) fn addresses(addresses: &[HostPort]) -> Encoded {
    encode_message(&pb::ServerAddresses {
        addresses: addresses.iter().map(ToString::to_string).collect(),
    })
}

/// Encodes the successive versions of one service, and each of its instances only once.
pub(crate) struct ServiceEncoder {
    service: ServiceKey,
    datacenter: Datacenter,
    /// The instances of the last version.
    instances: Arc<Instances>,
    /// For each of `instances`, an `ExportedService` with that instance alone. Protobuf merges
    /// concatenated messages.
    messages: Vec<Encoded>,
}

impl ServiceEncoder {
    pub(crate) fn new(service: &ServiceKey, datacenter: &Datacenter) -> Self {
        Self {
            service: service.clone(),
            datacenter: datacenter.clone(),
            instances: Arc::default(),
            messages: Vec::new(),
        }
    }

    pub(crate) fn encode(&mut self, instances: Arc<Instances>) -> Encoded {
        let (removed, added) = differing_ranges(&self.instances, &instances);
        let addresses = self.instances[removed.clone()].iter().map(Arc::as_ptr);
        let mut reusable: HashMap<_, _> = addresses
            .zip(self.messages.drain(removed.clone()))
            .collect();
        let message = |instance: &Arc<Instance>| {
            let moved = reusable.remove(&Arc::as_ptr(instance));
            moved.unwrap_or_else(|| exported_service(self.convert(instance).into_iter()))
        };
        let messages: Vec<_> = instances[added].iter().map(message).collect();
        self.messages.splice(removed.start..removed.start, messages);
        self.instances = instances;
        let parts: Vec<&[u8]> = self.messages.iter().map(|it| &*it.bytes).collect();
        Encoded {
            bytes: parts.concat().into(),
            problem: self.messages.iter().rev().find_map(|it| it.problem.clone()),
        }
    }

    /// Returns `None` for a proxy or for another service's instance, which a custom catalog might
    /// list too.
    fn convert(&self, instance: &Instance) -> Option<Result<pb::Instance>> {
        let source = &instance.service;
        if source.kind != ServiceKind::Typical || source.key() != self.service {
            return None;
        }
        let entry = pb::Service {
            id: source.id.clone(),
            tags: source.tags.clone(),
            meta: source.meta.clone(),
            locality: source.locality.as_ref().map(encode_locality),
            enable_tag_override: source.enable_tag_override,
            ports: source.ports.iter().map(encode_port).collect(),
            ..base_service(&self.service, instance)
        };
        Some(exported_instance(instance, entry, &self.datacenter))
    }
}

/// Encodes the `<name>-sidecar-proxy` resource of `service`, with one synthetic proxy instance for
/// each mesh gateway. Peers reach a service only through the gateways, so its real sidecars are
/// never exported.
///
/// `with_tunnel` adds one instance without an address, which stands for all the dial-out gateways.
pub(crate) fn synthetic_sidecars(
    service: &ServiceKey,
    routing: &ServiceRouting,
    gateways: &[Arc<Instance>],
    with_tunnel: bool,
    export_scope: &ExportScope,
) -> Encoded {
    let ServiceRouting { protocol, targets } = routing;
    let ExportScope {
        trust_domain,
        id_mapping,
        datacenter,
        consumer,
    } = export_scope;
    let sni = ExportedSni {
        service: service.clone(),
        consumer: consumer.clone(),
        trust_domain: trust_domain.clone(),
    };
    let sni = match sni.to_name() {
        Ok(sni) => sni,
        Err(error) => {
            return Encoded {
                problem: Some(error.to_string()),
                ..Encoded::default()
            };
        }
    };
    // A name that only routes to other services needs no ID of its own.
    let id_of = |service| id_mapping.id_of(trust_domain, datacenter, service).ok();
    let gateway_id = SpiffeId::new(
        trust_domain,
        &service.partition,
        datacenter,
        Principal::Gateway,
    );
    // For TCP the gateway passes the peer's TLS through, so the peer must accept the certificates
    // of the discovery chain's targets too. For HTTP the gateway terminates TLS itself.
    let other_targets = targets
        .iter()
        .flatten()
        .filter(|target| !protocol.is_http_like() && *target != service);
    let spiffe_ids = id_of(service)
        .into_iter()
        .chain([gateway_id])
        .chain(other_targets.filter_map(id_of))
        .map(|id| id.to_string())
        .collect();
    let peer_meta = pb::PeerMeta {
        sni: vec![sni],
        spiffe_ids,
        protocol: protocol.to_string(),
        via_tunnel: false,
    };
    let sidecar = service.with_name(service.name.sidecar());
    let tunnel = with_tunnel
        .then(|| Instance::on_node(Node::new("tunnel", ""), Service::new(sidecar.name.clone())));
    let all_gateways = gateways.iter().map(Arc::as_ref).chain(&tunnel);
    exported_service(all_gateways.enumerate().map(|(number, gateway)| {
        let entry = pb::Service {
            kind: "connect-proxy".into(),
            id: format!("{}-instance-{number}", sidecar.name),
            proxy: Some(pb::Proxy {
                destination_service_name: service.name.to_string(),
                destination_service_id: format!("{}-instance-{number}", service.name),
            }),
            connect: Some(pb::Connect {
                peer_meta: Some(pb::PeerMeta {
                    via_tunnel: number == gateways.len(),
                    ..peer_meta.clone()
                }),
            }),
            ..base_service(&sidecar, gateway)
        };
        exported_instance(gateway, entry, datacenter)
    }))
}

/// Returns the partition's name on the wire. The default partition is the empty string, as in
/// Consul's Community Edition.
pub(crate) fn partition_name(partition: &Partition) -> String {
    if partition.is_default() {
        String::new()
    } else {
        partition.to_string()
    }
}

fn encode_message(message: &impl Message) -> Encoded {
    Encoded {
        bytes: message.encode_to_vec().into(),
        problem: None,
    }
}

fn encode_port(port: &ServicePort) -> pb::ServicePort {
    pb::ServicePort {
        port: port.port.into(),
        name: port.name.clone(),
        is_default: port.default,
    }
}

fn encode_locality(locality: &Locality) -> pb::Locality {
    pb::Locality {
        region: locality.region.clone(),
        zone: locality.zone.clone(),
    }
}

/// Encodes the valid instances. Invalid instances, which Consul would reject or crash on, are left
/// out and reported as the resource's problem.
fn exported_service(instances: impl Iterator<Item = Result<pb::Instance>>) -> Encoded {
    let mut problem = None;
    let mut valid_instances = Vec::new();
    for instance in instances {
        match instance {
            Ok(instance) => valid_instances.push(instance),
            Err(error) => problem = Some(error.to_string()),
        }
    }
    Encoded {
        problem,
        ..encode_message(&pb::ExportedService {
            instances: valid_instances,
        })
    }
}

/// Returns a service entry with the name of `key`, and the addresses and weights of `instance`. The
/// tagged address `consul-virtual` is left out, because a virtual IP is valid only within its own
/// cluster.
fn base_service(key: &ServiceKey, instance: &Instance) -> pb::Service {
    let source = &instance.service;
    let tagged_addresses = source
        .tagged_addresses
        .iter()
        .filter(|(tag, _)| *tag != "consul-virtual");
    let tagged_addresses = tagged_addresses.map(|(tag, target)| {
        (
            tag.clone(),
            pb::ServiceAddress {
                address: target.address.clone(),
                port: target.port.into(),
            },
        )
    });
    let namespace = if key.namespace.is_default() {
        String::new()
    } else {
        key.namespace.to_string()
    };
    pb::Service {
        name: key.name.to_string(),
        address: source.address.clone(),
        port: source.port.into(),
        socket_path: source.socket_path.clone(),
        tagged_addresses: tagged_addresses.collect(),
        weights: Some(pb::Weights {
            passing: source.weights.passing.into(),
            warning: source.weights.warning.into(),
        }),
        tenancy: Some(pb::Tenancy {
            namespace,
            partition: partition_name(&key.partition),
        }),
        ..pb::Service::default()
    }
}

/// Combines `service` with the node and the health of `instance`. All the checks are collapsed into
/// one overall check, and their output is not exported.
fn exported_instance(
    instance: &Instance,
    service: pb::Service,
    datacenter: &Datacenter,
) -> Result<pb::Instance> {
    instance.validate().context(format_args!(
        "the instance {} is left out",
        Quoted(&instance.service.id)
    ))?;
    let node = &instance.node;
    let check = (!instance.checks.is_empty()).then(|| pb::Check {
        node: node.name.clone(),
        id: format!("{}:overall-check", service.id),
        name: "overall-check".into(),
        // An instance in maintenance is critical. Consul exports the status `maintenance` instead, but its
        // own DNS and proxies go on using an import that has that status.
        status: instance.health().to_string(),
        service_id: service.id.clone(),
        service_name: service.name.clone(),
        tenancy: service.tenancy.clone(),
    });
    let node = pb::Node {
        id: node.id.clone(),
        name: node.name.clone(),
        address: node.address.clone(),
        datacenter: datacenter.to_string(),
        tagged_addresses: node.tagged_addresses.clone(),
        meta: node.meta.clone(),
        locality: node.locality.as_ref().map(encode_locality),
    };
    Ok(pb::Instance {
        node: Some(node),
        service: Some(service),
        checks: check.into_iter().collect(),
    })
}
