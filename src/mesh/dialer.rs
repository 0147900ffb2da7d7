//! Opens outbound TCP connections.
//!
//! Each address is checked against a [`DialPolicy`] after it has been resolved, so that a peer
//! cannot make this process dial this machine's loopback addresses, or link-local addresses.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr, ToSocketAddrs},
    sync::Arc,
    time::Duration,
};

use tokio::{net::TcpStream, sync::Semaphore};

use super::http_proxy::HttpProxy;
use crate::{
    model::{HostPort, address::DialPolicy},
    parts::{
        connector::{ConnectRequest, Connector, Socket},
        dns::Dns,
    },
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
/// The same, for a dialer that serves only one peer.
const MAX_LOOKUPS_FOR_ONE_PEER: usize = 2;

/// Opens every outbound TCP connection of a mesh: to instances, gateways and peering ports. It is not
/// related to the dialing side of a peering, which the docs also call the dialer. Clones are cheap.
#[derive(Clone)]
pub(crate) struct Dialer {
    /// Resolves the host names in the local catalog.
    local_dns: Arc<dyn Dns>,
    /// Resolves the host names that a peer supplied. The system resolver has a separate concurrency
    /// limit for these names, so that slow lookups of a peer's names cannot block local lookups.
    peer_dns: Arc<dyn Dns>,
    has_custom_dns: bool,
    connector: Arc<dyn Connector>,
    /// The proxy for the addresses that a peer supplied.
    peer_proxy: Option<Arc<HttpProxy>>,
}

/// The operating system's TCP stack.
struct SystemConnector;

impl Connector for SystemConnector {
    fn connect(&self, request: ConnectRequest) -> BoxFuture<'_, io::Result<Box<dyn Socket>>> {
        Box::pin(async move {
            let socket = TcpStream::connect(request.address).await?;
            set_socket_options(&socket);
            Ok(Box::new(socket) as _)
        })
    }
}

/// The system resolver. Each lookup occupies one of tokio's blocking threads and cannot be
/// cancelled, so a semaphore limits how many run at once.
struct SystemDns(Arc<Semaphore>);

impl SystemDns {
    fn shared(max_lookups: usize) -> Arc<dyn Dns> {
        Arc::new(Self(Arc::new(Semaphore::new(max_lookups))))
    }
}

impl Dns for SystemDns {
    fn look_up(&self, host: String) -> BoxFuture<'_, Result<Vec<IpAddr>>> {
        Box::pin(async {
            let permit = self.0.clone().acquire_owned().await;
            // Move the permit to the blocking thread, which keeps running if the caller gives up.
            let resolved = tokio::task::spawn_blocking(move || {
                let _permit = permit;
                (host, 0).to_socket_addrs()
            });
            let resolved = resolved.await.map_err(io::Error::other).flatten();
            Ok(resolved
                .map_err(|cause| error!(Unavailable, "{cause}"))?
                .map(|address| address.ip())
                .collect())
        })
    }
}

impl Dialer {
    /// Creates a dialer that uses the operating system's resolver and TCP stack.
    pub(crate) fn new() -> Self {
        Self {
            local_dns: SystemDns::shared(MAX_LOCAL_LOOKUPS),
            peer_dns: SystemDns::shared(MAX_PEER_LOOKUPS),
            has_custom_dns: false,
            connector: Arc::new(SystemConnector),
            peer_proxy: None,
        }
    }

    /// Returns this dialer, changed to resolve names with `dns`.
    pub(crate) fn with_dns(self, dns: Arc<dyn Dns>) -> Self {
        Self {
            local_dns: dns.clone(),
            peer_dns: dns,
            has_custom_dns: true,
            ..self
        }
    }

    /// Returns a dialer with a limit on lookups of its own, for one peer's addresses that are dialed again
    /// and again. Names that never resolve then hold up no other peer.
    pub(crate) fn for_one_peer(&self) -> Self {
        let mut dialer = self.clone();
        if !self.has_custom_dns {
            dialer.peer_dns = SystemDns::shared(MAX_LOOKUPS_FOR_ONE_PEER);
        }
        dialer
    }

    /// Returns this dialer, changed to reach peers through `proxy`.
    pub(crate) fn with_peer_proxy(self, proxy: HttpProxy) -> Self {
        Self {
            peer_proxy: Some(Arc::new(proxy)),
            ..self
        }
    }

    /// Returns this dialer, changed to open its sockets with `connector`.
    pub(crate) fn with_connector(self, connector: Arc<dyn Connector>) -> Self {
        Self { connector, ..self }
    }

    /// Connects to the first reachable IP address of `address` that `policy` allows. `timeout`
    /// covers both name resolution and connecting.
    pub(crate) async fn dial(
        &self,
        address: &HostPort,
        policy: DialPolicy,
        timeout: Duration,
    ) -> Result<Box<dyn Socket>> {
        let (socket, _) = self.dial_and_locate(address, policy, timeout).await?;
        Ok(socket)
    }

    /// Like [`dial`](Self::dial), and also returns whether the other end is at a loopback address.
    pub(crate) async fn dial_and_locate(
        &self,
        address: &HostPort,
        policy: DialPolicy,
        timeout: Duration,
    ) -> Result<(Box<dyn Socket>, bool)> {
        let Some(proxy) = self
            .peer_proxy
            .as_ref()
            .filter(|_| policy != DialPolicy::Local)
        else {
            let connecting =
                clock::with_timeout(timeout, "connecting", self.connect(address, policy));
            return connecting
                .await
                .context(format_args!("cannot reach {address}"));
        };
        // The box keeps this future small for the callers that have no proxy.
        let connecting = Box::pin(async {
            policy.check_unresolved(address)?;
            let (socket, _) = self.connect(&proxy.address, DialPolicy::Local).await?;
            Ok((proxy.connect(socket, address).await?, address.is_loopback()))
        });
        clock::with_timeout(timeout, "connecting", connecting)
            .await
            .context(format_args!(
                "cannot reach {address} through the proxy {proxy}"
            ))
    }

    /// Connects without a proxy, and also returns whether the other end is at a loopback address.
    async fn connect(
        &self,
        address: &HostPort,
        policy: DialPolicy,
    ) -> Result<(Box<dyn Socket>, bool)> {
        let mut last_error = io::Error::from(io::ErrorKind::AddrNotAvailable);
        for resolved in self.resolve(address, policy).await? {
            let request = ConnectRequest::new(resolved, address.clone());
            match self.connector.connect(request).await {
                Ok(socket) => return Ok((socket, resolved.ip().to_canonical().is_loopback())),
                Err(error) => last_error = error,
            }
        }
        Err(error!(Unavailable, "{last_error}"))
    }

    /// Resolves `address`, and returns the results that `policy` allows. Fails if there are none.
    pub(crate) async fn resolve(
        &self,
        address: &HostPort,
        policy: DialPolicy,
    ) -> Result<Vec<SocketAddr>> {
        let resolved = match address.ip() {
            Some(ip) => vec![ip],
            None => {
                let dns = if policy == DialPolicy::Local {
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
            match policy.check(ip) {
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
