//! Merges the settings that a caller has for one upstream, from its proxy registration, its
//! `service-defaults` and `proxy-defaults`.

use std::time::Duration;

use super::inputs::RoutingInputs;
use crate::{
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Protocol, ServiceKey,
        config::defaults::{
            GatewayMode,
            circuit_breaking::{PassiveHealthCheck, UpstreamLimits},
        },
        target::UpstreamOptions,
    },
    policy::config_snapshot::ConfigReader,
};

/// The caller's settings for one upstream.
#[derive(Default)]
pub(super) struct UpstreamSettings {
    /// The mesh gateway mode, which decides whether calls go through a gateway.
    pub(super) mode: Option<GatewayMode>,
    pub(super) protocol: Option<Protocol>,
    pub(super) connect_timeout: Option<Duration>,
    pub(super) limits: UpstreamLimits,
    pub(super) outlier_rules: PassiveHealthCheck,
}

impl UpstreamSettings {
    /// Looks up the settings that `caller` has for its upstream `service`. `options` holds the
    /// settings from the caller's proxy registration.
    pub(super) fn lookup(
        inputs: &RoutingInputs<'_>,
        caller: &ServiceKey,
        service: &ServiceKey,
        options: &UpstreamOptions,
    ) -> Self {
        let service_defaults =
            inputs.entry(&ConfigKey::for_service(ConfigKind::ServiceDefaults, caller));
        let proxy_defaults = inputs.singleton(ConfigKind::ProxyDefaults, &caller.partition);
        let service_defaults = service_defaults.as_ref().and_then(ConfigEntry::as_defaults);
        let upstream_override = service_defaults.and_then(|service_defaults| {
            service_defaults
                .upstream_config
                .override_for(caller, service)
        });
        let upstream_defaults =
            service_defaults.map(|service_defaults| &service_defaults.upstream_config.defaults);
        // The sources of each setting are listed in order of precedence, highest first.
        let modes = [
            options.upstream_mode,
            upstream_override.and_then(|config| config.mesh_gateway.mode),
            options.proxy_mode,
            upstream_defaults.and_then(|config| config.mesh_gateway.mode),
            service_defaults.and_then(|config| config.mesh_gateway.mode),
            proxy_defaults.and_then(|entry| entry.as_proxy_defaults()?.mesh_gateway.mode),
        ];
        let upstream_configs = || upstream_override.into_iter().chain(upstream_defaults);
        let milliseconds = upstream_configs()
            .map(|config| config.connect_timeout_ms)
            .find(|milliseconds| *milliseconds > 0);
        let registered = options.circuit_breaking.as_deref();
        Self {
            limits: registered
                .and_then(|registered| registered.limits)
                .or_else(|| upstream_configs().find_map(|config| config.limits.get()))
                .unwrap_or_default(),
            outlier_rules: registered
                .and_then(|registered| registered.passive_health_check)
                .or_else(|| upstream_configs().find_map(|config| config.passive_health_check.get()))
                .unwrap_or_default(),
            mode: modes.into_iter().flatten().next(),
            protocol: options
                .protocol
                .or_else(|| upstream_configs().find_map(|config| config.protocol)),
            connect_timeout: options.connect_timeout.or_else(|| {
                milliseconds.map(|milliseconds| Duration::from_millis(milliseconds.into()))
            }),
        }
    }
}
