//! [`Cluster`], the backend that runs a whole control plane inside the process.
//!
//! - `builder` assembles a cluster from the built-in parts and any that the embedding program
//!   supplies.
//! - `store` holds all persistent state, and `tables` loads the built-in parts from it.
//! - `election` chooses the leader among the servers that share a store.
//! - `catalog`, `config`, `ca` and `peering` are the built-in parts.
//! - `traffic` collects the traffic that workloads report, and `metrics` reports the cluster's own
//!   state.

pub(crate) mod builder;
pub(crate) mod ca;
pub(crate) mod catalog;
pub(crate) mod config;
pub(crate) mod election;
mod metrics;
pub(crate) mod peering;
pub(crate) mod store;
pub(crate) mod tables;
pub(crate) mod traffic;

use std::{fmt, net::SocketAddr, ops::Deref, sync::Arc, time::Duration};

use tokio::io::{AsyncRead, AsyncWrite};

use self::{
    builder::ClusterBuilder,
    ca::{external::SupervisedCa, stored::StoredAuthority},
    election::Election,
    peering::transport::acceptor::PeeringPort,
    tables::StoredTables,
    traffic::store::TrafficStore,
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

/// The store key under which an agent keeps its state. A cluster refuses to start on a store that
/// contains this key.
pub(crate) const AGENT_STATE_KEY: &str = "agent/memory";

/// One autonomous mesh, with its own certificate authority, catalog, policy and peerings.
///
/// A cluster runs on the caller's tokio runtime, and dereferences to the [`Mesh`] through which you
/// use it. Clones are cheap. All of the cluster's tasks end when its last clone and its last
/// workload have been dropped.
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
    pub(crate) inner: Arc<ClusterInner>,
    peering_address: Option<SocketAddr>,
    gateway_address: Option<SocketAddr>,
}

/// The state that a cluster has in addition to its [`Mesh`]. Holding a reference to this state does
/// not keep the cluster's tasks running.
pub(crate) struct ClusterInner {
    pub(crate) election: Arc<Election>,
    pub(crate) stored: StoredTables,
    pub(crate) traffic: Arc<TrafficStore>,
    pub(crate) customized: Customized,
    /// The built-in `Identity`, or `None` if the embedding program has supplied its own.
    pub(crate) authority: Option<Arc<StoredAuthority>>,
    /// The server side of the peering protocol, or `None` if the embedding program has supplied its
    /// own `Peerings`.
    peering_port: Option<PeeringPort>,
    /// The cluster's own root certificates.
    roots: Watch<TrustBundle>,
}

/// Says which parts the host program has replaced or wrapped. A server cannot read those parts
/// directly from the store.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Customized {
    pub(crate) catalog: bool,
    pub(crate) config: bool,
    pub(crate) identity: bool,
    pub(crate) intentions: bool,
    pub(crate) exports: bool,
    pub(crate) peerings: bool,
}

impl ClusterInner {
    pub(crate) fn external_ca(&self) -> Option<&SupervisedCa> {
        self.authority.as_ref()?.external.as_ref()
    }

    /// Returns whether the root that signs belongs to an external CA.
    pub(crate) fn signs_externally(&self) -> bool {
        self.authority
            .as_ref()
            .is_some_and(|it| it.signs_externally())
    }
}

impl Cluster {
    /// Returns a builder for a cluster with the datacenter name `datacenter`.
    pub fn builder(datacenter: &str) -> ClusterBuilder {
        ClusterBuilder::new(datacenter)
    }

    /// Returns the address that the peering port listens on, if the cluster has a peering port.
    pub fn peering_addr(&self) -> Option<SocketAddr> {
        self.peering_address
    }

    /// Returns the address that the mesh gateway listens on, if the cluster was started with a
    /// gateway.
    pub fn gateway_addr(&self) -> Option<SocketAddr> {
        self.gateway_address
    }

    /// Returns whether this server is the leader, which runs the peering streams and the timers. A
    /// server that does not share its store is always the leader.
    pub fn is_leader(&self) -> bool {
        self.inner.election.term().is_some()
    }

    /// Returns the cluster's metrics: the state of its store and peerings, the expiry of its own
    /// and its peers' roots, and the traffic that its workloads and gateways have reported.
    pub fn metrics(&self) -> Metrics {
        let inner = self.inner.clone();
        let datacenter = self.datacenter().clone();
        Metrics::new(move |encoder| {
            inner.measure(encoder);
            inner.traffic.measure(&datacenter, encoder);
        })
    }

    /// Serves the peering protocol, including TLS, on a connection from your own listener. Returns
    /// when the connection ends.
    ///
    /// # Errors
    ///
    /// Fails with `Unsupported` if the cluster has a custom `Peerings`. Fails with `Untrusted` or
    /// `Unavailable` if the TLS handshake fails, and with `Unavailable` if the client does not open
    /// a peering stream in time.
    pub async fn serve_peering(
        &self,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<()> {
        let port = self.inner.peering_port.clone().ok_or_else(|| {
            error!(
                Unsupported,
                "cannot serve peering, because the cluster uses the host's own `Peerings`"
            )
        })?;
        let connection = port.accept_connection(io).await?;
        connection.await;
        Ok(())
    }

    /// Drains the cluster's gateways and workloads for up to `deadline`, and then ends every task.
    /// The peerings stay in the store, and peers keep the services that they have imported.
    pub async fn shutdown(&self, deadline: Duration) {
        self.mesh.lifecycle().shutdown(deadline).await;
    }

    /// Shuts the cluster down like [`shutdown`](Self::shutdown), for a program whose start-up has
    /// failed.
    ///
    /// If the cluster was started on an empty store that is not shared, the store is emptied again,
    /// so that it is not left bound to this datacenter's name. A store that already held data is
    /// not changed.
    pub async fn abort_start(&self, deadline: Duration) {
        self.shutdown(deadline).await;
        self.inner.stored.replica.clear_if_new().await;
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
