//! Dialing an address, but only where whoever supplied it may send us.

use std::{
    io,
    net::{IpAddr, SocketAddr, ToSocketAddrs},
    sync::Arc,
    time::Duration,
};

use tokio::{net::TcpStream, sync::Semaphore};

use crate::{
    base::{
        admission::tune,
        clock,
        error::{Result, ResultExt, error},
    },
    model::{HostPort, address::Reach},
};

/// Bounds the look-ups of names that a peer chose. Each takes one of the host's blocking threads, and
/// cannot be cancelled.
pub(crate) struct Lookups(Arc<Semaphore>);

impl Default for Lookups {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(16)))
    }
}

impl Lookups {
    /// [`dial`], waiting for a turn if `address` is a peer's host name.
    pub(crate) async fn dial(
        &self,
        address: &HostPort,
        reach: Reach,
        timeout: Duration,
    ) -> Result<TcpStream> {
        if matches!(reach, Reach::Local) || address.host().parse::<IpAddr>().is_ok() {
            return dial(address, reach, timeout).await;
        }
        connect(address, timeout, async { allowed(self.look_up(address).await, reach) }).await
    }

    async fn look_up(&self, address: &HostPort) -> io::Result<impl Iterator<Item = SocketAddr>> {
        let turn = self.0.clone().acquire_owned().await.map_err(io::Error::other)?;
        let name = (address.host().to_owned(), address.port());
        // The turn goes with the thread, which outlasts a caller who gives up.
        let found = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            name.to_socket_addrs()
        });
        found.await?
    }
}

/// Resolves `address` and keeps what `reach` allows. Fails if that leaves nothing.
pub(crate) async fn resolve(address: &HostPort, reach: Reach) -> Result<Vec<SocketAddr>> {
    allowed(tokio::net::lookup_host((address.host(), address.port())).await, reach)
}

pub(crate) async fn dial(address: &HostPort, reach: Reach, timeout: Duration) -> Result<TcpStream> {
    connect(address, timeout, resolve(address, reach)).await
}

fn allowed(found: io::Result<impl Iterator<Item = SocketAddr>>, reach: Reach) -> Result<Vec<SocketAddr>> {
    let mut refusal = error!(Unavailable, "the name has no address");
    let allowed: Vec<SocketAddr> = found
        .map_err(|cause| error!(Unavailable, "{cause}"))?
        .filter(|found| reach.check(found.ip()).map_err(|error| refusal = error).is_ok())
        .collect();
    if allowed.is_empty() { Err(refusal) } else { Ok(allowed) }
}

async fn connect(
    address: &HostPort,
    timeout: Duration,
    resolving: impl Future<Output = Result<Vec<SocketAddr>>>,
) -> Result<TcpStream> {
    let connecting = clock::within(timeout, "connecting", async {
        let socket = TcpStream::connect(resolving.await?.as_slice()).await;
        socket.map_err(|cause| error!(Unavailable, "{cause}"))
    });
    connecting.await.inspect(tune).context(format_args!("cannot reach {address}"))
}
