//! The address at which a node is listed, if it is not given one.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use http::Uri;
use tokio::net::{UdpSocket, lookup_host};

use crate::model::check::web_address;

/// For a server: the first of its listeners' addresses that another machine could reach, or else loopback.
pub(super) fn of_server(peering: Option<SocketAddr>, api: &[SocketAddr]) -> IpAddr {
    let bound = Vec::from_iter(peering.iter().chain(api).map(SocketAddr::ip));
    if let Some(routable) = bound.iter().find(|ip| !ip.is_unspecified() && !ip.to_canonical().is_loopback()) {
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

/// For an agent: the source address of its connections to the first of `servers` that there is a route to.
pub(super) async fn toward(servers: &[Uri]) -> Option<IpAddr> {
    for server in servers.iter().filter_map(|url| web_address(url).ok()) {
        let mut addresses =
            Vec::from_iter(lookup_host((server.host(), server.port())).await.into_iter().flatten());
        // `localhost` is often `::1` first, while most services listen on IPv4 alone.
        addresses.sort_by_key(SocketAddr::is_ipv6);
        for address in addresses {
            if let Ok(source) = source_address(address).await {
                return Some(source);
            }
        }
    }
    None
}

/// Connecting a UDP socket has the kernel choose a route, and sends nothing.
async fn source_address(destination: SocketAddr) -> std::io::Result<IpAddr> {
    let any: IpAddr =
        if destination.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(destination).await?;
    Ok(socket.local_addr()?.ip())
}
