//! A cache of verified certificate chains, so that the next connection from the same client or to
//! the same server need not check the chain's signatures again.
//!
//! Caching is sound because the result of a verification depends only on the chain's bytes, the
//! side that presents it, the roots and the time. Each `Trust` has its own cache, so new roots
//! start with an empty one. Every handshake still proves that the other end holds the private key.

use std::{
    fmt,
    hash::BuildHasher,
    num::NonZeroUsize,
    ops::Range,
    sync::Arc,
    time::{Duration, SystemTime},
};

use lru::LruCache;
use parking_lot::Mutex;
use rustls_pki_types::{CertificateDer, UnixTime};

use super::{bundle::TrustBundle, certificate::ParsedCertificate, trust::Side};
use crate::model::{PeerName, SpiffeId};

const MAX_CHAINS: NonZeroUsize = NonZeroUsize::new(256).unwrap();
/// The size of the largest chain that is cached. A peered cluster chooses the size of its chains,
/// and could otherwise make the cache use a lot of memory.
const MAX_CHAIN_BYTES: usize = 8 << 10;

/// A certificate chain and the identity that it proves. Connections that presented the same chain
/// share this value.
#[derive(Debug)]
pub(crate) struct VerifiedChain {
    pub(crate) id: SpiffeId,
    /// The peering that the identity belongs to, or `None` if the identity is local.
    pub(crate) peer: Option<PeerName>,
    pub(crate) certificates: Vec<CertificateDer<'static>>,
    /// The end of the connection that presented the chain.
    pub(super) side: Side,
    /// The roots that the chain was first verified against.
    pub(crate) bundle: Arc<TrustBundle>,
}

/// The most recently used chains that passed verification against one set of roots.
pub(super) struct ChainCache {
    /// The key is a hash of the leaf certificate, so that a lookup copies no certificate. A hit is
    /// always confirmed by comparing the whole chain.
    entries: Mutex<LruCache<u64, CachedVerification>>,
    hasher: foldhash::fast::RandomState,
}

#[derive(Clone)]
struct CachedVerification {
    chain: Arc<VerifiedChain>,
    /// The period in which the result may be reused: from the time of the verification until the
    /// earliest expiry in the chain.
    validity: Range<SystemTime>,
}

impl ChainCache {
    pub(crate) fn new() -> Self {
        // `LruCache::new` would allocate for the full capacity at once. Every workload has caches
        // of its own, and most caches hold only a few chains.
        let mut entries = LruCache::unbounded();
        entries.resize(MAX_CHAINS);
        Self {
            entries: Mutex::new(entries),
            hasher: Default::default(),
        }
    }

    /// Returns the cached result for exactly these `certificates` and this `side`, if that result
    /// is still valid at `now`.
    pub(crate) fn get(
        &self,
        certificates: &[CertificateDer<'_>],
        side: Side,
        now: UnixTime,
    ) -> Option<Arc<VerifiedChain>> {
        let key = self.key(certificates);
        // The entry is cloned, so that the chain is compared after the lock is released.
        let CachedVerification { chain, validity } = self.entries.lock().get(&key)?.clone();
        let is_hit = chain.side == side
            && chain.certificates == certificates
            && validity.contains(&to_system_time(now));
        is_hit.then_some(chain)
    }

    /// Records that `chain` passed verification at `verified_at`.
    pub(crate) fn insert(&self, chain: &Arc<VerifiedChain>, verified_at: UnixTime) {
        let certificates = &chain.certificates;
        let not_after = |der| {
            ParsedCertificate::new(der).map_or(SystemTime::UNIX_EPOCH, |parsed| parsed.not_after())
        };
        if certificates.iter().map(|der| der.len()).sum::<usize>() <= MAX_CHAIN_BYTES
            && let Some(expires_at) = certificates.iter().map(|der| not_after(der)).min()
        {
            let key = self.key(certificates);
            let entry = CachedVerification {
                chain: chain.clone(),
                validity: to_system_time(verified_at)..expires_at,
            };
            self.entries.lock().put(key, entry);
        }
    }

    fn key(&self, certificates: &[CertificateDer<'_>]) -> u64 {
        self.hasher
            .hash_one(certificates.first().map(|leaf| &**leaf))
    }
}

fn to_system_time(time: UnixTime) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(time.as_secs())
}

/// All caches are equal, so that two `Trust` values compare by what they trust and not by what they
/// have cached.
impl PartialEq for ChainCache {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl fmt::Debug for ChainCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChainCache").finish_non_exhaustive()
    }
}
