//! Identifies the local user at the other end of a loopback connection.
//!
//! Without ACLs, requests carry no credentials. A server that keeps private keys on disk then
//! authorizes by operating system user instead. Linux reports the owner of any TCP socket through
//! `sock_diag(7)`.

use std::{io, net::SocketAddr};

use http::HeaderName;

/// Marks a request that this process sends on behalf of someone who may be a different user. The
/// header is set when an agent forwards another user's request, and on HTTP health checks, which
/// anyone can register. The receiver treats the sender as `LocalUser::Other`, so the header can
/// only reduce a request's permissions.
pub(crate) const UNPRIVILEGED_HEADER: HeaderName =
    HeaderName::from_static("x-meshpact-unprivileged");

/// Who made a connection to the HTTP API.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LocalUser {
    /// The user that this process runs as, or root. A client with a certificate counts as the owner
    /// too.
    Owner,
    /// Any other user, or a user who cannot be identified.
    Other,
}

impl LocalUser {
    /// Looks up the user who owns the client's end of an accepted connection.
    pub(super) fn from_connection(local: SocketAddr, peer: SocketAddr) -> Self {
        const ROOT: u32 = 0;
        // `socket_owner(peer, local)` is the owner of the client's end. `socket_owner(local, peer)`
        // is the owner of the accepted end, which is the user that this process runs as.
        let is_owner = socket_owner(peer, local)
            .and_then(|uid| Ok(uid == ROOT || uid == socket_owner(local, peer)?));
        match is_owner {
            Ok(true) => Self::Owner,
            Ok(false) => Self::Other,
            Err(error) => {
                tracing::debug!(%error, %peer, "cannot tell which user has connected");
                Self::Other
            }
        }
    }
}

/// Returns the ID of the user who owns the open TCP socket that is bound to `local` and connected
/// to `remote`.
#[cfg(target_os = "linux")]
fn socket_owner(local: SocketAddr, remote: SocketAddr) -> io::Result<u32> {
    use std::{io::Read, net::IpAddr};

    use bytes::{Buf, BufMut};
    use socket2::{Domain, Protocol, Socket, Type};

    const AF_INET: u8 = 2;
    const AF_INET6: u8 = 10;
    const AF_NETLINK: i32 = 16;
    const IPPROTO_TCP: u8 = 6;
    const NETLINK_SOCK_DIAG: i32 = 4;
    const NLM_F_REQUEST: u16 = 1;
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    /// The size of `nlmsghdr` with `inet_diag_req_v2`.
    const REQUEST_BYTES: u32 = 72;
    /// The size of `nlmsghdr` with `inet_diag_msg`.
    const RESPONSE_BYTES: usize = 88;

    let mut request = Vec::new();
    request.put_u32_ne(REQUEST_BYTES);
    request.put_u16_ne(SOCK_DIAG_BY_FAMILY);
    request.put_u16_ne(NLM_F_REQUEST);
    request.put_bytes(0, 8); // The sequence number and the sender.
    request.put_u8(if local.ip().to_canonical().is_ipv4() {
        AF_INET
    } else {
        AF_INET6
    });
    request.put_u8(IPPROTO_TCP);
    request.put_bytes(0, 2); // No extensions, and padding.
    request.put_u32_ne(u32::MAX); // Any TCP state.
    request.put_u16(local.port());
    request.put_u16(remote.port());
    for address in [local, remote] {
        match address.ip().to_canonical() {
            IpAddr::V4(ip) => {
                request.put_slice([ip.octets(), [0; 4], [0; 4], [0; 4]].as_flattened())
            }
            IpAddr::V6(ip) => request.put_slice(&ip.octets()),
        }
    }
    request.put_u32_ne(0); // Any interface.
    request.put_u64_ne(u64::MAX); // No cookie.

    // The kernel queues its response before `send` returns, so the read never has to wait.
    let socket = Socket::new(
        Domain::from(AF_NETLINK),
        Type::DGRAM.nonblocking(),
        Some(Protocol::from(NETLINK_SOCK_DIAG)),
    )?;
    socket.send(&request)?;
    let mut response = [0; 1024];
    let length = (&socket).read(&mut response)?;

    // The offsets count from the start of `nlmsghdr`: 4 is `nlmsg_type`, 22 is `idiag_dport`, 80 is
    // `idiag_uid` and 84 is `idiag_inode`.
    let field = |offset: usize| &response[offset..];
    let is_socket = length >= RESPONSE_BYTES && field(4).get_u16_ne() == SOCK_DIAG_BY_FAMILY;
    // If there is no such connected socket, the kernel describes a listener on the same port
    // instead. A listener's remote port is 0.
    let is_connected = field(22).get_u16() == remote.port();
    // A socket that its process has closed has no inode, and may be reported as owned by root.
    let is_open = field(84).get_u32_ne() != 0;
    if is_socket && is_connected && is_open {
        let uid = field(80).get_u32_ne();
        Ok(uid)
    } else {
        Err(io::ErrorKind::NotFound.into())
    }
}

#[cfg(not(target_os = "linux"))]
fn socket_owner(_local: SocketAddr, _remote: SocketAddr) -> io::Result<u32> {
    Err(io::ErrorKind::Unsupported.into())
}
