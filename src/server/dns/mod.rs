//! The catalog as DNS, over UDP and TCP on one port.

mod name;
mod records;
mod response;

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, UdpSocket},
    time::timeout,
};

use self::response::MAX_UDP_BYTES;
pub(super) use self::response::Responder;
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
    let mut query = vec![0; MAX_UDP_BYTES.into()];
    loop {
        if let Ok((length, client)) = socket.recv_from(&mut query).await
            && let Some(response) = responder.respond(&query[..length], true).await
        {
            _ = socket.send_to(&response, client).await;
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
