//! Peerings, for everyday use.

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

/// Makes, ends and inspects peerings. From [`Mesh::peerings`].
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
#[derive(Clone, Debug)]
pub struct PeeringsHandle(pub(crate) Mesh);

impl PeeringsHandle {
    /// Makes a token that one other cluster can use once. It replaces any unused token for that peer,
    /// and leaves a working peering as it is.
    pub async fn generate_token(&self, request: impl Into<TokenRequest>) -> Result<Token> {
        self.writer()?
            .generate_token(self.0.partition.clone(), request.into())
            .await
    }

    /// Peers with the cluster that issued `token`, which this one will call `peer`.
    ///
    /// If the token is refused, nothing changes here. Otherwise this waits up to 3 s for the two
    /// clusters to trust each other, and keeps connecting in the background from then on.
    pub async fn establish(&self, peer: &str, token: &Token) -> Result<()> {
        self.establish_with(EstablishRequest::new(parse_peer_name(peer)?, token.clone()))
            .await
    }

    /// [`establish`](Self::establish), with labels.
    pub async fn establish_with(&self, request: EstablishRequest) -> Result<()> {
        self.writer()?
            .establish(self.0.partition.clone(), request)
            .await
    }

    /// Ends a peering, if there is one: its imports go, its open connections close, and the peer is
    /// told if it is connected.
    pub async fn delete(&self, peer: &str) -> Result<()> {
        self.writer()?
            .delete(self.0.partition.clone(), parse_peer_name(peer)?)
            .await
    }

    /// One peering's status, or `None` while there is none of that name.
    pub async fn get(&self, peer: &str) -> Result<Watch<Option<Peering>>> {
        let peer = parse_peer_name(peer)?;
        Ok(self.list().await?.map(move |peerings| {
            peerings
                .iter()
                .find(|peering| peering.name == peer)
                .cloned()
        }))
    }

    /// Every peering's status.
    pub async fn list(&self) -> Result<Watch<Vec<Peering>>> {
        self.0.parts.peerings.list(self.0.partition.clone()).await
    }

    /// The roots of each peer that has sent any.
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
