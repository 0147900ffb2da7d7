//! [`FileCa`], an external CA whose certificate and key are in files.

use std::{fmt, path::Path, sync::Arc};

use rustls_pki_types::CertificateDer;

use super::{
    request::verify_issued,
    signing::{LEAF_TTL, SigningCa},
};
use crate::{
    mesh::issuer::signing_request,
    parts::{external_ca::ExternalCa, identity::CertificateRequest},
    runtime::{
        BoxFuture, clock,
        error::{ErrorKind, Result, ResultExt},
        ready,
        secret::Secret,
    },
    tls::{bundle::TrustBundle, reloading::Reloading},
};

/// An [`ExternalCa`] that signs in this process, with a CA certificate and key from PEM files. The
/// certificate is usually an intermediate of the company's CA.
///
/// To replace the certificate, overwrite the files. If the new contents are unusable, the CA logs that and
/// keeps its last good ones.
///
/// ```no_run
/// # async fn run() -> meshpact::Result<()> {
/// use meshpact::{Cluster, parts::FileCa};
///
/// let ca = FileCa::open("mesh-ca.pem", "mesh-ca-key.pem")?;
/// let cluster = Cluster::builder("east").external_ca(ca).start().await?;
/// # Ok(()) }
/// ```
pub struct FileCa(Reloading<SigningCa>);

impl FileCa {
    /// Reads the CA's certificate chain and private key.
    ///
    /// `chain` starts with the signing certificate. Its last certificate becomes the root that workloads
    /// and peers trust, so anyone who can sign under that certificate can issue identities for this
    /// cluster. `key` is an unencrypted ECDSA, Ed25519 or RSA key.
    ///
    /// # Errors
    ///
    /// Fails with `NotFound` if a file is missing, and with `Invalid` if the files cannot issue a
    /// certificate that verifies.
    pub fn open(chain: impl AsRef<Path>, key: impl AsRef<Path>) -> Result<Self> {
        let chain = chain.as_ref();
        let key = key.as_ref();
        let names = format!("{} and {}", chain.display(), key.display());
        let load = move |chain, key: &Secret| {
            let ca = SigningCa::new(chain, key).context(&names)?;
            self_test(&ca)
                .map_err(|error| error.with_kind(ErrorKind::Invalid))
                .context(format_args!("{names} cannot issue a valid certificate"))?;
            Ok(Arc::new(ca))
        };
        Reloading::open(chain, Some(key), Box::new(load)).map(Self)
    }
}

/// Fails if the chain has expired or has a gap, so that such files never replace working ones.
fn self_test(ca: &SigningCa) -> Result<()> {
    let roots = TrustBundle::new("example.org".parse()?, ca.split_chain().1.to_vec())?;
    // The real trust domain is not known here. This ID needs no DNS name, which a constraint might forbid.
    let (request, _key) = signing_request(&"spiffe://example.org/gateway/mesh/dc/test".parse()?)?;
    let chain = ca.sign_leaf(&request, LEAF_TTL)?;
    verify_issued(&chain, &roots, clock::now())
}

impl ExternalCa for FileCa {
    fn chain(&self) -> BoxFuture<'_, Result<Vec<CertificateDer<'static>>>> {
        let ca = self.0.get();
        ready(ca.check_not_expired().map(|()| ca.chain().to_vec()))
    }

    fn sign(
        &self,
        request: CertificateRequest,
    ) -> BoxFuture<'_, Result<Vec<CertificateDer<'static>>>> {
        ready(self.0.get().sign_leaf(&request, LEAF_TTL))
    }
}

impl fmt::Debug for FileCa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FileCa").field(&self.0).finish()
    }
}
