//! The `Proxy` and `Connect` blocks of a service registration, which describe how the service takes
//! part in the mesh.

pub(crate) mod settings;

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
use crate::runtime::error::{Result, ResultExt, ensure, error, try_map_items};

/// The configuration of a sidecar proxy: the service that it represents, the address of the local
/// application, and its upstreams.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct Proxy {
    /// The name of the service that the proxy represents. The proxy uses this service's identity.
    #[serde(skip_serializing_if = "is_default")]
    pub destination_service_name: Option<ServiceName>,
    /// The ID of the instance that the proxy represents, on the same node.
    #[serde(rename = "DestinationServiceID", skip_serializing_if = "is_default")]
    pub destination_service_id: String,
    /// The host to which the proxy forwards inbound connections. Empty means 127.0.0.1.
    #[serde(skip_serializing_if = "is_default")]
    pub local_service_address: String,
    /// The port to which the proxy forwards inbound connections, or 0 if the service only makes
    /// outbound connections.
    #[serde(skip_serializing_if = "is_default")]
    pub local_service_port: u16,
    /// The services that the proxy makes available to the application on local ports.
    #[serde(skip_serializing_if = "is_default")]
    pub upstreams: Vec<Upstream>,
    /// Free-form settings for the proxy implementation. meshpact's sidecar reads `bind_address`,
    /// `bind_port`, `protocol`, `local_connect_timeout_ms`, `local_request_timeout_ms` and
    /// `local_idle_timeout_ms`, and logs a warning for any other key.
    #[serde(skip_serializing_if = "is_default")]
    pub config: BTreeMap<String, serde_json::Value>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) mesh_gateway: GatewayConfig,
    /// The proxy mode. Transparent mode is not supported.
    #[serde(skip_serializing)]
    pub(crate) mode: Option<ProxyMode>,
    /// Not supported. This field, `expose`, `envoy_extensions` and `transparent_proxy` are declared
    /// so that `validate` can refuse them with a specific error.
    #[serde(skip_serializing)]
    pub(crate) local_service_socket_path: String,
    #[serde(skip_serializing)]
    pub(crate) expose: Opaque,
    #[serde(skip_serializing)]
    pub(crate) envoy_extensions: Opaque,
    #[serde(skip_serializing)]
    pub(crate) transparent_proxy: Opaque,
    /// Only `strict` is supported.
    #[serde(rename = "MutualTLSMode", skip_serializing)]
    pub(crate) mutual_tls_mode: String,
    /// Envoy's access logs. The setting is stored, and has no effect.
    #[serde(skip_serializing_if = "is_unset")]
    pub(crate) access_logs: Opaque,
}

/// A service that a sidecar makes available to its application on a local port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Upstream {
    /// The upstream service's name.
    pub destination_name: ServiceName,
    /// The upstream service's namespace. The default is the proxy's namespace.
    #[serde(default, skip_serializing_if = "is_default")]
    pub destination_namespace: Option<Namespace>,
    /// The upstream service's partition. The default is the proxy's partition.
    #[serde(default, skip_serializing_if = "is_default")]
    pub destination_partition: Option<Partition>,
    /// The peer that the upstream service is imported from, or `None` for a local service.
    #[serde(default, skip_serializing_if = "is_default")]
    pub destination_peer: Option<PeerName>,
    /// The address to listen on. Empty means 127.0.0.1.
    #[serde(default, skip_serializing_if = "is_default")]
    pub local_bind_address: String,
    /// The port to listen on.
    #[serde(default)]
    pub local_bind_port: u16,
    #[serde(default)]
    destination_type: DestinationType,
    #[serde(default, skip_serializing_if = "is_default")]
    mesh_gateway: GatewayConfig,
    /// Free-form settings. meshpact's sidecar reads `protocol` and `connect_timeout_ms`.
    #[serde(default, skip_serializing_if = "is_default")]
    config: Opaque,
    /// Not supported. Declared so that `validate` can refuse it with a specific error.
    #[serde(default, skip_serializing)]
    datacenter: String,
    /// Not supported, and refused in the same way as `datacenter`.
    #[serde(default, skip_serializing)]
    local_bind_socket_path: String,
}

/// What an upstream's `DestinationName` refers to. `PreparedQuery` is refused during validation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum DestinationType {
    #[default]
    Service,
    PreparedQuery,
}

/// A service's mesh settings (Consul's `Connect` block).
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct Connect {
    /// Whether the service handles mTLS itself, without a sidecar.
    #[serde(skip_serializing_if = "is_default")]
    pub native: bool,
    /// For an imported instance, how to reach the service through the exporting cluster's gateway.
    #[serde(skip_serializing_if = "is_default")]
    pub peer_meta: Option<Box<PeerMeta>>,
}

/// The information that an exporting cluster provides about how to reach one of its services.
///
/// The values come from a peer and are not trusted. They are checked against the peering before
/// they are used.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct PeerMeta {
    /// The TLS server names by which the peer's gateway routes to the service. Clients send the
    /// first name.
    #[serde(rename = "SNI")]
    pub sni: Vec<String>,
    /// The SPIFFE IDs that the service's certificate may have.
    #[serde(rename = "SpiffeID")]
    pub spiffe_ids: Vec<String>,
    /// The service's protocol.
    pub protocol: Protocol,
    /// Whether the service is reached through a tunnel that the peer's gateway has opened. The
    /// instance's address is then that of a gateway of this cluster, and has not come from the peer.
    #[serde(skip_serializing_if = "is_default")]
    pub via_tunnel: bool,
}

impl Proxy {
    /// Creates the configuration of a proxy that represents `service`.
    pub fn new(service: ServiceName) -> Self {
        Self {
            destination_service_name: Some(service),
            ..Self::default()
        }
    }

    /// Returns the address to which the proxy forwards inbound connections, or `None` if the
    /// service accepts no connections.
    pub(crate) fn local_service(&self) -> Result<Option<HostPort>> {
        let address = (self.local_service_port != 0)
            .then(|| host_or_loopback(&self.local_service_address, self.local_service_port));
        address.transpose().at("LocalServiceAddress")
    }

    /// Returns the `protocol` set in `config`, which overrides the protocol in the config entries
    /// for this proxy.
    pub(crate) fn protocol(&self) -> Result<Option<Protocol>> {
        parse_protocol_setting(self.config.get("protocol"))
    }

    /// Returns the address of the proxy's inbound listener. `bind_address` and `bind_port` in
    /// `config` override the registered host and port.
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

    /// Refuses unsupported settings, malformed addresses, and upstreams that share a listen
    /// address.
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
        refuse_if(
            !matches!(self.mutual_tls_mode.as_str(), "" | "strict"),
            "MutualTLSMode",
            "accepting connections without mTLS",
        )?;
        self.protocol()?;
        self.local_service()?;
        // Pass a valid placeholder address, so that only the overrides in `config` are checked.
        self.bind_address("", 1)?;
        let mut addresses = HashSet::new();
        try_map_items("Upstreams", &self.upstreams, |upstream| {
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
    /// Creates an upstream that makes the service `name` of this cluster available on
    /// `127.0.0.1:port`.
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

    /// Returns the upstream service as a [`Target`]. `proxy_namespace` is used if the upstream does
    /// not set a namespace.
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
        target.options.upstream_mode = self.mesh_gateway.mode;
        target.options.connect_timeout = self.connect_timeout();
        target.options.circuit_breaking = self.circuit_breaking();
        target.options.protocol = parse_protocol_setting(self.config.get("protocol"))
            .ok()
            .flatten();
        target.namespace(
            self.destination_namespace
                .as_ref()
                .unwrap_or(proxy_namespace)
                .as_str(),
        )
    }

    /// Returns the local address on which the sidecar listens for this upstream.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if the port is 0 or the address is malformed.
    pub fn bind_address(&self) -> Result<HostPort> {
        ensure!(
            self.local_bind_port != 0,
            Invalid.at("LocalBindPort"),
            "is required"
        );
        host_or_loopback(&self.local_bind_address, self.local_bind_port).at("LocalBindAddress")
    }

    pub(crate) fn validate(&self) -> Result<()> {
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

/// Returns `host:port`, using 127.0.0.1 if `host` is empty.
fn host_or_loopback(host: &str, port: u16) -> Result<HostPort> {
    HostPort::new(if host.is_empty() { "127.0.0.1" } else { host }, port)
}

fn is_unset(value: &Opaque) -> bool {
    !is_set(value)
}
