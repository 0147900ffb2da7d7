//! Makes roots, leaves and cross-signed certificates. They have the same fields and extensions as those
//! from Consul's built-in CA.

use std::time::{Duration, SystemTime};

use aws_lc_rs::digest;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyIdMethod, KeyPair, KeyUsagePurpose, PublicKeyData, SanType, SigningKey,
    SubjectPublicKeyInfo,
};
use rustls_pki_types::CertificateDer;
use serde::{Deserialize, Serialize};

use crate::{
    model::TrustDomain,
    parts::identity::CertificateRequest,
    runtime::{
        clock,
        error::{Result, ResultExt, ensure, error},
        secret::Secret,
    },
    tls::{
        certificate,
        certificate::{ParsedCertificate, signing_error, subject_alt_names},
        pem,
    },
};

/// The default lifetime of a leaf: 72 hours, as in Consul.
pub(crate) const LEAF_TTL: Duration = Duration::from_secs(72 * 3600);
/// The lifetime of a root: ten years, as in Consul.
pub(crate) const ROOT_TTL: Duration = Duration::from_secs(87_600 * 3600);
/// How far a certificate's start is set in the past, so that a verifier whose clock is behind
/// accepts it. Verifiers make no allowance of their own for clock skew.
const BACKDATING: Duration = Duration::from_secs(60);

/// A CA's certificate chain and private key, in PEM. The signing certificate comes first.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct CaKeyPair {
    /// The certificate chain. It is treated as a secret too, because one PEM file often holds both
    /// chain and key.
    pub(super) chain: Secret,
    /// The key, or `None` if an external CA holds it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) key: Option<Secret>,
}

/// A CA certificate with its key, ready to sign.
pub(super) struct SigningCa {
    /// The chain from the signing certificate up to the root. It is not empty.
    chain: Vec<CertificateDer<'static>>,
    key: KeyPair,
    /// The signing certificate's subject, in DER.
    name: Vec<u8>,
    key_id: Option<Vec<u8>>,
    /// The earliest expiry in the chain. No certificate that this CA signs is valid beyond this time.
    not_after: SystemTime,
}

impl CaKeyPair {
    /// Generates a key and a self-signed root, named in the style of Consul's roots.
    pub(super) fn new_root(trust_domain: &TrustDomain) -> Result<Self> {
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).map_err(signing_error)?;
        let domain_prefix: String = trust_domain.as_str().chars().take(8).collect();
        let name = format!(
            "pri-{:07x}.consul.ca.{domain_prefix}.consul",
            random_53_bits() >> 25
        );
        Self::self_signed(trust_domain, &name, &key)
    }

    /// Returns the root of an external CA, which has no key here.
    pub(super) fn external(root: &CertificateDer<'_>) -> Self {
        Self {
            chain: Secret::new(certificate::to_pem(root)),
            key: None,
        }
    }

    pub(super) fn certificates(&self) -> Result<Vec<CertificateDer<'static>>> {
        pem::certificates_from_pem(self.chain.expose()).at("chain")
    }

    /// Parses the chain and the key. Returns `None` if an external CA holds the key.
    pub(super) fn signing_ca(&self) -> Result<Option<SigningCa>> {
        let parse = |key| SigningCa::new(self.certificates()?, key);
        self.key.as_ref().map(parse).transpose()
    }

    fn self_signed(trust_domain: &TrustDomain, name: &str, key: &KeyPair) -> Result<Self> {
        let mut params = root_params(trust_domain, key)?;
        params.distinguished_name.push(DnType::CommonName, name);
        let root = params.self_signed(key).map_err(signing_error)?;
        Ok(Self {
            chain: Secret::new(certificate::to_pem(root.der())),
            key: Some(Secret::new(key.serialize_pem())),
        })
    }
}

impl SigningCa {
    /// `chain` starts with the certificate of `key`, and ends with the root.
    pub(super) fn new(chain: Vec<CertificateDer<'static>>, key: &Secret) -> Result<Self> {
        let parsed = chain.iter().map(|der| ParsedCertificate::new(der));
        let parsed = parsed.collect::<Result<Vec<_>>>()?;
        ensure!(
            parsed.iter().all(ParsedCertificate::may_sign),
            Invalid.at("chain"),
            "holds a certificate that may not sign others"
        );
        let key = private_key(key).at("key")?;
        let own = parsed
            .first()
            .filter(|first| first.public_key_info() == key.subject_public_key_info())
            .ok_or_else(|| {
                error!(
                    Invalid,
                    "does not belong to the first certificate of the chain"
                )
                .at("key")
            })?;
        let expiries = parsed.iter().map(ParsedCertificate::not_after);
        Ok(Self {
            name: own.0.subject().as_raw().into(),
            key_id: own.key_id().map(Vec::from),
            not_after: expiries.fold(own.not_after(), SystemTime::min),
            chain,
            key,
        })
    }

    pub(super) fn chain(&self) -> &[CertificateDer<'static>] {
        &self.chain
    }

    /// Returns the chain without its last certificate, and that certificate, which is the root.
    pub(super) fn split_chain(&self) -> (&[CertificateDer<'static>], &[CertificateDer<'static>]) {
        self.chain.split_at(self.chain.len() - 1)
    }

    pub(super) fn check_not_expired(&self) -> Result<()> {
        ensure!(
            clock::now() < self.not_after,
            Internal,
            "the certificate authority has expired"
        );
        Ok(())
    }

    /// Issues a leaf that lasts for `ttl`, and returns it followed by the intermediates. Only the public
    /// key is taken from the CSR.
    pub(super) fn sign_leaf(
        &self,
        request: &CertificateRequest,
        ttl: Duration,
    ) -> Result<Vec<CertificateDer<'static>>> {
        self.check_not_expired()?;
        let now = clock::now();
        let key = certificate::verify_signing_request(&request.csr, &request.id).at("CSR")?;
        let key = SubjectPublicKeyInfo::from_der(key)
            .map_err(|cause| error!(Invalid, "has an unusable key: {cause}").at("CSR"))?;

        // The leaf has no subject and no DNS name, because with either of them Envoy would fail to
        // match the intentions for a caller from a peer.
        let mut params = common_params(&key, now, (now + ttl).min(self.not_after));
        params.subject_alt_names = subject_alt_names(&request.id)?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![
            KeyUsagePurpose::DigitalSignature,
            KeyUsagePurpose::KeyEncipherment,
            KeyUsagePurpose::DataEncipherment,
            KeyUsagePurpose::KeyAgreement,
        ];
        params.extended_key_usages = vec![
            ExtendedKeyUsagePurpose::ClientAuth,
            ExtendedKeyUsagePurpose::ServerAuth,
        ];
        let leaf = self.sign(params, &key, None)?;
        Ok([&[leaf], self.split_chain().0].concat())
    }

    /// Signs `root` as an intermediate under this CA, and returns it in PEM. The result lets a verifier
    /// that trusts only this CA accept the leaves under `root`.
    pub(super) fn cross_sign(
        &self,
        root: &CertificateDer<'_>,
        trust_domain: &TrustDomain,
    ) -> Result<String> {
        let root = ParsedCertificate::new(root)?;
        let key = SubjectPublicKeyInfo::from_der(root.public_key_info()).map_err(signing_error)?;
        let mut params = root_params(trust_domain, &key)?;
        params.not_after = root.not_after().min(self.not_after).into();
        if let Some(key_id) = root.key_id() {
            params.key_identifier_method = KeyIdMethod::PreSpecified(key_id.into());
        }
        // rcgen would take a certificate without a subject for a leaf. The real name replaces this one.
        params.distinguished_name.push(DnType::CommonName, "root");
        let bridge = self.sign(params, &key, Some(root.0.subject().as_raw()))?;
        Ok(certificate::to_pem(&bridge))
    }

    /// Issues this root again, with the same name and key, for another ten years. Existing leaves stay
    /// valid under the new root.
    pub(super) fn renewed(&self, trust_domain: &TrustDomain) -> Result<CaKeyPair> {
        let root = ParsedCertificate::new(&self.chain[0])?;
        let mut names = root.0.subject().iter_common_name();
        let name = names.find_map(|name| name.as_str().ok());
        let name = name.ok_or_else(|| error!(Internal, "the root has no common name"))?;
        CaKeyPair::self_signed(trust_domain, name, &self.key)
    }

    /// Signs a certificate for `key`. `subject` is a name in DER, which replaces the one in `params`.
    ///
    /// A verifier compares names byte for byte, and rcgen cannot write every name: it keeps one value for
    /// each attribute, whereas a company's CA is often `DC=example, DC=corp, CN=…`. So rcgen only lays the
    /// certificate out, and the names are copied in before it is signed.
    fn sign(
        &self,
        mut params: CertificateParams,
        key: &impl PublicKeyData,
        subject: Option<&[u8]>,
    ) -> Result<CertificateDer<'static>> {
        // The positions of the two names in a `TBSCertificate`, by RFC 5280, section 4.1.
        const ISSUER: usize = 3;
        const SUBJECT: usize = 5;

        let mut issuer = CertificateParams::default();
        params.use_authority_key_identifier_extension = self.key_id.is_some();
        if let Some(key_id) = &self.key_id {
            issuer.key_identifier_method = KeyIdMethod::PreSpecified(key_id.clone());
        }
        let draft = params.signed_by(key, &Issuer::new(issuer, Unsigned(&self.key)));
        let parts = split_sequence(draft.map_err(signing_error)?.der())?;
        let mut fields = split_sequence(&parts[0])?;
        fields[ISSUER].clone_from(&self.name);
        if let Some(subject) = subject {
            fields[SUBJECT] = subject.into();
        }
        let body = join_sequence(&fields);
        let signature = self.key.sign(&body).map_err(signing_error)?;
        let signature = yasna::construct_der(|writer| {
            writer.write_bitvec_bytes(&signature, signature.len() * 8)
        });
        Ok(join_sequence(&[body, parts[1].clone(), signature]).into())
    }
}

/// A key that names its algorithm in a certificate, but leaves the signature empty.
struct Unsigned<'a>(&'a KeyPair);

impl PublicKeyData for Unsigned<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0.der_bytes()
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        self.0.algorithm()
    }
}

impl SigningKey for Unsigned<'_> {
    fn sign(&self, _: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        Ok(Vec::new())
    }
}

fn split_sequence(der: &[u8]) -> Result<Vec<Vec<u8>>> {
    yasna::parse_der(der, |reader| {
        reader.collect_sequence_of(|item| item.read_der())
    })
    .map_err(|cause| error!(Internal, "cannot make a certificate: {cause}"))
}

fn join_sequence(items: &[Vec<u8>]) -> Vec<u8> {
    yasna::construct_der(|writer| {
        writer.write_sequence(|writer| {
            for item in items {
                writer.next().write_der(item);
            }
        });
    })
}

/// Returns the parameters of a root that is valid from now for [`ROOT_TTL`], except for its name.
fn root_params(trust_domain: &TrustDomain, key: &impl PublicKeyData) -> Result<CertificateParams> {
    let now = clock::now();
    let mut params = common_params(key, now, now + ROOT_TTL);
    // The root has no name constraint, because under a URI constraint webpki rejects every leaf,
    // even a leaf that matches.
    params.subject_alt_names = vec![SanType::URI(
        format!("spiffe://{trust_domain}")
            .try_into()
            .map_err(signing_error)?,
    )];
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![
        KeyUsagePurpose::DigitalSignature,
        KeyUsagePurpose::KeyCertSign,
        KeyUsagePurpose::CrlSign,
    ];
    Ok(params)
}

/// Returns the parameters that roots and leaves have in common.
fn common_params(
    key: &impl PublicKeyData,
    now: SystemTime,
    not_after: SystemTime,
) -> CertificateParams {
    let key_id = digest::digest(&digest::SHA256, &key.subject_public_key_info());
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    // The serial number is random rather than a counter, so that issuing needs no write to the
    // store.
    params.serial_number = Some(random_53_bits().max(1).into());
    params.not_before = (now - BACKDATING).into();
    params.not_after = not_after.into();
    params.key_identifier_method = KeyIdMethod::PreSpecified(key_id.as_ref().to_vec());
    params.use_authority_key_identifier_extension = true;
    params
}

/// Returns 53 random bits, which is the most that every JSON parser holds exactly in a number.
fn random_53_bits() -> u64 {
    let (_, bits) = uuid::Uuid::new_v4().as_u64_pair();
    bits & ((1 << 53) - 1)
}

fn private_key(pem: &Secret) -> Result<KeyPair> {
    let der = pem::key_from_pem(pem)?;
    KeyPair::try_from(&der).map_err(|_| {
        error!(
            Invalid,
            "is not an ECDSA, Ed25519 or RSA key, or has under 2048 bits for RSA"
        )
    })
}
