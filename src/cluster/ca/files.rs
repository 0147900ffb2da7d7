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
        error::{ErrorKind, Quoted, Result, ResultExt, ensure},
        ready,
        secret::Secret,
    },
    tls::{bundle::TrustBundle, certificate::ParsedCertificate, reloading::Reloading},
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
        let chain_name = chain.display().to_string();
        let load = move |chain: Vec<_>, key: &Secret| {
            check_links(&chain).context(&chain_name)?;
            let ca = SigningCa::new(chain, key).context(&names)?;
            self_test(&ca)
                .map_err(|error| error.with_kind(ErrorKind::Invalid))
                .context(format_args!("{names} cannot issue a valid certificate"))?;
            Ok(Arc::new(ca))
        };
        Reloading::open(chain, Some(key), Box::new(load)).map(Self)
    }
}

/// Checks that each certificate may sign, is valid now, and is signed by the next. A verifier would put up
/// with another order, but the order decides which certificate becomes the root.
fn check_links(chain: &[CertificateDer<'_>]) -> Result<()> {
    let chain = chain.iter().map(|der| ParsedCertificate::new(der));
    let chain = chain.collect::<Result<Vec<_>>>()?;
    let name = |it: &ParsedCertificate<'_>| Quoted(&it.0.subject().to_string()).to_string();
    for (cas_below, certificate) in chain.iter().enumerate() {
        let own_name = name(certificate);
        ensure!(
            certificate.may_sign(),
            Invalid,
            "{own_name} may not sign others; it needs CA:TRUE and the key usage keyCertSign"
        );
        ensure!(
            (certificate.not_before()..certificate.not_after()).contains(&clock::now()),
            Invalid,
            "{own_name} is valid only from {} to {}",
            clock::to_rfc3339(certificate.not_before()),
            clock::to_rfc3339(certificate.not_after())
        );
        // webpki does not apply a root's limit, but OpenSSL and Envoy do.
        let constraints = certificate.0.basic_constraints().ok().flatten();
        let path_length = constraints.and_then(|it| it.value.path_len_constraint);
        ensure!(
            path_length.is_none_or(|limit| cas_below <= limit as usize),
            Invalid,
            "the path length of {own_name} does not allow the {cas_below} CA certificates before it"
        );
        if let Some(next) = chain.get(cas_below + 1) {
            ensure!(
                certificate.0.issuer() == next.0.subject(),
                Invalid,
                "{own_name} is not issued by the next certificate, {}; start with the signing certificate, \
                 and follow each certificate with its issuer",
                name(next)
            );
        }
    }
    Ok(())
}

/// Fails if a leaf of this CA does not verify, so that such files never replace working ones.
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
