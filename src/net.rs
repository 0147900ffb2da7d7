//! Dialing an address, but only where whoever supplied it may send us.

use std::{net::SocketAddr, time::Duration};

use tokio::net::TcpStream;

use crate::{
    base::{
        admission::tune,
        clock,
        error::{Result, ResultExt, error},
    },
    model::{HostPort, address::Reach},
};

/// Resolves `address` and keeps what `reach` allows. Fails if that leaves nothing.
pub(crate) async fn resolve(address: &HostPort, reach: Reach) -> Result<Vec<SocketAddr>> {
    let found = tokio::net::lookup_host((address.host(), address.port())).await;
    let mut refusal = error!(Unavailable, "the name has no address");
    let allowed: Vec<SocketAddr> = found
        .map_err(|cause| error!(Unavailable, "{cause}"))?
        .filter(|found| reach.check(found.ip()).map_err(|error| refusal = error).is_ok())
        .collect();
    if allowed.is_empty() { Err(refusal) } else { Ok(allowed) }
}

pub(crate) async fn dial(address: &HostPort, reach: Reach, timeout: Duration) -> Result<TcpStream> {
    let connecting = clock::within(timeout, "connecting", async {
        let socket = TcpStream::connect(resolve(address, reach).await?.as_slice()).await;
        socket.map_err(|cause| error!(Unavailable, "{cause}"))
    });
    connecting.await.inspect(tune).context(format_args!("cannot reach {address}"))
}
