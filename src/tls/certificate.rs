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
    model::{SpiffeId, TrustDomain, sni, spiffe::Principal},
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
        uris(self.alt_names())
    }

    fn alt_names(&self) -> impl Iterator<Item = &GeneralName<'a>> {
        let extension = self.0.subject_alternative_name().ok().flatten();
        extension
            .into_iter()
            .flat_map(|san| &san.value.general_names)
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

    /// Returns the subject key identifier, by which the certificates that this one signs refer to it.
    pub(crate) fn key_id(&self) -> Option<&[u8]> {
        self.0
            .iter_extensions()
            .find_map(|extension| match extension.parsed_extension() {
                ParsedExtension::SubjectKeyIdentifier(id) => Some(id.0),
                _ => None,
            })
    }

    /// Fails unless the certificate has exactly the names that a certificate for `id` must have.
    pub(crate) fn check_names(&self, id: &SpiffeId) -> Result<()> {
        check_exact_names(self.alt_names(), id)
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
    let request = parse_signing_request(csr)?;
    request
        .verify_signature()
        .map_err(|_| error!(Invalid, "is not signed by the key that it holds"))?;
    let names = || requested_names(&request);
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

/// Like [`verify_signing_request`], for a CA that may copy more than the key from `csr`. The request must
/// have no subject, and no name but those of `id`. With the DNS name of the peering port, for example, a
/// workload's certificate could pass for a server's.
pub(crate) fn verify_request_for_copying(csr: &[u8], id: &SpiffeId) -> Result<()> {
    verify_signing_request(csr, id)?;
    let request = parse_signing_request(csr)?;
    let mut subject = request.certification_request_info.subject.iter();
    ensure!(subject.next().is_none(), Invalid, "may not have a subject");
    check_exact_names(requested_names(&request), id)
}

fn parse_signing_request(csr: &[u8]) -> Result<X509CertificationRequest<'_>> {
    ensure!(csr.len() <= 16 << 10, TooLarge, "is over 16 KiB");
    let (_, request) = X509CertificationRequest::from_der(csr)
        .map_err(|_| error!(Invalid, "is not a PKCS #10 signing request"))?;
    Ok(request)
}

fn requested_names<'a>(
    request: &'a X509CertificationRequest<'_>,
) -> impl Iterator<Item = &'a GeneralName<'a>> {
    let extensions = request.requested_extensions().into_iter().flatten();
    extensions.flat_map(|extension| match extension {
        ParsedExtension::SubjectAlternativeName(san) => san.general_names.as_slice(),
        _ => &[],
    })
}

fn check_exact_names<'a: 'b, 'b>(
    names: impl Iterator<Item = &'b GeneralName<'a>>,
    id: &SpiffeId,
) -> Result<()> {
    let uri = id.to_string();
    let dns_name = dns_name(id);
    let mut wanted = vec![GeneralName::URI(&uri)];
    wanted.extend(dns_name.as_deref().map(GeneralName::DNSName));
    let names: Vec<_> = names.collect();
    ensure!(
        names.len() == wanted.len() && wanted.iter().all(|name| names.contains(&name)),
        Invalid,
        "must have {} and no other name",
        Vec::from_iter([uri.as_str()].into_iter().chain(dns_name.as_deref())).join(" and ")
    );
    Ok(())
}

/// Returns the trust domain that a CA certificate in `chain` names, if any does.
pub(crate) fn trust_domain_in(chain: &[CertificateDer<'_>]) -> Option<TrustDomain> {
    chain.iter().find_map(|der| {
        let parsed = ParsedCertificate::new(der).ok()?;
        parsed
            .uris()
            .find_map(|uri| uri.strip_prefix("spiffe://")?.parse().ok())
    })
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
    if let Some(name) = dns_name(id) {
        names.push(SanType::DnsName(name.try_into().map_err(signing_error)?));
    }
    Ok(names)
}

/// Returns the DNS name in the certificate of `id`. Only a server has one, for its peering port.
pub(crate) fn dns_name(id: &SpiffeId) -> Option<String> {
    (*id.principal() == Principal::Server)
        .then(|| sni::peering_server_name(id.datacenter(), id.trust_domain()))
}

pub(crate) fn signing_error(cause: rcgen::Error) -> Error {
    error!(Internal, "cannot make a certificate: {cause}")
}
