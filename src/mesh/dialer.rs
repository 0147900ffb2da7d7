//! Dialing an address, but only where whoever supplied it may send us.

use std::{
    fmt,
    net::{IpAddr, SocketAddr, ToSocketAddrs},
    sync::Arc,
    time::Duration,
};

use tokio::{net::TcpStream, sync::Semaphore};

use crate::{
    model::{HostPort, address::Reach},
    parts::dns::Dns,
    runtime::{
        BoxFuture,
        accept::tune,
        clock,
        error::{Result, ResultExt, error},
    },
};

/// Opens TCP connections. Clones are cheap.
#[derive(Clone)]
pub(crate) struct Dialer {
    /// For the names in our own catalog.
    own: Arc<dyn Dns>,
    /// For those that a peer chose.
    peers: Arc<dyn Dns>,
}

/// Each look-up takes one of the host's blocking threads and cannot be cancelled, so they take turns.
struct SystemDns(Arc<Semaphore>);

impl Dns for SystemDns {
    fn look_up(&self, host: String) -> BoxFuture<'_, Result<Vec<IpAddr>>> {
        Box::pin(async {
            let turn = self.0.clone().acquire_owned().await;
            // The turn goes with the thread, which outlasts a caller who gives up.
            let found = tokio::task::spawn_blocking(move || {
                let _turn = turn;
                (host, 0).to_socket_addrs()
            });
            let found = found.await.map_err(std::io::Error::other).flatten();
            Ok(found
                .map_err(|cause| error!(Unavailable, "{cause}"))?
                .map(|address| address.ip())
                .collect())
        })
    }
}

impl Dialer {
    pub(crate) fn new(dns: Option<Arc<dyn Dns>>) -> Self {
        let bounded = |turns| {
            dns.clone()
                .unwrap_or_else(|| Arc::new(SystemDns(Arc::new(Semaphore::new(turns)))))
        };
        Self {
            own: bounded(64),
            peers: bounded(16),
        }
    }

    pub(crate) async fn dial(
        &self,
        address: &HostPort,
        reach: Reach,
        timeout: Duration,
    ) -> Result<TcpStream> {
        let connecting = clock::within(timeout, "connecting", async {
            let socket = TcpStream::connect(self.resolve(address, reach).await?.as_slice()).await;
            socket.map_err(|cause| error!(Unavailable, "{cause}"))
        });
        connecting
            .await
            .inspect(tune)
            .context(format_args!("cannot reach {address}"))
    }

    /// Resolves `address` and keeps what `reach` allows. Fails if that leaves nothing.
    pub(crate) async fn resolve(
        &self,
        address: &HostPort,
        reach: Reach,
    ) -> Result<Vec<SocketAddr>> {
        let found = match address.ip() {
            Some(ip) => vec![ip],
            None => {
                if reach == Reach::Local {
                    &self.own
                } else {
                    &self.peers
                }
                .look_up(address.host().into())
                .await?
            }
        };
        let mut refusal = error!(Unavailable, "the name has no address");
        let allowed = found
            .into_iter()
            .filter(|ip| reach.check(*ip).map_err(|error| refusal = error).is_ok());
        let allowed: Vec<_> = allowed
            .map(|ip| SocketAddr::new(ip, address.port()))
            .collect();
        if allowed.is_empty() {
            Err(refusal)
        } else {
            Ok(allowed)
        }
    }
}

impl fmt::Debug for Dialer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dialer").finish_non_exhaustive()
    }
}

/// All are alike, so that what carries one can still be compared.
impl PartialEq for Dialer {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Dialer {}

impl std::hash::Hash for Dialer {
    fn hash<H: std::hash::Hasher>(&self, _: &mut H) {}
}
