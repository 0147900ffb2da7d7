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

/// A cluster's certificate authority: the source of its root certificates and of the leaf
/// certificates that its workloads, gateways and servers present.
///
/// To sign with a CA certificate and key of your own, use [`Authority`](crate::parts::Authority)
/// instead of implementing this trait.
pub trait Identity: Send + Sync + 'static {
    /// Watches the cluster's trust domain and root certificates.
    ///
    /// The active root, which new certificates chain to, must come first. When the first root
    /// changes, every certificate holder requests a new certificate within 30 s. Keep the previous
    /// root in the bundle at least until they have all done so, because a certificate that no
    /// longer chains to a listed root stops being trusted.
    ///
    /// # Errors
    ///
    /// Fails with `Unavailable` if the authority is unreachable or not ready, and `Denied` if it
    /// refuses this process.
    fn roots(&self) -> BoxFuture<'_, Result<Watch<TrustBundle>>>;

    /// Issues a leaf certificate for `request.id`.
    ///
    /// A `Server` calls this method only for a client that may use that identity. There is no such
    /// check for a workload in this process: the mesh requests whichever identity the host program
    /// names, without consulting an ACL token. An issuer in another process must therefore decide
    /// for itself which identities this process may have.
    ///
    /// The certificate must:
    ///
    /// - carry `request.id` as its only URI SAN;
    /// - certify the public key in `request.csr`, or the key passed to
    ///   [`IssuedCertificate::with_key`];
    /// - chain to one of the [`roots`](Self::roots);
    /// - not have expired, and not be allowed to sign certificates or CRLs;
    /// - if it is a server's certificate, also carry the DNS SAN
    ///   `server.<datacenter>.peering.<trust domain>`, which the CSR includes.
    ///
    /// The mesh calls this method again between 60% and 90% of the way through the certificate's
    /// lifetime, and gives each call 30 s to complete. If a renewal fails, the holder keeps its
    /// current certificate and retries with backoff.
    ///
    /// # Errors
    ///
    /// Fails with `Denied` if the authority does not issue this identity, `Invalid` if the CSR is
    /// bad, and `Unavailable` if the authority is unreachable.
    fn issue(&self, request: CertificateRequest) -> BoxFuture<'_, Result<IssuedCertificate>>;

    /// Replaces or renews the root, and returns once the change has taken effect.
    ///
    /// Rotation must not interrupt traffic, in this cluster or its peers, except as described for
    /// [`Rotation::RetireOld`]. The default implementation fails with `Unsupported`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> meshpact::Result<()> {
    /// let east = meshpact::Cluster::builder("east").start().await?;
    /// east.identity().rotate(meshpact::Rotation::NewKey).await?;
    /// assert_eq!(east.identity().roots().await?.get().roots().len(), 2);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Fails with `Unsupported` if the roots cannot be rotated here, and `TimedOut` if the rotation
    /// has begun but has not taken effect yet.
    fn rotate(&self, rotation: Rotation) -> BoxFuture<'_, Result<()>> {
        _ = rotation;
        ready(Err(error!(
            Unsupported,
            "this cluster's roots are the host's own, and cannot be rotated here"
        )))
    }
}

/// A request for a leaf certificate, passed to [`Identity::issue`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CertificateRequest {
    /// The identity to issue the certificate for.
    pub id: SpiffeId,
    /// A PKCS #10 certificate signing request for `id`. The private key stays with the requester.
    pub csr: CertificateSigningRequestDer<'static>,
    /// Whether a `Server` asks on behalf of a client, to which it would pass on any key that comes with the
    /// certificate. An issuer whose keys must stay in this process refuses such a request.
    pub is_for_client: bool,
    /// Whether the requester could use an agent's spare certificate, which has a key of its own. A spare
    /// is no better than a certificate that is being renewed, and useless with a key of the host's.
    pub(crate) accepts_spare: bool,
}

/// A leaf certificate and its intermediates, returned by [`Identity::issue`].
pub struct IssuedCertificate {
    pub(crate) chain: Vec<CertificateDer<'static>>,
    /// The leaf's private key, if the issuer generated a key instead of using the CSR's.
    pub(crate) key: Option<PrivateKeyDer<'static>>,
    /// Whether the issuer has replaced or withdrawn the certificate, if the issuer can tell.
    pub(crate) is_superseded: Option<Watch<bool>>,
}

impl CertificateRequest {
    /// Creates a request to sign `csr`. The caller must have checked that the requester may use
    /// `id`.
    pub fn new(id: SpiffeId, csr: CertificateSigningRequestDer<'static>) -> Self {
        Self {
            id,
            csr,
            is_for_client: false,
            accepts_spare: true,
        }
    }
}

impl IssuedCertificate {
    /// Wraps a chain that starts with the leaf certificate for the CSR's key and continues with any
    /// intermediates.
    pub fn new(chain: Vec<CertificateDer<'static>>) -> Self {
        Self {
            chain,
            key: None,
            is_superseded: None,
        }
    }

    /// Supplies the leaf's private key, for an issuer that generates the key itself instead of
    /// certifying the CSR's key. A Consul agent is such an issuer.
    #[must_use]
    pub fn with_key(self, key: PrivateKeyDer<'static>) -> Self {
        Self {
            key: Some(key),
            ..self
        }
    }

    /// For an issuer that pushes certificates: makes the holder call [`Identity::issue`] again as soon
    /// as `is_superseded` turns true. If that call fails with `Denied`, the certificate counts as
    /// withdrawn. Its holder then turns unready, and opens and accepts no connection with it.
    #[must_use]
    pub fn superseded_when(self, is_superseded: Watch<bool>) -> Self {
        Self {
            is_superseded: Some(is_superseded),
            ..self
        }
    }

    /// Returns the leaf certificate, followed by any intermediates.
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

/// A kind of root rotation, passed to [`Identity::rotate`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Rotation {
    /// Creates a new root with a new key, cross-signed by the old root. The old root stays trusted
    /// for six more days.
    NewKey,
    /// Renews the root for another ten years, keeping its key.
    SameKey,
    /// Stops trusting all earlier roots immediately, for example after a key has been stolen.
    /// Connections that were authenticated under those roots are closed.
    RetireOld,
}
