//! A TLS server whose certificate and client roots follow their files.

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

/// Clones share what has been read.
#[derive(Clone, Debug)]
pub(crate) struct ServerTls {
    certified_key: Arc<Reloading<CertifiedKey>>,
    client_roots: Option<Arc<Reloading<dyn ClientCertVerifier>>>,
}

impl ServerTls {
    /// With `client_ca`, every client must show a certificate under it.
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
        // A resumed session would outlive the root that vouched for it.
        Ok(provider::without_resumption(
            builder.with_cert_resolver(self.certified_key.clone()),
        ))
    }

    /// Each file of certificates in use, with the earliest expiry in it.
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
    /// None, since a borrowed list could not follow the file. A client then shows whichever it has.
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
