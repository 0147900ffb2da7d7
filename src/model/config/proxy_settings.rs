//! The keys of a proxy's free-form `Config` map that concern incoming calls. The map is part of both
//! a sidecar's registration and the `proxy-defaults` entry.

use std::{collections::BTreeMap, time::Duration};

use super::{Opaque, is_set};
use crate::runtime::error::{Result, ResultExt, error};

const LOCAL_CONNECT_TIMEOUT: &str = "local_connect_timeout_ms";
const LOCAL_REQUEST_TIMEOUT: &str = "local_request_timeout_ms";
const LOCAL_IDLE_TIMEOUT: &str = "local_idle_timeout_ms";
const HANDSHAKE_TIMEOUT: &str = "handshake_timeout_ms";
const MAX_INBOUND_CONNECTIONS: &str = "max_inbound_connections";
pub(crate) const INBOUND_KEYS: [&str; 5] = [
    LOCAL_CONNECT_TIMEOUT,
    LOCAL_REQUEST_TIMEOUT,
    LOCAL_IDLE_TIMEOUT,
    HANDSHAKE_TIMEOUT,
    MAX_INBOUND_CONNECTIONS,
];

/// What a `Config` map says about the calls that a sidecar receives. A value of zero counts as
/// set, and so overrides the settings of lower precedence.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct InboundSettings {
    /// The timeouts for the sidecar's calls to its application.
    pub(crate) connect_timeout: Option<Duration>,
    pub(crate) request_timeout: Option<Duration>,
    pub(crate) idle_timeout: Option<Duration>,
    pub(crate) handshake_timeout: Option<Duration>,
    pub(crate) max_connections: Option<u32>,
}

impl InboundSettings {
    pub(crate) fn read(config: &BTreeMap<String, Opaque>) -> Self {
        let number = |key| parse_number(config.get(key)?).ok();
        let timeout = |key| number(key).map(milliseconds);
        Self {
            connect_timeout: timeout(LOCAL_CONNECT_TIMEOUT),
            request_timeout: timeout(LOCAL_REQUEST_TIMEOUT),
            idle_timeout: timeout(LOCAL_IDLE_TIMEOUT),
            handshake_timeout: timeout(HANDSHAKE_TIMEOUT),
            max_connections: number(MAX_INBOUND_CONNECTIONS),
        }
    }

    /// Returns whether [`read`](Self::read) uses the key `key` with this `value`.
    pub(crate) fn honours(key: &str, value: &Opaque) -> bool {
        INBOUND_KEYS.contains(&key) && parse_number(value).is_ok()
    }

    /// Fails if `config` has an invalid value for one of these settings. A stored entry may have one,
    /// but a new entry may not.
    pub(crate) fn check_new(config: &BTreeMap<String, Opaque>) -> Result<()> {
        INBOUND_KEYS.into_iter().try_for_each(|key| {
            let value = config.get(key).filter(|value| is_set(value));
            value.map(parse_number).transpose().map(drop).at(key)
        })
    }

    /// Takes each setting that is not set from `fallback`.
    pub(crate) fn or(self, fallback: Self) -> Self {
        Self {
            connect_timeout: self.connect_timeout.or(fallback.connect_timeout),
            request_timeout: self.request_timeout.or(fallback.request_timeout),
            idle_timeout: self.idle_timeout.or(fallback.idle_timeout),
            handshake_timeout: self.handshake_timeout.or(fallback.handshake_timeout),
            max_connections: self.max_connections.or(fallback.max_connections),
        }
    }
}

pub(crate) fn milliseconds(count: u32) -> Duration {
    Duration::from_millis(count.into())
}

/// Parses a whole number. As in Consul, the number may be written as a string.
pub(crate) fn parse_number(value: &Opaque) -> Result<u32> {
    let number = value.as_f64().or_else(|| value.as_str()?.parse().ok());
    number
        .filter(|number| number.fract() == 0.0 && (0.0..=f64::from(u32::MAX)).contains(number))
        .map(|number| number as u32)
        .ok_or_else(|| {
            error!(
                Invalid,
                "must be a whole number of 0 or more, without a unit"
            )
        })
}
