//! Puts the parts together into one autonomous mesh.

pub(crate) mod builder;
pub(crate) mod ca;
pub(crate) mod catalog;
pub(crate) mod config;
pub(crate) mod election;
mod grpc;
mod metrics;
pub(crate) mod peering;
pub(crate) mod store;
pub(crate) mod tables;
pub(crate) mod traffic;

use std::{fmt, net::SocketAddr, ops::Deref, sync::Arc, time::Duration};

use tokio::io::{AsyncRead, AsyncWrite};

use self::{
    builder::ClusterBuilder, election::Election, peering::transport::acceptor::PeeringPort,
    tables::StoredTables, traffic::store::TrafficStore,
};
use crate::{
    mesh::Mesh,
    model::metrics::Metrics,
    runtime::{
        error::{Result, error},
        watch::Watch,
    },
    tls::bundle::TrustBundle,
};

/// The record by which an agent's store is told from a cluster's.
pub(crate) const AGENT_KEY: &str = "agent/memory";

/// One autonomous mesh, with its own certificate authority, catalog, policy and peerings.
///
/// It runs on the host's tokio runtime, and dereferences to the [`Mesh`] through which it is used.
/// Clones are cheap. Dropping the last of them, and of its workloads, ends every task.
///
/// ```
/// # #[tokio::main] async fn main() -> meshpact::Result<()> {
/// use meshpact::{Cluster, model::Instance};
///
/// let east = Cluster::builder("east").start().await?;
/// east.catalog().register(Instance::new("db", "10.0.0.7:5432")?).await?;
/// assert_eq!(east.catalog().instances("db").await?.get().len(), 1);
/// east.shutdown(std::time::Duration::from_secs(5)).await;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Cluster {
    mesh: Mesh,
    pub(crate) inside: Arc<ClusterInner>,
    peering_address: Option<SocketAddr>,
    gateway_address: Option<SocketAddr>,
}

/// What a cluster has beyond its [`Mesh`]. Holding it keeps nothing running.
pub(crate) struct ClusterInner {
    pub(crate) servers: Arc<Election>,
    pub(crate) stored: StoredTables,
    pub(crate) ledger: Arc<TrafficStore>,
    port: Option<PeeringPort>,
    roots: Watch<TrustBundle>,
}

impl Cluster {
    /// Settings for a cluster that calls itself `datacenter`.
    pub fn builder(datacenter: &str) -> ClusterBuilder {
        ClusterBuilder::new(datacenter)
    }

    /// Where the peering port listens, if it has one.
    pub fn peering_addr(&self) -> Option<SocketAddr> {
        self.peering_address
    }

    /// Where the gateway listens, if it was started with one.
    pub fn gateway_addr(&self) -> Option<SocketAddr> {
        self.gateway_address
    }

    /// Whether this is the server that runs the peering streams and timers. One that has its store to itself
    /// always is.
    pub fn is_leader(&self) -> bool {
        self.inside.servers.term().is_some()
    }

    /// The state of its store and peerings, when its roots and its peers' expire, and the traffic that its
    /// workloads and gateways have reported.
    pub fn metrics(&self) -> Metrics {
        let inner = self.inside.clone();
        let datacenter = self.datacenter().clone();
        Metrics::new(move |encoder| {
            inner.measure(encoder);
            inner.ledger.measure(&datacenter, encoder);
        })
    }

    /// Serves the peering protocol, TLS included, on a connection from a listener of your own. Returns
    /// when the connection ends, or fails if it opens no peering stream.
    pub async fn serve_peering(
        &self,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<()> {
        let port = self
            .inside
            .port
            .clone()
            .ok_or_else(|| error!(Unsupported, "this cluster's peerings are the host's own"))?;
        let connection = port.accept_connection(io).await?;
        connection.await;
        Ok(())
    }

    /// Drains the cluster's gateways and workloads for up to `deadline`, then ends every task. Its
    /// peerings stay in the store, and peers keep what they have imported.
    pub async fn shutdown(&self, deadline: Duration) {
        self.mesh.lifecycle().shutdown(deadline).await;
    }

    /// [`shutdown`](Self::shutdown) for a program whose start-up has failed. If the cluster was started on an empty
    /// store of its own, everything in that store is deleted again, so that it is not bound to this datacenter's
    /// name. A store that held anything before is left as it is.
    pub async fn abort_start(&self, deadline: Duration) {
        self.shutdown(deadline).await;
        self.inside.stored.replica.clear_if_new().await;
    }
}

impl Deref for Cluster {
    type Target = Mesh;

    fn deref(&self) -> &Mesh {
        &self.mesh
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cluster")
            .field("datacenter", self.datacenter())
            .field("peering", &self.peering_address)
            .finish_non_exhaustive()
    }
}
