//! The public handle for peerings.

use super::Mesh;
use crate::{
    model::{PeerName, peering::status::Peering},
    parts::{
        peering_token::Token,
        peerings::{EstablishRequest, PeeringWriter, TokenRequest},
    },
    runtime::{
        error::{Result, ResultExt, error},
        watch::Watch,
    },
    tls::bundle::PeerBundle,
};

/// Creates, deletes and inspects peerings. Returned by [`Mesh::peerings`].
///
/// ```
/// # #[tokio::main] async fn main() -> meshpact::Result<()> {
/// use meshpact::{Cluster, PeeringState};
///
/// let east = Cluster::builder("east").start().await?;
/// let west = Cluster::builder("west").start().await?;
/// let token = east.peerings().generate_token("west").await?;
/// west.peerings().establish("east", &token).await?;
///
/// let mut status = west.peerings().get("east").await?;
/// status.wait_for(|peering| peering.as_ref().is_some_and(|it| it.state == PeeringState::Active)).await;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Each method also passes on the errors of the mesh's [`Peerings`](crate::parts::Peerings). A
/// `Remote` gives `Denied` if its ACL token lacks a permission, and `Unavailable` or `TimedOut` if
/// no server responds. A write to a `Cluster` gives `Unavailable` or `TimedOut` if its store does
/// not respond.
#[derive(Clone, Debug)]
pub struct PeeringsHandle(pub(crate) Mesh);

impl PeeringsHandle {
    /// Generates a token with which one other cluster can establish a peering, once. The token
    /// replaces any unused token for that peer, and does not disturb a peering that is already
    /// working.
    ///
    /// # Errors
    ///
    /// - `Invalid` if the name or an address is bad, or if the cluster has no address to advertise.
    /// - `Conflict` if this cluster dials a peer of that name, if that peering is being deleted, or
    ///   if the cluster peers through mesh gateways and none is healthy.
    /// - `Unsupported` if the peerings are read-only.
    pub async fn generate_token(&self, request: impl Into<TokenRequest>) -> Result<Token> {
        self.writer()?
            .generate_token(self.0.partition.clone(), request.into())
            .await
    }

    /// Establishes a peering with the cluster that issued `token`. `peer` becomes this cluster's
    /// name for the other cluster.
    ///
    /// If the token is rejected, nothing changes in this cluster. Otherwise this method waits up to
    /// 3 s for the two clusters to trust each other. If they take longer, the method still returns,
    /// and the cluster keeps connecting in the background.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if the name or the token is unusable, `Conflict` if the token clashes
    /// with an existing peering, `Denied` if the other cluster rejects the token, `Untrusted` if
    /// that cluster's certificate does not match the token, `Unavailable` if that cluster is
    /// unreachable, and `Unsupported` if the peerings are read-only.
    pub async fn establish(&self, peer: &str, token: &Token) -> Result<()> {
        self.establish_with(EstablishRequest::new(parse_peer_name(peer)?, token.clone()))
            .await
    }

    /// Like [`establish`](Self::establish), but can also attach metadata to the peering.
    ///
    /// # Errors
    ///
    /// Fails as [`establish`](Self::establish) does.
    pub async fn establish_with(&self, request: EstablishRequest) -> Result<()> {
        self.writer()?
            .establish(self.0.partition.clone(), request)
            .await
    }

    /// Deletes a peering, if it exists. The services imported from the peer are removed, its open
    /// connections are closed, and the peer is notified if it is connected.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if `peer` is not a valid peer name, and with `Unsupported` if the
    /// peerings are read-only.
    pub async fn delete(&self, peer: &str) -> Result<()> {
        self.writer()?
            .delete(self.0.partition.clone(), parse_peer_name(peer)?)
            .await
    }

    /// Watches the status of one peering. The value is `None` while no peering has that name.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if `peer` is not a valid peer name.
    pub async fn get(&self, peer: &str) -> Result<Watch<Option<Peering>>> {
        let peer = parse_peer_name(peer)?;
        Ok(self.list().await?.map(move |peerings| {
            peerings
                .iter()
                .find(|peering| peering.name == peer)
                .cloned()
        }))
    }

    /// Watches the status of every peering.
    ///
    /// # Errors
    ///
    /// Fails only with [the part's own errors](Self#errors).
    pub async fn list(&self) -> Result<Watch<Vec<Peering>>> {
        self.0.parts.peerings.list(self.0.partition.clone()).await
    }

    /// Watches the roots of each peer that has sent its roots.
    ///
    /// # Errors
    ///
    /// Fails only with [the part's own errors](Self#errors).
    pub async fn bundles(&self) -> Result<Watch<Vec<PeerBundle>>> {
        self.0
            .parts
            .peerings
            .bundles(self.0.partition.clone())
            .await
    }

    fn writer(&self) -> Result<&dyn PeeringWriter> {
        self.0
            .parts
            .peerings
            .writer()
            .ok_or_else(|| error!(Unsupported, "these peerings are read-only"))
    }
}

fn parse_peer_name(peer: &str) -> Result<PeerName> {
    peer.parse().at("PeerName")
}
