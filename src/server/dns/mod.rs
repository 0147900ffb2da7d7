//! The catalog as DNS, over UDP and TCP on one port.

mod name;
mod records;
mod response;
mod source;

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, UdpSocket},
    time::timeout,
};

use self::response::MAX_UDP_BYTES;
pub(super) use self::{response::Responder, source::Source};
use crate::base::{
    admission::{self, Admission},
    capacity::Capacity,
    clock,
    error::{Result, error},
    lifecycle::Lifecycle,
    limits::Limits,
};

/// For each query on a connection, from the end of the one before to the end of its answer.
const TCP_TIMEOUT: Duration = Duration::from_secs(10);
/// The queries over UDP that an agent may be asking its servers about.
const MAX_IN_FLIGHT: usize = 256;
/// A free TCP port may be taken for UDP.
const BIND_ATTEMPTS: u32 = 16;

pub(super) struct Sockets {
    tcp: TcpListener,
    udp: UdpSocket,
    pub(super) address: SocketAddr,
}

impl Sockets {
    pub(super) async fn bind(wanted: &str) -> Result<Self> {
        let mut attempts = if wanted.ends_with(":0") { BIND_ATTEMPTS } else { 1 };
        loop {
            let (tcp, address) = admission::bind(wanted).await?;
            match UdpSocket::bind(address).await {
                Ok(udp) => return Ok(Self { tcp, udp, address }),
                Err(cause) if attempts == 1 => {
                    return Err(error!(Unavailable, "cannot listen on {address}: {cause}"));
                }
                Err(_) => attempts -= 1,
            }
        }
    }

    pub(super) fn serve(self, responder: Responder, limits: &Limits, lifecycle: &Lifecycle) {
        let (responder, tasks, capacity) = (Arc::new(responder), lifecycle.clone(), Capacity::new(limits));
        lifecycle.spawn(serve_udp(self.udp, responder.clone()));
        let mut admission = Admission::new(self.tcp, limits);
        lifecycle.spawn(async move {
            loop {
                let stream = admission
                    .next(|stream| clock::within(TCP_TIMEOUT, "the query", admission::first_byte(stream)))
                    .await;
                let Ok(place) = capacity.take() else { continue };
                let responder = responder.clone();
                tasks.spawn(async move {
                    let (mut stream, _place) = (stream, place);
                    while let Ok(Ok(())) = timeout(TCP_TIMEOUT, exchange(&mut stream, &responder)).await {}
                });
            }
        });
    }
}

async fn serve_udp(socket: UdpSocket, responder: Arc<Responder>) {
    let (mut buffer, mut in_flight) = (vec![0; MAX_UDP_BYTES.into()], FuturesUnordered::new());
    let answer = async |query: Vec<u8>, client: SocketAddr| {
        if let Some(response) = responder.respond(&query, true).await {
            _ = socket.send_to(&response, client).await;
        }
    };
    loop {
        tokio::select! {
            biased;
            Some(()) = in_flight.next() => {}
            received = socket.recv_from(&mut buffer), if in_flight.len() < MAX_IN_FLIGHT => {
                in_flight.extend(received.map(|(length, client)| answer(buffer[..length].into(), client)));
            }
        }
    }
}

async fn exchange(stream: &mut TcpStream, responder: &Responder) -> io::Result<()> {
    let length = Some(stream.read_u16().await?).filter(|length| *length <= MAX_UDP_BYTES);
    let mut query = vec![0; length.ok_or(io::ErrorKind::InvalidData)?.into()];
    stream.read_exact(&mut query).await?;
    let response = responder.respond(&query, false).await.ok_or(io::ErrorKind::InvalidData)?;
    stream.write_all(&[&(response.len() as u16).to_be_bytes(), response.as_slice()].concat()).await
}
