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

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use super::authority::{Authority, CaKeyPair, LEAF_TTL};
use crate::{
    mesh::renewal::ROTATION_SPREAD,
    model::{Datacenter, TrustDomain, is_default},
    parts::identity::Rotation,
    runtime::error::{Result, ensure},
    tls::{
        bundle::{TrustBundle, root_id},
        pem,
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
    /// Creates the state of a new cluster, with a new root.
    pub(crate) fn new(datacenter: &Datacenter, trust_domain: &TrustDomain) -> Result<Self> {
        Ok(Self {
            datacenter: datacenter.clone(),
            signer: CaKeyPair::new_root(trust_domain)?,
            next: None,
            retired: Vec::new(),
            bridges: Vec::new(),
        })
    }

    /// Returns the authority that signs, and the bundle of all trusted roots.
    pub(super) fn authority_and_roots(&self) -> Result<(Authority, TrustBundle)> {
        let bridges = self
            .bridges
            .iter()
            .map(|pem| pem::certificates_from_pem(pem))
            .collect::<Result<Vec<_>>>()?;
        let authority = Authority::with_bridges(&self.datacenter, &self.signer, bridges.concat())?;
        let mut roots = vec![self.signer.chain.expose()];
        roots.extend(self.next.iter().map(|(next, _)| next.chain.expose()));
        roots.extend(self.retired.iter().map(|(root, _)| root.as_str()));
        let bundle =
            TrustBundle::from_pem(authority.signing_bundle().trust_domain().clone(), &roots)?;
        Ok((authority, bundle))
    }

    /// Starts `rotation`. A rotation to a new key needs later calls to [`advance`](Self::advance).
    /// The other kinds of rotation are complete at once.
    pub(super) fn begin(&mut self, rotation: Rotation, now: SystemTime) -> Result<()> {
        ensure!(
            self.next.is_none(),
            Conflict,
            "a rotation is under way; try again in a few seconds"
        );
        let (_, bundle) = self.authority_and_roots()?;
        let domain = bundle.trust_domain().clone();
        match rotation {
            Rotation::NewKey => {
                ensure!(
                    self.retired.len() < MAX_RETIRED,
                    Conflict,
                    "{MAX_RETIRED} earlier roots are still trusted; retire them first"
                );
                self.next = Some((CaKeyPair::new_root(&domain)?, now));
            }
            Rotation::SameKey => self.signer = self.signer.renewed(&domain)?,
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
        let (old_authority, _) = self.authority_and_roots()?;
        if let Some((next, _)) = self.next.take_if(is_ready) {
            self.bridges.insert(0, old_authority.cross_sign(&next)?);
            self.bridges.truncate(MAX_BRIDGES);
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
