//! Consul's HTTP API and DNS for a cluster, on its servers and on the agents of its other machines.

mod acl;
mod agent;
mod api;
mod crowd;
mod dns;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod guard;
mod kv;
mod listener;
mod local_user;
mod members;
mod node_address;
mod running_clock;
mod seed;
mod snapshot;
mod start;
mod tls;
mod traffic;
mod ui;
mod uplink;

use std::{fmt, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use tokio::net::ToSocketAddrs;

use self::tls::TlsFiles;
use crate::{
    base::{
        error::Result,
        lifecycle::{Lifecycle, Owner},
    },
    cluster::Cluster,
    files::Files,
    mesh::Mesh,
    remote::RemoteBuilder,
    store::Store,
    telemetry::Metrics,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Serves Consul's HTTP API for a cluster, the web page at `/ui/`, and optionally DNS, until it is dropped.
///
/// It listens beyond loopback only with TLS, and with [ACLs](ServerBuilder::acl) or client certificates. Without
/// either, a cluster on a [durable](Store::is_durable) store hands out keys and takes changes of access only from
/// root and from the user that the server runs as. It turns away what a web page could send.
///
/// ```
/// # #[tokio::main] async fn main() -> meshpact::Result<()> {
/// use meshpact::{Cluster, Remote, Server};
///
/// let cluster = Cluster::builder("east").start().await?;
/// let server = Server::builder(&cluster).bind("127.0.0.1:0").await?;
/// let remote = Remote::builder().address(server.local_addr()).connect().await?;
/// assert_eq!(remote.datacenter(), "east");
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Server {
    address: SocketAddr,
    dns_address: Option<SocketAddr>,
    lifecycle: Lifecycle,
    metrics: Metrics,
    _held: (Owner, Mesh),
}

/// Settings for a [`Server`]. From [`Server::builder`] or [`Server::agent`].
#[derive(Debug)]
#[must_use]
pub struct ServerBuilder {
    backend: Backend,
    settings: Settings,
}

enum Backend {
    Cluster(Cluster),
    Servers(Box<RemoteBuilder>, Arc<dyn Store>),
}

#[derive(Debug, Default)]
struct Settings {
    node_name: Option<String>,
    node_address: Option<String>,
    tls: TlsFiles,
    allowed_hosts: Vec<String>,
    allow_remote: bool,
    files: Files,
    dns: Option<String>,
    acl: Option<bool>,
    acl_reset: Option<u64>,
}

impl Server {
    /// A server for `cluster`, which must have the built-in catalog.
    pub fn builder(cluster: &Cluster) -> ServerBuilder {
        ServerBuilder { backend: Backend::Cluster(cluster.clone()), settings: Settings::default() }
    }

    /// The agent of a machine that is not a server. It keeps its node's registrations in `store` and runs
    /// their checks, passes other requests to `servers`, and answers discovery while those are away.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> meshpact::Result<()> {
    /// use meshpact::{Cluster, Remote, Server, parts::MemoryStore};
    ///
    /// let server = Server::builder(&Cluster::builder("east").start().await?).bind("127.0.0.1:0").await?;
    /// let servers = Remote::builder().address(server.local_addr());
    /// let agent = Server::agent(servers, MemoryStore::new()).node_name("web-1").bind("127.0.0.1:0").await?;
    /// # Ok(()) }
    /// ```
    pub fn agent(servers: RemoteBuilder, store: impl Store) -> ServerBuilder {
        ServerBuilder {
            backend: Backend::Servers(Box::new(servers), Arc::new(store)),
            settings: Settings::default(),
        }
    }

    /// What it serves at `/metrics`.
    pub fn metrics(&self) -> Metrics {
        self.metrics.clone()
    }

    /// The address that it is bound to.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Where it serves DNS, if it does.
    pub fn dns_addr(&self) -> Option<SocketAddr> {
        self.dns_address
    }

    /// Answers the queries that are waiting, lets other requests finish for up to `deadline`, and stops.
    /// A server's cluster goes on. An agent leaves its cluster, and its services with it.
    pub async fn shutdown(&self, deadline: Duration) {
        self.lifecycle.shutdown(deadline).await;
    }
}

impl ServerBuilder {
    /// The node that services registered through the agent API are on. By default it is
    /// `<datacenter>-server`, followed by its address if there are several servers. A new agent needs one.
    pub fn node_name(mut self, name: &str) -> Self {
        self.settings.node_name = Some(name.into());
        self
    }

    /// That node's host name or IP address, which services without an address of their own get. By
    /// default a server's is that of its peering port or its API, and an agent's is the one from which it reaches
    /// the servers.
    pub fn node_address(mut self, host: &str) -> Self {
        self.settings.node_address = Some(host.into());
        self
    }

    /// Serves the catalog as DNS on `address`, over UDP and TCP.
    pub fn dns_port(mut self, address: impl fmt::Display) -> Self {
        self.settings.dns = Some(address.to_string());
        self
    }

    /// Denies every request that its token does not allow. The first caller of
    /// [`bootstrap`](crate::acl::AclHandle::bootstrap) gets a token that may do everything. The cluster's
    /// own handles are not affected.
    pub fn acl(mut self) -> Self {
        self.settings.acl = Some(true);
        self
    }

    /// Lets every local user do everything, which includes reading the cluster's keys. A cluster whose ACLs have been
    /// bootstrapped is then served without enforcing them, which is otherwise refused.
    pub fn insecure_without_acl(mut self) -> Self {
        self.settings.acl = Some(false);
        self
    }

    /// [`acl`](Self::acl), and allows one more bootstrap, for when every such token is lost. `index` is the
    /// one that a refused bootstrap names; once it has been used, it has no effect.
    pub fn acl_reset(mut self, index: u64) -> Self {
        self.settings.acl_reset = Some(index);
        self.acl()
    }

    /// Serves HTTPS with this PEM certificate chain and key.
    pub fn tls(mut self, certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        self.settings.tls.pair = Some((certificate.into(), key.into()));
        self
    }

    /// Requires a client certificate under these PEM roots. Without ACLs, every such client has full control.
    pub fn client_ca(mut self, roots: impl Into<PathBuf>) -> Self {
        self.settings.tls.client_roots = Some(roots.into());
        self
    }

    /// Adds a name by which clients call this server. Without client certificates, a request for any
    /// other than these, the node's address, `localhost` and the socket's own address is refused.
    pub fn allow_host(mut self, host: &str) -> Self {
        self.settings.allowed_hosts.push(host.into());
        self
    }

    /// Allows an address other than loopback without TLS, or without ACLs or client certificates. Without TLS,
    /// tokens and keys travel in the clear. Without ACLs, anyone who can reach the API controls the cluster.
    pub fn insecure_allow_remote(mut self) -> Self {
        self.settings.allow_remote = true;
        self
    }

    /// Config entries and service definitions to write before the first request is served. One that
    /// exists already is left as it is, and a config entry is written at most once in the life of the store, so that
    /// a restart undoes no later change or removal.
    pub fn load(mut self, files: Files) -> Self {
        self.settings.files = files;
        self
    }

    /// Listens on `address`. An agent's first start fails as `Unavailable` until a server answers.
    pub async fn bind(self, address: impl ToSocketAddrs) -> Result<Server> {
        let addresses = start::resolve(address).await?;
        match self.backend {
            Backend::Cluster(cluster) => start::server(cluster, self.settings, &addresses).await,
            Backend::Servers(servers, store) => {
                start::agent(*servers, store, self.settings, &addresses).await
            }
        }
    }
}

impl fmt::Debug for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cluster(cluster) => cluster.fmt(f),
            Self::Servers(servers, _) => servers.fmt(f),
        }
    }
}
