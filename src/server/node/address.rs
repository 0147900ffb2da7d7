//! The address at which a server is listed, if it is not given one.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

/// For a server: the first of its listeners' addresses that another machine could reach, or else loopback.
pub(crate) fn of_server(peering: Option<SocketAddr>, api: &[SocketAddr]) -> IpAddr {
    let bound: Vec<_> = peering.iter().chain(api).map(SocketAddr::ip).collect();
    if let Some(routable) = bound
        .iter()
        .find(|ip| !ip.is_unspecified() && !ip.to_canonical().is_loopback())
    {
        return *routable;
    }
    if bound.iter().any(IpAddr::is_unspecified) {
        tracing::warn!(
            "this server listens on every address, and its node is listed at loopback; give --advertise"
        );
    }
    peering
        .map(|address| address.ip())
        .filter(|ip| !ip.is_unspecified())
        .unwrap_or(Ipv4Addr::LOCALHOST.into())
}
