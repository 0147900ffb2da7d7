//! The public [`Server`] and its builder.

use std::{fmt, net::SocketAddr, path::PathBuf, time::Duration};

use tokio::net::ToSocketAddrs;

use super::tls::TlsFiles;
use crate::{
    mesh::Mesh,
    model::{files::Files, metrics::Metrics},
    runtime::{
        BoxFuture,
        error::{Result, error},
        lifecycle::{Lifecycle, StopOnDrop},
    },
};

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
    pub(crate) address: SocketAddr,
    pub(crate) dns_address: Option<SocketAddr>,
    pub(crate) lifecycle: Lifecycle,
    pub(crate) metrics: Metrics,
    pub(super) _stop_on_drop: StopOnDrop,
    /// Keeps the mesh alive for as long as it is served.
    pub(super) _mesh: Mesh,
}

/// Settings for a [`Server`]. From [`Server::builder`] or [`Server::agent`].
#[derive(Debug)]
#[must_use]
pub struct ServerBuilder {
    starter: Box<dyn Start>,
    settings: ServerSettings,
}

/// What starts a server or an agent, once the builder's settings are complete.
pub(crate) trait Start: fmt::Debug + Send + Sync {
    fn start(
        self: Box<Self>,
        settings: ServerSettings,
        addresses: Vec<SocketAddr>,
    ) -> BoxFuture<'static, Result<Server>>;
}

#[derive(Debug, Default)]
pub(crate) struct ServerSettings {
    pub(crate) node_name: Option<String>,
    pub(crate) node_address: Option<String>,
    pub(crate) tls: TlsFiles,
    pub(crate) allowed_hosts: Vec<String>,
    pub(crate) allow_remote: bool,
    pub(crate) files: Files,
    pub(crate) dns: Option<String>,
    pub(crate) acl: Option<bool>,
    pub(crate) acl_reset: Option<u64>,
}

impl Server {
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
    pub(crate) fn new(starter: impl Start + 'static) -> Self {
        Self {
            starter: Box::new(starter),
            settings: ServerSettings::default(),
        }
    }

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
        self.settings.tls.chain_and_key = Some((certificate.into(), key.into()));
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
        let addresses = tokio::net::lookup_host(address).await.map(Vec::from_iter);
        let addresses = addresses.map_err(|cause| {
            error!(Invalid, "the HTTP API's address must be host:port: {cause}")
        })?;
        self.starter.start(self.settings, addresses).await
    }
}
