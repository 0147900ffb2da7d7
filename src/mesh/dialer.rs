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
        accept::set_socket_options,
        clock,
        error::{Result, ResultExt, error},
    },
};

/// How many lookups the system resolver runs at once for names from the local catalog.
const MAX_LOCAL_LOOKUPS: usize = 64;
/// How many lookups the system resolver runs at once for names that a peer supplied.
const MAX_PEER_LOOKUPS: usize = 16;

/// Opens TCP connections. Clones are cheap.
#[derive(Clone)]
pub(crate) struct Dialer {
    /// For the names in our own catalog.
    local_dns: Arc<dyn Dns>,
    /// For those that a peer chose.
    peer_dns: Arc<dyn Dns>,
}

/// Each look-up takes one of the host's blocking threads and cannot be cancelled, so they take turns.
struct SystemDns(Arc<Semaphore>);

impl Dns for SystemDns {
    fn look_up(&self, host: String) -> BoxFuture<'_, Result<Vec<IpAddr>>> {
        Box::pin(async {
            let permit = self.0.clone().acquire_owned().await;
            // The turn goes with the thread, which outlasts a caller who gives up.
            let resolved = tokio::task::spawn_blocking(move || {
                let _permit = permit;
                (host, 0).to_socket_addrs()
            });
            let resolved = resolved.await.map_err(std::io::Error::other).flatten();
            Ok(resolved
                .map_err(|cause| error!(Unavailable, "{cause}"))?
                .map(|address| address.ip())
                .collect())
        })
    }
}

impl Dialer {
    pub(crate) fn new(dns: Option<Arc<dyn Dns>>) -> Self {
        let resolver = |max_lookups| {
            dns.clone()
                .unwrap_or_else(|| Arc::new(SystemDns(Arc::new(Semaphore::new(max_lookups)))))
        };
        Self {
            local_dns: resolver(MAX_LOCAL_LOOKUPS),
            peer_dns: resolver(MAX_PEER_LOOKUPS),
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
            .inspect(set_socket_options)
            .context(format_args!("cannot reach {address}"))
    }

    /// Resolves `address` and keeps what `reach` allows. Fails if that leaves nothing.
    pub(crate) async fn resolve(
        &self,
        address: &HostPort,
        reach: Reach,
    ) -> Result<Vec<SocketAddr>> {
        let resolved = match address.ip() {
            Some(ip) => vec![ip],
            None => {
                let dns = if reach == Reach::Local {
                    &self.local_dns
                } else {
                    &self.peer_dns
                };
                dns.look_up(address.host().into()).await?
            }
        };
        let mut last_error = error!(Unavailable, "the name has no address");
        let mut allowed = Vec::new();
        for ip in resolved {
            match reach.check(ip) {
                Ok(()) => allowed.push(SocketAddr::new(ip, address.port())),
                Err(error) => last_error = error,
            }
        }
        if allowed.is_empty() {
            Err(last_error)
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
