//! An instance: a service on a node, with their checks.

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{
    address::HostPort,
    health::{Check, Health},
    key::{Scope, ServiceKey},
    name::{Namespace, ServiceName, is_uuid},
    service::{Service, ServiceKind},
};
use crate::runtime::error::{Quoted, Result, ResultExt, each, ensure};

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

impl Instance {
    /// An instance of `service` at `host:port`, on a node named after the host, with no checks. Its ID
    /// is made from all three, since an agent puts instances of several hosts on its own node.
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

    /// `service` on `node`, with no checks.
    pub fn on_node(node: impl Into<Arc<Node>>, service: Service) -> Self {
        Self {
            node: node.into(),
            service,
            checks: Vec::new(),
        }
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

    /// The worst of its checks; passing if it has none.
    pub fn health(&self) -> Health {
        Health::worst_of(&self.checks)
    }

    /// Its checks without its node's.
    pub(crate) fn own_checks(&self) -> impl Iterator<Item = &Check> {
        self.checks
            .iter()
            .filter(|check| !check.service_id.is_empty())
    }

    /// Where its own cluster dials it: the service's address, else the node's.
    pub fn address(&self) -> Result<HostPort> {
        self.service_address_or(&self.node.address)
    }

    /// Where other clusters dial it.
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

    fn service_address_or(&self, node_address: &str) -> Result<HostPort> {
        let host = if self.service.address.is_empty() {
            node_address
        } else {
            &self.service.address
        };
        HostPort::new(host, self.service.port)
    }

    /// The service for which this instance accepts mTLS, if any.
    pub(crate) fn mesh_service(&self) -> Option<ServiceKey> {
        let service = &self.service;
        match (service.kind, &service.proxy) {
            (ServiceKind::ConnectProxy, Some(proxy)) => proxy
                .destination_service_name
                .clone()
                .map(|name| service.key().sibling(name)),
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
    /// The instance `id` on `node`.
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
    /// A node with a name and an address.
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
        Ok(())
    }
}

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

/// Consul's rules for the labels of services, config entries and peerings.
pub(crate) fn check_meta(meta: &BTreeMap<String, String>) -> Result<()> {
    ensure!(
        meta.len() <= 64,
        TooLarge,
        "has {} pairs, and the limit is 64",
        meta.len()
    );
    for (key, value) in meta {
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
        ensure!(
            value.len() <= 512,
            TooLarge,
            "the value of {} is over 512 bytes",
            Quoted(key)
        );
    }
    Ok(())
}

/// The instances of a service, healthy or not, in a stable order.
pub type Instances = Vec<Arc<Instance>>;
