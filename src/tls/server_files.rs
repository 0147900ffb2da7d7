//! TLS server configuration from PEM files, which are reloaded when they change.

use std::{path::Path, sync::Arc};

use rustls::{
    DistinguishedName, ServerConfig,
    server::{
        ClientHello, ResolvesServerCert, WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::CertifiedKey,
};
use rustls_pki_types::{CertificateDer, UnixTime};

use super::{provider, provider::verify_signatures, reloading::Reloading};
use crate::runtime::{error::Result, expiry::Expiry};

/// A server's certificate and, optionally, the roots for client certificates. Clones share the
/// loaded files.
#[derive(Clone, Debug)]
pub(crate) struct ServerTls {
    certified_key: Arc<Reloading<CertifiedKey>>,
    client_roots: Option<Arc<Reloading<dyn ClientCertVerifier>>>,
}

impl ServerTls {
    /// Loads the server's certificate chain and private key. If `client_ca` is given, every client
    /// must present a certificate that chains to a root in that file.
    pub(crate) fn open(chain: &Path, key: &Path, client_ca: Option<&Path>) -> Result<Self> {
        let verifier = |roots| {
            WebPkiClientVerifier::builder_with_provider(roots, provider::provider().clone()).build()
        };
        Ok(Self {
            certified_key: Arc::new(Reloading::certified_key(chain, key)?),
            client_roots: client_ca
                .map(|path| Reloading::roots(path, verifier))
                .transpose()?
                .map(Arc::new),
        })
    }

    pub(crate) fn config(&self) -> Result<ServerConfig> {
        let builder = provider::server_builder(&Default::default())?;
        let builder = match &self.client_roots {
            Some(roots) => builder.with_client_cert_verifier(roots.clone()),
            None => builder.with_no_client_auth(),
        };
        // A resumed session skips verification, so it would keep working after its root was removed
        // from the file.
        Ok(provider::without_resumption(
            builder.with_cert_resolver(self.certified_key.clone()),
        ))
    }

    /// Returns the earliest expiry in each certificate file that is in use.
    pub(crate) fn expiries(&self) -> Vec<Expiry> {
        self.client_roots
            .iter()
            .map(|roots| roots.expiry())
            .chain([self.certified_key.expiry()])
            .collect()
    }
}

impl ResolvesServerCert for Reloading<CertifiedKey> {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.get())
    }
}

impl ClientCertVerifier for Reloading<dyn ClientCertVerifier> {
    /// Returns no hints, because a list that is borrowed from `self` could not change when the file
    /// is reloaded. Without hints, a client presents whichever certificate it has.
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        self.get().verify_client_cert(leaf, intermediates, now)
    }

    verify_signatures!();
}
