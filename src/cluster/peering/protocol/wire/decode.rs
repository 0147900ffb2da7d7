//! Decodes and validates the resources that a peer sends. A peer is not trusted, so every function
//! here also limits how much memory its result can use.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::{HashMap, HashSet, HashSetExt};
use prost::Message;

use super::{
    elements::{ElementChange, IndexedMessage, elements},
    pb,
};
use crate::{
    model::{
        Check, Connect, Health, HostPort, Instance, Locality, Node, Partition, PeerMeta, Protocol,
        Proxy, Service, ServiceAddress, ServiceKey, ServiceKind, ServiceName, Weights,
        instance::Instances, service::ServicePort, tunnel::MAX_TUNNEL_GATEWAYS,
    },
    parts::peering_token::MAX_ADDRESSES,
    runtime::error::{Quoted, Result, ResultExt, ensure, error, try_map_items},
    tls::bundle::TrustBundle,
};

/// The largest encoded instance, trust bundle, address list or patch that is accepted. An empty element
/// of a repeated field takes two bytes on the wire, but can take a hundred times as much in memory.
/// A whole service or service list may exceed this limit, and so is decoded one element at a time.
pub(super) const MAX_DECODE_BYTES: usize = 1 << 20;
/// How many times a sidecar that stands for tunnels counts against the peer's limit. It is copied for each
/// local gateway, and again whenever a tunnel opens or closes.
const TUNNEL_SIDECAR_COPIES: usize = 16;
/// The most names that a peer's service list may contain.
pub(crate) const MAX_SERVICES: usize = 100_000;

/// Splits the list of exported services into its names, which are not validated yet.
pub(crate) fn list(payload: &[u8]) -> Result<Vec<&[u8]>> {
    let names = elements(payload).take(MAX_SERVICES + 1);
    let names = names.collect::<Result<Vec<_>>>()?;
    ensure!(
        names.len() <= MAX_SERVICES,
        TooLarge.at("Services"),
        "more than {MAX_SERVICES} names"
    );
    Ok(names)
}

/// Decodes the peer's roots, and the partition that the peer exports from.
pub(crate) fn bundle(payload: Bytes) -> Result<(TrustBundle, Partition)> {
    let bundle: pb::TrustBundle = decode_bounded(payload)?;
    let partition = Partition::or_default(&bundle.exported_partition).at("ExportedPartition")?;
    let trust_domain = bundle.trust_domain.parse().at("TrustDomain")?;
    let mut roots = TrustBundle::from_pem(trust_domain, &bundle.root_pems)?;
    if !bundle.id_mapping.is_empty() {
        roots = roots.with_id_mapping(bundle.id_mapping.parse().at("IDMapping")?);
    }
    Ok((roots, partition))
}

/// Decodes the addresses that the acceptor advertises for the dialer to use.
pub(crate) fn addresses(payload: Bytes) -> Result<Vec<HostPort>> {
    address_list(payload, MAX_ADDRESSES)
}

/// Decodes the addresses at which the peer's gateways accept tunnels.
pub(crate) fn gateway_addresses(payload: Bytes) -> Result<Vec<HostPort>> {
    address_list(payload, MAX_TUNNEL_GATEWAYS)
}

fn address_list(payload: Bytes, limit: usize) -> Result<Vec<HostPort>> {
    let pb::ServerAddresses { addresses } = decode_bounded(payload)?;
    ensure!(
        addresses.len() <= limit,
        TooLarge.at("Addresses"),
        "more than {limit} addresses"
    );
    try_map_items("Addresses", &addresses, |address| address.parse())
}

/// One imported service: the payload that the peer sent, and the instances decoded from it.
#[derive(Clone, Default)]
pub(crate) struct ImportedService {
    pub(crate) payload: Bytes,
    pub(crate) instances: Arc<Instances>,
    /// The offset in `payload` at which each instance ends.
    instance_ends: Arc<Vec<usize>>,
    /// The approximate memory that the payload and the instances use together.
    pub(crate) memory_bytes: usize,
}

impl ImportedService {
    /// Returns this service with `payload`, which is another copy of its own payload.
    pub(crate) fn sharing(self, payload: Bytes) -> Self {
        Self { payload, ..self }
    }
}

/// Decodes the instances of `service`. Fails if they would use more than `max_bytes` of memory.
///
/// Most instances are the same after a change, so an instance whose encoding is the same as
/// in the `previous` version is reused rather than decoded again.
pub(crate) fn service_instances(
    service: &ServiceKey,
    payload: Bytes,
    max_bytes: usize,
    previous: &ImportedService,
) -> Result<ImportedService> {
    let check_size = |bytes: usize| {
        ensure!(
            bytes <= max_bytes,
            TooLarge,
            "this peer's imports would exceed their size limit"
        );
        Ok(())
    };
    let old_message = IndexedMessage {
        bytes: &previous.payload,
        ends: &previous.instance_ends,
    };
    let check_count = |count| check_size(count * size_of::<Instance>()).at("Nodes");
    let ElementChange {
        removed,
        added,
        ends,
    } = old_message.change_to(&payload, check_count)?;
    let old = &previous.instances[removed.clone()];
    let reusable: HashMap<_, _> = old_message.elements_at(removed.clone()).zip(old).collect();
    let freed: usize = old.iter().map(|instance| decoded_overhead(instance)).sum();
    let mut memory_bytes = previous.memory_bytes - previous.payload.len() - freed + payload.len();
    check_size(memory_bytes)?;

    let mut decode = |bytes: &[u8]| {
        let instance = match reusable.get(bytes) {
            Some(moved) => Arc::clone(moved),
            None => Arc::new(decode_instance(
                service,
                decode_bounded(payload.slice_ref(bytes))?,
            )?),
        };
        memory_bytes += decoded_overhead(&instance);
        check_size(memory_bytes).map(|()| instance)
    };
    let numbered = added.into_iter().zip(removed.start..);
    let new = numbered.map(|(bytes, index)| decode(bytes).at(format_args!("Nodes[{index}]")));
    let new = new.collect::<Result<Vec<_>>>()?;
    let (before, after) = (..removed.start, removed.end..);
    let instances = [
        &previous.instances[before],
        &new,
        &previous.instances[after],
    ]
    .concat();
    if !old.iter().map(identity).eq(new.iter().map(identity)) {
        check_unique(&instances)?;
    }
    Ok(ImportedService {
        payload,
        instances: Arc::new(instances),
        instance_ends: Arc::new(ends),
        memory_bytes,
    })
}

/// Returns what no two instances of a service may have in common.
fn identity(instance: &Arc<Instance>) -> (String, &str) {
    (
        instance.node.name.to_ascii_lowercase(),
        &instance.service.id,
    )
}

fn check_unique(instances: &[Arc<Instance>]) -> Result<()> {
    let mut seen = HashSet::with_capacity(instances.len());
    let check = |instance| {
        ensure!(
            seen.insert(identity(instance)),
            Invalid.at("Service.ID"),
            "is used twice on one node"
        );
        Ok(())
    };
    try_map_items("Nodes", instances, check).map(drop)
}

/// Estimates how much more memory an instance uses when decoded than its encoding does.
fn decoded_overhead(instance: &Instance) -> usize {
    let Instance {
        node,
        service,
        checks,
    } = instance;
    let peer_meta_strings = service
        .connect
        .peer_meta
        .as_ref()
        .map_or(0, |meta| meta.sni.len() + meta.spiffe_ids.len());
    let map_entries = node.meta.len()
        + node.tagged_addresses.len()
        + service.meta.len()
        + service.tagged_addresses.len();
    let fixed_bytes = size_of::<Instance>() + size_of::<Node>();
    let tunnel_meta = service
        .connect
        .peer_meta
        .as_ref()
        .filter(|it| it.via_tunnel);
    let copied_bytes = tunnel_meta.map_or(0, |meta| {
        let destination = service.proxy.iter().map(|it| &it.destination_service_id);
        let strings = meta.sni.iter().chain(&meta.spiffe_ids).chain(destination);
        fixed_bytes
            + strings
                .map(|it| size_of::<String>() + it.len())
                .sum::<usize>()
    });
    fixed_bytes
        + TUNNEL_SIDECAR_COPIES * copied_bytes
        + checks.len() * size_of::<Check>()
        + service.ports.len() * size_of::<ServicePort>()
        + (service.tags.len() + peer_meta_strings + 2 * map_entries) * size_of::<String>()
}

fn decode_instance(key: &ServiceKey, entry: pb::Instance) -> Result<Instance> {
    let node = entry
        .node
        .ok_or_else(|| error!(Invalid, "is required").at("Node"))?;
    let service = entry
        .service
        .ok_or_else(|| error!(Invalid, "is required").at("Service"))?;
    let checks = try_map_items("Checks", entry.checks, |check| {
        ensure!(
            check.node.eq_ignore_ascii_case(&node.name),
            Invalid.at("Node"),
            "names another node"
        );
        let (status, notes) = match check.status.as_str() {
            "passing" => (Health::Passing, ""),
            "warning" => (Health::Warning, ""),
            "maintenance" => (Health::Critical, "maintenance"),
            _ => (Health::Critical, ""),
        };
        Ok(Check {
            id: check.id,
            name: check.name,
            status,
            notes: notes.into(),
            service_id: check.service_id,
            ..Check::default()
        })
    })?;
    let pb::Node {
        id,
        name,
        address,
        datacenter,
        tagged_addresses,
        meta,
        locality,
    } = node;
    let node = Arc::new(Node {
        id,
        name,
        address,
        datacenter,
        tagged_addresses,
        meta,
        locality: locality.map(decode_locality),
    });
    let instance = Instance {
        node,
        service: decode_service(key, service).at("Service")?,
        checks,
    };
    instance.validate()?;
    Ok(instance)
}

/// Converts the service part of an instance. The namespace, partition and peer are taken from
/// `key`, whatever the entry claims, so that a peer cannot register a service outside its own
/// scope.
fn decode_service(key: &ServiceKey, entry: pb::Service) -> Result<Service> {
    let name: ServiceName = entry.name.parse().at("Service")?;
    let name_matches = entry.name.eq_ignore_ascii_case(key.name.as_str());
    ensure!(
        name_matches,
        Invalid.at("Service"),
        "{} is not the name of this resource",
        Quoted(&entry.name)
    );
    let clamp = |value: i32| value.clamp(0, u16::MAX.into()) as u16;
    let weights = entry.weights.map(|weights| Weights {
        passing: clamp(weights.passing),
        warning: clamp(weights.warning),
    });
    let tagged_addresses = entry.tagged_addresses.into_iter().map(|(tag, target)| {
        Ok((
            tag,
            ServiceAddress {
                address: target.address,
                port: decode_port(target.port)?,
            },
        ))
    });
    let ports = try_map_items("Ports", entry.ports, |port| {
        Ok(ServicePort {
            name: port.name,
            port: decode_port(port.port)?,
            default: port.is_default,
        })
    })?;
    let mut service = Service {
        ports,
        id: entry.id,
        tags: entry.tags,
        address: entry.address,
        port: decode_port(entry.port)?,
        socket_path: entry.socket_path,
        tagged_addresses: tagged_addresses
            .collect::<Result<_>>()
            .at("TaggedAddresses")?,
        meta: entry.meta,
        locality: entry.locality.map(decode_locality),
        weights: weights
            .filter(|weights| weights.passing > 0)
            .unwrap_or_default(),
        enable_tag_override: entry.enable_tag_override,
        namespace: key.namespace.clone(),
        partition: key.partition.clone(),
        peer: key.peer.clone(),
        ..Service::new(name)
    };
    service.normalize();
    match entry.kind.as_str() {
        "" => {}
        "connect-proxy" => {
            let destination = service.name.strip_sidecar_suffix();
            let destination = destination.ok_or_else(|| {
                error!(Invalid, "a proxy's name must end in -sidecar-proxy").at("Service")
            })?;
            let meta = entry.connect.and_then(|connect| connect.peer_meta);
            let meta = meta
                .ok_or_else(|| error!(Invalid, "is required for a proxy").at("Connect.PeerMeta"))?;
            let meta = PeerMeta {
                sni: meta.sni,
                spiffe_ids: meta.spiffe_ids,
                protocol: Protocol::parse_or_tcp(&meta.protocol),
                via_tunnel: meta.via_tunnel,
            };
            let destination_service_id = entry.proxy.unwrap_or_default().destination_service_id;
            service.kind = ServiceKind::ConnectProxy;
            service.proxy = Some(Box::new(Proxy {
                destination_service_id,
                ..Proxy::new(destination)
            }));
            service.connect = Connect {
                native: false,
                peer_meta: Some(Box::new(meta)),
            };
        }
        other => return Err(error!(Invalid, "{} cannot be exported", Quoted(other)).at("Kind")),
    }
    Ok(service)
}

fn decode_locality(pb::Locality { region, zone }: pb::Locality) -> Locality {
    Locality { region, zone }
}

fn decode_port(port: i32) -> Result<u16> {
    port.try_into()
        .map_err(|_| error!(Invalid, "{port} is not a port").at("Port"))
}

/// Decodes a protobuf message of at most [`MAX_DECODE_BYTES`].
pub(super) fn decode_bounded<M: Message + Default>(bytes: Bytes) -> Result<M> {
    ensure!(bytes.len() <= MAX_DECODE_BYTES, TooLarge, "is over 1 MiB");
    M::decode(bytes).map_err(|cause| error!(Invalid, "{cause}"))
}
