//! The public [`Server`], which is a running server or agent.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use super::{api::audit, loader::Loader};
use crate::{
    mesh::Mesh,
    model::metrics::Metrics,
    runtime::{
        error::Result,
        lifecycle::{Lifecycle, StopOnDrop},
    },
};

/// Serves Consul's HTTP API for a cluster, the web UI at `/ui/`, and optionally DNS. The server
/// stops when this value is dropped.
///
/// A server listens beyond loopback only if it has TLS, and also either [ACLs](crate::ServerBuilder::acl)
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
    pub(super) loader: Arc<Loader>,
    pub(super) _stop_on_drop: StopOnDrop,
    /// Keeps the mesh alive for as long as it is served.
    pub(super) _mesh: Mesh,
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

    /// Reads the node's configuration again through the function that was given to
    /// [`reload_from`](crate::ServerBuilder::reload_from), and applies it.
    ///
    /// # Errors
    ///
    /// Fails with `Unsupported` if there is no such function, and with that function's error if it
    /// fails. If a definition is refused, fails as [`bind`](crate::ServerBuilder::bind) does. In all
    /// those cases nothing has changed. After `Unavailable` or `TimedOut` from the store, some of
    /// the changes may have been made, and another reload makes the rest. `Denied` from an agent can
    /// also mean that the files are applied, but that the servers refuse the token of a service.
    pub async fn reload(&self) -> Result<()> {
        let outcome = self.loader.reload().await;
        audit::log_reload_by_host(outcome.is_ok());
        outcome
    }

    /// Stops the server gracefully. Blocking queries return at once, and other requests get up to
    /// `deadline` to finish.
    ///
    /// A server's cluster keeps running. An agent leaves its cluster, which removes the agent's
    /// services from the catalog.
    pub async fn shutdown(&self, deadline: Duration) {
        self.lifecycle.shutdown(deadline).await;
    }

    /// Like [`shutdown`](Self::shutdown), except that an agent stays in its cluster. Its services,
    /// sessions and locks are unaffected if it is started again within 7 s. After that, its node is
    /// critical until the agent is back.
    pub async fn stop_for_restart(&self, deadline: Duration) {
        self.loader.role.stay_after_shutdown();
        self.lifecycle.shutdown(deadline).await;
    }
}
