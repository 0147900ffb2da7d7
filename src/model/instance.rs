//! Service instances and nodes, and the validation rules for IDs and metadata.

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{
    Locality,
    address::HostPort,
    health::{Check, Health},
    key::{Scope, ServiceKey},
    name::{Namespace, ServiceName, is_uuid},
    service::{Service, ServiceKind},
};
use crate::runtime::error::{Quoted, Result, ResultExt, ensure, try_map_items};

/// One running copy of a service, with its node and its health checks.
///
/// An instance corresponds to one item in a response from Consul's health API.
///
/// ```
/// use meshpact::model::{Health, Instance};
///
/// let instance = Instance::new("db", "10.0.0.7:5432")?
///     .with_tag("primary")
///     .with_health(Health::Passing);
/// assert_eq!(instance.address()?.port(), 5432);
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Instance {
    /// The machine that the instance runs on.
    pub node: Arc<Node>,
    /// The service's registration on that node.
    pub service: Service,
    /// The health checks of both the node and the service.
    #[serde(default)]
    pub checks: Vec<Check>,
}

/// The unique identifier of an instance.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct InstanceKey {
    /// The catalog that contains the instance.
    pub scope: Scope,
    /// The node's name, in lower case.
    pub node: String,
    /// The service's namespace.
    pub namespace: Namespace,
    /// The service's ID on that node.
    pub id: String,
}

/// A machine that runs service instances.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct Node {
    /// The node's UUID, or empty if it has none.
    #[serde(rename = "ID")]
    pub id: String,
    /// The node's name. Node names are case-insensitive.
    #[serde(rename = "Node")]
    pub name: String,
    /// The node's host name or IP address. A service without its own address uses this one.
    pub address: String,
    /// The name of the cluster that the node belongs to.
    pub datacenter: String,
    /// Additional addresses, keyed by purpose. Peers dial the `wan` address.
    pub tagged_addresses: BTreeMap<String, String>,
    /// Free-form key-value metadata.
    pub meta: BTreeMap<String, String>,
    /// Where the node runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub locality: Option<Locality>,
}

impl Instance {
    /// Creates an instance of `service` at `address` (`host:port`), with no checks, on a node that
    /// is named after the host.
    ///
    /// The instance's ID is `<service>-<host>-<port>`. The ID includes the host because an agent
    /// registers every instance on the agent's node, whatever the instance's host, and IDs must be
    /// unique on a node.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if `service` is not a valid name, or if `address` is not `host:port`.
    pub fn new(service: &str, address: impl fmt::Display) -> Result<Self> {
        let name: ServiceName = service.parse().at("Service")?;
        let address: HostPort = address.to_string().parse().at("Address")?;
        let node = Node::new(address.host(), address.host());
        let service = Service {
            id: format!("{name}-{}-{}", address.host(), address.port()),
            address: address.host().into(),
            port: address.port(),
            ..Service::new(name)
        };
        Ok(Self::on_node(node, service))
    }

    /// Creates an instance of `service` on `node`, with no checks.
    pub fn on_node(node: impl Into<Arc<Node>>, service: Service) -> Self {
        Self {
            node: node.into(),
            service,
            checks: Vec::new(),
        }
    }

    /// Marks the instance as Connect-native: it handles mTLS itself, without a sidecar, as a
    /// [`Workload`](crate::Workload) does.
    #[must_use]
    pub fn native(mut self) -> Self {
        self.service.connect.native = true;
        self
    }

    /// Adds a tag to the service.
    #[must_use]
    pub fn with_tag(mut self, tag: &str) -> Self {
        self.service.tags.push(tag.into());
        self
    }

    /// Sets the service's locality.
    #[must_use]
    pub fn with_locality(mut self, locality: Locality) -> Self {
        self.service.locality = Some(locality);
        self
    }

    /// Sets the status of the check `service:<ID>`, adding the check if it does not exist.
    #[must_use]
    pub fn with_health(mut self, status: Health) -> Self {
        let check = Check::for_service(&self.service.id, status);
        self.checks.retain(|other| other.id != check.id);
        self.checks.push(check);
        self
    }

    /// Returns the key that identifies the instance, for example to deregister it.
    pub fn key(&self) -> InstanceKey {
        let Service {
            partition,
            peer,
            namespace,
            id,
            ..
        } = &self.service;
        InstanceKey::new(
            Scope::new(partition.clone(), peer.clone()),
            &self.node.name,
            namespace.clone(),
            id,
        )
    }

    /// Returns the most severe status among the instance's checks, or `Passing` if it has no
    /// checks.
    pub fn health(&self) -> Health {
        Health::worst_of(&self.checks)
    }

    /// Returns the service's checks, without the node's checks.
    pub(crate) fn service_checks(&self) -> impl Iterator<Item = &Check> {
        self.checks
            .iter()
            .filter(|check| !check.service_id.is_empty())
    }

    /// Returns the address at which the instance's own cluster dials it. The host is the service's
    /// address, or the node's address if the service has none.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if the host is not a host name or an IP address, or if the port is 0.
    pub fn address(&self) -> Result<HostPort> {
        self.service_address_or(&self.node.address)
    }

    /// Returns the address at which other clusters dial the instance. In order of preference, the
    /// host is the service's `wan` address, the service's address, the node's `wan` address, or the
    /// node's address.
    pub(crate) fn wan_address(&self) -> Result<HostPort> {
        let service_wan = self.service.tagged_addresses.get("wan");
        if let Some(wan) = service_wan.filter(|wan| !wan.address.is_empty()) {
            let port = if wan.port == 0 {
                self.service.port
            } else {
                wan.port
            };
            return HostPort::new(&wan.address, port);
        }
        let node_wan = self.node.tagged_addresses.get("wan");
        self.service_address_or(node_wan.unwrap_or(&self.node.address))
    }

    /// Returns the service's address and port, with `node_address` as the host if the service has
    /// no address.
    fn service_address_or(&self, node_address: &str) -> Result<HostPort> {
        let host = if self.service.address.is_empty() {
            node_address
        } else {
            &self.service.address
        };
        HostPort::new(host, self.service.port)
    }

    /// Returns the service for which this instance accepts mTLS connections: a sidecar's
    /// destination service, or a Connect-native service itself. Returns `None` for any other
    /// instance.
    pub(crate) fn mesh_service(&self) -> Option<ServiceKey> {
        let service = &self.service;
        match (service.kind, &service.proxy) {
            (ServiceKind::ConnectProxy, Some(proxy)) => proxy
                .destination_service_name
                .clone()
                .map(|name| service.key().with_name(name)),
            (ServiceKind::Typical, _) if service.connect.native => Some(service.key()),
            _ => None,
        }
    }

    /// Returns whether this is an imported sidecar that is reached through a tunnel.
    pub(crate) fn is_via_tunnel(&self) -> bool {
        let meta = self.service.connect.peer_meta.as_ref();
        meta.is_some_and(|meta| meta.via_tunnel)
    }

    /// Returns the instance's load-balancing weight for its current health status.
    pub(crate) fn weight(&self) -> u16 {
        match self.health() {
            Health::Passing => self.service.weights.passing,
            Health::Warning => self.service.weights.warning,
            Health::Critical => 0,
        }
    }

    /// Checks the rules that apply to every instance, whether local or imported. Consul cannot
    /// handle an instance that breaks these rules.
    pub(crate) fn validate(&self) -> Result<()> {
        self.node.validate().at("Node")?;
        self.service.validate().at("Service")?;
        let mut seen = HashSet::new();
        try_map_items("Checks", &self.checks, |check| {
            check_id(&check.id).at("CheckID")?;
            ensure!(
                seen.insert(&check.id),
                Invalid.at("CheckID"),
                "{} is used twice",
                Quoted(&check.id)
            );
            let belongs_to_instance =
                check.service_id.is_empty() || check.service_id == self.service.id;
            ensure!(
                belongs_to_instance,
                Invalid.at("ServiceID"),
                "{} is not this instance's ID",
                Quoted(&check.service_id)
            );
            Ok(())
        })?;
        Ok(())
    }
}

impl InstanceKey {
    /// Creates the key of the instance with the service ID `id` on `node`.
    pub fn new(scope: Scope, node: &str, namespace: Namespace, id: &str) -> Self {
        Self {
            scope,
            node: node.to_ascii_lowercase(),
            namespace,
            id: id.into(),
        }
    }
}

impl Node {
    /// Creates a node with the given name and address.
    pub fn new(name: &str, address: &str) -> Self {
        Self {
            name: name.into(),
            address: address.into(),
            ..Self::default()
        }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        check_id(&self.name).at("Node")?;
        ensure!(
            self.id.is_empty() || is_uuid(&self.id),
            Invalid.at("ID"),
            "{} is not a UUID",
            Quoted(&self.id)
        );
        if let Some(locality) = &self.locality {
            locality.validate().at("Locality")?;
        }
        Ok(())
    }
}

/// Validates a node name, service ID or check ID: 1 to 1024 bytes, without control characters.
pub(crate) fn check_id(id: &str) -> Result<()> {
    ensure!(!id.is_empty(), Invalid, "is required");
    ensure!(id.len() <= 1024, TooLarge, "is over 1024 bytes");
    ensure!(
        !id.contains(char::is_control),
        Invalid,
        "{} contains a control character",
        Quoted(id)
    );
    Ok(())
}

/// Validates the metadata of a service or a peering against Consul's rules.
pub(crate) fn check_meta(meta: &BTreeMap<String, String>) -> Result<()> {
    for key in meta.keys() {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
        let well_formed = (1..=128).contains(&key.len()) && key.bytes().all(allowed);
        ensure!(
            well_formed,
            Invalid,
            "the key {} must be 1 to 128 letters, digits, - or _",
            Quoted(key)
        );
        ensure!(
            !key.starts_with("consul-"),
            Invalid,
            "the key {} has the reserved prefix consul-",
            Quoted(key)
        );
    }
    check_meta_sizes(meta)
}

/// Checks only the sizes of metadata, as Consul does for a config entry.
pub(crate) fn check_meta_sizes(meta: &BTreeMap<String, String>) -> Result<()> {
    ensure!(
        meta.len() <= 64,
        TooLarge,
        "has {} pairs, and the limit is 64",
        meta.len()
    );
    for (key, value) in meta {
        ensure!(
            key.len() <= 128,
            TooLarge,
            "the key {} is over 128 bytes",
            Quoted(key)
        );
        ensure!(
            value.len() <= 512,
            TooLarge,
            "the value of {} is over 512 bytes",
            Quoted(key)
        );
    }
    Ok(())
}

/// The instances of a service, including unhealthy ones, in a stable order.
pub type Instances = Vec<Arc<Instance>>;
