//! Parses certificates and private keys from PEM text.

use std::time::{Duration, SystemTime};

use rustls_pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use x509_parser::{certificate::X509Certificate, prelude::FromDer, time::ASN1Time};

use crate::runtime::{
    error::{Result, error},
    secret::Secret,
};

/// Returns every certificate in `pem`. Fails if there is none, or if any is malformed.
pub(crate) fn certificates_from_pem(pem: &str) -> Result<Vec<CertificateDer<'static>>> {
    let certificates: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(pem.trim_start_matches('\u{feff}').as_bytes()).collect();
    let certificates = certificates.ok().filter(|parsed| !parsed.is_empty());
    let certificates = certificates.ok_or_else(|| error!(Invalid, "is not a PEM certificate"))?;
    certificates
        .iter()
        .try_for_each(|der| parse(der).map(drop))?;
    Ok(certificates)
}

/// Parses a private key. The parser's own error is discarded, because it could quote the key.
pub(crate) fn key_from_pem(pem: &Secret) -> Result<PrivateKeyDer<'static>> {
    let key = PrivateKeyDer::from_pem_slice(pem.expose().trim_start_matches('\u{feff}').as_bytes());
    key.map_err(|_| error!(Invalid, "is not an unencrypted PEM private key"))
}

/// Parses a DER certificate, without verifying it.
pub(crate) fn parse(der: &[u8]) -> Result<X509Certificate<'_>> {
    let (_, certificate) =
        X509Certificate::from_der(der).map_err(|_| error!(Invalid, "not an X.509 certificate"))?;
    Ok(certificate)
}

/// Converts a certificate's timestamp. A time before 1970 becomes the Unix epoch.
pub(crate) fn system_time(time: ASN1Time) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(time.timestamp().try_into().unwrap_or(0))
}
