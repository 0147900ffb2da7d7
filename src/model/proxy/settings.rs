//! The keys in the free-form `Config` maps of a sidecar's registration and of its upstreams.
//!
//! A sidecar honours some keys. A new service definition is refused if it sets any other key,
//! unless that key only tunes Envoy. A registration that is already in a catalog is never refused
//! for its keys: the sidecar logs a warning for each key that it does not honour.

use std::{sync::Arc, time::Duration};

use super::{Proxy, Upstream};
use crate::{
    model::config::{
        Opaque,
        defaults::circuit_breaking::{PassiveHealthCheck, Tolerated, UpstreamLimits},
        is_set,
        proxy_settings::{INBOUND_KEYS, milliseconds, parse_number},
    },
    model::document::suggestion,
    runtime::error::{Error, Result, error},
};

/// The keys of a proxy's `Config` that `Proxy::validate` checks.
const PROXY_KEYS: [&str; 3] = ["protocol", "bind_address", "bind_port"];
const UPSTREAM_CONNECT_TIMEOUT: &str = "connect_timeout_ms";
const LIMITS: &str = "limits";
const PASSIVE_HEALTH_CHECK: &str = "passive_health_check";
const UPSTREAM_KEYS: [&str; 4] = [
    "protocol",
    UPSTREAM_CONNECT_TIMEOUT,
    LIMITS,
    PASSIVE_HEALTH_CHECK,
];

/// The circuit breaking that a sidecar's registration sets for one upstream.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct CircuitBreaking {
    pub(crate) limits: Option<UpstreamLimits>,
    pub(crate) passive_health_check: Option<PassiveHealthCheck>,
}

/// A key that is set, and that a sidecar does not honour.
pub(crate) struct IgnoredSetting {
    /// The error that names the key, and says why it is not honoured.
    pub(crate) error: Error,
    /// Whether the key only tunes Envoy, and so is accepted in a new service definition.
    pub(crate) only_tunes_envoy: bool,
}

impl Proxy {
    /// Returns the settings of the proxy and of its upstreams that a sidecar does not honour.
    pub(crate) fn ignored_settings(&self) -> Vec<IgnoredSetting> {
        let mut ignored = Vec::new();
        if is_set(&self.access_logs) {
            ignored.push(IgnoredSetting {
                error: error!(Unsupported, "only tunes Envoy").at("AccessLogs"),
                only_tunes_envoy: true,
            });
        }
        let proxy_keys = [&PROXY_KEYS[..], &INBOUND_KEYS].concat();
        for (key, value) in &self.config {
            ignored.extend(check_setting(
                "Config",
                key,
                value,
                check_proxy_key,
                &proxy_keys,
            ));
        }
        for (index, upstream) in self.upstreams.iter().enumerate() {
            let path = format!("Upstreams[{index}].Config");
            for (key, value) in upstream.config.as_object().into_iter().flatten() {
                ignored.extend(check_setting(
                    &path,
                    key,
                    value,
                    check_upstream_key,
                    &UPSTREAM_KEYS,
                ));
            }
        }
        ignored
    }
}

impl Upstream {
    /// Returns the connect timeout in `config`, unless it is 0.
    pub(super) fn connect_timeout(&self) -> Option<Duration> {
        let number = parse_number(self.config.get(UPSTREAM_CONNECT_TIMEOUT)?).ok()?;
        (number > 0).then(|| milliseconds(number))
    }

    /// Returns the circuit breaking in `config`, if there is any.
    pub(super) fn circuit_breaking(&self) -> Option<Arc<CircuitBreaking>> {
        let block = |key| self.config.get(key).cloned().unwrap_or_default();
        let settings = CircuitBreaking {
            limits: Tolerated::new(block(LIMITS)).get(),
            passive_health_check: Tolerated::new(block(PASSIVE_HEALTH_CHECK)).get(),
        };
        (settings != CircuitBreaking::default()).then(|| Arc::new(settings))
    }
}

/// Checks the value of a key in a proxy's `Config`. Returns `None` if the key is not honoured.
fn check_proxy_key(key: &str, value: &Opaque) -> Option<Result<()>> {
    match key {
        _ if PROXY_KEYS.contains(&key) => Some(Ok(())),
        _ if INBOUND_KEYS.contains(&key) => Some(parse_number(value).map(drop)),
        _ => None,
    }
}

/// Checks the value of a key in an upstream's `Config`. Returns `None` if the key is not honoured.
fn check_upstream_key(key: &str, value: &Opaque) -> Option<Result<()>> {
    match key {
        "protocol" => Some(Ok(())),
        UPSTREAM_CONNECT_TIMEOUT => Some(parse_number(value).map(drop)),
        LIMITS => Some(Tolerated::<UpstreamLimits>::new(value.clone()).check()),
        PASSIVE_HEALTH_CHECK => Some(Tolerated::<PassiveHealthCheck>::new(value.clone()).check()),
        _ => None,
    }
}

/// Checks one key of the map at `path` with `check_key`, which knows the keys `honoured`.
fn check_setting(
    path: &str,
    key: &str,
    value: &Opaque,
    check_key: fn(&str, &Opaque) -> Option<Result<()>>,
    honoured: &[&str],
) -> Option<IgnoredSetting> {
    if !is_set(value) {
        return None;
    }
    let only_tunes_envoy = only_tunes_envoy(key);
    let error = match check_key(key, value) {
        Some(outcome) => outcome.err()?,
        None if only_tunes_envoy => error!(Unsupported, "only tunes Envoy"),
        None => {
            let hint = suggestion(key, honoured.iter().copied());
            error!(Unsupported, "is not supported{hint}")
        }
    };
    Some(IgnoredSetting {
        error: error.at(key.escape_debug()).at(path),
        only_tunes_envoy,
    })
}

/// Returns whether `key` has no effect on routing, access, limits or timeouts of calls.
fn only_tunes_envoy(key: &str) -> bool {
    match key {
        // These keys replace the listeners and clusters that carry the traffic.
        "envoy_public_listener_json"
        | "envoy_local_cluster_json"
        | "envoy_listener_json"
        | "envoy_cluster_json" => false,
        "balance_inbound_connections" | "balance_outbound_connections" | "xds_fetch_timeout_ms" => {
            true
        }
        _ => key.starts_with("envoy_"),
    }
}
