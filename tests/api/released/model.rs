//! Pins the public API of `meshpact::model`.

use std::{
    collections::BTreeMap, fmt::Display, hash::Hash, str::FromStr, sync::Arc, time::Duration,
};

use meshpact::{Error, Result, Target, model::*};
use serde::{Serialize, de::DeserializeOwned};

use super::{Shared, implements};

type Labels = BTreeMap<String, String>;

implements!([Shared + Clone + Ord + Hash + Display + FromStr<Err = Error> + Serialize + DeserializeOwned]
    Datacenter, Namespace, Partition, PeerName, ServiceName, TrustDomain, HostPort, ConfigKind);
implements!([PartialEq<str> + PartialEq<&'static str>] Datacenter, Namespace, Partition, PeerName, ServiceName, TrustDomain);
implements!([Shared + Clone + Eq + Serialize + DeserializeOwned]
    Instance, Node, Service, ServiceAddress, Check, Proxy, Upstream, Connect, PeerMeta);
implements!([Shared + Copy + Eq + Default + Serialize + DeserializeOwned] Action, Health, Period, Protocol, ServiceKind, Weights);
implements!([Shared + Clone + Ord + Hash] ConfigKey, InstanceKey, Scope, ServiceKey);
implements!([Default] Namespace, Partition, Scope, Node, ServiceAddress, Check, Proxy, Connect, PeerMeta);
implements!([Display] Action, Health, Protocol, Period, ConfigKey, ServiceKey);
implements!([Shared + Clone + Eq + Hash + Display + FromStr<Err = Error>] SpiffeId);
implements!([Shared + Clone + PartialEq + Serialize] ConfigEntry, ServiceDefinition);
implements!([DeserializeOwned] ConfigEntry);
implements!([Ord + FromStr<Err = Error> + Into<Duration>] Period);
implements!([Ord] Health);

fn variants() {
    use ConfigKind::*;

    _ = [
        ExportedServices,
        GatewayNetworks,
        Mesh,
        ProxyDefaults,
        SamenessGroup,
        ServiceDefaults,
    ];
    _ = [
        ServiceIntentions,
        ServiceResolver,
        ServiceRouter,
        ServiceSplitter,
    ];
    _ = (
        [Action::Allow, Action::Deny],
        [Health::Passing, Health::Warning, Health::Critical],
    );
    _ = [
        Protocol::Tcp,
        Protocol::Http,
        Protocol::Http2,
        Protocol::Grpc,
    ];
    _ = [
        ServiceKind::Typical,
        ServiceKind::ConnectProxy,
        ServiceKind::MeshGateway,
    ];
}

fn names(
    name: ServiceName,
    namespace: Namespace,
    partition: Partition,
    peer: PeerName,
    datacenter: Datacenter,
    domain: TrustDomain,
) -> Result<()> {
    let _: [&str; 6] = [
        name.as_str(),
        namespace.as_str(),
        partition.as_str(),
        peer.as_str(),
        datacenter.as_str(),
        domain.as_str(),
    ];
    let address: HostPort = HostPort::new("host", 1u16)?;
    let _: (&str, u16, ServiceAddress) = (address.host(), address.port(), (&address).into());
    let scope: Scope = Scope::new(partition, Some(peer));
    let _: ServiceKey = scope.service(namespace.clone(), name.clone());
    let _: (&Partition, &Option<PeerName>) = (&scope.partition, &scope.peer);
    let key: ServiceKey = ServiceKey::new(name);
    let _: (
        Scope,
        &Partition,
        &Option<PeerName>,
        &Namespace,
        &ServiceName,
    ) = (
        key.scope(),
        &key.partition,
        &key.peer,
        &key.namespace,
        &key.name,
    );
    let id: SpiffeId = SpiffeId::for_service(&domain, &datacenter, &key);
    let _: (&TrustDomain, &Partition, &Datacenter, Option<&ServiceName>) = (
        id.trust_domain(),
        id.partition(),
        id.datacenter(),
        id.service(),
    );
    let key: InstanceKey = InstanceKey::new(scope, "node", namespace, "id");
    let _: (Scope, String, Namespace, String) = (key.scope, key.node, key.namespace, key.id);
    Ok(())
}

fn instances(name: ServiceName) -> Result<()> {
    let _: Instance = Instance::new("db", "host:1")?
        .native()
        .with_tag("tag")
        .with_health(Health::Passing);
    let instance: Instance =
        Instance::on_node(Node::new("node", "host"), Service::new(name.clone()));
    let _: (InstanceKey, Health, HostPort) =
        (instance.key(), instance.health(), instance.address()?);
    let (node, it, _): (Arc<Node>, Service, Vec<Check>) =
        (instance.node, instance.service, instance.checks);
    let _: ([&String; 4], [&Labels; 2]) = (
        [&node.id, &node.name, &node.address, &node.datacenter],
        [&node.tagged_addresses, &node.meta],
    );
    let _: (
        ServiceKey,
        ServiceKind,
        ServiceName,
        Vec<String>,
        Labels,
        bool,
    ) = (
        it.key(),
        it.kind,
        it.name,
        it.tags,
        it.meta,
        it.enable_tag_override,
    );
    let _: ([String; 3], [u16; 3]) = (
        [it.id, it.address, it.socket_path],
        [it.port, it.weights.passing, it.weights.warning],
    );
    let _: (
        Namespace,
        Partition,
        Option<PeerName>,
        Option<Box<Proxy>>,
        bool,
    ) = (
        it.namespace,
        it.partition,
        it.peer,
        it.proxy,
        it.connect.native,
    );
    let tagged: BTreeMap<String, ServiceAddress> = it.tagged_addresses;
    let _: (&String, u16) = (&tagged["wan"].address, tagged["wan"].port);
    let meta: Box<PeerMeta> = it.connect.peer_meta.unwrap();
    let _: ([Vec<String>; 2], Protocol) = ([meta.sni, meta.spiffe_ids], meta.protocol);

    let it: Check = Check::for_service("id", Health::Passing);
    let _: ([String; 5], Health) = (
        [it.id, it.name, it.notes, it.output, it.service_id],
        it.status,
    );
    let it: Proxy = Proxy::new(name.clone());
    let _: (Option<ServiceName>, [String; 2], u16) = (
        it.destination_service_name,
        [it.destination_service_id, it.local_service_address],
        it.local_service_port,
    );
    let _: (Vec<Upstream>, BTreeMap<String, serde_json::Value>) = (it.upstreams, it.config);
    let it: Upstream = Upstream::new(name, 1u16);
    let _: (Target, HostPort, String, u16) = (
        it.target(&Namespace::default()),
        it.bind_address()?,
        it.local_bind_address,
        it.local_bind_port,
    );
    let _: (
        ServiceName,
        Option<Namespace>,
        Option<Partition>,
        Option<PeerName>,
    ) = (
        it.destination_name,
        it.destination_namespace,
        it.destination_partition,
        it.destination_peer,
    );
    Ok(())
}

fn config(definition: ServiceDefinition) -> Result<()> {
    let _: (&str, &Namespace) = (definition.id(), definition.namespace());
    let key: ConfigKey = ConfigKey::new(ConfigKind::Mesh, "mesh")?.in_namespace("team")?;
    let _: (ConfigKind, &Partition, &str, &str) =
        (key.kind(), key.partition(), key.namespace(), key.name());
    let [entry, _]: [ConfigEntry; 2] = [
        ConfigEntry::from_json("{}")?,
        ConfigEntry::from_json(b"{}")?,
    ];
    let _: (&ConfigKey, u64, u64, Vec<String>) = (
        entry.key(),
        entry.create_index(),
        entry.modify_index(),
        entry.warnings(),
    );
    Ok(())
}
