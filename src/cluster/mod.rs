//! Puts the parts together into one autonomous mesh.

mod builder;
mod catalog;

use std::{fmt, net::SocketAddr, ops::Deref, time::Duration};

use tokio::io::{AsyncRead, AsyncWrite};

pub use self::builder::ClusterBuilder;
use crate::{
    base::error::{Result, error},
    mesh::Mesh,
    peering::PeeringPort,
};

/// One autonomous mesh, with its own certificate authority, catalog, policy and peerings.
///
/// It runs on the host's tokio runtime, and dereferences to the [`Mesh`] through which it is used.
/// Clones are cheap. Dropping the last of them, and of its workloads, ends every task.
#[derive(Clone)]
pub struct Cluster {
    mesh: Mesh,
    port: Option<PeeringPort>,
    peering_address: Option<SocketAddr>,
    gateway_address: Option<SocketAddr>,
    #[cfg(feature = "server")]
    pub(crate) stored_catalog: std::sync::Arc<crate::catalog::StoredCatalog>,
    #[cfg(feature = "server")]
    pub(crate) imports: std::sync::Arc<crate::peering::ImportTable>,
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

    /// Serves the peering protocol, TLS included, on a connection from a listener of your own. Returns
    /// when the connection ends, or fails if it opens no peering stream.
    pub async fn serve_peering(
        &self,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<()> {
        let port = self
            .port
            .clone()
            .ok_or_else(|| error!(Unsupported, "this cluster's peerings are the host's own"))?;
        port.admit(io).await?.await;
        Ok(())
    }

    /// Drains the cluster's gateways and workloads for up to `deadline`, then ends every task. Its
    /// peerings stay in the store, and peers keep what they have imported.
    pub async fn shutdown(&self, deadline: Duration) {
        self.mesh.parts.lifecycle.shutdown(deadline).await;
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
