//! The stored state of the built-in authority, and the steps of a root rotation. This module does
//! no I/O.
//!
//! A rotation to a new key has three stages:
//!
//! 1. The new root is added to the trust bundle but does not sign yet, so that peers can receive it
//!    first.
//! 2. The new root starts signing. Every leaf is sent with a *bridge*, which is the new root
//!    cross-signed by the old root. The bridge lets verifiers that trust only the old root accept
//!    the new leaves.
//! 3. The old root is dropped `2 * LEAF_TTL` after it stopped signing, when its leaves have long
//!    expired. The bridge is dropped after that, once every peer has acknowledged the new root and
//!    no unused peering token carries older roots.
//!
//! A move to an external CA is the same rotation, to a root whose key is not in the store. The old key
//! is deleted in stage 2. There is no bridge from one external root to the next, because the
//! cluster has no key to sign it with.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use rustls_pki_types::CertificateDer;
use serde::{Deserialize, Serialize};

use super::signing::{CaKeyPair, LEAF_TTL, SigningCa};
use crate::{
    mesh::renewal::ROTATION_SPREAD,
    model::{Datacenter, IdMapping, TrustDomain, is_default},
    parts::identity::Rotation,
    runtime::error::{Result, ensure, error},
    tls::{
        bundle::{TrustBundle, root_id},
        certificate, pem,
    },
};

/// How long a new root waits for slow or disconnected peers before it starts signing. Those peers
/// then rely on the bridge.
const PEER_ACK_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a root stays trusted after it has stopped signing.
const OLD_ROOT_TRUST: Duration = LEAF_TTL.saturating_mul(2);
/// The most bridges that are kept, because verifiers limit the length of a chain.
const MAX_BRIDGES: usize = 4;
/// The most old roots that can be trusted at once.
const MAX_RETIRED: usize = 16;

/// How widely the current trust bundle has been acknowledged.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RootAck {
    /// All peers have acknowledged the bundle, and no unused peering token carries older roots.
    Everyone,
    /// All peers have acknowledged the bundle, but an unused peering token still carries older
    /// roots.
    UnusedTokensHoldOldRoots,
    /// At least one peer has not acknowledged the bundle.
    PeersBehind,
}

/// The authority's record in the store.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct CaState {
    pub(super) datacenter: Datacenter,
    /// The trust domain. A record without it has a root that names the trust domain.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    trust_domain: Option<TrustDomain>,
    #[serde(rename = "IDMapping", default, skip_serializing_if = "is_default")]
    id_mapping: IdMapping,
    /// The root that signs.
    signer: CaKeyPair,
    /// The new root that is trusted but does not sign yet, and the time at which it was added.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    next: Option<(CaKeyPair, SystemTime)>,
    /// The old roots that are still trusted, newest first. Each is in PEM, with the time at which
    /// it stopped signing. `Rotation::RetireOld` empties this list, and so ends that trust early.
    #[serde(default, skip_serializing_if = "is_default")]
    retired: Vec<(String, SystemTime)>,
    /// The bridges in PEM, newest first.
    #[serde(default, skip_serializing_if = "is_default")]
    bridges: Vec<String>,
}

impl CaState {
    /// Creates the state of a new cluster, with the root of an external CA or else with a new root.
    pub(crate) fn new(
        datacenter: &Datacenter,
        trust_domain: TrustDomain,
        id_mapping: IdMapping,
        external_root: Option<&CertificateDer<'_>>,
    ) -> Result<Self> {
        let signer = match external_root {
            Some(root) => CaKeyPair::external(root),
            None => CaKeyPair::new_root(&trust_domain)?,
        };
        Ok(Self {
            datacenter: datacenter.clone(),
            trust_domain: Some(trust_domain),
            id_mapping,
            signer,
            next: None,
            retired: Vec::new(),
            bridges: Vec::new(),
        })
    }

    /// Returns the CA that signs, or `None` if that is an external CA.
    pub(super) fn signing_ca(&self) -> Result<Option<SigningCa>> {
        self.signer.signing_ca()
    }

    /// Returns whether the root that signs, or is about to, belongs to an external CA.
    pub(super) fn needs_external_ca(&self) -> bool {
        let latest = self.next.as_ref().map_or(&self.signer, |(next, _)| next);
        latest.key.is_none()
    }

    /// Returns the bundle of all trusted roots.
    pub(super) fn roots(&self) -> Result<TrustBundle> {
        self.bundle(self.next.as_ref().map(|(next, _)| next))
    }

    /// Returns the roots that a new leaf may chain to. They leave out a new root that peers may not have
    /// yet.
    pub(super) fn issuing_roots(&self) -> Result<TrustBundle> {
        self.bundle(None)
    }

    pub(super) fn bridges(&self) -> Result<Vec<CertificateDer<'static>>> {
        let bridges = self.bridges.iter().map(|it| pem::certificates_from_pem(it));
        Ok(bridges.collect::<Result<Vec<_>>>()?.concat())
    }

    fn bundle(&self, next: Option<&CaKeyPair>) -> Result<TrustBundle> {
        let mut roots = vec![self.signer.chain.expose()];
        roots.extend(next.map(|next| next.chain.expose()));
        let retired = self.retired.iter().map(|(root, _)| root.as_str());
        // An external CA can go back to an earlier root, which is then both next and retired.
        roots.extend(retired.filter(|root| next.is_none_or(|next| next.chain.expose() != *root)));
        let bundle = TrustBundle::from_pem(self.trust_domain()?, &roots)?;
        Ok(bundle.with_id_mapping(self.id_mapping.clone()))
    }

    fn trust_domain(&self) -> Result<TrustDomain> {
        if let Some(trust_domain) = &self.trust_domain {
            return Ok(trust_domain.clone());
        }
        certificate::trust_domain_in(&self.signer.certificates()?)
            .ok_or_else(|| error!(Internal, "the root names no trust domain"))
    }

    /// Starts a rotation to `root`, which belongs to an external CA. Does nothing if that root signs
    /// already, or if another rotation is under way. Returns whether the state changed.
    pub(super) fn begin_external(
        &mut self,
        root: &CertificateDer<'_>,
        now: SystemTime,
    ) -> Result<bool> {
        let next = CaKeyPair::external(root);
        if self.next.is_some() || self.signer.chain == next.chain {
            return Ok(false);
        }
        // Only the built-in CA's roots are sure to name the trust domain.
        self.trust_domain = Some(self.trust_domain()?);
        self.add_next(next, now).map(|()| true)
    }

    fn add_next(&mut self, next: CaKeyPair, now: SystemTime) -> Result<()> {
        ensure!(
            self.retired.len() < MAX_RETIRED,
            Conflict,
            "{MAX_RETIRED} earlier roots are still trusted; retire them first"
        );
        self.next = Some((next, now));
        Ok(())
    }

    /// Starts `rotation`. A rotation to a new key needs later calls to [`advance`](Self::advance).
    /// The other kinds of rotation are complete at once.
    pub(super) fn begin(&mut self, rotation: Rotation, now: SystemTime) -> Result<()> {
        ensure!(
            self.next.is_none(),
            Conflict,
            "a rotation is under way; try again in a few seconds"
        );
        let domain = self.trust_domain()?;
        let own_ca = self.signing_ca()?.ok_or_else(|| {
            error!(
                Unsupported,
                "the root belongs to an external CA; replace it there, and the cluster will follow"
            )
        });
        match rotation {
            Rotation::NewKey => {
                own_ca?;
                self.add_next(CaKeyPair::new_root(&domain)?, now)?;
            }
            Rotation::SameKey => self.signer = own_ca?.renewed(&domain)?,
            Rotation::RetireOld => {
                // Workloads spread their renewals over `ROTATION_SPREAD`, and some workloads need
                // the old root until they have renewed.
                let renewed_by = self
                    .retired
                    .first()
                    .map(|(_, since)| *since + ROTATION_SPREAD.mul_f64(1.5));
                let time_left = renewed_by
                    .and_then(|time| time.duration_since(now).ok())
                    .unwrap_or_default();
                ensure!(
                    time_left.is_zero(),
                    Conflict,
                    "workloads are still replacing their certificates; try again in {} s",
                    time_left.as_secs() + 1
                );
                self.retired.clear();
            }
        }
        Ok(())
    }

    /// Takes the next step of the rotation if one is due. Returns whether the state changed.
    pub(super) fn advance(&mut self, ack: RootAck, now: SystemTime) -> Result<bool> {
        let is_ready = |(_, since): &mut (CaKeyPair, SystemTime)| {
            ack != RootAck::PeersBehind || now >= *since + PEER_ACK_TIMEOUT
        };
        if let Some((next, _)) = self.next.take_if(is_ready) {
            if let Some(old_ca) = self.signing_ca()? {
                let bridge = old_ca.cross_sign(&next.certificates()?[0], &self.trust_domain()?)?;
                self.bridges.insert(0, bridge);
                self.bridges.truncate(MAX_BRIDGES);
            }
            self.retired.retain(|(root, _)| root != next.chain.expose());
            let old = std::mem::replace(&mut self.signer, next);
            self.retired.insert(0, (old.chain.expose().into(), now));
            return Ok(true);
        }
        let count_before = self.retired.len() + self.bridges.len();
        if self.retired.is_empty() && ack == RootAck::Everyone {
            self.bridges.clear();
        }
        self.retired
            .retain(|(_, since)| now < *since + OLD_ROOT_TRUST);
        Ok(count_before != self.retired.len() + self.bridges.len())
    }

    /// Returns the time at which the new root starts signing even if peers have not acknowledged
    /// it, or `None` if no root is waiting.
    pub(super) fn activation_deadline(&self) -> Option<SystemTime> {
        self.next
            .as_ref()
            .map(|(_, since)| *since + PEER_ACK_TIMEOUT)
    }

    /// Returns the time at which each old root is dropped, by the root's ID.
    pub(super) fn trust_ends(&self) -> Result<BTreeMap<String, SystemTime>> {
        let mut ends = BTreeMap::new();
        for (root, since) in &self.retired {
            for root in pem::certificates_from_pem(root)? {
                ends.insert(root_id(&root), *since + OLD_ROOT_TRUST);
            }
        }
        Ok(ends)
    }

    /// Returns whether no step of a rotation remains.
    pub(super) fn is_settled(&self) -> bool {
        self.next.is_none() && self.retired.is_empty() && self.bridges.is_empty()
    }
}
