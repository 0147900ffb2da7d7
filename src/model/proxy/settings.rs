//! The keys in the free-form `Config` maps of a sidecar's registration and of its upstreams.
//!
//! A sidecar honours some keys. A new service definition is refused if it sets any other key,
//! unless that key only tunes Envoy. A registration that is already in a catalog is never refused
//! for its keys: the sidecar logs a warning for each key that it does not honour.

use std::time::Duration;

use super::{Proxy, Upstream};
use crate::{
    model::config::{Opaque, is_set},
    runtime::error::{Error, error},
};

/// The keys of a proxy's `Config` that `Proxy::validate` checks.
const PROXY_KEYS: [&str; 3] = ["protocol", "bind_address", "bind_port"];
const LOCAL_CONNECT_TIMEOUT: &str = "local_connect_timeout_ms";
const LOCAL_REQUEST_TIMEOUT: &str = "local_request_timeout_ms";
const LOCAL_IDLE_TIMEOUT: &str = "local_idle_timeout_ms";
const LOCAL_TIMEOUTS: [&str; 3] = [
    LOCAL_CONNECT_TIMEOUT,
    LOCAL_REQUEST_TIMEOUT,
    LOCAL_IDLE_TIMEOUT,
];
const UPSTREAM_CONNECT_TIMEOUT: &str = "connect_timeout_ms";

/// A key that is set, and that a sidecar does not honour.
pub(crate) struct IgnoredSetting {
    /// The error that names the key, and says why it is not honoured.
    pub(crate) error: Error,
    /// Whether the key only tunes Envoy, and so is accepted in a new service definition.
    pub(crate) only_tunes_envoy: bool,
}

impl Proxy {
    /// Returns the timeout for connecting to the application, if `config` sets it.
    pub(crate) fn local_connect_timeout(&self) -> Option<Duration> {
        parse_milliseconds(self.config.get(LOCAL_CONNECT_TIMEOUT)?)
    }

    /// Returns the timeout for the application's response, if `config` sets it.
    pub(crate) fn local_request_timeout(&self) -> Option<Duration> {
        parse_milliseconds(self.config.get(LOCAL_REQUEST_TIMEOUT)?)
    }

    /// Returns the timeout for an idle request to the application, if `config` sets it.
    pub(crate) fn local_idle_timeout(&self) -> Option<Duration> {
        parse_milliseconds(self.config.get(LOCAL_IDLE_TIMEOUT)?)
    }

    /// Returns the settings of the proxy and of its upstreams that a sidecar does not honour.
    pub(crate) fn ignored_settings(&self) -> Vec<IgnoredSetting> {
        let mut ignored = Vec::new();
        for (key, value) in &self.config {
            if !PROXY_KEYS.contains(&key.as_str()) {
                ignored.extend(check_setting("Config", key, value, &LOCAL_TIMEOUTS));
            }
        }
        for (index, upstream) in self.upstreams.iter().enumerate() {
            let path = format!("Upstreams[{index}].Config");
            for (key, value) in upstream.config.as_object().into_iter().flatten() {
                if key != "protocol" {
                    ignored.extend(check_setting(
                        &path,
                        key,
                        value,
                        &[UPSTREAM_CONNECT_TIMEOUT],
                    ));
                }
            }
        }
        ignored
    }
}

impl Upstream {
    /// Returns the connect timeout in `config`, unless it is 0.
    pub(super) fn connect_timeout(&self) -> Option<Duration> {
        let timeout = parse_milliseconds(self.config.get(UPSTREAM_CONNECT_TIMEOUT)?);
        timeout.filter(|timeout| !timeout.is_zero())
    }
}

/// Parses a whole number of milliseconds. As in Consul, the number may be written as a string.
fn parse_milliseconds(value: &Opaque) -> Option<Duration> {
    let number = value.as_f64().or_else(|| value.as_str()?.parse().ok())?;
    let is_valid = number.fract() == 0.0 && (0.0..=f64::from(u32::MAX)).contains(&number);
    is_valid.then(|| Duration::from_millis(number as u64))
}

/// Checks one key of the map at `path`, in which the keys `timeouts` are honoured.
fn check_setting(
    path: &str,
    key: &str,
    value: &Opaque,
    timeouts: &[&str],
) -> Option<IgnoredSetting> {
    let is_timeout = timeouts.contains(&key);
    if !is_set(value) || (is_timeout && parse_milliseconds(value).is_some()) {
        return None;
    }
    let only_tunes_envoy = only_tunes_envoy(key);
    let error = match key {
        _ if is_timeout => error!(Invalid, "must be a whole number of milliseconds"),
        _ if only_tunes_envoy => error!(Unsupported, "only tunes Envoy"),
        "handshake_timeout_ms" => error!(
            Unsupported,
            "is not supported; set the sidecar's limit handshake_timeout instead"
        ),
        "max_inbound_connections" => error!(
            Unsupported,
            "is not supported; set the sidecar's limit max_connections instead"
        ),
        _ => error!(Unsupported, "is not supported; remove the key"),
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
