//! The [`KeySource`] and [`Signer`] traits, with which private keys stay outside the process.

use std::sync::Arc;

use rustls_pki_types::SubjectPublicKeyInfoDer;

use crate::{
    model::SpiffeId,
    runtime::{BoxFuture, error::Result},
};

/// Supplies the private keys of a mesh's workloads, gateways and servers, for example from an HSM or a
/// TPM. Without a key source, the mesh generates a key in memory for each certificate.
///
/// Pass it to [`MeshBuilder::key_source`](crate::MeshBuilder::key_source) or
/// [`ClusterBuilder::key_source`](crate::ClusterBuilder::key_source).
pub trait KeySource: Send + Sync + 'static {
    /// Returns the key for the next certificate of `id`, or `None` to let the mesh generate one. The
    /// mesh asks before each renewal too, and the answer may be the same key or a new one.
    ///
    /// # Errors
    ///
    /// An error fails the start of the workload. After a failed renewal, the workload keeps its current
    /// key and certificate, and retries.
    fn key_for(&self, id: SpiffeId) -> BoxFuture<'_, Result<Option<Arc<dyn Signer>>>>;
}

/// A private key that signs, but that the mesh cannot read.
pub trait Signer: Send + Sync + 'static {
    /// Returns the public key, which must be for ECDSA on P-256 or P-384, or for Ed25519. Envoy accepts
    /// only P-256.
    fn public_key(&self) -> SubjectPublicKeyInfoDer<'_>;

    /// Hashes and signs `message`. The hash is SHA-256 for P-256, and SHA-384 for P-384. An ECDSA
    /// signature is in ASN.1 DER.
    ///
    /// The mesh calls this method once for each TLS handshake, on the thread that runs the handshake.
    /// It should therefore return within a few milliseconds.
    ///
    /// # Errors
    ///
    /// An error fails the one handshake or certificate request that needed the signature.
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>>;
}
