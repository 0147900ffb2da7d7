//! Roots, together with the one trust domain that they vouch for.

use std::{fmt, sync::Arc, time::SystemTime};

use aws_lc_rs::digest;
use rustls_pki_types::{CertificateDer, TrustAnchor};

use super::{certificate, pem};
use crate::{
    model::{Partition, PeerName, TrustDomain},
    runtime::{
        error::{Result, each, ensure, error},
        expiry::Expiry,
    },
};

/// A trust domain and its root certificates.
#[derive(Clone, PartialEq)]
pub struct TrustBundle {
    trust_domain: TrustDomain,
    roots: Arc<[CertificateDer<'static>]>,
    anchors: Arc<[TrustAnchor<'static>]>,
}

/// The roots of one peering. They vouch for callers from that peer, and for nobody else.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PeerBundle {
    /// This cluster's name for the peer.
    pub peer: PeerName,
    /// The peer's trust domain and roots.
    pub bundle: TrustBundle,
    /// The peer's own name for the partition that it peers from.
    pub exported_partition: Partition,
    /// Whether the peering runs over loopback. Only then are its loopback addresses dialed.
    pub over_loopback: bool,
}

impl TrustBundle {
    const MAX_ROOTS: usize = 64;

    /// From 1 to 64 roots for `trust_domain`.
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
        let anchors = each("RootPEMs", &roots, |root| {
            let anchor = webpki::anchor_from_trusted_cert(root);
            let anchor =
                anchor.map_err(|cause| error!(Invalid, "cannot serve as a root: {cause}"))?;
            // webpki skips a root's dates. One that we cannot read would expire unannounced, and peers refuse it.
            certificate::ParsedCertificate::new(root).map(|_| anchor.to_owned())
        })?;
        Ok(Self {
            trust_domain,
            roots: roots.into(),
            anchors: anchors.into(),
        })
    }

    /// [`new`](Self::new) from PEM texts, each of one or more certificates.
    pub fn from_pem(trust_domain: TrustDomain, roots: &[impl AsRef<str>]) -> Result<Self> {
        Self::new(
            trust_domain,
            each("RootPEMs", roots, |pem| pem::from_pem(pem.as_ref()))?.concat(),
        )
    }

    /// The trust domain.
    pub fn trust_domain(&self) -> &TrustDomain {
        &self.trust_domain
    }

    /// The roots.
    pub fn roots(&self) -> &[CertificateDer<'static>] {
        &self.roots
    }

    /// The roots as PEM, one text each.
    pub fn to_pem(&self) -> Vec<String> {
        self.roots.iter().map(certificate::to_pem).collect()
    }

    /// Each root's ID, as Consul's API gives it, and when it expires.
    pub fn expiries(&self) -> impl Iterator<Item = Expiry> {
        self.roots.iter().filter_map(|root| {
            Some(Expiry::new(
                root_id(root),
                certificate::ParsedCertificate::new(root).ok()?.not_after(),
            ))
        })
    }

    /// A peer does not say which of its roots signs, but it is in trouble when its last one expires.
    pub(crate) fn last_expiry(&self) -> Option<SystemTime> {
        self.expiries().map(|expiry| expiry.at).max()
    }

    pub(super) fn anchors(&self) -> &[TrustAnchor<'static>] {
        &self.anchors
    }

    /// Whether whatever `earlier` vouched for is still vouched for.
    pub(super) fn contains_all_roots_of(&self, earlier: &Self) -> bool {
        Arc::ptr_eq(&self.roots, &earlier.roots)
            || earlier.roots.iter().all(|root| self.roots.contains(root))
    }
}

impl PeerBundle {
    /// The roots of `peer`'s default partition, on another machine.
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

pub(crate) fn root_id(root: &CertificateDer<'_>) -> String {
    colon_hex(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, root).as_ref())
}

pub(crate) fn colon_hex(bytes: &[u8]) -> String {
    bytes
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect::<Vec<_>>()
        .join(":")
}
