//! Binds listeners and accepts connections, in such a way that slow or silent unauthenticated
//! clients cannot block other clients.

use std::{io, net::SocketAddr, time::Duration};

use tokio::{
    net::{TcpListener, TcpStream, ToSocketAddrs},
    task::JoinSet,
};

use super::{
    error::{Error, Result, error},
    limits::Limits,
    log,
    task_limit::TaskLimit,
};

/// The length of the listen queue. A burst of connections overflows tokio's default of 128, and
/// each client whose SYN is dropped waits a second before it tries again.
const BACKLOG: i32 = 4096;

/// A listener that runs a bounded number of handshakes concurrently, and yields the connections
/// whose handshake succeeds.
#[derive(Debug)]
pub(crate) struct HandshakeAcceptor<T> {
    listener: TcpListener,
    handshakes: JoinSet<Option<T>>,
    limit: TaskLimit,
}

impl<T: Send + 'static> HandshakeAcceptor<T> {
    pub(crate) fn new(listener: TcpListener, limits: &Limits) -> Self {
        Self {
            listener,
            handshakes: JoinSet::new(),
            limit: handshake_limit(limits),
        }
    }

    /// Returns the next connection for which `handshake` succeeds. `handshake` must enforce its own
    /// timeout. Cancel safe.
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
                    // The client gave up before it was accepted. That is no reason to abort another
                    // client's handshake.
                    Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                    // The process is probably out of file descriptors. Aborting a handshake frees
                    // one as soon as the aborted task has been dropped.
                    Err(_) if self.limit.abort_oldest() => {
                        tokio::time::sleep(Duration::from_millis(1)).await;
                    }
                    Err(error) => pause_after_error(&error).await,
                },
            }
        }
    }

    /// Stops listening, finishes the handshakes of the clients that had already connected, and
    /// passes each successful connection to `on_connection`.
    pub(crate) async fn close<F>(
        mut self,
        handshake: impl Fn(TcpStream) -> F,
        on_connection: impl Fn(T),
    ) where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        // Call `accept` on the underlying socket rather than through tokio, because tokio may not
        // yet have been notified of the most recent connections.
        let accept_queued = || {
            let (socket, client) = socket2::SockRef::from(&self.listener).accept().ok()?;
            socket.set_nonblocking(true).ok()?;
            TcpStream::from_std(socket.into())
                .ok()
                .zip(client.as_socket())
        };
        let backlog: Vec<_> = std::iter::from_fn(accept_queued)
            .take(self.limit.max_tasks)
            .collect();
        for (socket, client) in backlog {
            set_socket_options(&socket);
            self.spawn_handshake(handshake(socket), client);
        }
        drop(self.listener);
        while let Some(finished) = self.handshakes.join_next().await {
            if let Ok(Some(connection)) = finished {
                on_connection(connection);
            }
        }
    }

    fn spawn_handshake(
        &mut self,
        handshake: impl Future<Output = Result<T>> + Send + 'static,
        client: SocketAddr,
    ) {
        self.limit.add(self.handshakes.spawn(async move {
            handshake
                .await
                .inspect_err(|error| {
                    tracing::debug!(%client, %error, "closing a connection whose handshake failed");
                })
                .ok()
        }));
    }
}

/// Returns a limit on concurrent handshakes. Aborting the oldest handshake, rather than rejecting the newest,
/// lets legitimate clients through a flood of silent ones.
pub(crate) fn handshake_limit(limits: &Limits) -> TaskLimit {
    TaskLimit::new(limits.max_handshakes.min(open_file_limit() / 8).max(1))
}

/// Returns the next connection, and retries after an error. Cancel safe.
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

/// Logs a failed `accept` and sleeps briefly. The usual cause is that the process is out of file
/// descriptors, so retrying at once would spin.
pub(crate) async fn pause_after_error(error: &io::Error) {
    log::limited!(warn, %error, "could not accept a connection");
    tokio::time::sleep(Duration::from_millis(50)).await;
}

/// Returns the process's soft limit on open files, or `usize::MAX` if the limit is unknown.
pub(crate) fn open_file_limit() -> usize {
    #[cfg(unix)]
    if let Ok((soft, _)) = rlimit::Resource::NOFILE.get() {
        return soft.try_into().unwrap_or(usize::MAX);
    }
    usize::MAX
}

/// Binds `address`, and returns the listener with the address that it was actually bound to.
pub(crate) async fn bind(address: impl ToSocketAddrs) -> Result<(TcpListener, SocketAddr)> {
    // `ToSocketAddrs` cannot be displayed, so resolve it first to have an address for error
    // messages.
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
            Err(cause) => last_error = listen_error(candidate, &cause),
        }
    }
    Err(last_error)
}

/// Returns the error for a failed bind. Its kind is never `Unavailable`, because that kind would
/// suggest that the caller should wait and try again.
pub(crate) fn listen_error(address: SocketAddr, cause: &io::Error) -> Error {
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

/// Enables `TCP_NODELAY`, so that small writes are sent at once, and TCP keepalive, so that a
/// remote end that vanished without closing the connection is detected.
pub(crate) fn set_socket_options(socket: &TcpStream) {
    let keepalive = socket2::TcpKeepalive::new().with_time(Duration::from_secs(120));
    // These calls fail only on a socket that is already dead, which the next read reports.
    _ = socket.set_nodelay(true);
    _ = socket2::SockRef::from(socket).set_tcp_keepalive(&keepalive);
}
