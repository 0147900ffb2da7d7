//! A private key with its certificate chain.

use std::{fmt, sync::Arc, time::SystemTime};

use rustls::sign::CertifiedKey;
use rustls_pki_types::PrivateKeyDer;

use super::expiry_metrics::{CertificateKind, ExpiringCertificate};
use crate::{
    model::SpiffeId,
    runtime::{clock, expiry::Expiry},
};

#[derive(Clone)]
pub(crate) struct Credential {
    pub(crate) key: Arc<CertifiedKey>,
    /// Consul's API hands the key out.
    pub(crate) private_key: Arc<zeroize::Zeroizing<PrivateKeyDer<'static>>>,
    pub(crate) not_before: SystemTime,
    pub(crate) not_after: SystemTime,
    /// Whether the wall clock was between those two when it was last read.
    pub(crate) is_valid: bool,
    pub(crate) id: SpiffeId,
}

impl Credential {
    pub(crate) fn is_valid_now(&self) -> bool {
        (self.not_before..=self.not_after).contains(&clock::now())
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
        self.key.cert == other.key.cert && self.is_valid == other.is_valid
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credential")
            .field("not_after", &self.not_after)
            .finish_non_exhaustive()
    }
}
