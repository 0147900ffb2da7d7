//! [`Authority`], a certificate authority with one fixed key.

use std::{fmt, sync::Arc, time::Duration};

use rustls_pki_types::CertificateDer;

use super::{
    request::{check_id, verify_issued},
    signing::{CaKeyPair, LEAF_TTL, SigningCa},
};
use crate::{
    mesh::issuer::signing_request,
    model::{Datacenter, IdMapping, Partition, SpiffeId, TrustDomain, spiffe::Principal},
    parts::identity::{CertificateRequest, Identity, IssuedCertificate},
    runtime::{
        BoxFuture, clock,
        error::{ErrorKind, Result, ResultExt, ensure, error},
        ready,
        secret::Secret,
        watch::Watch,
    },
    tls::{bundle::TrustBundle, certificate},
};

const HOUR: Duration = Duration::from_secs(3600);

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
    ca: SigningCa,
    leaf_ttl: Duration,
}

/// Settings for an [`Authority`].
#[derive(Debug)]
#[must_use]
pub struct AuthorityBuilder {
    datacenter: String,
    trust_domain: Option<String>,
    id_mapping: IdMapping,
    existing: Option<CaKeyPair>,
    leaf_ttl: Duration,
}

impl Authority {
    /// Starts building an authority for the cluster called `datacenter`.
    pub fn builder(datacenter: &str) -> AuthorityBuilder {
        AuthorityBuilder {
            datacenter: datacenter.into(),
            trust_domain: None,
            id_mapping: IdMapping::default(),
            existing: None,
            leaf_ttl: LEAF_TTL,
        }
    }

    /// Issues a leaf for `request`, and returns it followed by the intermediates.
    fn sign(&self, request: &CertificateRequest) -> Result<Vec<CertificateDer<'static>>> {
        let signer = &*self.0;
        check_id(&request.id, &signer.datacenter, &signer.roots.get())?;
        signer.ca.sign_leaf(request, signer.leaf_ttl)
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
        verify_issued(&chain, &roots, clock::now())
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
            key: Some(Secret::new(key.into())),
        });
        self
    }

    /// Sets the trust domain. The default is the `spiffe://` name in the existing chain, or a
    /// random `<uuid>.consul` for a new root.
    pub fn trust_domain(mut self, trust_domain: &str) -> Self {
        self.trust_domain = Some(trust_domain.into());
        self
    }

    /// Gives services the SPIFFE IDs of `id_mapping`, instead of IDs in Consul's form.
    pub fn id_mapping(mut self, id_mapping: IdMapping) -> Self {
        self.id_mapping = id_mapping;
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
            id_mapping,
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
        let ca = key_pair.signing_ca()?;
        let ca = ca.ok_or_else(|| error!(Internal, "the authority has no key"))?;
        let trust_domain = trust_domain.or_else(|| certificate::trust_domain_in(ca.chain()));
        let trust_domain = trust_domain.ok_or_else(|| {
            error!(
                Invalid,
                "is required, because the chain has no spiffe:// name"
            )
            .at("trust_domain")
        })?;
        let roots = TrustBundle::new(trust_domain, ca.split_chain().1.to_vec())?;
        Ok(Signer {
            datacenter,
            roots: Watch::fixed(roots.with_id_mapping(id_mapping)),
            ca,
            leaf_ttl,
        })
    }
}

impl fmt::Debug for Authority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Authority")
            .field("datacenter", &self.0.datacenter)
            .field("roots", &self.0.roots)
            .finish_non_exhaustive()
    }
}
