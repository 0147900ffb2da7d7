//! Trust bundles: a set of root certificates, together with the one trust domain that they are
//! trusted for.

use std::{fmt, sync::Arc, time::SystemTime};

use aws_lc_rs::digest;
use rustls_pki_types::{CertificateDer, TrustAnchor};

use super::{certificate, pem};
use crate::{
    model::{Datacenter, IdMapping, Partition, PeerName, ServiceKey, SpiffeId, TrustDomain},
    runtime::{
        error::{Result, ensure, error, try_map_items},
        expiry::Expiry,
    },
};

/// A trust domain, its root certificates, and the mapping between its services and their IDs.
#[derive(Clone, PartialEq)]
pub struct TrustBundle {
    trust_domain: TrustDomain,
    id_mapping: IdMapping,
    roots: Arc<[CertificateDer<'static>]>,
    /// The same roots, in the parsed form that webpki verifies against.
    anchors: Arc<[TrustAnchor<'static>]>,
}

/// The roots of one peering. They are trusted for identities from that peer only.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PeerBundle {
    /// This cluster's name for the peer.
    pub peer: PeerName,
    /// The peer's trust domain and roots.
    pub bundle: TrustBundle,
    /// The peer's own name for the partition that it peers from.
    pub exported_partition: Partition,
    /// Whether the peering stream runs over a loopback address, which means that the peer is on
    /// this machine. Only then may this cluster dial the loopback addresses that the peer supplies.
    pub over_loopback: bool,
}

impl TrustBundle {
    const MAX_ROOTS: usize = 64;

    /// Creates a bundle for `trust_domain`.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if there is no root or a root cannot be parsed, and with `TooLarge` if
    /// there are more than 64 roots.
    pub fn new(trust_domain: TrustDomain, roots: Vec<CertificateDer<'static>>) -> Result<Self> {
        ensure!(
            !roots.is_empty(),
            Invalid.at("RootPEMs"),
            "at least one root is required"
        );
        ensure!(
            roots.len() <= Self::MAX_ROOTS,
            TooLarge.at("RootPEMs"),
            "more than {} roots",
            Self::MAX_ROOTS
        );
        let anchors = try_map_items("RootPEMs", &roots, |root| {
            let anchor = webpki::anchor_from_trusted_cert(root);
            let anchor =
                anchor.map_err(|cause| error!(Invalid, "cannot serve as a root: {cause}"))?;
            // webpki ignores a root's validity period, so also require that this crate's own parser
            // accepts the root. Otherwise the root could expire without a warning, and peers would
            // reject it.
            certificate::ParsedCertificate::new(root).map(|_| anchor.to_owned())
        })?;
        Ok(Self {
            trust_domain,
            id_mapping: IdMapping::default(),
            roots: roots.into(),
            anchors: anchors.into(),
        })
    }

    /// Like [`new`](Self::new), but takes PEM texts, each of which contains one or more
    /// certificates.
    ///
    /// # Errors
    ///
    /// Fails as [`new`](Self::new) does, and with `Invalid` if a text is not PEM.
    pub fn from_pem(trust_domain: TrustDomain, roots: &[impl AsRef<str>]) -> Result<Self> {
        Self::new(
            trust_domain,
            try_map_items("RootPEMs", roots, |pem| {
                pem::certificates_from_pem(pem.as_ref())
            })?
            .concat(),
        )
    }

    /// Gives the trust domain's services the IDs of `id_mapping`, instead of IDs in Consul's form.
    ///
    /// Like the trust domain, a cluster's mapping must not change while its workloads run.
    #[must_use]
    pub fn with_id_mapping(self, id_mapping: IdMapping) -> Self {
        Self { id_mapping, ..self }
    }

    /// Returns the mapping between the trust domain's services and their IDs.
    pub fn id_mapping(&self) -> &IdMapping {
        &self.id_mapping
    }

    /// Returns the ID of `service`, which is in this trust domain's cluster `datacenter`.
    pub(crate) fn id_of(&self, datacenter: &Datacenter, service: &ServiceKey) -> Result<SpiffeId> {
        self.id_mapping
            .id_of(&self.trust_domain, datacenter, service)
    }

    /// Returns the trust domain.
    pub fn trust_domain(&self) -> &TrustDomain {
        &self.trust_domain
    }

    /// Returns the root certificates.
    pub fn roots(&self) -> &[CertificateDer<'static>] {
        &self.roots
    }

    /// Returns each root as a separate PEM text.
    pub fn to_pem(&self) -> Vec<String> {
        self.roots.iter().map(certificate::to_pem).collect()
    }

    /// Returns the expiry of each root, named by the ID that Consul's API gives the root.
    pub fn expiries(&self) -> impl Iterator<Item = Expiry> {
        self.roots.iter().filter_map(|root| {
            Some(Expiry::new(
                root_id(root),
                certificate::ParsedCertificate::new(root).ok()?.not_after(),
            ))
        })
    }

    /// Returns the latest expiry among the roots. This serves as the expiry of a peer's bundle: a
    /// peer does not say which of its roots is the active one, but its certificates certainly stop
    /// being valid when the last root expires.
    pub(crate) fn last_expiry(&self) -> Option<SystemTime> {
        self.expiries().map(|expiry| expiry.at).max()
    }

    pub(super) fn anchors(&self) -> &[TrustAnchor<'static>] {
        &self.anchors
    }

    /// Returns whether this bundle has every root of `earlier`, so that any chain that `earlier`
    /// accepted is still accepted.
    pub(super) fn contains_all_roots_of(&self, earlier: &Self) -> bool {
        Arc::ptr_eq(&self.roots, &earlier.roots)
            || earlier.roots.iter().all(|root| self.roots.contains(root))
    }
}

impl PeerBundle {
    /// Creates the bundle of a peer that peers from its default partition, and not over loopback.
    pub fn new(peer: PeerName, bundle: TrustBundle) -> Self {
        Self {
            peer,
            bundle,
            exported_partition: Partition::default(),
            over_loopback: false,
        }
    }
}

impl fmt::Debug for TrustBundle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TrustBundle")
            .field("trust_domain", &self.trust_domain)
            .field("roots", &self.roots.len())
            .finish()
    }
}

/// Returns the ID that Consul gives a root: the SHA-1 fingerprint of the certificate.
pub(crate) fn root_id(root: &CertificateDer<'_>) -> String {
    colon_hex(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, root).as_ref())
}

/// Formats `bytes` as hexadecimal pairs that are separated by colons.
pub(crate) fn colon_hex(bytes: &[u8]) -> String {
    bytes
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect::<Vec<_>>()
        .join(":")
}
