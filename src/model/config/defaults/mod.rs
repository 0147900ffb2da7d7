//! The `service-defaults` and `proxy-defaults` config entries, which set a service's protocol, mesh
//! gateway mode, limits and upstream settings. `rate_limits` has the limits on a service's
//! incoming requests, and `circuit_breaking` has those on its outgoing calls.
//!
//! Both entries have fields that meshpact does not implement. A field that would change routing or
//! access is refused by `validate`. A field that only tunes Envoy is stored, and is listed by
//! `ignored_fields` so that the user gets a warning.

pub(crate) mod circuit_breaking;
pub(crate) mod rate_limits;

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
};

use serde::{Deserialize, Serialize};

use self::{
    circuit_breaking::{PassiveHealthCheck, Tolerated, UpstreamLimits},
    rate_limits::RateLimits,
};
use super::{
    Opaque, is_set,
    locality::{FailoverPolicy, PrioritizeByLocality},
    names_of_set_fields,
    proxy_settings::InboundSettings,
    refuse_if,
};
use crate::{
    model::{
        is_default,
        key::ServiceKey,
        name::{Namespace, Partition, PeerName, ServiceName},
    },
    runtime::error::{Result, ResultExt, ensure, try_map_items},
};

/// The application protocol of a service.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Protocol {
    /// An opaque TCP stream. Intentions are checked once per connection.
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
    /// Returns whether the protocol is HTTP/1.1, HTTP/2 or gRPC.
    pub(crate) fn is_http_like(self) -> bool {
        self != Self::Tcp
    }

    /// Parses a protocol name from another cluster in the way that Consul does: any name other than
    /// `http`, `http2` or `grpc` means TCP.
    pub(crate) fn parse_or_tcp(text: &str) -> Self {
        let mut http_like = [Self::Http, Self::Http2, Self::Grpc].into_iter();
        http_like
            .find(|protocol| protocol.to_string().eq_ignore_ascii_case(text))
            .unwrap_or_default()
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The body of a `service-defaults` entry, which holds the settings of one service.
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
    pub(crate) mesh_gateway: GatewayConfig,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) upstream_config: UpstreamConfig,
    #[serde(rename = "ExternalSNI", skip_serializing_if = "is_default")]
    external_sni: String,
    /// The most connections that one instance accepts at a time, or 0 if unset.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) max_inbound_connections: u32,
    /// The timeout for the sidecar's connection to the local application, or 0 if unset.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) local_connect_timeout_ms: u32,
    /// The timeout for the sidecar's requests to the local application, or 0 if unset.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) local_request_timeout_ms: u32,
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
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) rate_limits: RateLimits,
}

/// How an application's traffic reaches its sidecar. `Transparent` is refused during validation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ProxyMode {
    Direct,
    Transparent,
}

/// Whether a sidecar requires mTLS of its callers. `Permissive` is refused during validation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum MutualTlsMode {
    Strict,
    Permissive,
}

/// A `MeshGateway` block.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct GatewayConfig {
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) mode: Option<GatewayMode>,
}

/// Consul's mesh gateway mode, which selects the gateway that a proxy dials to reach a service in
/// another cluster or partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum GatewayMode {
    /// Calls to a peer go to the peer's gateway, and calls to another partition use no gateway.
    None,
    /// Calls go through the caller's own gateway, and then through the destination's gateway.
    Local,
    /// Calls go straight to the destination's gateway.
    Remote,
}

/// The settings that a service uses when it connects to its upstreams.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct UpstreamConfig {
    /// The settings for every upstream.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) defaults: UpstreamSettings,
    /// The settings for individual upstreams, which take precedence over `defaults`.
    #[serde(skip_serializing_if = "is_default")]
    overrides: Vec<UpstreamSettings>,
}

/// The settings for connections to upstreams. In an override, `name`, `namespace`, `partition` and
/// `peer` select the upstream.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct UpstreamSettings {
    #[serde(skip_serializing_if = "is_default")]
    name: Option<ServiceName>,
    #[serde(skip_serializing_if = "is_default")]
    namespace: Option<Namespace>,
    #[serde(skip_serializing_if = "is_default")]
    partition: Option<Partition>,
    #[serde(skip_serializing_if = "is_default")]
    peer: Option<PeerName>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) protocol: Option<Protocol>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) connect_timeout_ms: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) mesh_gateway: GatewayConfig,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) limits: Tolerated<UpstreamLimits>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) passive_health_check: Tolerated<PassiveHealthCheck>,
    #[serde(skip_serializing_if = "is_default")]
    balance_outbound_connections: String,
}

/// The body of the `proxy-defaults` entry, which holds the defaults for every service in a
/// partition.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct ProxyDefaults {
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) config: BTreeMap<String, Opaque>,
    #[serde(skip_serializing_if = "is_default")]
    mode: Option<ProxyMode>,
    #[serde(rename = "MutualTLSMode", skip_serializing_if = "is_default")]
    mutual_tls_mode: Option<MutualTlsMode>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) mesh_gateway: GatewayConfig,
    #[serde(skip_serializing_if = "is_default")]
    transparent_proxy: Opaque,
    #[serde(skip_serializing_if = "is_default")]
    access_logs: Opaque,
    #[serde(skip_serializing)]
    expose: Opaque,
    #[serde(skip_serializing)]
    envoy_extensions: Opaque,
    #[serde(skip_serializing)]
    failover_policy: FailoverPolicy,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) prioritize_by_locality: PrioritizeByLocality,
}

impl ServiceDefaults {
    /// Returns every mesh gateway mode that the entry sets, whether at the top level, in the
    /// upstream defaults or in an override.
    pub(crate) fn gateway_modes(&self) -> impl Iterator<Item = GatewayMode> {
        let UpstreamConfig {
            defaults,
            overrides,
        } = &self.upstream_config;
        let upstreams = overrides
            .iter()
            .chain([defaults])
            .filter_map(|upstream| upstream.mesh_gateway.mode);
        upstreams.chain(self.mesh_gateway.mode)
    }

    pub(super) fn validate(&self) -> Result<()> {
        refuse_unsupported_proxy_settings(
            self.mode,
            self.mutual_tls_mode,
            &self.expose,
            &self.envoy_extensions,
        )?;
        refuse_if(
            !self.external_sni.is_empty(),
            "ExternalSNI",
            "replacing the TLS server name",
        )?;
        refuse_if(
            is_set(&self.destination),
            "Destination",
            "a terminating gateway",
        )?;
        self.rate_limits.validate().at("RateLimits")?;
        self.upstream_config.validate().at("UpstreamConfig")
    }

    /// Returns the names of the fields that are set but have no effect in meshpact.
    pub(super) fn ignored_fields(&self) -> Vec<&'static str> {
        let UpstreamConfig {
            defaults,
            overrides,
        } = &self.upstream_config;
        let any_upstream = |predicate: fn(&UpstreamSettings) -> bool| {
            overrides.iter().chain([defaults]).any(predicate)
        };
        names_of_set_fields([
            (
                "BalanceInboundConnections",
                !self.balance_inbound_connections.is_empty(),
            ),
            ("TransparentProxy", is_set(&self.transparent_proxy)),
            (
                "an invalid setting in Limits or PassiveHealthCheck",
                any_upstream(|upstream| upstream.check_blocks().is_err()),
            ),
            (
                "BalanceOutboundConnections in UpstreamConfig",
                any_upstream(|upstream| !upstream.balance_outbound_connections.is_empty()),
            ),
        ])
    }
}

impl UpstreamConfig {
    /// Returns the override for the upstream `service`, if there is one. `caller` is the service
    /// that owns these settings, and supplies the namespace and partition if an override omits
    /// them.
    pub(crate) fn override_for(
        &self,
        caller: &ServiceKey,
        service: &ServiceKey,
    ) -> Option<&UpstreamSettings> {
        self.overrides.iter().find(|upstream| {
            upstream
                .name
                .as_ref()
                .is_some_and(|name| name.lowercased() == service.name.lowercased())
                && *upstream.namespace.as_ref().unwrap_or(&caller.namespace) == service.namespace
                && *upstream.partition.as_ref().unwrap_or(&caller.partition) == service.partition
                && upstream.peer == service.peer
        })
    }

    /// Checks the blocks that a stored entry may have wrong, but a new entry may not.
    pub(crate) fn check_new_blocks(&self) -> Result<()> {
        self.defaults.check_blocks().at("Defaults")?;
        try_map_items("Overrides", &self.overrides, UpstreamSettings::check_blocks)?;
        let mut seen = HashSet::new();
        try_map_items("Overrides", &self.overrides, |upstream| {
            let name = upstream.name.as_ref().map(ServiceName::lowercased);
            let is_first = seen.insert((
                name,
                &upstream.namespace,
                &upstream.partition,
                &upstream.peer,
            ));
            ensure!(
                is_first,
                Invalid.at("Name"),
                "has an earlier override too; merge the two"
            );
            Ok(())
        })
        .map(drop)
    }

    fn validate(&self) -> Result<()> {
        let UpstreamSettings {
            name,
            namespace,
            partition,
            peer,
            ..
        } = &self.defaults;
        let names_an_upstream =
            name.is_some() || namespace.is_some() || partition.is_some() || peer.is_some();
        ensure!(
            !names_an_upstream,
            Invalid.at("Defaults"),
            "applies to every upstream, so it cannot name one; use Overrides instead"
        );
        try_map_items("Overrides", &self.overrides, |upstream| {
            ensure!(upstream.name.is_some(), Invalid.at("Name"), "is required");
            Ok(())
        })?;
        Ok(())
    }
}

impl UpstreamSettings {
    fn check_blocks(&self) -> Result<()> {
        self.limits.check().at("Limits")?;
        self.passive_health_check.check().at("PassiveHealthCheck")
    }
}

impl ProxyDefaults {
    /// Returns the default protocol, which is the `protocol` key of `Config`.
    pub(crate) fn protocol(&self) -> Option<Protocol> {
        parse_protocol_setting(self.config.get("protocol"))
            .ok()
            .flatten()
    }

    pub(super) fn validate(&self) -> Result<()> {
        refuse_unsupported_proxy_settings(
            self.mode,
            self.mutual_tls_mode,
            &self.expose,
            &self.envoy_extensions,
        )?;
        self.failover_policy.validate().at("FailoverPolicy")?;
        ensure!(
            !self.failover_policy.balances_by_latency(),
            Unsupported.at("FailoverPolicy.Mode"),
            "cannot apply to every service; set it in the Failover of a service-resolver"
        );
        self.prioritize_by_locality
            .validate()
            .at("PrioritizeByLocality")?;
        parse_protocol_setting(self.config.get("protocol")).map(drop)
    }

    /// Returns the names of the fields that are set but have no effect in meshpact.
    pub(super) fn ignored_fields(&self) -> Vec<String> {
        let keys = self
            .config
            .iter()
            .filter(|(key, value)| *key != "protocol" && !InboundSettings::honours(key, value))
            .map(|(key, _)| format!("Config.{}", key.escape_debug()));
        let fields = names_of_set_fields([
            ("TransparentProxy", is_set(&self.transparent_proxy)),
            ("AccessLogs", is_set(&self.access_logs)),
        ]);
        keys.chain(fields.into_iter().map(String::from)).collect()
    }
}

/// Parses the value of the `protocol` key in a free-form `Config` map. Returns `None` if the value
/// is absent or empty, and an error if the protocol is unknown.
pub(crate) fn parse_protocol_setting(setting: Option<&Opaque>) -> Result<Option<Protocol>> {
    let parse = |setting: &Opaque| {
        let protocol = Protocol::parse_or_tcp(setting.as_str().unwrap_or_default());
        let is_recognized = setting
            .as_str()
            .is_some_and(|text| text.eq_ignore_ascii_case(&protocol.to_string()));
        ensure!(
            is_recognized,
            Invalid.at("Config.protocol"),
            "must be tcp, http, http2 or grpc"
        );
        Ok(protocol)
    };
    setting
        .filter(|setting| is_set(setting))
        .map(parse)
        .transpose()
}

/// Refuses the unsupported settings that `service-defaults` and `proxy-defaults` have in common.
fn refuse_unsupported_proxy_settings(
    mode: Option<ProxyMode>,
    mutual_tls: Option<MutualTlsMode>,
    expose: &Opaque,
    extensions: &Opaque,
) -> Result<()> {
    refuse_if(
        mode == Some(ProxyMode::Transparent),
        "Mode",
        "transparent proxying",
    )?;
    let permissive = mutual_tls == Some(MutualTlsMode::Permissive);
    refuse_if(
        permissive,
        "MutualTLSMode",
        "accepting connections without mTLS",
    )?;
    refuse_if(is_set(expose), "Expose", "exposing paths without mTLS")?;
    refuse_if(is_set(extensions), "EnvoyExtensions", "an Envoy extension")
}
