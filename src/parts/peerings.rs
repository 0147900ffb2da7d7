//! The [`Peerings`] trait, which lists a cluster's peers and their trust roots.

use std::{collections::BTreeMap, fmt, time::Duration};

use super::peering_token::Token;
use crate::{
    model::{Partition, PeerName, peering::status::Peering},
    runtime::{BoxFuture, error::Result, watch::Watch},
    tls::bundle::PeerBundle,
};

/// The other clusters that this one knows, and the roots that vouch for each.
pub trait Peerings: Send + Sync + 'static {
    /// The peerings of `partition` with their status, sorted by name.
    fn list(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Vec<Peering>>>>;

    /// The roots of each peering of `partition` that has any.
    fn bundles(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Vec<PeerBundle>>>>;

    /// The way to make and end peerings, or `None`, the default, if they are read-only.
    fn writer(&self) -> Option<&dyn PeeringWriter> {
        None
    }
}

/// The writing half of [`Peerings`].
pub trait PeeringWriter: Send + Sync {
    /// Makes a token that one other cluster can use once. It replaces any unused one.
    fn generate_token(
        &self,
        partition: Partition,
        request: TokenRequest,
    ) -> BoxFuture<'_, Result<Token>>;

    /// Uses another cluster's token. If that fails, nothing changes here.
    fn establish(
        &self,
        partition: Partition,
        request: EstablishRequest,
    ) -> BoxFuture<'_, Result<()>>;

    /// Ends a peering, if there is one, and drops what it imported.
    fn delete(&self, partition: Partition, peer: PeerName) -> BoxFuture<'_, Result<()>>;
}

/// What a token is for. A plain name converts into one.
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
    /// This cluster's name for the other one.
    pub peer: String,
    /// `host:port` addresses that the other cluster is to dial, instead of those that we announce.
    pub external_addresses: Vec<String>,
    /// How long the token can be used for; for ever if `None`.
    pub expires_in: Option<Duration>,
    /// Labels for a new peering.
    pub meta: BTreeMap<String, String>,
}

impl TokenRequest {
    /// A token for the cluster that this one will call `peer`.
    pub fn new(peer: &str) -> Self {
        Self {
            peer: peer.into(),
            external_addresses: Vec::new(),
            expires_in: None,
            meta: BTreeMap::new(),
        }
    }

    /// Adds an address, such as a load balancer's, at which the other cluster reaches our peering port.
    #[must_use]
    pub fn external_address(mut self, address: impl fmt::Display) -> Self {
        self.external_addresses.push(address.to_string());
        self
    }

    /// Lets the token lapse if it is not used in time. A peering made with it does not lapse.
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

/// A token, and what to call the cluster that issued it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EstablishRequest {
    /// This cluster's name for the other one.
    pub peer: PeerName,
    /// The other cluster's token.
    pub token: Token,
    /// Labels for the peering.
    pub meta: BTreeMap<String, String>,
}

impl EstablishRequest {
    /// A request without labels.
    pub fn new(peer: PeerName, token: Token) -> Self {
        Self {
            peer,
            token,
            meta: BTreeMap::new(),
        }
    }
}
