//! A TLS client whose roots and certificate follow their files.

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
use crate::runtime::error::Result;

/// Clones share what has been read.
#[derive(Clone, Debug)]
pub(crate) struct ClientTls {
    roots: Option<Arc<Reloading<WebPkiServerVerifier>>>,
    pair: Option<Arc<Reloading<CertifiedKey>>>,
}

impl ClientTls {
    /// `pair` is a certificate chain and its key.
    pub(crate) fn open(ca_file: Option<&Path>, pair: Option<&(PathBuf, PathBuf)>) -> Result<Self> {
        let verifier = |roots| {
            WebPkiServerVerifier::builder_with_provider(roots, provider::provider().clone()).build()
        };
        Ok(Self {
            roots: ca_file
                .map(|path| Reloading::roots(path, verifier))
                .transpose()?
                .map(Arc::new),
            pair: pair
                .map(|(chain, key)| Reloading::pair(chain, key))
                .transpose()?
                .map(Arc::new),
        })
    }

    /// Without a CA file, it trusts `fallback`.
    pub(crate) fn config(&self, fallback: RootCertStore) -> Result<ClientConfig> {
        let builder = provider::client_builder(&Default::default())?;
        let builder = match &self.roots {
            Some(roots) => builder
                .dangerous()
                .with_custom_certificate_verifier(roots.clone()),
            None => builder.with_root_certificates(fallback),
        };
        let mut config = match &self.pair {
            Some(pair) => builder.with_client_cert_resolver(pair.clone()),
            None => builder.with_no_client_auth(),
        };
        // A resumed session would outlive the root that vouched for it.
        config.resumption = Resumption::disabled();
        Ok(config)
    }

    /// Each file of certificates in use, with the earliest expiry in it.
    pub(crate) fn expiries(&self) -> Vec<crate::runtime::expiry::Expiry> {
        let roots = self.roots.iter().map(|roots| roots.expiry());
        roots
            .chain(self.pair.iter().map(|pair| pair.expiry()))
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
