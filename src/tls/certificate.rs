//! Reads identities, keys and validity periods from certificates and signing requests, and encodes
//! them as PEM.

use std::time::SystemTime;

use base64::{Engine, engine::general_purpose::STANDARD};
use rcgen::SanType;
use rustls_pki_types::CertificateDer;
use x509_parser::{
    certificate::X509Certificate,
    certification_request::X509CertificationRequest,
    extensions::{GeneralName, ParsedExtension},
    prelude::FromDer,
};

use super::pem::{parse, system_time};
use crate::{
    model::{SpiffeId, sni, spiffe::Principal},
    runtime::error::{Error, Result, ResultExt, ensure, error},
};

/// A parsed certificate. Parsing verifies nothing.
pub(crate) struct ParsedCertificate<'a>(pub(crate) X509Certificate<'a>);

impl<'a> ParsedCertificate<'a> {
    pub(crate) fn new(der: &'a [u8]) -> Result<Self> {
        parse(der).map(Self)
    }

    /// Returns the SPIFFE ID of a leaf certificate. Fails unless the certificate has exactly one
    /// URI and cannot sign other certificates.
    pub(crate) fn leaf_id(&self) -> Result<SpiffeId> {
        // webpki refuses the CA flag on a leaf, but does not look at key usage.
        let usage = self
            .0
            .key_usage()
            .map_err(|_| error!(Invalid, "the certificate's key usage is malformed"))?;
        let can_sign =
            usage.is_some_and(|usage| usage.value.key_cert_sign() || usage.value.crl_sign());
        ensure!(
            !self.0.is_ca() && !can_sign,
            Invalid,
            "a certificate that may sign others cannot be a workload's"
        );
        single_spiffe_id(self.uris()).context("the certificate")
    }

    /// Returns the URIs among the subject alternative names.
    pub(crate) fn uris(&self) -> impl Iterator<Item = &'a str> {
        uris(
            self.0
                .subject_alternative_name()
                .ok()
                .flatten()
                .into_iter()
                .flat_map(|san| &san.value.general_names),
        )
    }

    /// Returns whether this is a CA certificate whose key usage permits signing certificates.
    pub(crate) fn may_sign(&self) -> bool {
        self.0.is_ca()
            && self
                .0
                .key_usage()
                .is_ok_and(|usage| usage.is_none_or(|usage| usage.value.key_cert_sign()))
    }

    /// Returns the DER encoding of the certificate's `SubjectPublicKeyInfo`.
    pub(crate) fn public_key_info(&self) -> &[u8] {
        self.0.public_key().raw
    }

    pub(crate) fn not_before(&self) -> SystemTime {
        system_time(self.0.validity().not_before)
    }

    pub(crate) fn not_after(&self) -> SystemTime {
        system_time(self.0.validity().not_after)
    }
}

/// Checks that `csr` is signed by its own key and claims only the identity `id`. Returns the public
/// key, which is the only part of the request that goes into the certificate.
pub(crate) fn verify_signing_request<'a>(csr: &'a [u8], id: &SpiffeId) -> Result<&'a [u8]> {
    ensure!(csr.len() <= 16 << 10, TooLarge, "is over 16 KiB");
    let (_, request) = X509CertificationRequest::from_der(csr)
        .map_err(|_| error!(Invalid, "is not a PKCS #10 signing request"))?;
    request
        .verify_signature()
        .map_err(|_| error!(Invalid, "is not signed by the key that it holds"))?;
    let names = || {
        request
            .requested_extensions()
            .into_iter()
            .flatten()
            .flat_map(|extension| match extension {
                ParsedExtension::SubjectAlternativeName(san) => san.general_names.as_slice(),
                _ => &[],
            })
    };
    ensure!(
        !names().any(|name| matches!(name, GeneralName::RFC822Name(_))),
        Invalid,
        "may not have an email address"
    );
    let claimed = single_spiffe_id(uris(names()))?;
    ensure!(
        claimed == *id,
        Denied,
        "claims {claimed}, but the requester is {id}"
    );
    Ok(request.certification_request_info.subject_pki.raw)
}

pub(crate) fn to_pem(certificate: &CertificateDer<'_>) -> String {
    pem_block("CERTIFICATE", certificate)
}

/// Encodes `der` as a PEM block of the type `label`. Each 48 bytes make one line of 64 characters.
pub(crate) fn pem_block(label: &str, der: &[u8]) -> String {
    let lines: String = der
        .chunks(48)
        .map(|chunk| STANDARD.encode(chunk) + "\n")
        .collect();
    format!("-----BEGIN {label}-----\n{lines}-----END {label}-----\n")
}

fn uris<'a: 'b, 'b>(
    names: impl Iterator<Item = &'b GeneralName<'a>>,
) -> impl Iterator<Item = &'a str> {
    names.filter_map(|name| match name {
        GeneralName::URI(uri) => Some(*uri),
        _ => None,
    })
}

/// Parses the only item of `uris` as a SPIFFE ID. Fails unless there is exactly one URI.
fn single_spiffe_id<'a>(mut uris: impl Iterator<Item = &'a str>) -> Result<SpiffeId> {
    let first = uris
        .next()
        .ok_or_else(|| error!(Invalid, "has no SPIFFE ID among its names"))?;
    ensure!(
        uris.next().is_none(),
        Invalid,
        "has more than one URI among its names"
    );
    first.parse()
}

/// Returns the subject alternative names that a leaf certificate for `id` must have.
pub(crate) fn subject_alt_names(id: &SpiffeId) -> Result<Vec<SanType>> {
    let mut names = vec![SanType::URI(
        id.to_string().try_into().map_err(signing_error)?,
    )];
    if *id.principal() == Principal::Server {
        let name = sni::peering_server_name(id.datacenter(), id.trust_domain());
        names.push(SanType::DnsName(name.try_into().map_err(signing_error)?));
    }
    Ok(names)
}

pub(crate) fn signing_error(cause: rcgen::Error) -> Error {
    error!(Internal, "cannot make a certificate: {cause}")
}
