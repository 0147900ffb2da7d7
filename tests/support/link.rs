//! A TCP proxy that simulates network faults: a test can cut it, stall it or change its target.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream, tcp},
    sync::watch,
    task::JoinSet,
};

/// The size of the socket buffers. It is small so that senders meet back-pressure early.
const SOCKET_BUFFER_BYTES: u32 = 8 << 10;

/// A TCP proxy on a loopback port. Dropping it closes the port and all of its connections.
pub struct Link {
    address: SocketAddr,
    state: watch::Sender<State>,
    accepted: Arc<AtomicUsize>,
    bytes_from_clients: Arc<AtomicUsize>,
    _task: JoinSet<()>,
}

#[derive(Clone, Copy)]
struct State {
    /// Where new connections are forwarded, or `None` while the link is cut.
    target: Option<SocketAddr>,
    /// How many connections are stalled, in the order in which they were accepted.
    stalled: usize,
    /// Incremented to close all open connections: each one ends when this value changes.
    generation: usize,
}

impl Link {
    /// Starts a link that forwards connections to `target`.
    pub async fn start(target: SocketAddr) -> Self {
        let link = Self::unconnected().await;
        link.forward_to(target);
        link
    }

    /// Starts a link that is cut until it is given a target.
    pub async fn unconnected() -> Self {
        let socket = small_buffer_socket();
        socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let listener = socket.listen(128).unwrap();
        let state = watch::Sender::new(State {
            target: None,
            stalled: 0,
            generation: 0,
        });
        let address = listener.local_addr().unwrap();
        let accepted = Arc::new(AtomicUsize::new(0));
        let states = state.subscribe();
        let accept_count = accepted.clone();
        let bytes_from_clients = Arc::new(AtomicUsize::new(0));
        let byte_count = bytes_from_clients.clone();
        let mut task = JoinSet::new();
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                let number = accept_count.fetch_add(1, Ordering::SeqCst);
                connections.spawn(proxy_connection(
                    client,
                    number,
                    states.clone(),
                    byte_count.clone(),
                ));
            }
        });
        Self {
            address,
            state,
            accepted,
            bytes_from_clients,
            _task: task,
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn is_cut(&self) -> bool {
        self.state.borrow().target.is_none()
    }

    /// Returns the number of connections accepted so far, including while the link was cut.
    pub fn accepted(&self) -> usize {
        self.accepted.load(Ordering::SeqCst)
    }

    /// Returns the number of bytes that clients have sent so far.
    pub fn bytes_from_clients(&self) -> usize {
        self.bytes_from_clients.load(Ordering::SeqCst)
    }

    /// Closes all open connections, and closes new ones as soon as they are accepted.
    pub fn cut(&self) {
        self.reset(None);
    }

    /// Closes all open connections, ends any cut or stall, and forwards new ones to `target`.
    pub fn forward_to(&self, target: SocketAddr) {
        self.reset(Some(target));
    }

    /// Stops forwarding bytes without closing any connection, like a network that drops packets.
    pub fn stall(&self) {
        self.state.send_modify(|state| state.stalled = usize::MAX);
    }

    /// Stalls only the connections that are open, like a firewall that has forgotten them.
    pub fn stall_open_connections(&self) {
        self.state
            .send_modify(|state| state.stalled = self.accepted());
    }

    fn reset(&self, target: Option<SocketAddr>) {
        self.state.send_modify(|state| {
            *state = State {
                target,
                stalled: 0,
                generation: state.generation + 1,
            }
        });
    }
}

fn small_buffer_socket() -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(SOCKET_BUFFER_BYTES).unwrap();
    socket.set_send_buffer_size(SOCKET_BUFFER_BYTES).unwrap();
    socket
}

/// Forwards `client` to the current target until both directions end or the link is reset.
async fn proxy_connection(
    mut client: TcpStream,
    number: usize,
    mut states: watch::Receiver<State>,
    bytes_from_client: Arc<AtomicUsize>,
) {
    let State {
        target: Some(target),
        generation,
        ..
    } = *states.borrow()
    else {
        return;
    };
    let Ok(mut server) = small_buffer_socket().connect(target).await else {
        return;
    };
    _ = client.set_nodelay(true);
    _ = server.set_nodelay(true);
    let (client_reader, client_writer) = client.split();
    let (server_reader, server_writer) = server.split();
    let bytes_from_server = AtomicUsize::new(0);
    let both_directions = futures_util::future::join(
        copy_one_way(
            client_reader,
            server_writer,
            number,
            states.clone(),
            &bytes_from_client,
        ),
        copy_one_way(
            server_reader,
            client_writer,
            number,
            states.clone(),
            &bytes_from_server,
        ),
    );
    tokio::select! {
        biased;
        _ = states.wait_for(|state| state.generation != generation) => {}
        _ = both_directions => {}
    }
}

/// Copies bytes and then the end of the stream, pausing while the connection `number` is stalled.
async fn copy_one_way(
    mut from: tcp::ReadHalf<'_>,
    mut to: tcp::WriteHalf<'_>,
    number: usize,
    mut states: watch::Receiver<State>,
    count: &AtomicUsize,
) {
    let mut buffer = [0; 1024];
    loop {
        let read = from.read(&mut buffer).await.unwrap_or(0);
        count.fetch_add(read, Ordering::SeqCst);
        _ = states.wait_for(|state| number >= state.stalled).await;
        if read == 0 || to.write_all(&buffer[..read]).await.is_err() {
            _ = to.shutdown().await;
            return;
        }
    }
}
