//! Verifies a certificate chain against the roots of the one trust domain that its leaf claims.
//!
//! webpki accepts any URI in a certificate that chains to a trusted root. If all roots were pooled,
//! one peer could issue certificates for another's identities. So the leaf's SPIFFE ID selects a
//! single bundle, and the chain is verified against that bundle only.

use std::{
    borrow::Cow,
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
    model::{IdMapping, Partition, PeerName, SpiffeId, TrustDomain},
    runtime::error::{Error, ErrorKind, Result, ensure, error},
};

/// Maps each identity to the roots that are trusted to issue it.
#[derive(Debug, PartialEq)]
pub(crate) struct Trust {
    /// This cluster's own trust domain and roots.
    local: TrustBundle,
    /// The bundle of each peer, by the trust domain and partition that it claims. The value is
    /// `None` if two peers make the same claim, so that neither can impersonate the other.
    peers: HashMap<(TrustDomain, Partition), Option<PeerBundle>>,
    /// The ID mapping of each peer's trust domain. Peers that are partitions of one cluster share a
    /// trust domain. The value is `None` if they disagree, because an ID could then belong to either.
    peer_mappings: HashMap<TrustDomain, Option<IdMapping>>,
    /// Which partitions of the local cluster are accepted. `None` accepts them all.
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

/// An identity that is trusted, provided that its certificate is from `bundle`.
pub(crate) struct TrustedId<'a> {
    /// The identity, as resolved by the mapping of its trust domain.
    pub(crate) id: Cow<'a, SpiffeId>,
    /// The peering that the identity belongs to, or `None` if the identity is local.
    pub(crate) peer: Option<&'a PeerName>,
    bundle: &'a TrustBundle,
}

/// The end of the connection that presents a certificate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Side {
    Client,
    Server,
}

/// A verified chain on one connection, with what is needed to verify it again when the roots
/// change.
#[derive(Debug)]
pub(crate) struct Verified {
    chain: Arc<VerifiedChain>,
    /// The most recent bundle that the chain was verified against.
    bundle: ArcSwap<TrustBundle>,
    /// The time of the handshake. Later checks use this time too, so that an open connection
    /// outlives the expiry of its certificate.
    verified_at: UnixTime,
}

impl Trust {
    pub(crate) fn new(local: &TrustBundle, bundles: &[PeerBundle]) -> Self {
        let mut peers = HashMap::new();
        let mut peer_mappings = HashMap::new();
        for peer in bundles {
            let mapping = peer.bundle.id_mapping();
            peer_mappings
                .entry(peer.bundle.trust_domain().clone())
                .or_insert_with(|| Some(mapping.clone()))
                .take_if(|existing| existing != mapping);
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
            peer_mappings,
            partitions: None,
            cache: ChainCache::new(),
        }
    }

    /// Restricts which partitions of the local cluster are accepted: `own`, `others`, and any
    /// partition that has a peering with `own`.
    pub(crate) fn restricted_to_partitions(
        self,
        own: &Partition,
        others: BTreeSet<Partition>,
    ) -> Self {
        Self {
            partitions: Some(AllowedPartitions {
                own: own.clone(),
                others,
            }),
            cache: ChainCache::new(),
            ..self
        }
    }

    /// Verifies `chain`, which `side` presented, as of the time `now`.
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

    /// Verifies the `chain` of an open connection as a new handshake would, for a new call on that
    /// connection.
    pub(crate) fn verify_for_new_call(&self, chain: &VerifiedChain) -> Result<Verified> {
        self.verify(&chain.certificates, chain.side, super::provider::now())
    }

    /// Returns the identity in `chain`, like [`verify`](Self::verify) but without checking any
    /// signature. Call this only for a chain that a handshake has just verified against this same
    /// `Trust`.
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

    /// Reads the leaf's identity and selects the bundle for it. This checks no signature, so
    /// despite its type the result is not verified yet.
    fn parse_chain(&self, chain: &[CertificateDer<'_>], side: Side) -> Result<Arc<VerifiedChain>> {
        let leaf = chain
            .first()
            .ok_or_else(|| error!(Untrusted, "no certificate was presented"))?;
        let id = ParsedCertificate::new(leaf)
            .and_then(|leaf| leaf.leaf_id())
            .map_err(|error| error.with_kind(ErrorKind::Untrusted))?;
        let TrustedId { id, peer, bundle } = self.look_up(&id)?;
        let certificates = chain
            .iter()
            .map(|certificate| certificate.clone().into_owned())
            .collect();
        Ok(Arc::new(VerifiedChain {
            peer: peer.cloned(),
            bundle: Arc::new(bundle.clone()),
            id: id.into_owned(),
            certificates,
            side,
        }))
    }

    /// Checks that the other end of an open connection is still trusted. It is not an error if its
    /// certificate has expired since the handshake.
    pub(crate) fn reverify(&self, verified: &Verified) -> Result<()> {
        let bundle = self
            .look_up_again(&verified.id, verified.peer.as_ref())?
            .bundle;
        if !bundle.contains_all_roots_of(&verified.bundle.load()) {
            verified.verify_against(bundle)?;
            verified.bundle.store(Arc::new(bundle.clone()));
        }
        Ok(())
    }

    /// Finds out what `id` identifies, and which roots may issue it. Fails if it is not trusted at all.
    pub(crate) fn look_up<'a>(&'a self, id: &'a SpiffeId) -> Result<TrustedId<'a>> {
        let mapping = if id.trust_domain() == self.local.trust_domain() {
            self.local.id_mapping()
        } else {
            let mapping = self.peer_mappings.get(id.trust_domain());
            mapping
                .and_then(Option::as_ref)
                .ok_or_else(|| unknown_issuer(id))?
        };
        let id = mapping.resolve(id)?;
        let (peer, bundle) = self.bundle_for(&id)?;
        Ok(TrustedId { id, peer, bundle })
    }

    /// Like [`look_up`](Self::look_up), for an `id` that was found to belong to `peer` earlier. Fails if
    /// it has come to mean something else.
    pub(crate) fn look_up_again<'a>(
        &'a self,
        id: &'a SpiffeId,
        peer: Option<&PeerName>,
    ) -> Result<TrustedId<'a>> {
        let current = self.look_up(id)?;
        ensure!(
            current.peer == peer,
            Untrusted,
            "{id} now belongs to another peering"
        );
        ensure!(
            current.id.has_same_principal(id),
            Untrusted,
            "{id} now belongs to another service"
        );
        Ok(current)
    }

    /// Returns the peering that the resolved `id` belongs to (`None` if it is local), and the only
    /// bundle that is trusted to issue it.
    fn bundle_for(&self, id: &SpiffeId) -> Result<(Option<&PeerName>, &TrustBundle)> {
        let find_peer = || {
            self.peers
                .get(&(id.trust_domain().clone(), id.partition().clone()))?
                .as_ref()
        };
        if id.trust_domain() != self.local.trust_domain() {
            return find_peer()
                .map(|peer| (Some(&peer.peer), &peer.bundle))
                .ok_or_else(|| unknown_issuer(id));
        }
        // The identity is from this cluster. It needs no further check if partitions are not
        // restricted, or if it is from the verifying workload's own partition.
        let Some(allowed) = self
            .partitions
            .as_ref()
            .filter(|allowed| allowed.own != *id.partition())
        else {
            return Ok((None, &self.local));
        };
        // A local partition that is also a peer is verified against the local roots, whatever roots
        // it sent over the peering.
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

fn unknown_issuer(id: &SpiffeId) -> Error {
    error!(
        Untrusted,
        "{id} is neither from this cluster nor from a peer that shares this service"
    )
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

    /// Checks the chain's signatures, key usage and validity periods against the roots of `bundle`,
    /// as of the time of the handshake.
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
            )
            .with_source(cause),
        })
    }
}
