//! A service as it is registered on one node.

use std::{collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, Serialize};

use super::{
    address::HostPort,
    instance::{check_id, check_meta},
    is_default,
    key::{Scope, ServiceKey},
    name::{Namespace, Partition, PeerName, ServiceName},
    proxy::{Connect, Proxy},
};
use crate::runtime::error::{Result, ResultExt, ensure};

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
    #[serde(
        rename = "LocallyRegisteredAsSidecar",
        default,
        skip_serializing_if = "is_default"
    )]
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
        let destination = self
            .proxy
            .as_ref()
            .and_then(|proxy| proxy.destination_service_name.as_ref());
        let is_proxy = self.kind == ServiceKind::ConnectProxy;
        ensure!(
            is_proxy == destination.is_some(),
            Invalid.at("Proxy.DestinationServiceName"),
            "is required for the kind connect-proxy, and for no other"
        );
        let native_allowed = self.kind == ServiceKind::Typical || !self.connect.native;
        ensure!(
            native_allowed,
            Invalid.at("Connect.Native"),
            "a proxy or gateway cannot be native"
        );
        Ok(())
    }

    /// What a local registration must keep besides. A peer's are filtered when they are dialed.
    pub(crate) fn validate_local(&self) -> Result<()> {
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
                .check_mesh()
                .at("Proxy.DestinationServiceName")?;
        }
        if let Some(proxy) = &self.proxy {
            proxy.validate().at("Proxy")?;
        }
        if self.connect.native {
            self.name.check_mesh().at("Service")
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
