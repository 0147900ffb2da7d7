//! The built-in authority as it is stored, and the steps by which its root is replaced. No I/O.
//!
//! A new root is first only listed, so that peers learn it. It then signs, and every leaf carries a *bridge*:
//! the new root signed by the old, for those who have not heard. The old root stays listed until its leaves
//! have long expired, and the bridge until every peer has acknowledged the new root.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::authority::{Authority, LEAF_TTL, Material};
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
    signer: Material,
    /// Listed, and not yet signing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    next: Option<(Material, SystemTime)>,
    /// Newest first, each with the time at which it stopped signing.
    #[serde(default, skip_serializing_if = "is_default")]
    retired: Vec<(String, SystemTime)>,
    /// Newest first.
    #[serde(default, skip_serializing_if = "is_default")]
    bridges: Vec<String>,
}

impl CaState {
    pub(crate) fn new(datacenter: &Datacenter) -> Result<Self> {
        let (datacenter, signer) = (
            datacenter.clone(),
            Material::new_root(&TrustDomain::random())?,
        );
        Ok(Self {
            datacenter,
            signer,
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
        let authority = Authority::bridged(&self.datacenter, &self.signer, bridges.concat())?;
        let keyed = [&self.signer]
            .into_iter()
            .chain(self.next.as_ref().map(|(next, _)| next));
        let roots = keyed
            .map(|it| it.chain.expose())
            .chain(self.retired.iter().map(|(root, _)| root.as_str()));
        let bundle = TrustBundle::from_pem(
            authority.own_root().trust_domain().clone(),
            &Vec::from_iter(roots),
        )?;
        Ok((authority, bundle))
    }

    pub(super) fn begin(&mut self, rotation: Rotation, now: SystemTime) -> Result<()> {
        ensure!(
            self.next.is_none(),
            Conflict,
            "a rotation is under way; try again in a few seconds"
        );
        let domain = self.open()?.1.trust_domain().clone();
        match rotation {
            Rotation::NewKey => {
                ensure!(
                    self.retired.len() < MAX_RETIRED,
                    Conflict,
                    "{MAX_RETIRED} earlier roots are still trusted; retire them first"
                );
                self.next = Some((Material::new_root(&domain)?, now));
            }
            Rotation::SameKey => self.signer = self.signer.renewed(&domain)?,
            Rotation::RetireOld => {
                let renewed_by = self
                    .retired
                    .first()
                    .map(|(_, since)| *since + ROTATION_SPREAD.mul_f64(1.5));
                let left = renewed_by
                    .and_then(|time| time.duration_since(now).ok())
                    .unwrap_or_default();
                ensure!(
                    left.is_zero(),
                    Conflict,
                    "workloads are still replacing their certificates; try again in {} s",
                    left.as_secs() + 1
                );
                self.retired.clear();
            }
        }
        Ok(())
    }

    /// Takes whatever step is due, and says whether there was one.
    pub(super) fn advance(&mut self, uptake: RootAck, now: SystemTime) -> Result<bool> {
        let may_sign = |(_, since): &mut (Material, SystemTime)| {
            uptake != RootAck::PeersBehind || now >= *since + PEER_ACK_TIMEOUT
        };
        let old = self.open()?.0;
        if let Some((next, _)) = self.next.take_if(may_sign) {
            self.bridges.insert(0, old.cross_sign(&next)?);
            self.bridges.truncate(MAX_BRIDGES);
            let old = std::mem::replace(&mut self.signer, next);
            self.retired.insert(0, (old.chain.expose().into(), now));
            return Ok(true);
        }
        let before = self.retired.len() + self.bridges.len();
        if self.retired.is_empty() && uptake == RootAck::Everyone {
            self.bridges.clear();
        }
        self.retired
            .retain(|(_, since)| now < *since + 2 * LEAF_TTL);
        Ok(before != self.retired.len() + self.bridges.len())
    }

    /// When a root that is waiting for peers will sign regardless.
    pub(super) fn signs_by(&self) -> Option<SystemTime> {
        self.next
            .as_ref()
            .map(|(_, since)| *since + PEER_ACK_TIMEOUT)
    }

    pub(super) fn is_settled(&self) -> bool {
        self.next.is_none() && self.retired.is_empty() && self.bridges.is_empty()
    }
}
