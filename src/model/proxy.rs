//! The parts of a registration that concern the mesh.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use super::{
    address::HostPort,
    config::{
        Opaque,
        defaults::{GatewayConfig, Protocol, ProxyMode, parse_protocol_setting},
        is_set, refuse_federation, refuse_if,
    },
    is_default,
    name::{Namespace, Partition, PeerName, ServiceName},
    target::Target,
};
use crate::runtime::error::{Result, ResultExt, each, ensure, error};

/// What a proxy stands in front of.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct Proxy {
    /// The service whose identity it holds.
    #[serde(skip_serializing_if = "is_default")]
    pub destination_service_name: Option<ServiceName>,
    /// The instance of that service on the same node.
    #[serde(rename = "DestinationServiceID", skip_serializing_if = "is_default")]
    pub destination_service_id: String,
    /// Where it passes connections on to; empty for 127.0.0.1.
    #[serde(skip_serializing_if = "is_default")]
    pub local_service_address: String,
    /// The port there; 0 for a service that only makes calls.
    #[serde(skip_serializing_if = "is_default")]
    pub local_service_port: u16,
    /// The services that it offers on local ports.
    #[serde(skip_serializing_if = "is_default")]
    pub upstreams: Vec<Upstream>,
    /// Settings for the proxy program. Ours reads `bind_address`, `bind_port` and `protocol`.
    #[serde(skip_serializing_if = "is_default")]
    pub config: BTreeMap<String, serde_json::Value>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) mesh_gateway: GatewayConfig,
    #[serde(skip_serializing)]
    pub(crate) mode: Option<ProxyMode>,
    #[serde(skip_serializing)]
    pub(crate) local_service_socket_path: String,
    #[serde(skip_serializing)]
    pub(crate) expose: Opaque,
    #[serde(skip_serializing)]
    pub(crate) envoy_extensions: Opaque,
    #[serde(skip_serializing)]
    pub(crate) transparent_proxy: Opaque,
}

/// A service that a sidecar offers to its application on a local port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Upstream {
    /// The service's name.
    pub destination_name: ServiceName,
    /// Its namespace, if that is not the proxy's own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub destination_namespace: Option<Namespace>,
    /// Its partition, if that is not the proxy's own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub destination_partition: Option<Partition>,
    /// The peer that it is imported from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub destination_peer: Option<PeerName>,
    /// The address to listen on; empty for 127.0.0.1.
    #[serde(default, skip_serializing_if = "is_default")]
    pub local_bind_address: String,
    /// The port to listen on.
    #[serde(default)]
    pub local_bind_port: u16,
    #[serde(default)]
    destination_type: DestinationType,
    #[serde(default, skip_serializing_if = "is_default")]
    mesh_gateway: GatewayConfig,
    /// But for `protocol` it tunes Envoy, and is kept for one that reads this registration.
    #[serde(default, skip_serializing_if = "is_default")]
    config: Opaque,
    #[serde(default, skip_serializing)]
    datacenter: String,
    #[serde(default, skip_serializing)]
    local_bind_socket_path: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum DestinationType {
    #[default]
    Service,
    PreparedQuery,
}

/// How a service takes part in the mesh.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct Connect {
    /// Whether it speaks the mesh's mTLS itself.
    #[serde(skip_serializing_if = "is_default")]
    pub native: bool,
    /// How to reach an imported service through this gateway of its cluster.
    #[serde(skip_serializing_if = "is_default")]
    pub peer_meta: Option<Box<PeerMeta>>,
}

/// What an exporter says about reaching one of its services. It is a peer's word, and is checked
/// against the peering before use.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct PeerMeta {
    /// The TLS server names that its gateway routes by. The first is sent.
    #[serde(rename = "SNI")]
    pub sni: Vec<String>,
    /// The identities that may answer.
    #[serde(rename = "SpiffeID")]
    pub spiffe_ids: Vec<String>,
    /// What the service speaks.
    pub protocol: Protocol,
}

impl Proxy {
    /// A proxy for `service`.
    pub fn new(service: ServiceName) -> Self {
        Self {
            destination_service_name: Some(service),
            ..Self::default()
        }
    }

    /// Where it passes connections on to, if anywhere.
    pub(crate) fn local_service(&self) -> Result<Option<HostPort>> {
        let address = (self.local_service_port != 0)
            .then(|| host_or_loopback(&self.local_service_address, self.local_service_port));
        address.transpose().at("LocalServiceAddress")
    }

    /// The service's protocol, if this proxy is to differ from the config entries.
    pub(crate) fn protocol(&self) -> Result<Option<Protocol>> {
        parse_protocol_setting(self.config.get("protocol"))
    }

    /// Where it listens, given the address and port that it is registered with.
    pub(crate) fn bind_address(&self, registered_host: &str, port: u16) -> Result<HostPort> {
        let invalid = |field, expected| {
            error!(Invalid, "expected {expected}")
                .at(field)
                .at("Config")
        };
        let host = self.config.get("bind_address").map(|host| {
            host.as_str()
                .ok_or_else(|| invalid("bind_address", "an address"))
        });
        let parse_port = |port: &Opaque| {
            port.as_u64()
                .and_then(|port| port.try_into().ok())
                .ok_or_else(|| invalid("bind_port", "a port"))
        };
        let port = self.config.get("bind_port").map_or(Ok(port), parse_port)?;
        host_or_loopback(host.transpose()?.unwrap_or(registered_host), port)
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let transparent =
            self.mode == Some(ProxyMode::Transparent) || is_set(&self.transparent_proxy);
        refuse_if(transparent, "Mode", "transparent proxying")?;
        refuse_if(
            !self.local_service_socket_path.is_empty(),
            "LocalServiceSocketPath",
            "a Unix socket",
        )?;
        refuse_if(
            is_set(&self.expose),
            "Expose",
            "exposing paths without mTLS",
        )?;
        refuse_if(
            is_set(&self.envoy_extensions),
            "EnvoyExtensions",
            "an Envoy extension",
        )?;
        self.protocol()?;
        self.local_service()?;
        // The placeholder address leaves only the overrides in `config` to be checked.
        self.bind_address("", 1)?;
        let mut addresses = HashSet::new();
        each("Upstreams", &self.upstreams, |upstream| {
            upstream.validate()?;
            let address = upstream.bind_address()?;
            ensure!(
                addresses.insert(address.clone()),
                Invalid.at("LocalBindPort"),
                "an earlier upstream listens on {address}"
            );
            Ok(())
        })?;
        Ok(())
    }
}

impl Upstream {
    /// The local service `name` on `127.0.0.1:port`.
    pub fn new(name: ServiceName, port: u16) -> Self {
        Self {
            destination_name: name,
            destination_namespace: None,
            destination_peer: None,
            local_bind_address: String::new(),
            local_bind_port: port,
            destination_type: DestinationType::Service,
            mesh_gateway: GatewayConfig::default(),
            config: Opaque::Null,
            destination_partition: None,
            datacenter: String::new(),
            local_bind_socket_path: String::new(),
        }
    }

    /// The service that it leads to, for a proxy in the namespace `home`.
    pub fn target(&self, proxy_namespace: &Namespace) -> Target {
        let name = self.destination_name.as_str();
        let mut target = self
            .destination_peer
            .as_ref()
            .map_or(name.into(), |peer| Target::peer(peer.as_str(), name));
        target.partition = self
            .destination_partition
            .as_ref()
            .map(|partition| partition.as_str().into());
        target.hints.upstream_mode = self.mesh_gateway.mode;
        target.hints.protocol = parse_protocol_setting(self.config.get("protocol"))
            .ok()
            .flatten();
        target.namespace(
            self.destination_namespace
                .as_ref()
                .unwrap_or(proxy_namespace)
                .as_str(),
        )
    }

    /// Where it listens.
    pub fn bind_address(&self) -> Result<HostPort> {
        ensure!(
            self.local_bind_port != 0,
            Invalid.at("LocalBindPort"),
            "is required"
        );
        host_or_loopback(&self.local_bind_address, self.local_bind_port).at("LocalBindAddress")
    }

    fn validate(&self) -> Result<()> {
        refuse_if(
            self.destination_type == DestinationType::PreparedQuery,
            "DestinationType",
            "a prepared query",
        )?;
        refuse_federation(!self.datacenter.is_empty(), "Datacenter", "DestinationPeer")?;
        refuse_if(
            !self.local_bind_socket_path.is_empty(),
            "LocalBindSocketPath",
            "a Unix socket",
        )?;
        parse_protocol_setting(self.config.get("protocol")).map(drop)
    }
}

fn host_or_loopback(host: &str, port: u16) -> Result<HostPort> {
    HostPort::new(if host.is_empty() { "127.0.0.1" } else { host }, port)
}
