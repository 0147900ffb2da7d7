//! Chooses a server's node address when none is configured.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

/// Returns the first listener address that another machine could reach, trying the peering port
/// before the HTTP API. Falls back to loopback.
pub(crate) fn default_server_address(peering: Option<SocketAddr>, api: &[SocketAddr]) -> IpAddr {
    let listener_ips: Vec<_> = peering.iter().chain(api).map(SocketAddr::ip).collect();
    if let Some(routable) = listener_ips
        .iter()
        .find(|ip| !ip.is_unspecified() && !ip.to_canonical().is_loopback())
    {
        return *routable;
    }
    if listener_ips.iter().any(IpAddr::is_unspecified) {
        tracing::warn!(
            "this server listens on every address, and its node is listed at loopback; set the \
             node address to advertise"
        );
    }
    peering
        .map(|address| address.ip())
        .filter(|ip| !ip.is_unspecified())
        .unwrap_or(Ipv4Addr::LOCALHOST.into())
}
