//! The address that a `SourceIP` hash policy hashes.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::OnceLock,
};

/// Finds the source address of calls. It looks up this machine's address once, on first use.
#[derive(Default)]
pub(crate) struct SourceIps {
    machine_ip: OnceLock<IpAddr>,
}

impl SourceIps {
    /// Returns the source address of a call. `client_ip` is the address of the client for which a
    /// proxy makes the call, and is `None` for a workload's own call.
    ///
    /// A call that starts on this machine counts as coming from the machine's address. Applications
    /// reach their sidecars from `localhost`, so hashing that would send them all to one endpoint.
    pub(crate) fn of_call(&self, client_ip: Option<IpAddr>) -> IpAddr {
        match client_ip.map(|ip| ip.to_canonical()) {
            Some(ip) if ip != Ipv4Addr::LOCALHOST && ip != Ipv6Addr::LOCALHOST => ip,
            _ => *self.machine_ip.get_or_init(machine_ip),
        }
    }
}

/// Returns this machine's first address that is neither loopback nor link-local, preferring IPv4.
/// Returns `localhost` if there is none.
fn machine_ip() -> IpAddr {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    interfaces
        .iter()
        .filter(|interface| !interface.is_loopback() && !interface.is_link_local())
        .map(if_addrs::Interface::ip)
        .min_by_key(IpAddr::is_ipv6)
        .unwrap_or(Ipv4Addr::LOCALHOST.into())
}
