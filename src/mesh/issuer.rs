//! Obtains one certificate: chooses its key, has an [`Identity`] sign it, and checks the result.

use std::{sync::Arc, time::Duration};

use rcgen::{CertificateParams, DistinguishedName, KeyPair};
use rustls::sign::CertifiedKey;
use rustls_pki_types::PrivateKeyDer;
use zeroize::Zeroizing;

use super::host_key::HostKey;
use crate::{
    model::SpiffeId,
    parts::{
        identity::{CertificateRequest, Identity, IssuedCertificate},
        keys::KeySource,
    },
    runtime::{
        clock,
        error::{Result, ResultExt, ensure, error},
    },
    tls::{
        certificate::{ParsedCertificate, subject_alt_names, verify_signing_request},
        credential::Credential,
        provider,
    },
};

const ISSUE_TIMEOUT: Duration = Duration::from_secs(30);

/// Where a mesh gets its keys and certificates.
#[derive(Clone)]
pub(crate) struct Issuer {
    identity: Arc<dyn Identity>,
    key_source: Option<Arc<dyn KeySource>>,
    is_for_client: bool,
}

/// The key for which a certificate is requested.
enum Key {
    Generated(PrivateKeyDer<'static>),
    Host(HostKey),
}

impl Issuer {
    pub(crate) fn new(identity: Arc<dyn Identity>, key_source: Option<Arc<dyn KeySource>>) -> Self {
        Self {
            identity,
            key_source,
            is_for_client: false,
        }
    }

    /// Returns the issuer for a server's clients, which are given the key with each certificate.
    pub(crate) fn for_clients(identity: Arc<dyn Identity>) -> Self {
        Self {
            is_for_client: true,
            ..Self::new(identity, None)
        }
    }

    /// Requests one certificate for `id`, and checks that the result is usable.
    pub(super) async fn obtain(&self, id: &SpiffeId, is_renewal: bool) -> Result<Credential> {
        let issuing = clock::with_timeout(ISSUE_TIMEOUT, "issuing the certificate", async {
            let (mut request, key) = self.request(id).await?;
            request.is_for_client = self.is_for_client;
            request.accepts_spare = !is_renewal && matches!(key, Key::Generated(_));
            credential(id, self.identity.issue(request).await?, key)
        });
        issuing
            .await
            .context(format_args!("no certificate for {id}"))
    }

    async fn request(&self, id: &SpiffeId) -> Result<(CertificateRequest, Key)> {
        let signer = match &self.key_source {
            Some(source) => source.key_for(id.clone()).await?,
            None => None,
        };
        let Some(signer) = signer else {
            return signing_request(id).map(|(request, key)| (request, Key::Generated(key)));
        };
        let key = HostKey::new(signer)?;
        let request = request_signed_by(id, &key)?;
        verify_signing_request(&request.csr, id).map_err(|_| {
            error!(
                Invalid,
                "the signer's signature does not verify with its public key; it must hash the message \
                 itself, and return an ECDSA signature in ASN.1 DER"
            )
        })?;
        Ok((request, Key::Host(key)))
    }
}

/// Checks that `issued` is a current certificate for `id`, and joins it to its key.
fn credential(id: &SpiffeId, issued: IssuedCertificate, key: Key) -> Result<Credential> {
    let leaf = issued.chain.first();
    let leaf = ParsedCertificate::new(leaf.ok_or_else(|| error!(Invalid, "the chain is empty"))?)?;
    let issued_id = leaf.leaf_id()?;
    let not_before = leaf.not_before();
    let not_after = leaf.not_after();
    ensure!(issued_id == *id, Invalid, "it was issued to {issued_id}");
    ensure!(not_after > clock::now(), Invalid, "it has already expired");
    let (certified_key, private_key) = match key {
        Key::Generated(generated) => {
            let key = Zeroizing::new(issued.key.unwrap_or(generated));
            let certified_key =
                CertifiedKey::from_der(issued.chain, key.clone_key(), provider::provider());
            (certified_key, Some(Arc::new(key)))
        }
        Key::Host(key) => {
            ensure!(
                issued.key.is_none(),
                Unsupported,
                "the issuer generates keys itself, and cannot certify the key of the host's signer"
            );
            let certified_key = CertifiedKey::new(issued.chain, Arc::new(key));
            (certified_key.keys_match().map(|()| certified_key), None)
        }
    };
    let key = certified_key.map_err(|cause| error!(Invalid, "its key cannot be used: {cause}"))?;
    Ok(Credential {
        key: Arc::new(key),
        private_key,
        is_valid: not_before <= clock::now(),
        is_superseded: issued.is_superseded,
        is_withdrawn: false,
        not_before,
        not_after,
        id: id.clone(),
    })
}

/// Generates a P-256 key, and returns a signing request for `id` together with that key.
pub(crate) fn signing_request(
    id: &SpiffeId,
) -> Result<(CertificateRequest, PrivateKeyDer<'static>)> {
    // Name the curve rather than rely on rcgen's default. Envoy, as a client, rejects a server
    // whose key is on any other curve.
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
        .map_err(|cause| error!(Internal, "cannot generate a key: {cause}"))?;
    Ok((request_signed_by(id, &key)?, key.into()))
}

fn request_signed_by(id: &SpiffeId, key: &impl rcgen::SigningKey) -> Result<CertificateRequest> {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.subject_alt_names = subject_alt_names(id)?;
    let csr = params.serialize_request(key).map_err(|cause| match cause {
        rcgen::Error::RemoteKeyError => error!(Unavailable, "the host's signer failed"),
        _ => error!(Internal, "cannot make a signing request: {cause}"),
    })?;
    Ok(CertificateRequest::new(id.clone(), csr.into()))
}
