//! Who is who: the [`Identity`] trait, the certificate authority, and the checks on a chain.

mod authority;
pub(crate) mod bundle;
pub(crate) mod certificate;
mod chains;
mod credential;
mod rotation;
mod stored;
pub(crate) mod tls;
mod trust;

use std::fmt;

use rustls_pki_types::{CertificateDer, CertificateSigningRequestDer, PrivateKeyDer};

pub use self::{
    authority::{Authority, AuthorityBuilder},
    bundle::{PeerBundle, TrustBundle},
    rotation::Rotation,
};
pub(crate) use self::{
    chains::Chain,
    credential::Credential,
    rotation::Uptake,
    stored::{Audience, StoredAuthority},
    trust::{Side, Trust, Verified},
};
use crate::{
    base::{
        BoxFuture,
        error::{Result, error},
        ready,
        watch::Watch,
    },
    model::SpiffeId,
};

/// Where a cluster's roots and certificates come from.
pub trait Identity: Send + Sync + 'static {
    /// The cluster's trust domain and roots. The one that signs comes first; when that changes,
    /// every holder asks for a new certificate within 30 s.
    fn roots(&self) -> BoxFuture<'_, Result<Watch<TrustBundle>>>;

    /// A certificate for `request.id`. It is called again before that one expires.
    ///
    /// A server's certificate also needs the DNS name `server.<datacenter>.peering.<trust domain>`,
    /// which its signing request carries.
    fn issue(&self, request: CertificateRequest) -> BoxFuture<'_, Result<IssuedCertificate>>;

    /// Replaces or renews the root, and returns once the change is in force. No call fails over it, here or
    /// in a peer. By default this is `Unsupported`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> meshpact::Result<()> {
    /// let east = meshpact::Cluster::builder("east").start().await?;
    /// east.identity().rotate(meshpact::Rotation::NewKey).await?;
    /// assert_eq!(east.identity().roots().await?.get().roots().len(), 2);
    /// # Ok(()) }
    /// ```
    fn rotate(&self, rotation: Rotation) -> BoxFuture<'_, Result<()>> {
        _ = rotation;
        ready(Err(error!(Unsupported, "this cluster's roots are the host's own, and cannot be rotated here")))
    }
}

/// A request for a certificate.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CertificateRequest {
    /// The identity that the requester has been found entitled to.
    pub id: SpiffeId,
    /// A PKCS #10 request that claims it. The private key stays with the requester.
    pub csr: CertificateSigningRequestDer<'static>,
}

/// What [`Identity::issue`] returns.
pub struct IssuedCertificate {
    chain: Vec<CertificateDer<'static>>,
    key: Option<PrivateKeyDer<'static>>,
}

impl CertificateRequest {
    /// A request to sign `csr`, from someone who is entitled to `id`.
    pub fn new(id: SpiffeId, csr: CertificateSigningRequestDer<'static>) -> Self {
        Self { id, csr }
    }
}

impl IssuedCertificate {
    /// A certificate for the request's key, followed by any intermediates.
    pub fn new(chain: Vec<CertificateDer<'static>>) -> Self {
        Self { chain, key: None }
    }

    /// Says that the certificate is for `key` instead, as when Consul's agent makes the key.
    #[must_use]
    pub fn with_key(self, key: PrivateKeyDer<'static>) -> Self {
        Self { key: Some(key), ..self }
    }

    /// The certificate, followed by any intermediates.
    pub fn chain(&self) -> &[CertificateDer<'static>] {
        &self.chain
    }
}

impl fmt::Debug for IssuedCertificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IssuedCertificate").field("chain", &self.chain).finish_non_exhaustive()
    }
}
