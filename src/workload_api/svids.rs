//! Parses one update from a Workload API. No I/O.

use std::sync::Arc;

use rustls::sign::CertifiedKey;
use rustls_pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use x509_parser::{certificate::X509Certificate, prelude::FromDer};
use zeroize::Zeroizing;

use super::pb::{X509svid, X509svidResponse};
use crate::{
    model::{IdMapping, SpiffeId},
    runtime::error::{Result, ResultExt, error},
    tls::{bundle::TrustBundle, certificate::ParsedCertificate, provider},
};

/// How many of the process's IDs an error lists.
const MAX_LISTED_IDS: usize = 5;

/// The identities that a Workload API gives this process, and the roots of their trust domain.
#[derive(PartialEq)]
pub(super) struct Svids {
    svids: Vec<Arc<Svid>>,
    pub(super) roots: TrustBundle,
}

#[derive(PartialEq)]
pub(super) struct Svid {
    id: SpiffeId,
    pub(super) chain: Vec<CertificateDer<'static>>,
    pub(super) key: Zeroizing<PrivateKeyDer<'static>>,
}

impl Svids {
    /// Takes the trust domain and the roots from the first identity, which is the process's default. One
    /// malformed identity fails the whole update, because leaving it out would withdraw it.
    pub(super) fn parse(mut update: X509svidResponse, id_mapping: &IdMapping) -> Result<Self> {
        let svids = update
            .svids
            .iter_mut()
            .map(|it| Svid::parse(it).map(Arc::new));
        let svids = svids.collect::<Result<Vec<_>>>().context("an SVID")?;
        let (default, message) = svids
            .first()
            .zip(update.svids.first())
            .ok_or_else(|| error!(Denied, "it has no identity for this process"))?;
        let mut roots = split_certificates(&message.bundle).context("the trust bundle")?;
        // `Identity::roots` requires the active root to come first, and SPIRE lists the oldest first.
        if let Some(top) = default.chain.last() {
            roots.sort_by_cached_key(|root| !has_signed(root, top));
        }
        let roots = TrustBundle::new(default.id.trust_domain().clone(), roots)?;
        Ok(Self {
            svids,
            roots: roots.with_id_mapping(id_mapping.clone()),
        })
    }

    /// Returns the same roots, without any identity.
    pub(super) fn withdrawn(&self) -> Self {
        Self {
            svids: Vec::new(),
            roots: self.roots.clone(),
        }
    }

    /// Fails with `Denied` if the process does not have the identity `id`.
    pub(super) fn get(&self, id: &SpiffeId) -> Result<&Arc<Svid>> {
        self.svids
            .iter()
            .find(|svid| svid.id == *id)
            .ok_or_else(|| {
                if self.svids.is_empty() {
                    return error!(Denied, "the Workload API gives this process no identity");
                }
                let ids = self
                    .svids
                    .iter()
                    .take(MAX_LISTED_IDS)
                    .map(|svid| svid.id.to_string());
                let ids = Vec::from_iter(ids).join(", ");
                error!(
                    Denied,
                    "the Workload API gives this process only other IDs, such as {ids}"
                )
            })
    }
}

impl Svid {
    /// Moves the key out of `message`, so that no copy is left there.
    fn parse(message: &mut X509svid) -> Result<Self> {
        let key = PrivatePkcs8KeyDer::from(std::mem::take(&mut message.x509_svid_key));
        let key = Zeroizing::new(PrivateKeyDer::from(key));
        let chain = split_certificates(&message.x509_svid)?;
        let leaf = chain
            .first()
            .ok_or_else(|| error!(Invalid, "it has no certificate"))?;
        let id = ParsedCertificate::new(leaf)?.leaf_id()?;
        CertifiedKey::from_der(chain.clone(), key.clone_key(), provider::provider()).map_err(
            |_| {
                error!(
                    Invalid,
                    "the key of {id} is not its certificate's, in PKCS #8"
                )
            },
        )?;
        Ok(Self { id, chain, key })
    }
}

/// Splits DER certificates that follow one another.
fn split_certificates(mut bytes: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let mut certificates = Vec::new();
    while !bytes.is_empty() {
        let (rest, _) = X509Certificate::from_der(bytes)
            .map_err(|_| error!(Invalid, "it is not a series of DER certificates"))?;
        certificates.push(bytes[..bytes.len() - rest.len()].to_vec().into());
        bytes = rest;
    }
    Ok(certificates)
}

fn has_signed(root: &CertificateDer<'_>, certificate: &CertificateDer<'_>) -> bool {
    let parsed = ParsedCertificate::new(root)
        .ok()
        .zip(ParsedCertificate::new(certificate).ok());
    parsed.is_some_and(|(root, it)| it.0.verify_signature(Some(root.0.public_key())).is_ok())
}

/// Checks that every identity in an accepted update has a certificate, and that the update has a root.
#[cfg(fuzzing)]
#[allow(
    dead_code,
    unreachable_pub,
    reason = "not every set of features has the module `fuzzing`"
)]
pub fn fuzz(bytes: &[u8]) {
    let update = <X509svidResponse as prost::Message>::decode(bytes).unwrap_or_default();
    if let Ok(parsed) = Svids::parse(update, &IdMapping::kubernetes()) {
        assert!(!parsed.roots.roots().is_empty());
        for svid in &parsed.svids {
            assert!(parsed.get(&svid.id).is_ok_and(|it| !it.chain.is_empty()));
        }
    }
}
