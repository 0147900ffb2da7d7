//! The built-in authority as it is stored, and the steps by which its root is replaced. No I/O.
//!
//! A new root is first only listed, so that peers learn it. It then signs, and every leaf carries a *bridge*:
//! the new root signed by the old, for those who have not heard. The old root stays listed until its leaves
//! have long expired, and the bridge until every peer has acknowledged the new root.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::authority::{Authority, CaKeyPair, LEAF_TTL};
use crate::{
    mesh::renewal::ROTATION_SPREAD,
    model::{Datacenter, TrustDomain, is_default},
    parts::identity::Rotation,
    runtime::error::{Result, ensure},
    tls::{bundle::TrustBundle, pem},
};

/// How long a new root waits for peers that are away or slow. The bridge serves them afterwards.
const PEER_ACK_TIMEOUT: Duration = Duration::from_secs(10);
/// Verifiers follow only so many intermediates.
const MAX_BRIDGES: usize = 4;
const MAX_RETIRED: usize = 16;

/// Who has acknowledged the current roots.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RootAck {
    Everyone,
    /// All but the holders of tokens that are not yet used.
    TokensBehind,
    PeersBehind,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct CaState {
    pub(super) datacenter: Datacenter,
    signer: CaKeyPair,
    /// Listed, and not yet signing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    next: Option<(CaKeyPair, SystemTime)>,
    /// Newest first, each with the time at which it stopped signing.
    #[serde(default, skip_serializing_if = "is_default")]
    retired: Vec<(String, SystemTime)>,
    /// Newest first.
    #[serde(default, skip_serializing_if = "is_default")]
    bridges: Vec<String>,
}

impl CaState {
    pub(crate) fn new(datacenter: &Datacenter) -> Result<Self> {
        Ok(Self {
            datacenter: datacenter.clone(),
            signer: CaKeyPair::new_root(&TrustDomain::random())?,
            next: None,
            retired: Vec::new(),
            bridges: Vec::new(),
        })
    }

    /// What signs, and what is trusted.
    pub(super) fn open(&self) -> Result<(Authority, TrustBundle)> {
        let bridges = self
            .bridges
            .iter()
            .map(|pem| pem::from_pem(pem))
            .collect::<Result<Vec<_>>>()?;
        let authority = Authority::with_bridges(&self.datacenter, &self.signer, bridges.concat())?;
        let mut roots = vec![self.signer.chain.expose()];
        roots.extend(self.next.iter().map(|(next, _)| next.chain.expose()));
        roots.extend(self.retired.iter().map(|(root, _)| root.as_str()));
        let bundle =
            TrustBundle::from_pem(authority.signing_bundle().trust_domain().clone(), &roots)?;
        Ok((authority, bundle))
    }

    pub(super) fn begin(&mut self, rotation: Rotation, now: SystemTime) -> Result<()> {
        ensure!(
            self.next.is_none(),
            Conflict,
            "a rotation is under way; try again in a few seconds"
        );
        let (_, bundle) = self.open()?;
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

    /// Takes whatever step is due, and says whether there was one.
    pub(super) fn advance(&mut self, ack: RootAck, now: SystemTime) -> Result<bool> {
        let is_ready = |(_, since): &mut (CaKeyPair, SystemTime)| {
            ack != RootAck::PeersBehind || now >= *since + PEER_ACK_TIMEOUT
        };
        let (old_authority, _) = self.open()?;
        if let Some((next, _)) = self.next.take_if(is_ready) {
            self.bridges.insert(0, old_authority.cross_sign(&next)?);
            self.bridges.truncate(MAX_BRIDGES);
            let old = std::mem::replace(&mut self.signer, next);
            self.retired.insert(0, (old.chain.expose().into(), now));
            return Ok(true);
        }
        let before = self.retired.len() + self.bridges.len();
        if self.retired.is_empty() && ack == RootAck::Everyone {
            self.bridges.clear();
        }
        self.retired
            .retain(|(_, since)| now < *since + 2 * LEAF_TTL);
        Ok(before != self.retired.len() + self.bridges.len())
    }

    /// When a root that is waiting for peers will sign regardless.
    pub(super) fn activation_deadline(&self) -> Option<SystemTime> {
        self.next
            .as_ref()
            .map(|(_, since)| *since + PEER_ACK_TIMEOUT)
    }

    pub(super) fn is_settled(&self) -> bool {
        self.next.is_none() && self.retired.is_empty() && self.bridges.is_empty()
    }
}
