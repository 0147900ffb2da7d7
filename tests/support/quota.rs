//! A store that can run out of space.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use meshpact::{Error, ErrorKind, Result, parts::*};

/// An in-memory store that a test can mark as full.
///
/// A full store behaves as `EtcdStore` does at its quota: it rejects writes and new leases, and
/// serves all other operations. It counts as a durable store. Clones share their contents.
#[derive(Clone, Default)]
pub struct QuotaStore {
    inner: MemoryStore,
    is_shared: bool,
    is_full: Arc<AtomicBool>,
}

impl QuotaStore {
    /// Returns a store that reports itself as shared between several servers.
    pub fn shared() -> Self {
        Self {
            is_shared: true,
            ..Self::default()
        }
    }

    pub fn set_full(&self, is_full: bool) {
        self.is_full.store(is_full, SeqCst);
    }

    fn full_error<T: Send + 'static>() -> BoxFuture<'static, Result<T>> {
        Box::pin(async { Err(Error::new(ErrorKind::Unavailable, "the store is full")) })
    }
}

impl Store for QuotaStore {
    fn is_shared(&self) -> bool {
        self.is_shared
    }

    fn snapshot(&self) -> BoxFuture<'_, Result<Snapshot>> {
        self.inner.snapshot()
    }

    fn commit(&self, transaction: Transaction) -> BoxFuture<'_, Result<Outcome>> {
        let has_writes = !transaction.operations.is_empty();
        if has_writes && self.is_full.load(SeqCst) {
            Self::full_error()
        } else {
            self.inner.commit(transaction)
        }
    }

    fn changes(&self, revision: u64) -> BoxFuture<'_, Result<Option<Vec<Commit>>>> {
        self.inner.changes(revision)
    }

    fn grant_lease(&self, ttl: Duration) -> BoxFuture<'_, Result<u64>> {
        if self.is_full.load(SeqCst) {
            Self::full_error()
        } else {
            self.inner.grant_lease(ttl)
        }
    }

    fn renew_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>> {
        self.inner.renew_lease(lease)
    }

    fn revoke_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>> {
        self.inner.revoke_lease(lease)
    }
}
