//! Consul's HTTP API and DNS for a cluster, and the agent of the server's own node.

mod acl;
mod agent;
mod api;
mod dns;
mod guard;
mod kv;
mod listener;
mod tls;

use std::{fmt, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use tokio::net::ToSocketAddrs;

use self::{
    acl::{Acls, Rights},
    agent::Agents,
    guard::Guard,
    tls::TlsFiles,
};
use crate::{
    base::{
        admission,
        error::{Result, ResultExt, ensure, error},
        lifecycle::{Lifecycle, Owner},
    },
    cluster::Cluster,
    config::ConfigChange,
    files::Files,
    model::{ConfigEntry, HostPort, Node},
};

/// Serves Consul's HTTP API for a cluster, and optionally its DNS, until it is dropped.
///
/// Without [ACLs](ServerBuilder::acl) or client certificates, whoever can reach the API controls the
/// cluster, so it then listens on loopback only. It turns away what a web page could send.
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
    dns: Option<String>,
    acl: Option<bool>,
    acl_reset: Option<u64>,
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
            dns: None,
            acl: None,
            acl_reset: None,
        }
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

    /// Serves the catalog as DNS on `address`, over UDP and TCP.
    pub fn dns(self, address: impl fmt::Display) -> Self {
        Self { dns: Some(address.to_string()), ..self }
    }

    /// Denies every request that its token does not allow. The first caller of
    /// [`bootstrap`](crate::acl::AclHandle::bootstrap) gets a token that may do everything. The cluster's
    /// own handles are not affected.
    pub fn acl(self) -> Self {
        Self { acl: Some(true), ..self }
    }

    /// Serves a cluster whose ACLs have been bootstrapped without enforcing them, which is otherwise refused.
    pub fn insecure_without_acl(self) -> Self {
        Self { acl: Some(false), ..self }
    }

    /// [`acl`](Self::acl), and allows one more bootstrap, for when every such token is lost. `index` is the
    /// one that a refused bootstrap names; once it has been used, it has no effect.
    pub fn acl_reset(self, index: u64) -> Self {
        Self { acl_reset: Some(index), ..self.acl() }
    }

    /// Serves HTTPS with this PEM certificate chain and key.
    pub fn tls(mut self, certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        self.tls.pair = Some((certificate.into(), key.into()));
        self
    }

    /// Requires a client certificate under these PEM roots. Without ACLs, every such client has full control.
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

    /// Allows an address other than loopback without ACLs or client certificates. Anyone who can reach it then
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
        let Self {
            cluster,
            node_name,
            node_address,
            tls,
            mut allowed_hosts,
            allow_remote,
            files,
            dns,
            acl,
            acl_reset,
        } = self;
        let (services, entries) = files.split_off_services();
        let (services, entries, acceptor) =
            (services.services()?, entries.config_entries()?, tls.acceptor()?);
        let authenticates = tls.client_roots.is_some();
        let found = tokio::net::lookup_host(address).await.map(Vec::from_iter);
        let found =
            found.map_err(|cause| error!(Invalid, "the HTTP API's address must be host:port: {cause}"))?;
        // Before binding, so that the port is never open at all.
        let exposed = found.iter().find(|address| !address.ip().to_canonical().is_loopback());
        if let Some(address) = exposed.filter(|_| !authenticates && acl != Some(true) && !allow_remote) {
            return Err(error!(
                Denied,
                "anyone who could reach the HTTP API on {address} would control the cluster; listen on \
                 loopback, turn on ACLs, require client certificates, or allow that with --insecure-allow-remote"
            ));
        }
        let (socket, address) = admission::bind(found.as_slice()).await.context("the HTTP API")?;
        let dns = match dns {
            Some(address) => Some(dns::Sockets::bind(&address).await.context("DNS")?),
            None => None,
        };
        let acls = open_acls(&cluster, acl, acl_reset).await?;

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
                agent.register(&Rights::UNLIMITED, service, true).await?;
            }
        }

        allowed_hosts.push(host.into());
        let guard = Arc::new(Guard { allowed_hosts, checks_host: !authenticates });
        let responder =
            dns::Responder { cluster: cluster.clone(), own_node: agents.node.clone(), acls: acls.clone() };
        let router = api::router(&cluster, agents, acls, own, &lifecycle)?;
        let dns_address = dns.as_ref().map(|dns| dns.address);
        if let Some(dns) = dns {
            dns.serve(responder, &cluster.parts.limits, &lifecycle);
        }
        listener::serve(socket, acceptor, guard, router, &cluster.parts.limits, &lifecycle);
        Ok(Server { address, dns_address, lifecycle, _held: (owner, cluster) })
    }
}

async fn open_acls(
    cluster: &Cluster,
    enabled: Option<bool>,
    reset: Option<u64>,
) -> Result<Option<Arc<Acls>>> {
    let replica = &cluster.stored_catalog.replica;
    let bootstrapped = Acls::bootstrap_index(replica).await?;
    ensure!(
        enabled.is_some() || bootstrapped.is_none(),
        Denied,
        "this cluster has ACLs; start it with --acl, or let everyone do everything with --insecure-without-acl"
    );
    let enabled = enabled == Some(true);
    if enabled && (bootstrapped.is_none() || bootstrapped == reset) {
        tracing::warn!("the next caller of `meshpact acl bootstrap` will control this cluster");
    } else if reset.is_some() {
        tracing::warn!("--acl-reset has no effect: it is not the index that a refused bootstrap names");
    }
    enabled.then(|| Acls::open(replica, cluster.datacenter(), reset).map(Arc::new)).transpose()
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
