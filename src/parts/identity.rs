//! The [`Identity`] trait, which supplies trust roots and issues certificates.

use std::fmt;

use rustls_pki_types::{CertificateDer, CertificateSigningRequestDer, PrivateKeyDer};
use serde::{Deserialize, Serialize};

use crate::{
    model::SpiffeId,
    runtime::{
        BoxFuture,
        error::{Result, error},
        ready,
        watch::Watch,
    },
    tls::bundle::TrustBundle,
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
        ready(Err(error!(
            Unsupported,
            "this cluster's roots are the host's own, and cannot be rotated here"
        )))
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
    pub(crate) chain: Vec<CertificateDer<'static>>,
    pub(crate) key: Option<PrivateKeyDer<'static>>,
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
        Self {
            key: Some(key),
            ..self
        }
    }

    /// The certificate, followed by any intermediates.
    pub fn chain(&self) -> &[CertificateDer<'static>] {
        &self.chain
    }
}

impl fmt::Debug for IssuedCertificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IssuedCertificate")
            .field("chain", &self.chain)
            .finish_non_exhaustive()
    }
}

/// A change to a cluster's root, for [`Identity::rotate`](super::Identity::rotate).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Rotation {
    /// A new root on a new key, cross-signed by the old one, which stays trusted for six more days.
    NewKey,
    /// The same key for another ten years.
    SameKey,
    /// Stops trusting earlier roots now, as after the theft of a key. Connections made under them close.
    RetireOld,
}
