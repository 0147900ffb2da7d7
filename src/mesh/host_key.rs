//! Adapts a host program's [`Signer`] to rcgen, which signs certificate requests with it, and to rustls,
//! which signs handshakes with it.

use std::{fmt, sync::Arc};

use rcgen::{PublicKeyData, SubjectPublicKeyInfo};
use rustls::SignatureScheme;
use rustls_pki_types::SubjectPublicKeyInfoDer;

use crate::{
    parts::keys::Signer,
    runtime::{
        error::{Result, error},
        log,
    },
};

#[derive(Clone)]
pub(super) struct HostKey {
    signer: Arc<dyn Signer>,
    public_key: Arc<SubjectPublicKeyInfo>,
    scheme: SignatureScheme,
}

impl HostKey {
    pub(super) fn new(signer: Arc<dyn Signer>) -> Result<Self> {
        let unsupported = || {
            error!(
                Invalid,
                "the signer's public key must be a DER SubjectPublicKeyInfo for P-256, P-384 or Ed25519"
            )
        };
        let public_key =
            SubjectPublicKeyInfo::from_der(&signer.public_key()).map_err(|_| unsupported())?;
        let schemes = [
            (
                &rcgen::PKCS_ECDSA_P256_SHA256,
                SignatureScheme::ECDSA_NISTP256_SHA256,
            ),
            (
                &rcgen::PKCS_ECDSA_P384_SHA384,
                SignatureScheme::ECDSA_NISTP384_SHA384,
            ),
            (&rcgen::PKCS_ED25519, SignatureScheme::ED25519),
        ];
        let (_, scheme) = schemes
            .into_iter()
            .find(|(algorithm, _)| *algorithm == public_key.algorithm())
            .ok_or_else(unsupported)?;
        Ok(Self {
            signer,
            public_key: Arc::new(public_key),
            scheme,
        })
    }

    /// Signs `message`. A failure is logged here, because neither library passes its cause on.
    fn sign_or_log(&self, message: &[u8]) -> Option<Vec<u8>> {
        let signature = self.signer.sign(message);
        if let Err(error) = &signature {
            log::limited!(warn, %error, "the host's signer failed");
        }
        signature.ok()
    }
}

impl PublicKeyData for HostKey {
    fn der_bytes(&self) -> &[u8] {
        self.public_key.der_bytes()
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        self.public_key.algorithm()
    }
}

impl rcgen::SigningKey for HostKey {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        self.sign_or_log(message)
            .ok_or(rcgen::Error::RemoteKeyError)
    }
}

impl rustls::sign::SigningKey for HostKey {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn rustls::sign::Signer>> {
        offered
            .contains(&self.scheme)
            .then(|| Box::new(self.clone()) as _)
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        Some(self.signer.public_key())
    }

    fn algorithm(&self) -> rustls::SignatureAlgorithm {
        match self.scheme {
            SignatureScheme::ED25519 => rustls::SignatureAlgorithm::ED25519,
            _ => rustls::SignatureAlgorithm::ECDSA,
        }
    }
}

impl rustls::sign::Signer for HostKey {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        let signature = self.sign_or_log(message);
        signature.ok_or_else(|| rustls::Error::General("the host's signer failed".into()))
    }

    fn scheme(&self) -> SignatureScheme {
        self.scheme
    }
}

impl fmt::Debug for HostKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HostKey").field(&self.scheme).finish()
    }
}
