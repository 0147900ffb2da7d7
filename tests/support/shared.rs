//! An in-memory store that several servers share, with faults injected separately for each server.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use meshpact::{Error, ErrorKind, Result, parts::*};

/// One server's connection to a shared [`MemoryStore`].
#[derive(Clone)]
pub struct SharedStore {
    inner: MemoryStore,
    is_reachable: Arc<Publisher<bool>>,
    is_feed_enabled: Arc<Publisher<bool>>,
    /// While this is true, transactions that put a value of over 100 kB block.
    pub blocks_large_writes: Arc<Publisher<bool>>,
    /// How many more transactions may put a value of over 100 kB. Any further ones fail.
    pub large_writes_left: Arc<AtomicUsize>,
}

impl SharedStore {
    /// Returns a new connection to `inner`, with no faults.
    pub fn new(inner: &MemoryStore) -> Self {
        Self {
            inner: inner.clone(),
            is_reachable: Arc::new(Publisher::new(true)),
            is_feed_enabled: Arc::new(Publisher::new(true)),
            blocks_large_writes: Arc::new(Publisher::new(false)),
            large_writes_left: Arc::new(usize::MAX.into()),
        }
    }

    /// Sets whether the store is reachable. While it is unreachable, operations block, and they
    /// complete once it is reachable again.
    pub fn set_reachable(&self, is_reachable: bool) {
        self.is_reachable.publish(is_reachable);
    }

    /// Pauses or resumes the change feed. Other operations are unaffected.
    pub fn set_feed_enabled(&self, is_feed_enabled: bool) {
        self.is_feed_enabled.publish(is_feed_enabled);
    }

    fn when_reachable<'reachable, T: Send>(
        &'reachable self,
        operation: impl FnOnce() -> BoxFuture<'reachable, T> + Send + 'reachable,
    ) -> BoxFuture<'reachable, T> {
        Box::pin(async move {
            self.is_reachable
                .watch()
                .wait_for(|is_reachable| *is_reachable)
                .await;
            operation().await
        })
    }
}

impl Store for SharedStore {
    fn is_shared(&self) -> bool {
        true
    }

    fn snapshot(&self) -> BoxFuture<'_, Result<Snapshot>> {
        self.when_reachable(|| self.inner.snapshot())
    }

    fn commit(&self, transaction: Transaction) -> BoxFuture<'_, Result<Outcome>> {
        let is_large_put = |operation: &Operation| match operation {
            Operation::Put { value, .. } => value.len() > 100_000,
            _ => false,
        };
        let is_large = transaction.operations.iter().any(is_large_put);
        if is_large
            && self
                .large_writes_left
                .fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1))
                .is_err()
        {
            return Box::pin(async {
                Err(Error::new(ErrorKind::Unavailable, "the store is down"))
            });
        }
        Box::pin(async move {
            self.blocks_large_writes
                .watch()
                .wait_for(|holds| !(*holds && is_large))
                .await;
            self.when_reachable(|| self.inner.commit(transaction)).await
        })
    }

    fn changes(&self, revision: u64) -> BoxFuture<'_, Result<Option<Vec<Commit>>>> {
        Box::pin(async move {
            let commits = self.inner.changes(revision).await;
            self.is_reachable
                .watch()
                .combine(&self.is_feed_enabled.watch(), |reachable, enabled| {
                    *reachable && *enabled
                })
                .wait_for(|is_reachable| *is_reachable)
                .await;
            commits
        })
    }

    fn grant_lease(&self, ttl: Duration) -> BoxFuture<'_, Result<u64>> {
        self.when_reachable(move || self.inner.grant_lease(ttl))
    }

    fn renew_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>> {
        self.when_reachable(move || self.inner.renew_lease(lease))
    }

    fn revoke_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>> {
        self.when_reachable(move || self.inner.revoke_lease(lease))
    }
}
