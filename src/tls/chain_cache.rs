//! Chains that have been verified, so that a caller's next connection need not check the same signatures again.
//!
//! Whether a chain passes depends only on its bytes, the side, the roots and the time. Each handshake still proves
//! that the other end holds the key.

use std::{
    fmt,
    hash::BuildHasher,
    ops::Range,
    sync::Arc,
    time::{Duration, SystemTime},
};

use arc_swap::ArcSwapOption;
use rustls_pki_types::{CertificateDer, UnixTime};

use super::{bundle::TrustBundle, certificate::ParsedCertificate, trust::Side};
use crate::model::{PeerName, SpiffeId};

const SLOTS: usize = 256;
/// A peer chooses how long its chains are.
const MAX_CHAIN_BYTES: usize = 8 << 10;

/// A chain and its holder, shared by the connections that have shown it.
#[derive(Debug)]
pub(crate) struct VerifiedChain {
    pub(crate) id: SpiffeId,
    /// The peering whose roots vouched, or `None` for our own.
    pub(crate) peer: Option<PeerName>,
    pub(crate) certificates: Vec<CertificateDer<'static>>,
    pub(super) side: Side,
    pub(crate) bundle: Arc<TrustBundle>,
}

/// Those that have passed against one set of roots. A newer one takes the place of an older.
pub(super) struct ChainCache {
    slots: Box<[ArcSwapOption<CachedVerification>]>,
    hasher: foldhash::fast::RandomState,
}

struct CachedVerification {
    chain: Arc<VerifiedChain>,
    /// From when it passed until its first certificate expires.
    holds: Range<SystemTime>,
}

impl ChainCache {
    pub(crate) fn new() -> Self {
        Self {
            slots: (0..SLOTS).map(|_| ArcSwapOption::empty()).collect(),
            hasher: Default::default(),
        }
    }

    pub(crate) fn get(
        &self,
        certificates: &[CertificateDer<'_>],
        side: Side,
        at: UnixTime,
    ) -> Option<Arc<VerifiedChain>> {
        let pass = self.slot(certificates).load();
        let CachedVerification { chain, holds } = pass.as_deref()?;
        (chain.side == side && chain.certificates == certificates && holds.contains(&date(at)))
            .then(|| chain.clone())
    }

    pub(crate) fn insert(&self, chain: &Arc<VerifiedChain>, at: UnixTime) {
        let certificates = &chain.certificates;
        let expiry = |der| {
            ParsedCertificate::new(der).map_or(SystemTime::UNIX_EPOCH, |parsed| parsed.not_after())
        };
        if certificates.iter().map(|der| der.len()).sum::<usize>() <= MAX_CHAIN_BYTES
            && let Some(end) = certificates.iter().map(|der| expiry(der)).min()
        {
            self.slot(certificates)
                .store(Some(Arc::new(CachedVerification {
                    chain: chain.clone(),
                    holds: date(at)..end,
                })));
        }
    }

    fn slot(&self, certificates: &[CertificateDer<'_>]) -> &ArcSwapOption<CachedVerification> {
        &self.slots[self
            .hasher
            .hash_one(certificates.first().map(|leaf| &**leaf)) as usize
            % SLOTS]
    }
}

fn date(time: UnixTime) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(time.as_secs())
}

/// What is remembered makes no difference to what is trusted.
impl PartialEq for ChainCache {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl fmt::Debug for ChainCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Passed").finish_non_exhaustive()
    }
}
