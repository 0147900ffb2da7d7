//! Serves the catalog as DNS, over UDP and TCP on the same port.
//!
//! This file runs the sockets. `response` decodes a query and encodes its response. `name` parses
//! the queried name, and `records` builds the records for it from the catalog data that `source`
//! provides.

mod name;
mod records;
pub(crate) mod response;
pub(crate) mod source;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, UdpSocket},
    time::timeout,
};

use self::response::{MAX_UDP_BYTES, Responder};
use super::connection_limiter::{ConnectionLimiter, ConnectionSlot};
use crate::runtime::{
    accept,
    accept::HandshakeAcceptor,
    capacity::ShedCounter,
    clock,
    error::{Result, ensure, error},
    lifecycle::Lifecycle,
    limits::Limits,
};

/// The time limit for reading one query from a TCP connection, and again for responding to it.
const TCP_TIMEOUT: Duration = Duration::from_secs(10);
/// How many UDP queries are handled at once. A query for another partition may have to wait
/// for the servers.
const MAX_IN_FLIGHT: usize = 256;
/// How many ports to try when the configured port is 0. The kernel picks a port that is free for
/// TCP, but that port may be in use for UDP.
const MAX_EPHEMERAL_PORTS: u32 = 16;

/// A TCP listener and a UDP socket that are bound to the same address.
pub(super) struct Sockets {
    tcp: TcpListener,
    udp: UdpSocket,
    pub(crate) address: SocketAddr,
}

impl Sockets {
    pub(crate) async fn bind(bind_address: &str) -> Result<Self> {
        let can_try_another_port = bind_address.ends_with(":0");
        let mut attempts = 1;
        loop {
            let (tcp, address) = accept::bind(bind_address).await?;
            match UdpSocket::bind(address).await {
                Ok(udp) => return Ok(Self { tcp, udp, address }),
                Err(cause)
                    if cause.kind() == std::io::ErrorKind::AddrInUse
                        && can_try_another_port
                        && attempts < MAX_EPHEMERAL_PORTS =>
                {
                    attempts += 1
                }
                Err(cause) => return Err(accept::listen_error(address, &cause)),
            }
        }
    }

    /// Spawns the tasks that serve both sockets until `lifecycle` stops.
    pub(crate) fn serve(
        self,
        responder: Responder,
        limits: &Limits,
        shed: &ShedCounter,
        lifecycle: &Lifecycle,
    ) {
        let responder = Arc::new(responder);
        let tasks = lifecycle.clone();
        let limiter = ConnectionLimiter::new("dns", limits, shed);
        lifecycle.spawn(serve_udp(self.udp, responder.clone()));
        let mut acceptor = HandshakeAcceptor::new(self.tcp, limits);
        lifecycle.spawn(async move {
            loop {
                let first_query = |mut stream| async move {
                    read_query(&mut stream).await.map(|query| (stream, query))
                };
                let (stream, query) = acceptor.next(first_query).await;
                if let Some(slot) = limiter.try_acquire() {
                    tasks.spawn(serve_tcp(stream, query, responder.clone(), slot));
                }
            }
        });
    }
}

async fn serve_udp(socket: UdpSocket, responder: Arc<Responder>) {
    let mut buffer = vec![0; MAX_UDP_BYTES.into()];
    let mut in_flight = FuturesUnordered::new();
    let respond = async |query: Vec<u8>, client: SocketAddr| {
        // The `true` says that the query came over UDP, which limits the size of the response.
        if let Some(response) = responder.respond(&query, true).await {
            _ = socket.send_to(&response, client).await;
        }
    };
    loop {
        tokio::select! {
            biased;
            Some(()) = in_flight.next() => {}
            received = socket.recv_from(&mut buffer), if in_flight.len() < MAX_IN_FLIGHT => {
                if let Ok((length, client)) = received {
                    in_flight.push(respond(buffer[..length].into(), client));
                }
            }
        }
    }
}

/// Responds to `query`, and then to each further query on the connection. Stops at the first error
/// or timeout, or when the connection limiter evicts this connection to make room for a newer one.
async fn serve_tcp(
    mut stream: TcpStream,
    mut query: Vec<u8>,
    responder: Arc<Responder>,
    slot: ConnectionSlot,
) {
    let exchanges = async {
        while let Ok(Some(())) =
            timeout(TCP_TIMEOUT, write_response(&mut stream, &query, &responder)).await
            && let Ok(next) = read_query(&mut stream).await
        {
            query = next;
        }
    };
    tokio::select! {
        biased;
        () = exchanges => {}
        () = slot.evicted() => {}
    }
}

/// Reads one length-prefixed query.
async fn read_query(stream: &mut TcpStream) -> Result<Vec<u8>> {
    let io_error = |cause| error!(Unavailable, "{cause}");
    let reading = async {
        let length = stream.read_u16().await.map_err(io_error)?;
        ensure!(
            length <= MAX_UDP_BYTES,
            TooLarge,
            "the query is over {MAX_UDP_BYTES} bytes"
        );
        let mut query = vec![0; length.into()];
        stream.read_exact(&mut query).await.map_err(io_error)?;
        Ok(query)
    };
    clock::with_timeout(TCP_TIMEOUT, "the query", reading).await
}

/// Writes the length-prefixed response to `query`. Returns `None` if the connection should close.
async fn write_response(stream: &mut TcpStream, query: &[u8], responder: &Responder) -> Option<()> {
    // The `false` says that the query did not come over UDP.
    let response = responder.respond(query, false).await?;
    stream
        .write_all(&[&(response.len() as u16).to_be_bytes(), response.as_slice()].concat())
        .await
        .ok()
}
