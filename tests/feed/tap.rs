//! A TCP proxy that records every byte, so that a test can check what was sent and how much.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, tcp},
    task::JoinSet,
};

use crate::support::Link;

/// A recording proxy on a loopback port. Dropping it closes the port and all of its connections.
pub struct Tap {
    /// The hop between the tap and the server, which a test can cut or stall.
    pub link: Link,
    address: SocketAddr,
    state: Arc<State>,
    _task: JoinSet<()>,
}

#[derive(Default)]
struct State {
    sent: Mutex<Vec<u8>>,
    received: Mutex<Vec<u8>>,
    accepted: AtomicUsize,
    open: AtomicUsize,
    /// The connections whose number is below this one pass nothing on.
    silent_below: AtomicUsize,
}

impl Tap {
    pub async fn start(target: SocketAddr) -> Self {
        let link = Link::start(target).await;
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let state = Arc::new(State::default());
        let mut task = JoinSet::new();
        task.spawn(state.clone().serve(listener, link.address()));
        Self {
            link,
            address,
            state,
            _task: task,
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn accepted(&self) -> usize {
        self.state.accepted.load(SeqCst)
    }

    pub fn open_connections(&self) -> usize {
        self.state.open.load(SeqCst)
    }

    /// Returns what the clients have sent since the last call.
    pub fn take_sent(&self) -> String {
        take_text(&self.state.sent)
    }

    /// Returns what the clients have received since the last call.
    pub fn take_received(&self) -> String {
        take_text(&self.state.received)
    }

    /// Makes the open connections go silent while new ones still work, as when a NAT forgets them.
    pub fn silence_open_connections(&self) {
        self.state.silent_below.store(self.accepted(), SeqCst);
    }
}

impl State {
    async fn serve(self: Arc<Self>, listener: TcpListener, target: SocketAddr) {
        let mut connections = JoinSet::new();
        while let Ok((client, _)) = listener.accept().await {
            let number = self.accepted.fetch_add(1, SeqCst);
            connections.spawn(self.clone().forward(client, target, number));
        }
    }

    async fn forward(self: Arc<Self>, mut client: TcpStream, target: SocketAddr, number: usize) {
        let Ok(mut server) = TcpStream::connect(target).await else {
            return;
        };
        _ = (client.set_nodelay(true), server.set_nodelay(true));
        let (client_reader, client_writer) = client.split();
        let (server_reader, server_writer) = server.split();
        self.open.fetch_add(1, SeqCst);
        tokio::select! {
            () = self.copy(number, client_reader, server_writer, &self.sent) => {}
            () = self.copy(number, server_reader, client_writer, &self.received) => {}
        }
        self.open.fetch_sub(1, SeqCst);
    }

    async fn copy(
        &self,
        number: usize,
        mut from: tcp::ReadHalf<'_>,
        mut to: tcp::WriteHalf<'_>,
        record: &Mutex<Vec<u8>>,
    ) {
        let mut buffer = vec![0; 16 << 10];
        loop {
            let read = from.read(&mut buffer).await.unwrap_or(0);
            if number < self.silent_below.load(SeqCst) {
                return std::future::pending().await;
            }
            record.lock().extend(&buffer[..read]);
            if read == 0 || to.write_all(&buffer[..read]).await.is_err() {
                return;
            }
        }
    }
}

/// Empties `record`, and returns it as text of the same length. A byte outside ASCII becomes `?`.
fn take_text(record: &Mutex<Vec<u8>>) -> String {
    let bytes = std::mem::take(&mut *record.lock()).into_iter();
    bytes
        .map(|byte| if byte.is_ascii() { byte.into() } else { '?' })
        .collect()
}
