//! Catalog records: nodes, the services on them, and their checks.

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
    net::IpAddr,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{
    address::HostPort,
    check::CheckDefinition,
    is_default,
    key::{Scope, ServiceKey},
    name::{Namespace, Partition, PeerName, ServiceName, is_uuid},
    proxy::{Connect, Proxy},
};
use crate::base::error::{Quoted, Result, ResultExt, each, ensure};

/// One running copy of a service, with its node and its checks: an item of Consul's health API.
///
/// ```
/// use meshpact::model::{Health, Instance};
///
/// let instance = Instance::new("db", "10.0.0.7:5432")?.with_tag("primary").with_health(Health::Passing);
/// assert_eq!(instance.address()?.port(), 5432);
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Instance {
    /// The machine that it runs on.
    pub node: Arc<Node>,
    /// What runs there.
    pub service: Service,
    /// The node's checks and the service's.
    #[serde(default)]
    pub checks: Vec<Check>,
}

/// What tells an instance from every other in its catalog.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct InstanceKey {
    /// The catalog.
    pub scope: Scope,
    /// The node's name, in lower case.
    pub node: String,
    /// The service's namespace.
    pub namespace: Namespace,
    /// The service's ID on that node.
    pub id: String,
}

/// A machine.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct Node {
    /// A UUID, or empty.
    #[serde(rename = "ID")]
    pub id: String,
    /// Its name, compared without case.
    #[serde(rename = "Node")]
    pub name: String,
    /// The host name or IP address of services that give none.
    pub address: String,
    /// The cluster that it belongs to.
    pub datacenter: String,
    /// Other addresses by use. Peers dial `wan`.
    pub tagged_addresses: BTreeMap<String, String>,
    /// Free-form labels.
    pub meta: BTreeMap<String, String>,
}

/// A service as registered on one node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Service {
    /// Whether it is an ordinary service, a proxy or a gateway.
    #[serde(default, skip_serializing_if = "is_default")]
    pub kind: ServiceKind,
    /// Unique on its node.
    #[serde(rename = "ID", default)]
    pub id: String,
    /// The name that its instances share.
    #[serde(rename = "Service")]
    pub name: ServiceName,
    /// Labels to look it up by, compared without case.
    #[serde(default)]
    pub tags: Vec<String>,
    /// A host name or IP address; empty for the node's.
    #[serde(default)]
    pub address: String,
    /// Its TCP port.
    #[serde(default)]
    pub port: u16,
    /// A Unix socket, for discovery only.
    #[serde(default, skip_serializing_if = "is_default")]
    pub socket_path: String,
    /// Other addresses by use. Peers dial `wan`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tagged_addresses: BTreeMap<String, ServiceAddress>,
    /// Free-form labels.
    #[serde(default)]
    pub meta: BTreeMap<String, String>,
    /// Its share of the traffic.
    #[serde(default)]
    pub weights: Weights,
    /// Whether others may change its tags.
    #[serde(default)]
    pub enable_tag_override: bool,
    /// What it stands in front of, if it is a proxy.
    #[serde(default, skip_serializing_if = "is_default")]
    pub proxy: Option<Box<Proxy>>,
    /// How it takes part in the mesh.
    #[serde(default)]
    pub connect: Connect,
    /// Its namespace.
    #[serde(default, skip_serializing_if = "Namespace::is_default")]
    pub namespace: Namespace,
    /// Its local partition.
    #[serde(default, skip_serializing_if = "Partition::is_default")]
    pub partition: Partition,
    /// The peer that it was imported from.
    #[serde(rename = "PeerName", default, skip_serializing_if = "is_default")]
    pub peer: Option<PeerName>,
    /// Whether an agent made it from another service's `SidecarService`, and so removes it with that one.
    #[serde(rename = "LocallyRegisteredAsSidecar", default, skip_serializing_if = "is_default")]
    pub(crate) made_as_sidecar: bool,
}

/// The part that a service plays.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ServiceKind {
    /// An ordinary service.
    #[default]
    #[serde(rename = "")]
    Typical,
    /// A proxy that speaks mTLS for another service.
    ConnectProxy,
    /// The door through which other clusters enter.
    MeshGateway,
}

/// A further address of a service.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct ServiceAddress {
    /// A host name or IP address.
    pub address: String,
    /// A TCP port; 0 for the service's.
    pub port: u16,
}

/// An instance's share of the traffic in each state. 0 means none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct Weights {
    /// While passing.
    pub passing: u16,
    /// While warning.
    pub warning: u16,
}

/// The result of a check. The greater is the worse.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Health {
    /// Healthy.
    Passing,
    /// Unwell, but still given traffic.
    Warning,
    /// Given no traffic.
    #[default]
    #[serde(alias = "maintenance")]
    Critical,
}

/// One health check of a node or of a service.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct Check {
    /// Unique among the instance's checks.
    #[serde(rename = "CheckID")]
    pub id: String,
    /// A name for people.
    pub name: String,
    /// Its latest result.
    pub status: Health,
    /// A note for people. It never leaves the cluster.
    pub notes: String,
    /// What the check last reported. It never leaves the cluster.
    pub output: String,
    /// The service that it checks, or empty for the node.
    #[serde(rename = "ServiceID")]
    pub service_id: String,
    /// How an agent of ours runs it. Not `Definition`, which Consul's clients read as something else.
    #[serde(rename = "RunAs", skip_serializing_if = "is_default")]
    pub(crate) definition: Option<Box<CheckDefinition>>,
}

impl Health {
    pub(crate) fn worst_of<'a>(checks: impl IntoIterator<Item = &'a Check>) -> Self {
        checks.into_iter().map(|check| check.status).max().unwrap_or(Self::Passing)
    }
}

impl Instance {
    /// An instance of `service` at `host:port`, on a node named after the host, with no checks. Its ID
    /// is made from all three, since an agent puts instances of several hosts on its own node.
    pub fn new(service: &str, address: impl fmt::Display) -> Result<Self> {
        let name: ServiceName = service.parse().at("Service")?;
        let address: HostPort = address.to_string().parse().at("Address")?;
        let node = Node::new(address.host(), address.host());
        let service = Service {
            id: format!("{name}-{}-{}", address.host(), address.port()),
            port: address.port(),
            ..Service::new(name)
        };
        Ok(Self::on_node(node, service))
    }

    /// `service` on `node`, with no checks.
    pub fn on_node(node: impl Into<Arc<Node>>, service: Service) -> Self {
        Self { node: node.into(), service, checks: Vec::new() }
    }

    /// Marks it as speaking the mesh's mTLS itself, as a [`Workload`](crate::Workload) does.
    #[must_use]
    pub fn native(mut self) -> Self {
        self.service.connect.native = true;
        self
    }

    /// Adds a tag.
    #[must_use]
    pub fn with_tag(mut self, tag: &str) -> Self {
        self.service.tags.push(tag.into());
        self
    }

    /// Sets the check `service:<ID>`, adding it if need be.
    #[must_use]
    pub fn with_health(mut self, status: Health) -> Self {
        let check = Check::for_service(&self.service.id, status);
        self.checks.retain(|other| other.id != check.id);
        self.checks.push(check);
        self
    }

    /// What to deregister it by.
    pub fn key(&self) -> InstanceKey {
        let Service { partition, peer, namespace, id, .. } = &self.service;
        InstanceKey::new(Scope::new(partition.clone(), peer.clone()), &self.node.name, namespace.clone(), id)
    }

    /// The worst of its checks; passing if it has none.
    pub fn health(&self) -> Health {
        Health::worst_of(&self.checks)
    }

    /// Its checks without its node's.
    pub(crate) fn own_checks(&self) -> impl Iterator<Item = &Check> {
        self.checks.iter().filter(|check| !check.service_id.is_empty())
    }

    /// Where its own cluster dials it: the service's address, else the node's.
    pub fn address(&self) -> Result<HostPort> {
        self.address_or(&self.node.address)
    }

    /// Where other clusters dial it.
    pub(crate) fn wan_address(&self) -> Result<HostPort> {
        match self.service.tagged_addresses.get("wan").filter(|wan| !wan.address.is_empty()) {
            Some(wan) => {
                HostPort::new(&wan.address, if wan.port == 0 { self.service.port } else { wan.port })
            }
            None => self.address_or(self.node.tagged_addresses.get("wan").unwrap_or(&self.node.address)),
        }
    }

    fn address_or(&self, node_address: &str) -> Result<HostPort> {
        let own = &self.service.address;
        HostPort::new(if own.is_empty() { node_address } else { own }, self.service.port)
    }

    /// The service for which this instance accepts mTLS, if any.
    pub(crate) fn mesh_service(&self) -> Option<ServiceKey> {
        let service = &self.service;
        match (service.kind, &service.proxy) {
            (ServiceKind::ConnectProxy, Some(proxy)) => {
                proxy.destination_service_name.clone().map(|name| service.key().sibling(name))
            }
            (ServiceKind::Typical, _) if service.connect.native => Some(service.key()),
            _ => None,
        }
    }

    /// Its share of the traffic now.
    pub(crate) fn weight(&self) -> u16 {
        match self.health() {
            Health::Passing => self.service.weights.passing,
            Health::Warning => self.service.weights.warning,
            Health::Critical => 0,
        }
    }

    /// The rules that every catalog keeps, local or imported. Consul fails on what breaks them.
    pub(crate) fn validate(&self) -> Result<()> {
        self.node.validate().at("Node")?;
        self.service.validate().at("Service")?;
        let mut seen = HashSet::new();
        each("Checks", &self.checks, |check| {
            check_id(&check.id).at("CheckID")?;
            ensure!(seen.insert(&check.id), Invalid.at("CheckID"), "{} is used twice", Quoted(&check.id));
            let ours = check.service_id.is_empty() || check.service_id == self.service.id;
            ensure!(ours, Invalid.at("ServiceID"), "{} is not this instance's ID", Quoted(&check.service_id));
            Ok(())
        })?;
        Ok(())
    }
}

impl InstanceKey {
    /// The instance `id` on `node`.
    pub fn new(scope: Scope, node: &str, namespace: Namespace, id: &str) -> Self {
        Self { scope, node: node.to_ascii_lowercase(), namespace, id: id.into() }
    }
}

impl Node {
    /// A node with a name and an address.
    pub fn new(name: &str, address: &str) -> Self {
        Self { name: name.into(), address: address.into(), ..Self::default() }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        check_id(&self.name).at("Node")?;
        ensure!(
            self.id.is_empty() || is_uuid(&self.id),
            Invalid.at("ID"),
            "{} is not a UUID",
            Quoted(&self.id)
        );
        Ok(())
    }
}

impl Service {
    /// An ordinary service whose ID is its name.
    pub fn new(name: ServiceName) -> Self {
        Self {
            kind: ServiceKind::Typical,
            id: name.to_string(),
            name,
            tags: Vec::new(),
            address: String::new(),
            port: 0,
            socket_path: String::new(),
            tagged_addresses: BTreeMap::new(),
            meta: BTreeMap::new(),
            weights: Weights::default(),
            enable_tag_override: false,
            proxy: None,
            connect: Connect::default(),
            namespace: Namespace::default(),
            partition: Partition::default(),
            peer: None,
            made_as_sidecar: false,
        }
    }

    /// The service that this is an instance of.
    pub fn key(&self) -> ServiceKey {
        Scope::new(self.partition.clone(), self.peer.clone())
            .service(self.namespace.clone(), self.name.clone())
    }

    pub(crate) fn has_tag(&self, wanted: &str) -> bool {
        self.tags.iter().any(|tag| tag.eq_ignore_ascii_case(wanted))
    }

    pub(super) fn validate(&self) -> Result<()> {
        check_id(&self.id).at("ID")?;
        check_meta(&self.meta).at("Meta")?;
        let destination = self.proxy.as_ref().and_then(|proxy| proxy.destination_service_name.as_ref());
        let is_proxy = self.kind == ServiceKind::ConnectProxy;
        ensure!(
            is_proxy == destination.is_some(),
            Invalid.at("Proxy.DestinationServiceName"),
            "is required for the kind connect-proxy, and for no other"
        );
        let native_allowed = self.kind == ServiceKind::Typical || !self.connect.native;
        ensure!(native_allowed, Invalid.at("Connect.Native"), "a proxy or gateway cannot be native");
        Ok(())
    }

    /// What a local registration must keep besides. A peer's are filtered when they are dialed.
    pub(crate) fn validate_local(&self) -> Result<()> {
        ensure!(self.peer.is_none(), Invalid.at("PeerName"), "only a peering can add a peer's services");
        ensure!(
            self.connect.peer_meta.is_none(),
            Invalid.at("Connect.PeerMeta"),
            "only a peering can set it"
        );
        let anywhere =
            self.address.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_unspecified());
        ensure!(!anywhere, Invalid.at("Address"), "{} cannot be dialed; give the real address", self.address);
        ensure!(self.weights.passing > 0, Invalid.at("Weights.Passing"), "must be at least 1");
        if let Some(destination) =
            self.proxy.as_ref().and_then(|proxy| proxy.destination_service_name.as_ref())
        {
            destination.check_mesh().at("Proxy.DestinationServiceName")?;
        }
        self.proxy.iter().try_for_each(|proxy| proxy.validate()).at("Proxy")?;
        if self.connect.native { self.name.check_mesh().at("Service") } else { Ok(()) }
    }
}

impl From<&HostPort> for ServiceAddress {
    fn from(address: &HostPort) -> Self {
        Self { address: address.host().into(), port: address.port() }
    }
}

impl Default for Weights {
    fn default() -> Self {
        Self { passing: 1, warning: 1 }
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Passing => "passing",
            Self::Warning => "warning",
            Self::Critical => "critical",
        })
    }
}

impl Check {
    /// The check `service:<service_id>`, which is the ID that Consul gives a service's only check.
    pub fn for_service(service_id: &str, status: Health) -> Self {
        let id = format!("service:{service_id}");
        Self { name: id.clone(), id, status, service_id: service_id.into(), ..Self::default() }
    }

    pub(crate) fn is_maintenance(&self) -> bool {
        self.id == "_node_maintenance" || self.id.starts_with("_service_maintenance:")
    }
}

pub(crate) fn check_id(id: &str) -> Result<()> {
    ensure!(!id.is_empty(), Invalid, "is required");
    ensure!(id.len() <= 1024, TooLarge, "is over 1024 bytes");
    ensure!(!id.contains(char::is_control), Invalid, "{} contains a control character", Quoted(id));
    Ok(())
}

/// Consul's rules for the labels of services, config entries and peerings.
pub(crate) fn check_meta(meta: &BTreeMap<String, String>) -> Result<()> {
    ensure!(meta.len() <= 64, TooLarge, "has {} pairs, and the limit is 64", meta.len());
    for (key, value) in meta {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
        let well_formed = (1..=128).contains(&key.len()) && key.bytes().all(allowed);
        ensure!(well_formed, Invalid, "the key {} must be 1 to 128 letters, digits, - or _", Quoted(key));
        ensure!(
            !key.starts_with("consul-"),
            Invalid,
            "the key {} has the reserved prefix consul-",
            Quoted(key)
        );
        ensure!(value.len() <= 512, TooLarge, "the value of {} is over 512 bytes", Quoted(key));
    }
    Ok(())
}
