//! The built-in certificate authority. Its certificates have the same fields and extensions as
//! those from Consul's built-in CA.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use aws_lc_rs::digest;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyIdMethod, KeyPair, KeyUsagePurpose, PublicKeyData, SanType, SubjectPublicKeyInfo,
};
use rustls_pki_types::CertificateDer;
use serde::{Deserialize, Serialize};

use crate::{
    mesh::renewal::signing_request,
    model::{Datacenter, Partition, SpiffeId, TrustDomain, spiffe::Principal},
    parts::identity::{CertificateRequest, Identity, IssuedCertificate},
    runtime::{
        BoxFuture, clock,
        error::{ErrorKind, Result, ResultExt, ensure, error},
        ready,
        secret::Secret,
        watch::Watch,
    },
    tls::{
        bundle::TrustBundle,
        certificate,
        certificate::{ParsedCertificate, signing_error, subject_alt_names},
        pem, provider,
        trust::{Side, Trust},
    },
};

const HOUR: Duration = Duration::from_secs(3600);
/// The default lifetime of a leaf: 72 hours, as in Consul.
pub(crate) const LEAF_TTL: Duration = Duration::from_secs(72 * 3600);
/// The lifetime of a root: ten years, as in Consul.
pub(crate) const ROOT_TTL: Duration = Duration::from_secs(87_600 * 3600);
/// How far a certificate's start is set in the past, so that a verifier whose clock is behind
/// accepts it. Verifiers make no allowance of their own for clock skew.
const BACKDATING: Duration = Duration::from_secs(60);

/// A certificate authority for one cluster: the built-in [`Identity`].
///
/// By default a cluster creates its own authority and keeps it in its store. To sign under a root
/// or an intermediate that you already have, build an `Authority` and pass it to
/// [`ClusterBuilder::identity`](crate::ClusterBuilder::identity).
///
/// ```no_run
/// # async fn run(chain: &str, key: &str) -> meshpact::Result<()> {
/// use meshpact::{Cluster, parts::Authority};
///
/// let authority = Authority::builder("east")
///     .existing(chain, key)
///     .trust_domain("east.example")
///     .build()?;
/// let cluster = Cluster::builder("east").identity(authority).start().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Authority(Arc<Signer>);

/// The key, the chain and the settings with which an [`Authority`] issues leaves.
struct Signer {
    datacenter: Datacenter,
    roots: Watch<TrustBundle>,
    issuer: Issuer<'static, KeyPair>,
    /// The certificates that are sent after each leaf: the chain from the signing certificate up to
    /// but excluding the root, and then any bridges (new roots that are cross-signed by the roots
    /// before them).
    intermediates: Vec<CertificateDer<'static>>,
    /// The earliest expiry in the chain. No leaf is valid beyond this time.
    not_after: SystemTime,
    leaf_ttl: Duration,
}

/// Settings for an [`Authority`].
#[derive(Debug)]
#[must_use]
pub struct AuthorityBuilder {
    datacenter: String,
    trust_domain: Option<String>,
    existing: Option<CaKeyPair>,
    leaf_ttl: Duration,
}

/// A CA's certificate chain and private key, in PEM. The signing certificate comes first.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct CaKeyPair {
    /// The certificate chain. It is treated as a secret too, because one PEM file often holds both
    /// chain and key.
    pub(crate) chain: Secret,
    key: Secret,
}

impl Authority {
    /// Starts building an authority for the cluster called `datacenter`.
    pub fn builder(datacenter: &str) -> AuthorityBuilder {
        AuthorityBuilder {
            datacenter: datacenter.into(),
            trust_domain: None,
            existing: None,
            leaf_ttl: LEAF_TTL,
        }
    }

    /// Creates an authority that signs with `key_pair`, and appends `bridges` to every leaf's
    /// chain. A bridge is a new root cross-signed by the root before it.
    pub(super) fn with_bridges(
        datacenter: &Datacenter,
        key_pair: &CaKeyPair,
        bridges: Vec<CertificateDer<'static>>,
    ) -> Result<Self> {
        let existing = Some(key_pair.clone());
        let mut signer = AuthorityBuilder {
            existing,
            ..Self::builder(datacenter.as_str())
        }
        .build_signer()?;
        signer.intermediates.extend(bridges);
        Ok(Self(Arc::new(signer)))
    }

    /// Returns the trust bundle that holds only the root under which this authority signs.
    pub(super) fn signing_bundle(&self) -> Arc<TrustBundle> {
        self.0.roots.get()
    }

    /// Signs the root of `other` as an intermediate under this authority, and returns it in PEM.
    /// The result lets a verifier that trusts only this authority accept the leaves of `other`.
    pub(super) fn cross_sign(&self, other: &CaKeyPair) -> Result<String> {
        let (mut params, key) = other.root_params(self.signing_bundle().trust_domain())?;
        params.not_after = params.not_after.min(self.0.not_after.into());
        Ok(certificate::to_pem(
            params
                .signed_by(&key, &self.0.issuer)
                .map_err(signing_error)?
                .der(),
        ))
    }

    /// Issues a leaf for `request`, and returns it followed by the intermediates.
    pub(crate) fn sign(
        &self,
        request: &CertificateRequest,
    ) -> Result<Vec<CertificateDer<'static>>> {
        let signer = &*self.0;
        let id = &request.id;
        let now = clock::now();
        let roots = signer.roots.get();
        let is_in_this_cluster =
            id.trust_domain() == roots.trust_domain() && *id.datacenter() == signer.datacenter;
        ensure!(
            is_in_this_cluster,
            Denied,
            "{id} is not in the datacenter {} of {}",
            signer.datacenter,
            roots.trust_domain()
        );
        if let Some(service) = id.service() {
            service.check_mesh_name()?;
        }
        ensure!(
            now < signer.not_after,
            Internal,
            "the certificate authority has expired"
        );
        let key = certificate::verify_signing_request(&request.csr, id).at("CSR")?;
        let key = SubjectPublicKeyInfo::from_der(key)
            .map_err(|cause| error!(Invalid, "has an unusable key: {cause}").at("CSR"))?;

        // The leaf has no subject and no DNS name, because with either of them Envoy would fail to
        // match the intentions for a caller from a peer.
        let mut params = common_params(&key, now, (now + signer.leaf_ttl).min(signer.not_after));
        params.subject_alt_names = subject_alt_names(id)?;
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
        let leaf = params
            .signed_by(&key, &signer.issuer)
            .map_err(signing_error)?;
        Ok([&[leaf.into()], signer.intermediates.as_slice()].concat())
    }

    /// Issues a leaf and verifies it, so that a wrong chain or key fails now rather than at a
    /// handshake.
    fn self_test(&self) -> Result<()> {
        let roots = self.0.roots.get();
        let id = SpiffeId::new(
            roots.trust_domain(),
            &Partition::default(),
            &self.0.datacenter,
            Principal::Gateway,
        );
        let (request, _key) = signing_request(&id)?;
        let chain = self.sign(&request)?;
        Trust::new(&roots, &[])
            .verify(&chain, Side::Server, provider::now())
            .map(drop)
    }
}

impl Identity for Authority {
    fn roots(&self) -> BoxFuture<'_, Result<Watch<TrustBundle>>> {
        ready(Ok(self.0.roots.clone()))
    }

    fn issue(&self, request: CertificateRequest) -> BoxFuture<'_, Result<IssuedCertificate>> {
        ready(self.sign(&request).map(IssuedCertificate::new))
    }
}

impl AuthorityBuilder {
    /// Signs with an existing certificate authority instead of a new root.
    ///
    /// `chain` is PEM, with the signing certificate first. Its last certificate becomes the root
    /// that workloads and peers trust, so anyone who can sign under that root can issue identities
    /// for this cluster. `key` is the first certificate's PEM key: PKCS #8, SEC1 or PKCS #1.
    pub fn existing(mut self, chain: &str, key: &str) -> Self {
        self.existing = Some(CaKeyPair {
            chain: Secret::new(chain.into()),
            key: Secret::new(key.into()),
        });
        self
    }

    /// Sets the trust domain. The default is the `spiffe://` name in the existing chain, or a
    /// random `<uuid>.consul` for a new root.
    pub fn trust_domain(mut self, trust_domain: &str) -> Self {
        self.trust_domain = Some(trust_domain.into());
        self
    }

    /// Sets how long a workload's certificate is valid: from 1 hour to 1 year. The default is 72
    /// hours.
    pub fn leaf_ttl(mut self, ttl: Duration) -> Self {
        self.leaf_ttl = ttl;
        self
    }

    /// Builds the authority.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if a setting is invalid, or if a certificate issued with these settings
    /// does not verify.
    pub fn build(self) -> Result<Authority> {
        let authority = Authority(Arc::new(self.build_signer()?));
        authority
            .self_test()
            .map_err(|error| error.with_kind(ErrorKind::Invalid).at("chain"))?;
        Ok(authority)
    }

    /// Validates the settings and builds the signer. Generates a new root unless an existing CA was
    /// supplied.
    fn build_signer(self) -> Result<Signer> {
        let Self {
            datacenter,
            trust_domain,
            existing,
            leaf_ttl,
        } = self;
        ensure!(
            (HOUR..=8760 * HOUR).contains(&leaf_ttl),
            Invalid.at("leaf_ttl"),
            "must be from 1 hour to 1 year"
        );
        let datacenter = datacenter.parse().at("datacenter")?;
        let trust_domain = trust_domain
            .as_deref()
            .map(str::parse::<TrustDomain>)
            .transpose()
            .at("trust_domain")?;
        let key_pair = match existing {
            Some(key_pair) => key_pair,
            None => CaKeyPair::new_root(&trust_domain.clone().unwrap_or_else(TrustDomain::random))?,
        };
        let chain = pem::certificates_from_pem(key_pair.chain.expose()).at("chain")?;
        let parsed = chain
            .iter()
            .map(|der| ParsedCertificate::new(der))
            .collect::<Result<Vec<_>>>()?;
        ensure!(
            parsed.iter().all(ParsedCertificate::may_sign),
            Invalid.at("chain"),
            "holds a certificate that may not sign others"
        );
        let domain_in_chain = || {
            parsed
                .iter()
                .flat_map(ParsedCertificate::uris)
                .find_map(|uri| uri.strip_prefix("spiffe://")?.parse().ok())
        };
        let trust_domain = trust_domain.or_else(domain_in_chain).ok_or_else(|| {
            error!(
                Invalid,
                "is required, because the chain has no spiffe:// name"
            )
            .at("trust_domain")
        })?;
        let key = private_key(&key_pair.key).at("key")?;
        let key_matches = parsed
            .first()
            .is_some_and(|first| first.public_key_info() == key.subject_public_key_info());
        ensure!(
            key_matches,
            Invalid.at("key"),
            "does not belong to the first certificate of the chain"
        );
        let not_after = parsed
            .iter()
            .map(ParsedCertificate::not_after)
            .min()
            .unwrap_or(SystemTime::UNIX_EPOCH);
        let issuer = Issuer::from_ca_cert_der(&chain[0], key)
            .map_err(|cause| error!(Invalid, "{cause}").at("chain"))?;
        let (intermediates, root) = chain.split_at(chain.len() - 1);
        let roots = Watch::fixed(TrustBundle::new(trust_domain, root.to_vec())?);
        Ok(Signer {
            datacenter,
            roots,
            issuer,
            intermediates: intermediates.to_vec(),
            not_after,
            leaf_ttl,
        })
    }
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
        Self::self_signed(&root_params(trust_domain, &name, &key)?, &key)
    }

    /// Issues a new root with the same name and key for another ten years. Existing leaves stay
    /// valid under the new root.
    pub(crate) fn renewed(&self, trust_domain: &TrustDomain) -> Result<Self> {
        let (params, key) = self.root_params(trust_domain)?;
        Self::self_signed(&params, &key)
    }

    /// Returns the parameters and the key with which to issue this root again.
    fn root_params(&self, trust_domain: &TrustDomain) -> Result<(CertificateParams, KeyPair)> {
        let chain = pem::certificates_from_pem(self.chain.expose())?;
        let key = private_key(&self.key)?;
        let root = ParsedCertificate::new(&chain[0])?;
        let name = root
            .0
            .subject()
            .iter_common_name()
            .find_map(|name| name.as_str().ok());
        let name = name.ok_or_else(|| error!(Internal, "the root has no common name"))?;
        Ok((root_params(trust_domain, name, &key)?, key))
    }

    fn self_signed(params: &CertificateParams, key: &KeyPair) -> Result<Self> {
        let root = params.self_signed(key).map_err(signing_error)?;
        Ok(Self {
            chain: Secret::new(certificate::to_pem(root.der())),
            key: Secret::new(key.serialize_pem()),
        })
    }
}

/// Returns the parameters of a root that has the common name `name` and is valid from now for
/// [`ROOT_TTL`].
fn root_params(trust_domain: &TrustDomain, name: &str, key: &KeyPair) -> Result<CertificateParams> {
    let now = clock::now();
    let mut params = common_params(key, now, now + ROOT_TTL);
    params.distinguished_name.push(DnType::CommonName, name);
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
    KeyPair::try_from(&der).map_err(|_| error!(Invalid, "is not an ECDSA, Ed25519 or RSA key"))
}

impl fmt::Debug for Authority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Authority")
            .field("datacenter", &self.0.datacenter)
            .field("roots", &self.0.roots)
            .finish_non_exhaustive()
    }
}
