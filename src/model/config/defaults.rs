//! `service-defaults`.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Opaque, flagged, is_set, refuse_if};
use crate::{
    base::error::{Result, ResultExt, each},
    model::is_default,
};

/// What a service speaks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Protocol {
    /// Bytes. Intentions are decided per connection.
    #[default]
    Tcp,
    /// HTTP/1.1.
    Http,
    /// HTTP/2.
    Http2,
    /// gRPC.
    Grpc,
}

impl Protocol {
    pub(crate) fn is_http_like(self) -> bool {
        self != Self::Tcp
    }

    /// As Consul reads it from others: whatever is not http-like is proxied as tcp.
    pub(crate) fn lenient(text: &str) -> Self {
        let mut http_like = [Self::Http, Self::Http2, Self::Grpc].into_iter();
        http_like.find(|protocol| protocol.to_string().eq_ignore_ascii_case(text)).unwrap_or_default()
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct ServiceDefaults {
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) protocol: Option<Protocol>,
    #[serde(skip_serializing_if = "is_default")]
    mode: Option<ProxyMode>,
    #[serde(rename = "MutualTLSMode", skip_serializing_if = "is_default")]
    mutual_tls_mode: Option<MutualTlsMode>,
    #[serde(skip_serializing_if = "is_default")]
    mesh_gateway: GatewayConfig,
    #[serde(skip_serializing_if = "is_default")]
    upstream_config: UpstreamConfig,
    #[serde(rename = "ExternalSNI", skip_serializing_if = "is_default")]
    external_sni: String,
    #[serde(skip_serializing_if = "is_default")]
    max_inbound_connections: u32,
    #[serde(skip_serializing_if = "is_default")]
    local_connect_timeout_ms: u32,
    #[serde(skip_serializing_if = "is_default")]
    local_request_timeout_ms: u32,
    #[serde(skip_serializing_if = "is_default")]
    balance_inbound_connections: String,
    #[serde(skip_serializing_if = "is_default")]
    transparent_proxy: Opaque,
    #[serde(skip_serializing)]
    expose: Opaque,
    #[serde(skip_serializing)]
    destination: Opaque,
    #[serde(skip_serializing)]
    envoy_extensions: Opaque,
    #[serde(skip_serializing)]
    rate_limits: Opaque,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ProxyMode {
    Direct,
    Transparent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum MutualTlsMode {
    Strict,
    Permissive,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct GatewayConfig {
    #[serde(skip_serializing_if = "is_default")]
    mode: Option<GatewayMode>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum GatewayMode {
    None,
    Local,
    Remote,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct UpstreamConfig {
    #[serde(skip_serializing_if = "is_default")]
    defaults: UpstreamSettings,
    #[serde(skip_serializing_if = "is_default")]
    overrides: Vec<UpstreamSettings>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct UpstreamSettings {
    #[serde(skip_serializing_if = "is_default")]
    name: String,
    #[serde(skip_serializing_if = "is_default")]
    namespace: String,
    #[serde(skip_serializing_if = "is_default")]
    partition: String,
    #[serde(skip_serializing_if = "is_default")]
    peer: String,
    #[serde(skip_serializing_if = "is_default")]
    protocol: Option<Protocol>,
    #[serde(skip_serializing_if = "is_default")]
    connect_timeout_ms: u32,
    #[serde(skip_serializing_if = "is_default")]
    mesh_gateway: GatewayConfig,
    #[serde(skip_serializing_if = "is_default")]
    limits: Opaque,
    #[serde(skip_serializing_if = "is_default")]
    passive_health_check: Opaque,
    #[serde(skip_serializing_if = "is_default")]
    balance_outbound_connections: String,
}

impl ServiceDefaults {
    pub(super) fn validate(&self) -> Result<()> {
        refuse_if(self.mode == Some(ProxyMode::Transparent), "Mode", "transparent proxying")?;
        let permissive = self.mutual_tls_mode == Some(MutualTlsMode::Permissive);
        refuse_if(permissive, "MutualTLSMode", "accepting connections without mTLS")?;
        refuse_if(!self.external_sni.is_empty(), "ExternalSNI", "replacing the TLS server name")?;
        refuse_if(is_set(&self.expose), "Expose", "exposing paths without mTLS")?;
        refuse_if(is_set(&self.destination), "Destination", "a terminating gateway")?;
        refuse_if(is_set(&self.envoy_extensions), "EnvoyExtensions", "an Envoy extension")?;
        refuse_if(is_set(&self.rate_limits), "RateLimits", "rate limiting")?;
        self.mesh_gateway.validate().at("MeshGateway")?;
        self.upstream_config.defaults.validate().at("UpstreamConfig.Defaults")?;
        each("UpstreamConfig.Overrides", &self.upstream_config.overrides, UpstreamSettings::validate)?;
        Ok(())
    }

    pub(super) fn inert_fields(&self) -> Vec<&'static str> {
        flagged([
            ("MaxInboundConnections", self.max_inbound_connections != 0),
            ("LocalConnectTimeoutMs", self.local_connect_timeout_ms != 0),
            ("LocalRequestTimeoutMs", self.local_request_timeout_ms != 0),
            ("BalanceInboundConnections", !self.balance_inbound_connections.is_empty()),
            ("TransparentProxy", is_set(&self.transparent_proxy)),
            ("UpstreamConfig", !is_default(&self.upstream_config)),
        ])
    }
}

impl GatewayConfig {
    pub(crate) fn validate(&self) -> Result<()> {
        refuse_if(self.mode == Some(GatewayMode::Local), "Mode", "leaving through a local gateway")
    }
}

impl UpstreamSettings {
    fn validate(&self) -> Result<()> {
        self.mesh_gateway.validate().at("MeshGateway")
    }
}
