//! The [`Connector`] trait, which opens the mesh's outbound connections.

use std::{io, net::SocketAddr};

use tokio::io::{AsyncRead, AsyncWrite};

use crate::{
    model::HostPort,
    runtime::{BoxFuture, reset::Reset},
};

/// Opens outbound connections in place of the operating system's TCP stack: for example through a
/// SOCKS proxy, from a chosen source address, or on a simulated network.
///
/// The mesh uses the connector for instances, gateways, peering ports, and a sidecar's application.
/// It runs TLS over the socket itself. Connections to etcd and to the HTTP API of a server do not
/// use the connector.
///
/// ```
/// use meshpact::parts::{BoxFuture, ConnectRequest, Connector, Socket};
/// use tokio::net::TcpSocket;
///
/// /// Connects from one source address.
/// struct FromAddress(std::net::IpAddr);
///
/// impl Connector for FromAddress {
///     fn connect(&self, request: ConnectRequest) -> BoxFuture<'_, std::io::Result<Box<dyn Socket>>> {
///         Box::pin(async move {
///             let socket = TcpSocket::new_v4()?;
///             socket.bind((self.0, 0).into())?;
///             let stream = socket.connect(request.address).await?;
///             stream.set_nodelay(true)?;
///             Ok(Box::new(stream) as _)
///         })
///     }
/// }
/// ```
pub trait Connector: Send + Sync + 'static {
    /// Opens a connection to `request.address`.
    ///
    /// If a host name has several addresses, the mesh calls this method for each in turn until one
    /// succeeds. The mesh drops the future when its connect timeout expires.
    ///
    /// # Errors
    ///
    /// The mesh reports the I/O error of the last address that it tried as `Unavailable`.
    fn connect(&self, request: ConnectRequest) -> BoxFuture<'_, io::Result<Box<dyn Socket>>>;
}

/// The destination of one connection, passed to [`Connector::connect`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConnectRequest {
    /// The address to connect to, which the mesh has resolved with its [`Dns`](crate::parts::Dns).
    /// An address that a peer has supplied is never link-local, and is a loopback address only if
    /// that peer is on this machine.
    pub address: SocketAddr,
    /// The address as it was registered, which may have a host name.
    pub registered: HostPort,
}

impl ConnectRequest {
    /// Creates a request for `address`, which `registered` resolves to.
    pub fn new(address: SocketAddr, registered: HostPort) -> Self {
        Self {
            address,
            registered,
        }
    }
}

/// A connected byte stream, returned by [`Connector::connect`]. This trait is only shorthand for
/// its bounds. [`Reset`] explains how to use a stream type from another crate.
pub trait Socket: AsyncRead + AsyncWrite + Reset + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Reset + Send + Unpin> Socket for T {}
