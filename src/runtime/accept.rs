//! Accepting connections from strangers without letting the slow ones block the rest.

use std::{collections::VecDeque, io, net::SocketAddr, time::Duration};

use tokio::{
    net::{TcpListener, TcpStream, ToSocketAddrs},
    task::{AbortHandle, JoinSet},
};

use super::{
    error::{Error, Result, error},
    limits::Limits,
    log,
};

/// A burst overflows tokio's 128, and each caller that is dropped waits a second to try again.
const BACKLOG: i32 = 4096;

/// A listener that runs a bounded number of handshakes side by side and yields their results.
#[derive(Debug)]
pub(crate) struct HandshakeAcceptor<T> {
    listener: TcpListener,
    handshakes: JoinSet<Option<T>>,
    oldest_first: VecDeque<AbortHandle>,
    max_handshakes: usize,
}

impl<T: Send + 'static> HandshakeAcceptor<T> {
    pub(crate) fn new(listener: TcpListener, limits: &Limits) -> Self {
        Self {
            listener,
            handshakes: JoinSet::new(),
            oldest_first: VecDeque::new(),
            max_handshakes: limits.max_handshakes.min(open_file_limit() / 8).max(1),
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
                    if let Ok(Some(connection)) = finished {
                        return connection;
                    }
                }
                accepted = self.listener.accept() => match accepted {
                    Ok((socket, client)) => {
                        set_socket_options(&socket);
                        self.spawn_handshake(handshake(socket), client);
                    }
                    // The caller's own doing, which must not cost another its place.
                    Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                    // The descriptor comes free as soon as the handshake's task has run.
                    Err(_) if self.abort_oldest_handshake() => {
                        tokio::time::sleep(Duration::from_millis(1)).await;
                    }
                    Err(error) => pause_after_error(&error).await,
                },
            }
        }
    }

    /// Stops listening, and hands on those who had already connected.
    pub(crate) async fn close<F>(
        mut self,
        handshake: impl Fn(TcpStream) -> F,
        on_connection: impl Fn(T),
    ) where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        // Asked of the system, since the runtime may not yet have heard of the latest.
        let accept_queued = || {
            let (socket, client) = socket2::SockRef::from(&self.listener).accept().ok()?;
            socket.set_nonblocking(true).ok()?;
            TcpStream::from_std(socket.into())
                .ok()
                .zip(client.as_socket())
        };
        let backlog: Vec<_> = std::iter::from_fn(accept_queued)
            .take(self.max_handshakes)
            .collect();
        for (socket, client) in backlog {
            self.spawn_handshake(handshake(socket), client);
        }
        drop(self.listener);
        while let Some(finished) = self.handshakes.join_next().await {
            if let Ok(Some(connection)) = finished {
                on_connection(connection);
            }
        }
    }

    /// False if no handshake is in flight.
    fn abort_oldest_handshake(&mut self) -> bool {
        let oldest =
            std::iter::from_fn(|| self.oldest_first.pop_front()).find(|task| !task.is_finished());
        oldest.inspect(AbortHandle::abort).is_some()
    }

    fn spawn_handshake(
        &mut self,
        handshake: impl Future<Output = Result<T>> + Send + 'static,
        client: SocketAddr,
    ) {
        if self.oldest_first.len() >= self.max_handshakes {
            self.oldest_first
                .retain(|handshake| !handshake.is_finished());
        }
        // Dropping the oldest, not the newest, lets honest clients through a flood of silent ones.
        if self.oldest_first.len() >= self.max_handshakes {
            self.abort_oldest_handshake();
        }
        let task = self.handshakes.spawn(async move {
            handshake
                .await
                .inspect_err(|error| tracing::debug!(%client, %error, "connection refused"))
                .ok()
        });
        while self
            .oldest_first
            .front()
            .is_some_and(AbortHandle::is_finished)
        {
            self.oldest_first.pop_front();
        }
        self.oldest_first.push_back(task);
    }
}

/// The next connection. Cancel safe.
pub(crate) async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok((socket, client)) => {
                set_socket_options(&socket);
                return (socket, client);
            }
            Err(error) => pause_after_error(&error).await,
        }
    }
}

/// Usually the process is out of file descriptors, and retrying at once would spin.
async fn pause_after_error(error: &io::Error) {
    log::limited!(warn, %error, "could not accept a connection");
    tokio::time::sleep(Duration::from_millis(50)).await;
}

pub(crate) fn open_file_limit() -> usize {
    #[cfg(unix)]
    if let Ok((soft, _)) = rlimit::Resource::NOFILE.get() {
        return soft.try_into().unwrap_or(usize::MAX);
    }
    usize::MAX
}

/// Binds `address` and reports where that turned out to be.
pub(crate) async fn bind(address: impl ToSocketAddrs) -> Result<(TcpListener, SocketAddr)> {
    // Resolved first, because that is the only way to have something to print.
    let candidates = tokio::net::lookup_host(address)
        .await
        .map_err(|cause| match cause.kind() {
            io::ErrorKind::InvalidInput => {
                error!(
                    Invalid,
                    "the address to listen on must be host:port ({cause})"
                )
            }
            _ => error!(Invalid, "cannot resolve the host to listen on: {cause}"),
        });
    let mut last_error = error!(Invalid, "the host to listen on has no address");
    let candidates: Vec<_> = candidates?.collect();
    for candidate in candidates {
        match TcpListener::bind(candidate).await {
            Ok(listener) => {
                _ = socket2::SockRef::from(&listener).listen(BACKLOG);
                return local_address(&listener).map(|bound| (listener, bound));
            }
            Err(cause) => last_error = cannot_listen(candidate, &cause),
        }
    }
    Err(last_error)
}

/// Never `Unavailable`, which would tell a caller to wait and try again.
pub(crate) fn cannot_listen(address: SocketAddr, cause: &io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::AddrInUse => error!(Conflict, "cannot listen on {address}: {cause}"),
        _ => error!(Invalid, "cannot listen on {address}: {cause}"),
    }
}

pub(crate) fn local_address(listener: &TcpListener) -> Result<SocketAddr> {
    listener
        .local_addr()
        .map_err(|cause| error!(Internal, "the listener has no address: {cause}"))
}

/// Sends small writes at once, and notices a peer that vanished without closing.
pub(crate) fn set_socket_options(socket: &TcpStream) {
    let keepalive = socket2::TcpKeepalive::new().with_time(Duration::from_secs(120));
    // These fail only on a socket that is already dead, which the next read reports.
    _ = socket.set_nodelay(true);
    _ = socket2::SockRef::from(socket).set_tcp_keepalive(&keepalive);
}
