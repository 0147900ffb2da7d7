//! Accepting connections from strangers without letting the slow ones block the rest.

use std::{collections::VecDeque, net::SocketAddr, time::Duration};

use tokio::{
    net::{TcpListener, TcpStream, ToSocketAddrs},
    task::{AbortHandle, JoinSet},
};

use super::{
    error::{Result, error},
    limits::Limits,
};

/// A listener that runs a bounded number of handshakes side by side and yields their results.
#[derive(Debug)]
pub(crate) struct Admission<T> {
    listener: TcpListener,
    handshakes: JoinSet<Option<T>>,
    oldest_first: VecDeque<AbortHandle>,
    limit: usize,
}

impl<T: Send + 'static> Admission<T> {
    pub(crate) fn new(listener: TcpListener, limits: &Limits) -> Self {
        Self {
            listener,
            handshakes: JoinSet::new(),
            oldest_first: VecDeque::new(),
            limit: limits.max_handshakes.max(1),
        }
    }

    /// The next connection that passes `handshake`, which must limit its own time. Cancel safe.
    pub(crate) async fn next<F>(&mut self, handshake: impl Fn(TcpStream) -> F) -> T
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        loop {
            tokio::select! {
                biased;
                Some(finished) = self.handshakes.join_next() => {
                    if let Ok(Some(admitted)) = finished {
                        return admitted;
                    }
                }
                (socket, from) = accept(&self.listener) => self.begin(handshake(socket), from),
            }
        }
    }

    fn begin(&mut self, work: impl Future<Output = Result<T>> + Send + 'static, from: SocketAddr) {
        if self.oldest_first.len() >= self.limit {
            self.oldest_first.retain(|handshake| !handshake.is_finished());
        }
        // Dropping the oldest, not the newest, lets honest clients through a flood of silent ones.
        if self.oldest_first.len() >= self.limit
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            oldest.abort();
        }
        let task = self.handshakes.spawn(async move {
            work.await.inspect_err(|error| tracing::debug!(%from, %error, "connection refused")).ok()
        });
        while self.oldest_first.front().is_some_and(AbortHandle::is_finished) {
            self.oldest_first.pop_front();
        }
        self.oldest_first.push_back(task);
    }
}

/// The next connection. Cancel safe.
pub(crate) async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok((socket, from)) => {
                tune(&socket);
                return (socket, from);
            }
            // Usually the process is out of file descriptors, and retrying at once would spin.
            Err(error) => {
                tracing::warn!(%error, "could not accept a connection");
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
    }
}

/// Binds `address` and reports where that turned out to be.
pub(crate) async fn bind(address: impl ToSocketAddrs) -> Result<(TcpListener, SocketAddr)> {
    let bound = TcpListener::bind(address).await;
    let listener = bound.map_err(|cause| error!(Unavailable, "cannot listen: {cause}"))?;
    let address = local_address(&listener)?;
    Ok((listener, address))
}

pub(crate) fn local_address(listener: &TcpListener) -> Result<SocketAddr> {
    listener.local_addr().map_err(|cause| error!(Internal, "the listener has no address: {cause}"))
}

/// Sends small writes at once, and notices a peer that vanished without closing.
pub(crate) fn tune(socket: &TcpStream) {
    let keepalive = socket2::TcpKeepalive::new().with_time(Duration::from_secs(120));
    // These fail only on a socket that is already dead, which the next read reports.
    _ = socket.set_nodelay(true);
    _ = socket2::SockRef::from(socket).set_tcp_keepalive(&keepalive);
}
