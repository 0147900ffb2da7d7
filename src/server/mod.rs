//! Consul's HTTP API for a cluster, and the agent of the server's own node.

mod agent;
mod api;
mod guard;
mod listener;

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use tokio::net::ToSocketAddrs;

use self::{agent::Agents, guard::Guard, listener::TlsFiles};
use crate::{
    base::{
        admission,
        error::{Result, ResultExt, error},
        lifecycle::{Lifecycle, Owner},
    },
    cluster::Cluster,
    config::ConfigChange,
    files::Files,
    model::{ConfigEntry, HostPort, Node},
};

/// Serves the mesh's part of Consul's HTTP API for a cluster, until it is dropped.
///
/// Whoever can reach the API controls the cluster. So it listens on loopback unless clients must show a
/// certificate, and it turns away what a web page could send.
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
    lifecycle: Lifecycle,
    _held: (Owner, Cluster),
}

/// Settings for a [`Server`]. From [`Server::builder`].
#[derive(Debug)]
#[must_use]
pub struct ServerBuilder {
    cluster: Cluster,
    node_name: String,
    node_address: Option<String>,
    tls: TlsFiles,
    allowed_hosts: Vec<String>,
    allow_remote: bool,
    files: Files,
}

impl Server {
    /// A server for `cluster`, which must have the built-in catalog.
    pub fn builder(cluster: &Cluster) -> ServerBuilder {
        ServerBuilder {
            node_name: format!("{}-server", cluster.datacenter()),
            cluster: cluster.clone(),
            node_address: None,
            tls: TlsFiles::default(),
            allowed_hosts: Vec::new(),
            allow_remote: false,
            files: Files::default(),
        }
    }

    /// The address that it is bound to.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Answers the queries that are waiting, lets other requests finish for up to `deadline`, and stops.
    /// The cluster goes on.
    pub async fn shutdown(&self, deadline: Duration) {
        self.lifecycle.shutdown(deadline).await;
    }
}

impl ServerBuilder {
    /// The node that services registered through the agent API are on. `<datacenter>-server` by default.
    pub fn node_name(self, name: &str) -> Self {
        Self { node_name: name.into(), ..self }
    }

    /// That node's host name or IP address, which services without an address of their own get. By
    /// default it is that of the peering port, or else loopback.
    pub fn node_address(self, host: &str) -> Self {
        Self { node_address: Some(host.into()), ..self }
    }

    /// Serves HTTPS with this PEM certificate chain and key.
    pub fn tls(mut self, certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        self.tls.pair = Some((certificate.into(), key.into()));
        self
    }

    /// Requires a client certificate under these PEM roots. Every such client has full control.
    pub fn client_ca(mut self, roots: impl Into<PathBuf>) -> Self {
        self.tls.client_roots = Some(roots.into());
        self
    }

    /// Adds a name by which clients call this server. Without client certificates, a request for any
    /// other than these, the node's address, `localhost` and the socket's own address is refused.
    pub fn allow_host(mut self, host: &str) -> Self {
        self.allowed_hosts.push(host.into());
        self
    }

    /// Allows an address other than loopback without client certificates. Anyone who can reach it then
    /// controls the cluster and can have any service's key.
    pub fn insecure_allow_remote(self) -> Self {
        Self { allow_remote: true, ..self }
    }

    /// Config entries and service definitions to write before the first request is served. One that
    /// exists already is left as it is, so that a restart undoes no later change.
    pub fn load(self, files: Files) -> Self {
        Self { files, ..self }
    }

    /// Listens on `address`.
    pub async fn bind(self, address: impl ToSocketAddrs) -> Result<Server> {
        let Self { cluster, node_name, node_address, tls, mut allowed_hosts, allow_remote, files } = self;
        let (services, entries) = files.split_off_services();
        let (services, entries, acceptor) =
            (services.services()?, entries.config_entries()?, tls.acceptor()?);
        let authenticates = tls.client_roots.is_some();
        let found = tokio::net::lookup_host(address).await.map(Vec::from_iter);
        let found =
            found.map_err(|cause| error!(Invalid, "the HTTP API's address must be host:port: {cause}"))?;
        // Before binding, so that the port is never open at all.
        let exposed = found.iter().find(|address| !address.ip().to_canonical().is_loopback());
        if let Some(address) = exposed.filter(|_| !authenticates && !allow_remote) {
            return Err(error!(
                Denied,
                "anyone who could reach the HTTP API on {address} would control the cluster; listen on \
                 loopback, require client certificates, or allow that with --insecure-allow-remote"
            ));
        }
        let (socket, address) = admission::bind(found.as_slice()).await.context("the HTTP API")?;

        let peering = cluster.peering_addr().and_then(HostPort::of_listener);
        let host = node_address.as_deref().or(peering.as_ref().map(HostPort::host)).unwrap_or("127.0.0.1");
        let own = HostPort::new(host, cluster.peering_addr().unwrap_or(address).port()).at("node_address")?;
        let node = Node { datacenter: cluster.datacenter().to_string(), ..Node::new(&node_name, host) };
        let (lifecycle, owner) = Lifecycle::new(Some(&cluster.parts.lifecycle));
        let agents = Agents::start(&cluster, node, own.port(), &lifecycle).await?;
        seed_config(&cluster, entries).await?;
        for service in &services {
            let agent = agents.of(service.partition())?;
            if agent.has(service.namespace(), service.id()) {
                tracing::info!("the service {} is registered already, and is left as it is", service.id());
            } else {
                agent.register(service, true).await?;
            }
        }

        allowed_hosts.push(host.into());
        let guard = Arc::new(Guard { allowed_hosts, checks_host: !authenticates });
        let router = api::router(&cluster, agents, own, &lifecycle);
        listener::serve(socket, acceptor, guard, router, &cluster.parts.limits, &lifecycle);
        Ok(Server { address, lifecycle, _held: (owner, cluster) })
    }
}

async fn seed_config(cluster: &Cluster, entries: Vec<ConfigEntry>) -> Result<()> {
    let (config, mut absent) = (cluster.config(), Vec::new());
    for entry in entries {
        match &*config.get(entry.key().clone()).await?.get() {
            None => absent.push(ConfigChange::put(entry).if_index(0)),
            Some(stored) if stored.body() == entry.body() => {}
            Some(_) => tracing::warn!("the stored {} differs from its file, and is kept", entry.key()),
        }
    }
    if absent.is_empty() { Ok(()) } else { config.apply(absent).await }
}
