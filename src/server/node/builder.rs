//! The settings of a server or an agent.

use std::{fmt, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use tokio::net::ToSocketAddrs;

use super::{
    config::{Hooks, NodeConfig},
    member::NodeDetails,
    server::Server,
    tls::TlsFiles,
};
use crate::{
    model::{Datacenter, Locality},
    runtime::{
        BoxFuture,
        error::{Quoted, Result, ensure, error},
        secret::Secret,
    },
};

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
    pub(crate) node_details: NodeDetails,
    /// The name that the cluster must have.
    pub(crate) datacenter: Option<String>,
    pub(crate) tls: TlsFiles,
    /// The address on which the API is also served without TLS.
    pub(crate) plain_http: Option<String>,
    pub(crate) allowed_hosts: Vec<String>,
    pub(crate) allow_remote: bool,
    /// What the node loads at startup.
    pub(crate) config: NodeConfig,
    pub(crate) hooks: Hooks,
    /// The address to serve DNS on.
    pub(crate) dns: Option<String>,
    pub(crate) dns_ttl: Duration,
    pub(crate) dns_only_passing: bool,
    /// Whether to enforce ACLs (`true`) or to ignore them (`false`). `None` if neither was chosen.
    pub(crate) acl: Option<bool>,
    /// The index that allows one more ACL bootstrap. See [`ServerBuilder::acl_reset`].
    pub(crate) acl_reset: Option<u64>,
    pub(crate) initial_management_token: Option<Secret>,
}

impl ServerSettings {
    /// Fails if the settings require another cluster than `actual`.
    pub(crate) fn check_datacenter(&self, actual: &Datacenter) -> Result<()> {
        let required = self.datacenter.as_deref().unwrap_or(actual.as_str());
        ensure!(
            required.eq_ignore_ascii_case(actual.as_str()),
            Conflict,
            "this node is meant for the datacenter {}, but the cluster is {actual}",
            Quoted(required)
        );
        Ok(())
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

    /// Sets the node's UUID. By default the ID is derived from the node's name.
    pub fn node_id(mut self, id: &str) -> Self {
        self.settings.node_details.id = Some(id.into());
        self
    }

    /// Adds a key and a value to the node's metadata.
    pub fn node_meta(mut self, key: &str, value: &str) -> Self {
        let meta = &mut self.settings.node_details.meta;
        meta.insert(key.into(), value.into());
        self
    }

    /// Sets the node's address for one purpose, such as `wan`, which is the address that peers dial.
    pub fn node_tagged_address(mut self, tag: &str, host: &str) -> Self {
        let addresses = &mut self.settings.node_details.tagged_addresses;
        addresses.insert(tag.into(), host.into());
        self
    }

    /// Sets where the node runs. Its services inherit this locality unless they have their own.
    pub fn node_locality(mut self, locality: Locality) -> Self {
        self.settings.node_details.locality = Some(locality);
        self
    }

    /// Makes the start fail unless the cluster is called `datacenter`. This keeps an agent from
    /// joining the servers of another cluster by mistake.
    pub fn require_datacenter(mut self, datacenter: &str) -> Self {
        self.settings.datacenter = Some(datacenter.into());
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

    /// Leaves the instances with a warning out of DNS answers, as well as the critical instances.
    pub fn dns_only_passing(mut self) -> Self {
        self.settings.dns_only_passing = true;
        self
    }

    /// Turns on ACLs, so that a request is denied unless its token allows it.
    ///
    /// The first caller of [`bootstrap`](crate::acl::AclHandle::bootstrap) gets a token that may do
    /// everything. ACLs do not apply to calls on the in-process [`Cluster`](crate::Cluster).
    ///
    /// An agent always follows its servers. With this setting, it refuses to start if they have no
    /// ACLs.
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

    /// Turns on ACLs like [`acl`](Self::acl), and bootstraps them with `secret` unless that has been
    /// done before. Nobody else then has a chance to bootstrap a new cluster.
    pub fn initial_management_token(mut self, secret: &str) -> Self {
        self.settings.initial_management_token = Some(Secret::new(secret.into()));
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

    /// Also serves the API without TLS on `address`, for the programs on this machine. The address
    /// must be loopback, unless you [allow otherwise](Self::insecure_allow_remote).
    pub fn plain_http_port(mut self, address: impl fmt::Display) -> Self {
        self.settings.plain_http = Some(address.to_string());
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

    /// Sets the services, checks and config entries to load before the first request is served.
    /// [`NodeConfig`] says what happens to each of them.
    pub fn load(mut self, config: impl Into<NodeConfig>) -> Self {
        self.settings.config = config.into();
        self
    }

    /// Sets the function that reads the node's configuration again. [`Server::reload`] and
    /// `PUT /v1/agent/reload` call it, on a thread where it may block.
    pub fn reload_from(
        mut self,
        read: impl Fn() -> Result<NodeConfig> + Send + Sync + 'static,
    ) -> Self {
        self.settings.hooks.read_config = Some(Arc::new(read));
        self
    }

    /// Lets `PUT /v1/agent/leave` take an agent out of its cluster. `stop` is called afterwards, and
    /// should make your program shut the agent down.
    pub fn on_leave(mut self, stop: impl Fn() + Send + Sync + 'static) -> Self {
        self.settings.hooks.on_leave = Some(Arc::new(stop));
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
