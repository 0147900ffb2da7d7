//! `host:port` addresses, and the policy that limits which addresses a peer can make this cluster
//! dial.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    str::FromStr,
};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::name::{check_labels, from_text};
use crate::runtime::error::{Error, Quoted, Result, ensure, error};

/// A `host:port` address. The host is a DNS name, an IPv4 address, or an IPv6 address in brackets.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostPort {
    host: String,
    port: u16,
}

impl HostPort {
    /// Creates an address from a host and a port. An IPv6 host is given without brackets.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if `host` is neither a DNS name nor an IP address, or if `port` is 0.
    pub fn new(host: &str, port: u16) -> Result<Self> {
        let is_name = || check_labels(host.strip_suffix('.').unwrap_or(host)).is_ok();
        let valid = host.parse::<IpAddr>().is_ok() || is_name();
        ensure!(
            valid,
            Invalid,
            "{} is not a host name or an IP address",
            Quoted(host)
        );
        ensure!(port != 0, Invalid, "the port must be from 1 to 65535");
        Ok(Self {
            host: host.into(),
            port,
        })
    }

    /// Returns the host. An IPv6 address is returned without brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// Returns the port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Returns the host as an IP address, or `None` if the host is a DNS name.
    pub(crate) fn ip(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }

    pub(crate) fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.ip().is_some_and(|ip| ip.to_canonical().is_loopback())
    }

    /// Returns the address that clients dial to reach a listener bound to `bound`. Returns `None`
    /// for a wildcard address such as `0.0.0.0`, which cannot be dialed.
    pub(crate) fn from_bound_address(bound: SocketAddr) -> Option<Self> {
        (!bound.ip().is_unspecified()).then(|| Self {
            host: bound.ip().to_string(),
            port: bound.port(),
        })
    }
}

impl FromStr for HostPort {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let malformed = || {
            error!(
                Invalid,
                "{} is not host:port with a port from 1 to 65535",
                Quoted(text)
            )
        };
        let (host, port) = text.rsplit_once(':').ok_or_else(malformed)?;
        let all_digits = port.bytes().all(|byte| byte.is_ascii_digit());
        let port = port
            .parse()
            .ok()
            .filter(|port| all_digits && *port != 0)
            .ok_or_else(malformed)?;
        match host
            .strip_prefix('[')
            .and_then(|host| host.strip_suffix(']'))
        {
            Some(unbracketed) => Self::new(unbracketed, port),
            None if host.contains(':') => Err(malformed()),
            None => Self::new(host, port),
        }
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}

impl Serialize for HostPort {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for HostPort {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        from_text(deserializer)
    }
}

/// Which addresses may be dialed, depending on who supplied the address.
///
/// The restrictions stop a peer from directing connections at this machine or at a cloud metadata
/// service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum DialPolicy {
    /// The address comes from this cluster's own catalog. Every address is allowed.
    Local,
    /// The address comes from a peer on this machine. The rules are the same as for `Peer`, except
    /// that loopback addresses are allowed.
    LoopbackPeer,
    /// The address comes from a peer on another machine. Loopback, link-local, unspecified,
    /// broadcast, multicast and cloud metadata addresses are refused.
    Peer,
}

impl DialPolicy {
    /// Returns the policy for a peer. `over_loopback` says whether the peering stream runs over a
    /// loopback address.
    pub(crate) fn for_peer(over_loopback: bool) -> Self {
        if over_loopback {
            Self::LoopbackPeer
        } else {
            Self::Peer
        }
    }

    /// Returns an `Untrusted` error if this policy forbids dialing `ip`.
    pub(crate) fn check(self, ip: IpAddr) -> Result<()> {
        /// The addresses of cloud metadata services that are outside the link-local ranges.
        const METADATA_SERVICES: [IpAddr; 3] = [
            IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)),
            IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
            IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
        ];
        if self == Self::Local {
            return Ok(());
        }
        let ip = ip.to_canonical();
        let special = match ip {
            IpAddr::V4(ip) => ip.is_link_local() || ip.is_broadcast() || ip.octets()[0] == 0,
            IpAddr::V6(ip) => ip.is_unicast_link_local() || ip.is_unspecified(),
        };
        let forbidden = special || ip.is_multicast() || METADATA_SERVICES.contains(&ip);
        ensure!(
            !forbidden,
            Untrusted,
            "a peer may not direct us to the special-purpose address {ip}"
        );
        let allowed = self == Self::LoopbackPeer || !ip.is_loopback();
        ensure!(
            allowed,
            Untrusted,
            "a peer on another machine may not direct us to the loopback address {ip}"
        );
        Ok(())
    }

    /// Checks `address` if its host is an IP address. A DNS name passes here, and is checked after
    /// it has been resolved.
    pub(crate) fn check_literal(self, address: &HostPort) -> Result<()> {
        address.ip().map_or(Ok(()), |ip| self.check(ip))
    }

    /// Checks `address` as far as that is possible if another program will resolve it. That program may
    /// take `localhost` for loopback, and a name such as `127.1` or `0x7f000001` for an IP address.
    pub(crate) fn check_unresolved(self, address: &HostPort) -> Result<()> {
        if let Some(ip) = address.ip() {
            return self.check(ip);
        }
        let name = address.host.trim_end_matches('.').to_ascii_lowercase();
        let last_label = name.rsplit('.').next().unwrap_or_default();
        if last_label == "localhost" {
            return self.check(Ipv4Addr::LOCALHOST.into());
        }
        let is_numeric =
            last_label.starts_with("0x") || last_label.bytes().all(|it| it.is_ascii_digit());
        ensure!(
            self == Self::Local || !is_numeric,
            Untrusted,
            "a peer may not direct us to {name}, which could be taken for an IP address"
        );
        Ok(())
    }
}
