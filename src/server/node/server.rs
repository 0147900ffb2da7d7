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

/// Serves Consul's HTTP API for a cluster, the web UI at `/ui/`, and optionally DNS. The server
/// stops when this value is dropped.
///
/// A server listens beyond loopback only if it has TLS, and also either [ACLs](ServerBuilder::acl)
/// or client certificates. A server with neither still protects a cluster whose store is
/// [durable](crate::parts::Store::is_durable): only the Unix user `root` and the user that runs the
/// server may get private keys or change who has access. The server also rejects cross-site
/// requests from browsers.
///
/// If your program has given the cluster its own [`parts`](crate::parts), the server serves those:
/// other processes discover your catalog's services, and obey your intentions and exports. An
/// instance that registers through the server is kept in the cluster's store, and is listed beside
/// your catalog's instances.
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

/// Settings for a [`Server`]. Created by [`Server::builder`] or [`Server::agent`].
#[derive(Debug)]
#[must_use]
pub struct ServerBuilder {
    starter: Box<dyn Start>,
    settings: ServerSettings,
}

/// Starts a server or an agent from the builder's final settings.
pub(crate) trait Start: fmt::Debug + Send + Sync {
    /// Starts the node. `addresses` are the resolved addresses, to one of which the HTTP API is
    /// bound.
    fn start(
        self: Box<Self>,
        settings: ServerSettings,
        addresses: Vec<SocketAddr>,
    ) -> BoxFuture<'static, Result<Server>>;
}

/// The values that the methods of [`ServerBuilder`] have set.
#[derive(Debug, Default)]
pub(crate) struct ServerSettings {
    pub(crate) node_name: Option<String>,
    pub(crate) node_address: Option<String>,
    pub(crate) tls: TlsFiles,
    pub(crate) allowed_hosts: Vec<String>,
    pub(crate) allow_remote: bool,
    /// The config entries and service definitions to write at startup.
    pub(crate) files: Files,
    /// The address to serve DNS on.
    pub(crate) dns: Option<String>,
    pub(crate) dns_ttl: Duration,
    /// Whether to enforce ACLs (`true`) or to ignore them (`false`). `None` if neither was chosen.
    pub(crate) acl: Option<bool>,
    /// The index that allows one more ACL bootstrap. See [`ServerBuilder::acl_reset`].
    pub(crate) acl_reset: Option<u64>,
}

impl Server {
    /// Returns the metrics that the server serves at `/metrics`.
    pub fn metrics(&self) -> Metrics {
        self.metrics.clone()
    }

    /// Returns the address of the HTTP API.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Returns the address of the DNS listener, or `None` if DNS is not served.
    pub fn dns_addr(&self) -> Option<SocketAddr> {
        self.dns_address
    }

    /// Stops the server gracefully. Blocking queries return at once, and other requests get up to
    /// `deadline` to finish.
    ///
    /// A server's cluster keeps running. An agent leaves its cluster, which removes the agent's
    /// services from the catalog.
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

    /// Sets the name of the node that holds the services registered through `/v1/agent`.
    ///
    /// A server's default is `<datacenter>-server`, followed by its address if the cluster has
    /// several servers. An agent must be given a name when it first starts.
    pub fn node_name(mut self, name: &str) -> Self {
        self.settings.node_name = Some(name.into());
        self
    }

    /// Sets the node's host name or IP address. Services that have no address of their own use the
    /// node's.
    ///
    /// A server's default is the address of its peering port or of its HTTP API. An agent's default
    /// is the source address of its connections to the servers.
    pub fn node_address(mut self, host: &str) -> Self {
        self.settings.node_address = Some(host.into());
        self
    }

    /// Serves the catalog as DNS on `address`, over UDP and TCP.
    pub fn dns_port(mut self, address: impl fmt::Display) -> Self {
        self.settings.dns = Some(address.to_string());
        self
    }

    /// Lets DNS resolvers cache each answer for `ttl`, which must be whole seconds and at most one day.
    ///
    /// The default is 0. With a higher TTL, clients keep calling an unhealthy instance for that long.
    /// The absence of a service is never cached.
    pub fn dns_ttl(mut self, ttl: Duration) -> Self {
        self.settings.dns_ttl = ttl;
        self
    }

    /// Turns on ACLs, so that a request is denied unless its token allows it.
    ///
    /// The first caller of [`bootstrap`](crate::acl::AclHandle::bootstrap) gets a token that may do
    /// everything. ACLs do not apply to calls on the in-process [`Cluster`](crate::Cluster).
    pub fn acl(mut self) -> Self {
        self.settings.acl = Some(true);
        self
    }

    /// Lets every local user do everything, which includes reading the cluster's private keys.
    ///
    /// This also lets the server start without enforcing ACLs on a cluster whose ACLs have been
    /// bootstrapped. The server would otherwise refuse to start.
    pub fn insecure_without_acl(mut self) -> Self {
        self.settings.acl = Some(false);
        self
    }

    /// Turns on ACLs like [`acl`](Self::acl), and allows one more bootstrap. Use this when every
    /// management token has been lost.
    ///
    /// When the server refuses a second bootstrap, its error contains a number. Pass that number as
    /// `index`. Each index works only once.
    pub fn acl_reset(mut self, index: u64) -> Self {
        self.settings.acl_reset = Some(index);
        self.acl()
    }

    /// Serves HTTPS with this PEM certificate chain and key.
    pub fn tls(mut self, certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        self.settings.tls.chain_and_key = Some((certificate.into(), key.into()));
        self
    }

    /// Requires clients to present a certificate that chains to these PEM roots. Without ACLs,
    /// every such client has full control of the cluster.
    pub fn client_ca(mut self, roots: impl Into<PathBuf>) -> Self {
        self.settings.tls.client_roots = Some(roots.into());
        self
    }

    /// Adds a host name by which clients may address this server.
    ///
    /// Unless client certificates are required, the server rejects a request whose `Host` is not
    /// one of these names, the node's address, `localhost` or the socket's own address.
    pub fn allow_host(mut self, host: &str) -> Self {
        self.settings.allowed_hosts.push(host.into());
        self
    }

    /// Allows listening beyond loopback without TLS, or with neither ACLs nor client certificates.
    ///
    /// Without TLS, tokens and keys travel in the clear. Without ACLs, anyone who can reach the API
    /// controls the cluster.
    pub fn insecure_allow_remote(mut self) -> Self {
        self.settings.allow_remote = true;
        self
    }

    /// Sets config entries and service definitions to write before the first request is served.
    ///
    /// An entry or service that already exists is left unchanged. Each config entry is loaded at
    /// most once in the life of the store, so a restart does not undo a later change or deletion.
    pub fn load(mut self, files: Files) -> Self {
        self.settings.files = files;
        self
    }

    /// Starts serving the HTTP API on `address`.
    ///
    /// # Errors
    ///
    /// - `Invalid` if an address, a TLS file or a loaded file is invalid.
    /// - `Denied` if the settings are not safe to serve with, such as an address beyond loopback
    ///   without TLS.
    /// - `Unsupported` if a loaded file uses an unsupported setting, or has a config entry that a
    ///   part supplied by your program cannot accept.
    /// - `Conflict` if an address is in use, or if another server has the node name.
    /// - `Unavailable` if the store cannot be reached, or if no server can be reached at an agent's
    ///   first start.
    pub async fn bind(self, address: impl ToSocketAddrs) -> Result<Server> {
        let addresses = tokio::net::lookup_host(address).await.map(Vec::from_iter);
        let addresses = addresses.map_err(|cause| {
            error!(Invalid, "the HTTP API's address must be host:port: {cause}")
        })?;
        self.starter.start(self.settings, addresses).await
    }
}
