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
    partitions: Option<AllowedPartitions>,
    cache: ChainCache,
}

#[derive(Debug, PartialEq)]
struct AllowedPartitions {
    /// The partition of the workload that does the verifying.
    own: Partition,
    /// The other partitions of the local cluster that are accepted.
    others: BTreeSet<Partition>,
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
    verified_at: UnixTime,
}

impl Trust {
    pub(crate) fn new(local: &TrustBundle, bundles: &[PeerBundle]) -> Self {
        let mut peers = HashMap::new();
        for peer in bundles {
            let key = (
                peer.bundle.trust_domain().clone(),
                peer.exported_partition.clone(),
            );
            peers
                .entry(key)
                .and_modify(|existing| *existing = None)
                .or_insert_with(|| Some(peer.clone()));
        }
        Self {
            local: local.clone(),
            peers,
            partitions: None,
            cache: ChainCache::new(),
        }
    }

    /// Of our own cluster, lets in only `home`, `siblings` and the partitions that are peers.
    pub(crate) fn within(self, own: &Partition, others: BTreeSet<Partition>) -> Self {
        Self {
            partitions: Some(AllowedPartitions {
                own: own.clone(),
                others,
            }),
            cache: ChainCache::new(),
            ..self
        }
    }

    pub(crate) fn verify(
        &self,
        chain: &[CertificateDer<'_>],
        side: Side,
        now: UnixTime,
    ) -> Result<Verified> {
        if let Some(cached) = self.cache.get(chain, side, now) {
            return Ok(Verified::new(cached, now));
        }
        let verified = Verified::new(self.parse_chain(chain, side)?, now);
        verified.verify_against(&verified.chain.bundle)?;
        self.cache.insert(&verified.chain, now);
        Ok(verified)
    }

    /// Names the holder of a chain that a handshake has just verified against this very value.
    pub(super) fn identify_verified(
        &self,
        chain: &[CertificateDer<'_>],
        side: Side,
        now: UnixTime,
    ) -> Result<Verified> {
        Ok(Verified::new(
            self.cache
                .get(chain, side, now)
                .map_or_else(|| self.parse_chain(chain, side), Ok)?,
            now,
        ))
    }

    fn parse_chain(&self, chain: &[CertificateDer<'_>], side: Side) -> Result<Arc<VerifiedChain>> {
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
        if !bundle.contains_all_roots_of(&verified.bundle.load()) {
            verified.verify_against(bundle)?;
            verified.bundle.store(Arc::new(bundle.clone()));
        }
        Ok(())
    }

    pub(crate) fn voucher(&self, id: &SpiffeId) -> Result<(Option<&PeerName>, &TrustBundle)> {
        let find_peer = || {
            self.peers
                .get(&(id.trust_domain().clone(), id.partition().clone()))?
                .as_ref()
        };
        if id.trust_domain() != self.local.trust_domain() {
            return find_peer()
                .map(|peer| (Some(&peer.peer), &peer.bundle))
                .ok_or_else(|| {
                    error!(
                        Untrusted,
                        "{id} is neither from this cluster nor from a peer that shares this service"
                    )
                });
        }
        let Some(allowed) = self
            .partitions
            .as_ref()
            .filter(|allowed| allowed.own != *id.partition())
        else {
            return Ok((None, &self.local));
        };
        // A partition that is a peer is still checked against our own roots, whatever it has sent.
        let peer = find_peer().map(|peer| &peer.peer);
        let is_allowed = peer.is_some() || allowed.others.contains(id.partition());
        ensure!(
            is_allowed,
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
    fn new(chain: Arc<VerifiedChain>, verified_at: UnixTime) -> Self {
        Self {
            bundle: ArcSwap::new(chain.bundle.clone()),
            chain,
            verified_at,
        }
    }

    pub(crate) fn chain(&self) -> Arc<VerifiedChain> {
        self.chain.clone()
    }

    pub(crate) fn leaf(&self) -> Option<&CertificateDer<'static>> {
        self.certificates.first()
    }

    fn verify_against(&self, bundle: &TrustBundle) -> Result<()> {
        let usage = match self.side {
            Side::Client => KeyUsage::client_auth(),
            Side::Server => KeyUsage::server_auth(),
        };
        let Some((leaf, intermediates)) = self.certificates.split_first() else {
            return Err(error!(Untrusted, "no certificate was presented"));
        };
        let result = EndEntityCert::try_from(leaf).and_then(|leaf| {
            leaf.verify_for_usage(
                provider::algorithms().all,
                bundle.anchors(),
                intermediates,
                self.verified_at,
                usage,
                None,
                None,
            )
            .map(drop)
        });
        result.map_err(|cause| match cause {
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
