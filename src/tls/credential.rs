//! A private key with its certificate chain.

use std::{fmt, sync::Arc, time::SystemTime};

use rustls::sign::CertifiedKey;
use rustls_pki_types::PrivateKeyDer;

use super::expiry_metrics::{CertificateKind, ExpiringCertificate};
use crate::{
    model::SpiffeId,
    runtime::{clock, expiry::Expiry, watch::Watch},
};

/// The certificate and key with which a workload, gateway or server proves its identity.
/// `mesh::renewal` obtains and renews it.
#[derive(Clone)]
pub(crate) struct Credential {
    /// The certificate chain and the signing key, in the form that rustls takes.
    pub(crate) key: Arc<CertifiedKey>,
    /// A copy of the private key, which rustls does not let us read back from `key`. It is kept
    /// because the HTTP API's leaf certificate endpoint returns the private key, as Consul's does.
    /// It is `None` if the host program keeps the key.
    pub(crate) private_key: Option<Arc<zeroize::Zeroizing<PrivateKeyDer<'static>>>>,
    pub(crate) not_before: SystemTime,
    pub(crate) not_after: SystemTime,
    /// Whether the time was between `not_before` and `not_after` at the last check. It is a field
    /// so that a watch of the credential changes when the validity does.
    pub(crate) is_valid: bool,
    /// Whether the issuer has replaced or withdrawn the certificate, if the issuer can tell.
    pub(crate) is_superseded: Option<Watch<bool>>,
    /// Whether the issuer has withdrawn the certificate, and refuses to issue another.
    pub(crate) is_withdrawn: bool,
    pub(crate) id: SpiffeId,
}

impl Credential {
    pub(crate) fn is_valid_now(&self) -> bool {
        !self.is_withdrawn && (self.not_before..=self.not_after).contains(&clock::now())
    }

    /// Returns the chain and the key for a handshake, unless the certificate has been withdrawn.
    pub(super) fn for_handshake(&self) -> Option<Arc<CertifiedKey>> {
        (!self.is_withdrawn).then(|| self.key.clone())
    }

    pub(crate) fn expiry(&self) -> ExpiringCertificate {
        ExpiringCertificate::new(
            CertificateKind::Leaf,
            Expiry::new(self.id.to_string(), self.not_after),
        )
    }
}

impl PartialEq for Credential {
    fn eq(&self, other: &Self) -> bool {
        self.key.cert == other.key.cert
            && self.is_valid == other.is_valid
            && self.is_withdrawn == other.is_withdrawn
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credential")
            .field("not_after", &self.not_after)
            .finish_non_exhaustive()
    }
}
