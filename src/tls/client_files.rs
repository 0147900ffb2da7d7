//! TLS client configuration from PEM files, which are reloaded when they change.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    ClientConfig, RootCertStore, SignatureScheme,
    client::{
        ResolvesClientCert, Resumption, WebPkiServerVerifier,
        danger::{ServerCertVerified, ServerCertVerifier},
    },
    sign::CertifiedKey,
};
use rustls_pki_types::{CertificateDer, ServerName, UnixTime};

use super::{provider, provider::verify_signatures, reloading::Reloading};
use crate::runtime::{error::Result, expiry::Expiry};

/// A client's trusted roots and its own certificate, both optional. Clones share the loaded files.
#[derive(Clone, Debug)]
pub(crate) struct ClientTls {
    roots: Option<Arc<Reloading<WebPkiServerVerifier>>>,
    certified_key: Option<Arc<Reloading<CertifiedKey>>>,
}

impl ClientTls {
    /// Loads the roots in `ca_file` and the client's certificate. `chain_and_key` has the paths of
    /// the client's certificate chain and private key.
    pub(crate) fn open(
        ca_file: Option<&Path>,
        chain_and_key: Option<&(PathBuf, PathBuf)>,
    ) -> Result<Self> {
        let verifier = |roots| {
            WebPkiServerVerifier::builder_with_provider(roots, provider::provider().clone()).build()
        };
        Ok(Self {
            roots: ca_file
                .map(|path| Reloading::roots(path, verifier))
                .transpose()?
                .map(Arc::new),
            certified_key: chain_and_key
                .map(|(chain, key)| Reloading::certified_key(chain, key))
                .transpose()?
                .map(Arc::new),
        })
    }

    /// Builds a rustls configuration. If there is no CA file, the configuration trusts
    /// `fallback_roots`.
    pub(crate) fn config(&self, fallback_roots: RootCertStore) -> Result<ClientConfig> {
        let builder = provider::client_builder(&Default::default())?;
        let builder = match &self.roots {
            Some(roots) => builder
                .dangerous()
                .with_custom_certificate_verifier(roots.clone()),
            None => builder.with_root_certificates(fallback_roots),
        };
        let mut config = match &self.certified_key {
            Some(certified_key) => builder.with_client_cert_resolver(certified_key.clone()),
            None => builder.with_no_client_auth(),
        };
        // A resumed session skips verification, so it would keep working after its root was removed
        // from the file.
        config.resumption = Resumption::disabled();
        Ok(config)
    }

    /// Returns the earliest expiry in each certificate file that is in use.
    pub(crate) fn expiries(&self) -> Vec<Expiry> {
        let roots = self.roots.iter().map(|roots| roots.expiry());
        roots
            .chain(
                self.certified_key
                    .iter()
                    .map(|certified_key| certified_key.expiry()),
            )
            .collect()
    }
}

impl ServerCertVerifier for Reloading<WebPkiServerVerifier> {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.get()
            .verify_server_cert(leaf, intermediates, name, ocsp, now)
    }

    verify_signatures!();
}

impl ResolvesClientCert for Reloading<CertifiedKey> {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        Some(self.get())
    }

    fn has_certs(&self) -> bool {
        true
    }
}
