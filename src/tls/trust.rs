//! Verifying a chain against the roots of the one domain that it claims.
//!
//! webpki accepts any URI under a trusted root, so roots are never pooled: the leaf's own ID picks
//! the single bundle that may vouch for it.

use std::{
    collections::{BTreeSet, HashMap},
    ops::Deref,
    sync::Arc,
};

use arc_swap::ArcSwap;
use rustls_pki_types::{CertificateDer, UnixTime};
use webpki::{EndEntityCert, KeyUsage};

use super::{
    bundle::{PeerBundle, TrustBundle},
    certificate::ParsedCertificate,
    chain_cache::{ChainCache, VerifiedChain},
    provider,
};
use crate::{
    model::{Partition, PeerName, SpiffeId, TrustDomain},
    runtime::error::{ErrorKind, Result, ensure, error},
};

/// Whose roots are believed about which identities.
#[derive(Debug, PartialEq)]
pub(crate) struct Trust {
    local: TrustBundle,
    /// `None` where two peers claim the same identities, so that neither can pass as the other.
    peers: HashMap<(TrustDomain, Partition), Option<PeerBundle>>,
    /// Our own partition, and the others of our cluster that are let in. `None` lets in all.
    partitions: Option<(Partition, BTreeSet<Partition>)>,
    passed: ChainCache,
}

/// The end of the connection that presents a certificate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Side {
    Client,
    Server,
}

/// The holder of a chain that has been verified, with what is needed to verify it again.
#[derive(Debug)]
pub(crate) struct Verified {
    chain: Arc<VerifiedChain>,
    /// The latest bundle that the chain has passed against.
    bundle: ArcSwap<TrustBundle>,
    at: UnixTime,
}

impl Trust {
    pub(crate) fn new(local: &TrustBundle, bundles: &[PeerBundle]) -> Self {
        let mut peers = HashMap::new();
        for peer in bundles {
            let claim = (
                peer.bundle.trust_domain().clone(),
                peer.exported_partition.clone(),
            );
            peers
                .entry(claim)
                .and_modify(|taken| *taken = None)
                .or_insert_with(|| Some(peer.clone()));
        }
        Self {
            local: local.clone(),
            peers,
            partitions: None,
            passed: ChainCache::new(),
        }
    }

    /// Of our own cluster, lets in only `home`, `siblings` and the partitions that are peers.
    pub(crate) fn within(self, home: &Partition, siblings: BTreeSet<Partition>) -> Self {
        Self {
            partitions: Some((home.clone(), siblings)),
            passed: ChainCache::new(),
            ..self
        }
    }

    pub(crate) fn verify(
        &self,
        chain: &[CertificateDer<'_>],
        side: Side,
        at: UnixTime,
    ) -> Result<Verified> {
        if let Some(known) = self.passed.get(chain, side, at) {
            return Ok(Verified::new(known, at));
        }
        let verified = Verified::new(self.read(chain, side)?, at);
        verified.check_against(&verified.chain.bundle)?;
        self.passed.insert(&verified.chain, at);
        Ok(verified)
    }

    /// Names the holder of a chain that a handshake has just verified against this very value.
    pub(super) fn holder_of_verified(
        &self,
        chain: &[CertificateDer<'_>],
        side: Side,
        at: UnixTime,
    ) -> Result<Verified> {
        Ok(Verified::new(
            self.passed
                .get(chain, side, at)
                .map_or_else(|| self.read(chain, side), Ok)?,
            at,
        ))
    }

    fn read(&self, chain: &[CertificateDer<'_>], side: Side) -> Result<Arc<VerifiedChain>> {
        let leaf = chain
            .first()
            .ok_or_else(|| error!(Untrusted, "no certificate was presented"))?;
        let id = ParsedCertificate::new(leaf)
            .and_then(|leaf| leaf.leaf_id())
            .map_err(|error| error.with_kind(ErrorKind::Untrusted))?;
        let (peer, bundle) = self.voucher(&id)?;
        let certificates = chain
            .iter()
            .map(|certificate| certificate.clone().into_owned())
            .collect();
        Ok(Arc::new(VerifiedChain {
            peer: peer.cloned(),
            bundle: Arc::new(bundle.clone()),
            id,
            certificates,
            side,
        }))
    }

    /// Whether an open connection would still be believed. Its certificate may have expired since.
    pub(crate) fn still_vouches_for(&self, verified: &Verified) -> Result<()> {
        let (peer, bundle) = self.voucher(&verified.id)?;
        ensure!(
            peer == verified.peer.as_ref(),
            Untrusted,
            "{} now belongs to another peering",
            verified.id
        );
        if !bundle.keeps_all_of(&verified.bundle.load()) {
            verified.check_against(bundle)?;
            verified.bundle.store(Arc::new(bundle.clone()));
        }
        Ok(())
    }

    pub(crate) fn voucher(&self, id: &SpiffeId) -> Result<(Option<&PeerName>, &TrustBundle)> {
        let peer = || {
            self.peers
                .get(&(id.trust_domain().clone(), id.partition().clone()))?
                .as_ref()
        };
        if id.trust_domain() != self.local.trust_domain() {
            return peer()
                .map(|peer| (Some(&peer.peer), &peer.bundle))
                .ok_or_else(|| {
                    error!(
                        Untrusted,
                        "{id} is neither from this cluster nor from a peer that shares this service"
                    )
                });
        }
        let Some((_, siblings)) = self
            .partitions
            .as_ref()
            .filter(|(home, _)| home != id.partition())
        else {
            return Ok((None, &self.local));
        };
        // A partition that is a peer is still checked against our own roots, whatever it has sent.
        let peer = peer().map(|peer| &peer.peer);
        let admitted = peer.is_some() || siblings.contains(id.partition());
        ensure!(
            admitted,
            Untrusted,
            "this service is not exported to the partition of {id}"
        );
        Ok((peer, &self.local))
    }
}

impl Deref for Verified {
    type Target = VerifiedChain;

    fn deref(&self) -> &VerifiedChain {
        &self.chain
    }
}

impl Verified {
    fn new(chain: Arc<VerifiedChain>, at: UnixTime) -> Self {
        Self {
            bundle: ArcSwap::new(chain.bundle.clone()),
            chain,
            at,
        }
    }

    pub(crate) fn chain(&self) -> Arc<VerifiedChain> {
        self.chain.clone()
    }

    pub(crate) fn leaf(&self) -> Option<&CertificateDer<'static>> {
        self.certificates.first()
    }

    fn check_against(&self, bundle: &TrustBundle) -> Result<()> {
        let usage = match self.side {
            Side::Client => KeyUsage::client_auth(),
            Side::Server => KeyUsage::server_auth(),
        };
        let Some((leaf, intermediates)) = self.certificates.split_first() else {
            return Err(error!(Untrusted, "no certificate was presented"));
        };
        let checked = EndEntityCert::try_from(leaf).and_then(|leaf| {
            leaf.verify_for_usage(
                provider::algorithms().all,
                bundle.anchors(),
                intermediates,
                self.at,
                usage,
                None,
                None,
            )
            .map(drop)
        });
        checked.map_err(|cause| match cause {
            webpki::Error::CertExpired { .. } => {
                error!(Untrusted, "the certificate of {} has expired", self.id)
            }
            webpki::Error::CertNotValidYet { .. } => {
                error!(
                    Untrusted,
                    "the certificate of {} is not valid yet; check the clocks", self.id
                )
            }
            _ => error!(
                Untrusted,
                "no root of {} vouches for {} ({cause})",
                bundle.trust_domain(),
                self.id
            ),
        })
    }
}
