//! The loopback network of a [`TestMesh`](super::TestMesh), whose links can be cut.
//!
//! Every cluster opens its connections through a [`ClusterConnector`]. A connection to another
//! cluster's peering port or gateway belongs to the link between the two clusters.

use std::{
    collections::HashMap,
    io,
    net::{Shutdown, SocketAddr},
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll},
};

use parking_lot::Mutex;
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

use crate::{
    parts::connector::{ConnectRequest, Connector, Socket},
    runtime::{BoxFuture, reset::Reset},
};

/// The links between the clusters. Each cluster is identified by its index in the `TestMesh`.
/// Clones share the links.
#[derive(Clone, Default)]
pub(super) struct Network(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// The cluster that listens on each peering port and gateway address.
    owners: HashMap<SocketAddr, usize>,
    links: HashMap<(usize, usize), Link>,
}

#[derive(Default)]
struct Link {
    is_cut: bool,
    connections: Vec<Weak<socket2::Socket>>,
}

/// Opens the connections of one cluster.
pub(super) struct ClusterConnector {
    network: Network,
    cluster: usize,
}

/// A connection over a link.
struct LinkStream {
    stream: TcpStream,
    /// A second handle to the socket. The link shuts the socket down through this handle, which
    /// both ends notice even if `stream` is not being polled.
    _handle: Arc<socket2::Socket>,
}

impl Network {
    pub(super) fn connector(&self, cluster: usize) -> ClusterConnector {
        ClusterConnector {
            network: self.clone(),
            cluster,
        }
    }

    /// Records that `cluster` accepts connections from its peers at `addresses`.
    pub(super) fn attach(&self, cluster: usize, addresses: impl IntoIterator<Item = SocketAddr>) {
        let owners = addresses.into_iter().map(|address| (address, cluster));
        self.0.lock().owners.extend(owners);
    }

    /// Closes the connections between two clusters, and refuses new ones.
    pub(super) fn cut(&self, a: usize, b: usize) {
        let mut state = self.0.lock();
        let link = state.link(a, b);
        link.is_cut = true;
        for socket in link.connections.drain(..).filter_map(|weak| weak.upgrade()) {
            // This fails only on a connection that has ended already.
            _ = socket.shutdown(Shutdown::Both);
        }
    }

    pub(super) fn heal(&self, a: usize, b: usize) {
        self.0.lock().link(a, b).is_cut = false;
    }
}

impl State {
    fn link(&mut self, a: usize, b: usize) -> &mut Link {
        self.links.entry((a.min(b), a.max(b))).or_default()
    }

    /// Returns the link over which `cluster` reaches `address`, or `None` if no other cluster owns
    /// the address. Fails if the link is cut.
    fn route(&mut self, cluster: usize, address: SocketAddr) -> io::Result<Option<&mut Link>> {
        let owner = self.owners.get(&address).copied();
        let Some(owner) = owner.filter(|owner| *owner != cluster) else {
            return Ok(None);
        };
        let link = self.link(cluster, owner);
        if link.is_cut {
            return Err(io::Error::new(
                io::ErrorKind::NetworkUnreachable,
                "the test has cut the link",
            ));
        }
        Ok(Some(link))
    }
}

impl Connector for ClusterConnector {
    fn connect(&self, request: ConnectRequest) -> BoxFuture<'_, io::Result<Box<dyn Socket>>> {
        Box::pin(async move {
            self.network.0.lock().route(self.cluster, request.address)?;
            let stream = TcpStream::connect(request.address).await?;
            stream.set_nodelay(true)?;
            // Look the link up again, because it may have been cut in the meantime.
            let mut state = self.network.0.lock();
            let Some(link) = state.route(self.cluster, request.address)? else {
                return Ok(Box::new(stream) as Box<dyn Socket>);
            };
            let handle = Arc::new(SockRef::from(&stream).try_clone()?);
            link.connections.retain(|weak| weak.strong_count() > 0);
            link.connections.push(Arc::downgrade(&handle));
            Ok(Box::new(LinkStream {
                stream,
                _handle: handle,
            }))
        })
    }
}

impl AsyncRead for LinkStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for LinkStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

impl Reset for LinkStream {
    fn set_reset_on_drop(&mut self, reset: bool) {
        self.stream.set_reset_on_drop(reset);
    }
}
