//! Notices a connection that comes back to the gateway which is relaying it.
//!
//! A peer chooses the addresses that we relay to, and can name one that leads here. Comparing addresses
//! would miss a NAT or a second gateway, but a TLS hello is the same on every lap, and random otherwise.

use std::{
    collections::HashSet,
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use parking_lot::Mutex;

use crate::runtime::error::{Result, ensure};

/// Covers the client's random. No hello is shorter, so what was read along with it plays no part.
const HELLO_PREFIX_BYTES: usize = 64;
/// So that two connections hardly ever meet at a lock.
const SHARDS: usize = 64;

type Shard = Arc<Mutex<HashSet<u64>>>;

/// The hellos of the connections that are being relayed.
pub(super) struct LoopDetector {
    hasher: RandomState,
    shards: [Shard; SHARDS],
}

/// One hello's entry, until it is dropped.
pub(super) struct RelayedHello {
    shard: Shard,
    hash: u64,
}

impl LoopDetector {
    pub(super) fn new() -> Self {
        Self {
            hasher: RandomState::new(),
            shards: std::array::from_fn(|_| Shard::default()),
        }
    }

    pub(super) fn enter(&self, hello: &[u8]) -> Result<RelayedHello> {
        let hash = self
            .hasher
            .hash_one(hello.get(..HELLO_PREFIX_BYTES).unwrap_or(hello));
        let shard = &self.shards[hash as usize % SHARDS];
        let is_new = shard.lock().insert(hash);
        ensure!(
            is_new,
            Denied,
            "this connection is being relayed already; an address on its way leads back here"
        );
        Ok(RelayedHello {
            shard: shard.clone(),
            hash,
        })
    }
}

impl Drop for RelayedHello {
    fn drop(&mut self) {
        self.shard.lock().remove(&self.hash);
    }
}
