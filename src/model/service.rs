//! A service's registration on one node, and its validation.

use std::{collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, Serialize};

use super::{
    Locality,
    address::HostPort,
    instance::{check_id, check_meta},
    is_default,
    key::{Scope, ServiceKey},
    name::{Namespace, Partition, PeerName, ServiceName},
    proxy::{Connect, Proxy},
};
use crate::runtime::error::{Result, ResultExt, ensure};

/// A service's registration on one node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Service {
    /// Whether this is an ordinary service, a sidecar proxy or a mesh gateway.
    #[serde(default, skip_serializing_if = "is_default")]
    pub kind: ServiceKind,
    /// The instance's ID, which is unique on its node.
    #[serde(rename = "ID", default)]
    pub id: String,
    /// The service's name, which all of its instances share.
    #[serde(rename = "Service")]
    pub name: ServiceName,
    /// Tags by which lookups can filter instances. Tags are case-insensitive.
    #[serde(default)]
    pub tags: Vec<String>,
    /// The service's host name or IP address. Empty means the node's address.
    #[serde(default)]
    pub address: String,
    /// The service's TCP port.
    #[serde(default)]
    pub port: u16,
    /// The named ports of a service that has several. `port` is then the default one's number.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) ports: Vec<ServicePort>,
    /// The path of a Unix socket. It is published for service discovery only, and is never dialed
    /// by the mesh.
    #[serde(default, skip_serializing_if = "is_default")]
    pub socket_path: String,
    /// Additional addresses, keyed by purpose. Peers dial the `wan` address.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tagged_addresses: BTreeMap<String, ServiceAddress>,
    /// Free-form key-value metadata.
    #[serde(default)]
    pub meta: BTreeMap<String, String>,
    /// Where the instance runs, if that differs from its node's locality or the node has none.
    #[serde(default, skip_serializing_if = "is_default")]
    pub locality: Option<Locality>,
    /// The instance's load-balancing weights.
    #[serde(default)]
    pub weights: Weights,
    /// Whether clients other than the registering agent may change the service's tags.
    #[serde(default)]
    pub enable_tag_override: bool,
    /// The proxy's configuration, if the service is a proxy.
    #[serde(default, skip_serializing_if = "is_default")]
    pub proxy: Option<Box<Proxy>>,
    /// The service's mesh settings.
    #[serde(default)]
    pub connect: Connect,
    /// The service's namespace.
    #[serde(default, skip_serializing_if = "Namespace::is_default")]
    pub namespace: Namespace,
    /// The local partition that contains the service.
    #[serde(default, skip_serializing_if = "Partition::is_default")]
    pub partition: Partition,
    /// The peer that the service was imported from, or `None` for a local service.
    #[serde(rename = "PeerName", default, skip_serializing_if = "is_default")]
    pub peer: Option<PeerName>,
    /// Whether an agent created this service from another service's `SidecarService` block. If so,
    /// the agent deregisters the two together.
    #[serde(
        rename = "LocallyRegisteredAsSidecar",
        default,
        skip_serializing_if = "is_default"
    )]
    pub(crate) registered_as_sidecar: bool,
}

/// The role of a service in the mesh.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ServiceKind {
    /// An ordinary service.
    #[default]
    #[serde(rename = "")]
    Typical,
    /// A sidecar proxy, which handles mTLS on behalf of another service.
    ConnectProxy,
    /// A mesh gateway, which relays traffic between clusters.
    MeshGateway,
    /// Consul's gateway that accepts mTLS on behalf of services outside the mesh. This kind and the
    /// next two can be read from Consul, but cannot be registered with meshpact.
    TerminatingGateway,
    /// Consul's ingress gateway.
    IngressGateway,
    /// Consul's API gateway.
    ApiGateway,
}

/// One of a service's named ports, which Consul has had since 1.22.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct ServicePort {
    pub(crate) name: String,
    pub(crate) port: u16,
    pub(crate) default: bool,
}

/// An additional address of a service, such as its `wan` address.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct ServiceAddress {
    /// A host name or IP address.
    pub address: String,
    /// A TCP port. 0 means the service's main port.
    pub port: u16,
}

/// An instance's load-balancing weight for each health status. An instance with the weight 0
/// receives no traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct Weights {
    /// The weight while the instance's status is passing.
    pub passing: u16,
    /// The weight while the instance's status is warning.
    pub warning: u16,
}

impl Service {
    /// Creates an ordinary service whose ID is the same as its name.
    pub fn new(name: ServiceName) -> Self {
        Self {
            kind: ServiceKind::Typical,
            id: name.to_string(),
            name,
            tags: Vec::new(),
            address: String::new(),
            port: 0,
            ports: Vec::new(),
            socket_path: String::new(),
            tagged_addresses: BTreeMap::new(),
            meta: BTreeMap::new(),
            locality: None,
            weights: Weights::default(),
            enable_tag_override: false,
            proxy: None,
            connect: Connect::default(),
            namespace: Namespace::default(),
            partition: Partition::default(),
            peer: None,
            registered_as_sidecar: false,
        }
    }

    /// Returns the service's fully qualified name.
    pub fn key(&self) -> ServiceKey {
        Scope::new(self.partition.clone(), self.peer.clone())
            .service(self.namespace.clone(), self.name.clone())
    }

    /// Gives a service with named ports its default port, and removes the empty proxy that Consul and
    /// its clients send for "none".
    pub(crate) fn normalize(&mut self) {
        let default_port = self.ports.iter().find(|port| port.default);
        if let Some(default_port) = default_port.or(self.ports.first())
            && self.port == 0
        {
            self.port = default_port.port;
        }
        self.proxy
            .take_if(|proxy| proxy.destination_service_name.is_none() && proxy.config.is_empty());
    }

    pub(crate) fn has_tag(&self, tag_name: &str) -> bool {
        self.tags
            .iter()
            .any(|tag| tag.eq_ignore_ascii_case(tag_name))
    }

    /// Checks the rules that apply to every service, whether local or imported.
    pub(super) fn validate(&self) -> Result<()> {
        check_id(&self.id).at("ID")?;
        check_meta(&self.meta).at("Meta")?;
        if let Some(locality) = &self.locality {
            locality.validate().at("Locality")?;
        }
        let destination = self
            .proxy
            .as_ref()
            .and_then(|proxy| proxy.destination_service_name.as_ref());
        let is_proxy = self.kind == ServiceKind::ConnectProxy;
        ensure!(
            is_proxy == destination.is_some(),
            Invalid.at("Proxy.DestinationServiceName"),
            "is required for the kind connect-proxy, and not allowed for other kinds"
        );
        let native_allowed = self.kind == ServiceKind::Typical || !self.connect.native;
        ensure!(
            native_allowed,
            Invalid.at("Connect.Native"),
            "a proxy or gateway cannot be native"
        );
        Ok(())
    }

    /// Checks the additional rules that apply to a local registration. Imported instances are not
    /// checked here. Instead, the data plane skips any imported instance whose address is invalid
    /// or is forbidden by the `DialPolicy`.
    pub(crate) fn validate_local(&self) -> Result<()> {
        ensure!(
            matches!(
                self.kind,
                ServiceKind::Typical | ServiceKind::ConnectProxy | ServiceKind::MeshGateway
            ),
            Unsupported.at("Kind"),
            "terminating, ingress and API gateways are not supported; run your own proxy as an \
             ordinary service with a sidecar instead"
        );
        ensure!(
            self.peer.is_none(),
            Invalid.at("PeerName"),
            "only a peering can add a peer's services"
        );
        ensure!(
            self.connect.peer_meta.is_none(),
            Invalid.at("Connect.PeerMeta"),
            "only a peering can set it"
        );
        let is_unspecified_ip = self
            .address
            .trim_matches(['[', ']'])
            .parse()
            .is_ok_and(|ip: IpAddr| ip.is_unspecified());
        ensure!(
            !is_unspecified_ip,
            Invalid.at("Address"),
            "{} cannot be dialed; give the real address",
            self.address
        );
        ensure!(
            self.weights.passing > 0,
            Invalid.at("Weights.Passing"),
            "must be at least 1"
        );
        if let Some(destination) = self
            .proxy
            .as_ref()
            .and_then(|proxy| proxy.destination_service_name.as_ref())
        {
            destination
                .check_mesh_name()
                .at("Proxy.DestinationServiceName")?;
        }
        if let Some(proxy) = &self.proxy {
            proxy.validate().at("Proxy")?;
        }
        if self.connect.native {
            self.name.check_mesh_name().at("Service")
        } else {
            Ok(())
        }
    }
}

impl From<&HostPort> for ServiceAddress {
    fn from(address: &HostPort) -> Self {
        Self {
            address: address.host().into(),
            port: address.port(),
        }
    }
}

impl Default for Weights {
    fn default() -> Self {
        Self {
            passing: 1,
            warning: 1,
        }
    }
}
