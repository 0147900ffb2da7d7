//! The [`Peerings`] trait, which lists a cluster's peers and their trust roots, and
//! [`PeeringWriter`], through which peerings are created and deleted.

use std::{collections::BTreeMap, fmt, time::Duration};

use super::peering_token::Token;
use crate::{
    model::{Partition, PeerName, peering::status::Peering},
    runtime::{BoxFuture, error::Result, watch::Watch},
    tls::bundle::PeerBundle,
};

/// A source of peerings: the other clusters that this cluster is peered with, and the root
/// certificates that authenticate each of them.
///
/// A [`Cluster`](crate::Cluster) with a custom implementation does not run the peering protocol and
/// opens no peering port. It looks up its peers' services in the
/// [`Catalog`](crate::parts::Catalog), so the catalog must supply them.
///
/// Each read method returns a [`Watch`] that holds the current value. The mesh keeps the watch and
/// does not poll, so publish every later change through the watch's
/// [`Publisher`](crate::parts::Publisher).
///
/// # Errors
///
/// A read method fails only if it cannot supply a first value: with `Unavailable` if the backend is
/// unreachable, or `Denied` if the backend refuses this process.
pub trait Peerings: Send + Sync + 'static {
    /// Watches the peerings of `partition` and their status, sorted by peer name.
    fn list(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Vec<Peering>>>>;

    /// Watches the trust bundles of the peers of `partition`.
    ///
    /// Return one bundle for each peering whose roots are known, and omit the other peerings. A
    /// bundle authenticates only the services of the peer that it names. Removing a bundle
    /// withdraws trust in that peer.
    fn bundles(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Vec<PeerBundle>>>>;

    /// Returns the write interface, or `None` (the default) if the peerings are read-only. Writes
    /// through [`PeeringsHandle`](crate::PeeringsHandle) then fail as `Unsupported`.
    fn writer(&self) -> Option<&dyn PeeringWriter> {
        None
    }
}

/// The write interface of [`Peerings`], returned by [`Peerings::writer`].
pub trait PeeringWriter: Send + Sync {
    /// Generates a single-use token with which another cluster can peer with `partition`.
    ///
    /// The new token replaces any unused token for the same peer. It must not disturb a peering
    /// that is already working.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if the request is bad, and `Conflict` if this cluster dials a peer of
    /// that name.
    fn generate_token(
        &self,
        partition: Partition,
        request: TokenRequest,
    ) -> BoxFuture<'_, Result<Token>>;

    /// Establishes a peering by redeeming a token that another cluster generated. If the token
    /// cannot be redeemed, this cluster's state must be left unchanged.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if the token is unusable, `Conflict` if it clashes with an existing
    /// peering, `Denied` if the other cluster rejects it, `Untrusted` if that cluster's certificate
    /// does not match it, and `Unavailable` if that cluster is unreachable.
    fn establish(
        &self,
        partition: Partition,
        request: EstablishRequest,
    ) -> BoxFuture<'_, Result<()>>;

    /// Deletes a peering and the services imported through it. Succeeds if the peering does not
    /// exist.
    ///
    /// # Errors
    ///
    /// Fails with `Denied` if the backend refuses this process, and `Unavailable` or `TimedOut` if
    /// the backend does not respond.
    fn delete(&self, partition: Partition, peer: PeerName) -> BoxFuture<'_, Result<()>>;
}

/// The parameters for generating a peering token. A peer name (`&str`) converts into a request with
/// default settings.
///
/// ```
/// use std::time::Duration;
///
/// let request = meshpact::TokenRequest::new("west")
///     .external_address("mesh.example.com:8503")
///     .expires_in(Duration::from_secs(3600));
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TokenRequest {
    /// The name by which this cluster will refer to the peer.
    pub peer: String,
    /// The `host:port` addresses that the peer should dial, instead of the addresses that this
    /// cluster advertises.
    pub external_addresses: Vec<String>,
    /// How long the token stays usable. With `None`, the token never expires.
    pub expires_in: Option<Duration>,
    /// Metadata to attach to the peering, if the peering does not exist yet.
    pub meta: BTreeMap<String, String>,
}

impl TokenRequest {
    /// Creates a request for a token for the cluster that this cluster will refer to as `peer`.
    pub fn new(peer: &str) -> Self {
        Self {
            peer: peer.into(),
            external_addresses: Vec::new(),
            expires_in: None,
            meta: BTreeMap::new(),
        }
    }

    /// Adds an address, such as a load balancer's, at which the peer can reach this cluster's
    /// peering port.
    #[must_use]
    pub fn external_address(mut self, address: impl fmt::Display) -> Self {
        self.external_addresses.push(address.to_string());
        self
    }

    /// Makes the token expire unless it is used within `ttl`. A peering that was established with
    /// the token does not expire.
    #[must_use]
    pub fn expires_in(self, ttl: Duration) -> Self {
        Self {
            expires_in: Some(ttl),
            ..self
        }
    }
}

impl From<&str> for TokenRequest {
    fn from(peer: &str) -> Self {
        Self::new(peer)
    }
}

/// The parameters for establishing a peering from another cluster's token.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EstablishRequest {
    /// The name by which this cluster will refer to the peer.
    pub peer: PeerName,
    /// The token that the peer generated.
    pub token: Token,
    /// Metadata to attach to the peering.
    pub meta: BTreeMap<String, String>,
}

impl EstablishRequest {
    /// Creates a request without metadata.
    pub fn new(peer: PeerName, token: Token) -> Self {
        Self {
            peer,
            token,
            meta: BTreeMap::new(),
        }
    }
}
