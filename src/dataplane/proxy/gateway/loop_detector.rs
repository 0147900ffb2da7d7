//! Detects a connection that loops back to the gateway which is relaying it.
//!
//! A peer chooses the addresses that the gateway relays to, and can supply an address that leads
//! back to the gateway. Comparing addresses would miss a loop through a NAT or a second gateway. So
//! the detector compares ClientHellos: a looping connection arrives again with the same
//! ClientHello, whereas each new connection's ClientHello contains different random bytes.

use std::{
    collections::HashSet,
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use parking_lot::Mutex;

use crate::runtime::error::{Result, ensure};

/// How many bytes at the start of a ClientHello are compared. They include the client random. Every
/// ClientHello is at least this long, so any data that was read past the end of the ClientHello
/// cannot affect the comparison.
const HELLO_PREFIX_BYTES: usize = 64;
/// The number of shards in the set of hashes. Sharding makes it rare for connections to contend for
/// a lock.
const SHARDS: usize = 64;

type Shard = Arc<Mutex<HashSet<u64>>>;

/// The hashes of the ClientHellos of the connections that are being relayed.
pub(super) struct LoopDetector {
    hasher: RandomState,
    shards: [Shard; SHARDS],
}

/// Keeps one ClientHello in the detector until it is dropped.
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

    /// Records `hello`. Fails if a connection with the same ClientHello is already being relayed.
    pub(super) fn enter(&self, hello: &[u8]) -> Result<RelayedHello> {
        let hash = self
            .hasher
            .hash_one(hello.get(..HELLO_PREFIX_BYTES).unwrap_or(hello));
        let shard = &self.shards[hash as usize % SHARDS];
        let is_new = shard.lock().insert(hash);
        ensure!(
            is_new,
            Denied,
            "the connection has looped back to this gateway, which is already relaying it"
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
