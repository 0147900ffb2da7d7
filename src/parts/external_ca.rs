//! The [`ExternalCa`] trait, for a certificate authority whose key is not in the cluster's store.

use rustls_pki_types::CertificateDer;

use super::identity::CertificateRequest;
use crate::runtime::{BoxFuture, error::Result};

/// A certificate authority outside the cluster, such as `FileCa` or `VaultCa`. Pass it to
/// [`ClusterBuilder::external_ca`](crate::ClusterBuilder::external_ca).
///
/// An `ExternalCa` only signs. Unlike with an [`Identity`](crate::parts::Identity) of your own, the
/// cluster keeps its trust domain, decides which roots are trusted, and checks each request and each
/// result. It can therefore move to the CA, and follow a change of the CA's root, while traffic flows.
pub trait ExternalCa: Send + Sync + 'static {
    /// Returns the CA's current chain, from the certificate that signs up to the root. The last
    /// certificate becomes the root that workloads and peers trust.
    ///
    /// Each server calls this method every 10 s, and reports the CA as unavailable while it fails.
    ///
    /// # Errors
    ///
    /// Fails with `Unavailable` if the CA cannot be reached. Any other error stops a server from
    /// starting.
    fn chain(&self) -> BoxFuture<'_, Result<Vec<CertificateDer<'static>>>>;

    /// Signs `request`, and returns the leaf followed by its intermediates. The leaf must meet the
    /// conditions of [`Identity::issue`](crate::parts::Identity::issue). The cluster has checked that the
    /// CSR has no subject, and has exactly the names that the leaf needs.
    ///
    /// # Errors
    ///
    /// Fails as [`chain`](Self::chain) does, and with `Denied` if the CA does not issue this identity.
    fn sign(
        &self,
        request: CertificateRequest,
    ) -> BoxFuture<'_, Result<Vec<CertificateDer<'static>>>>;
}
