//! A store in memory that several servers share, each over a way of its own that can fail.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use meshpact::{Error, ErrorKind, Result, parts::*};

#[derive(Clone)]
pub struct SharedStore {
    inner: MemoryStore,
    is_up: Arc<Publisher<bool>>,
    is_feeding: Arc<Publisher<bool>>,
    /// While it is true, writes that carry data wait.
    pub holds_large_writes: Arc<Publisher<bool>>,
    /// Once it is 0, writes that carry data fail.
    pub large_writes_left: Arc<AtomicUsize>,
}

impl SharedStore {
    pub fn over(inner: &MemoryStore) -> Self {
        Self {
            inner: inner.clone(),
            is_up: Arc::new(Publisher::new(true)),
            is_feeding: Arc::new(Publisher::new(true)),
            holds_large_writes: Arc::new(Publisher::new(false)),
            large_writes_left: Arc::new(usize::MAX.into()),
        }
    }

    /// While it is down, calls hang, and then go through late.
    pub fn set_up(&self, is_up: bool) {
        self.is_up.publish(is_up);
    }

    pub fn set_feeding(&self, is_feeding: bool) {
        self.is_feeding.publish(is_feeding);
    }

    fn once_up<'a, T: Send>(
        &'a self,
        call: impl FnOnce() -> BoxFuture<'a, T> + Send + 'a,
    ) -> BoxFuture<'a, T> {
        Box::pin(async move {
            self.is_up.watch().wait_for(|it| *it).await;
            call().await
        })
    }
}

impl Store for SharedStore {
    fn is_shared(&self) -> bool {
        true
    }

    fn snapshot(&self) -> BoxFuture<'_, Result<Snapshot>> {
        self.once_up(|| self.inner.snapshot())
    }

    fn commit(&self, transaction: Transaction) -> BoxFuture<'_, Result<Outcome>> {
        let is_large =
            |it: &Operation| matches!(it, Operation::Put { value, .. } if value.len() > 100_000);
        let is_large = transaction.operations.iter().any(is_large);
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
            self.holds_large_writes
                .watch()
                .wait_for(|holds| !(*holds && is_large))
                .await;
            self.once_up(|| self.inner.commit(transaction)).await
        })
    }

    fn changes(&self, revision: u64) -> BoxFuture<'_, Result<Option<Vec<Commit>>>> {
        Box::pin(async move {
            let commits = self.inner.changes(revision).await;
            self.is_up
                .watch()
                .combine(&self.is_feeding.watch(), |a, b| *a && *b)
                .wait_for(|it| *it)
                .await;
            commits
        })
    }

    fn grant_lease(&self, ttl: Duration) -> BoxFuture<'_, Result<u64>> {
        self.once_up(move || self.inner.grant_lease(ttl))
    }

    fn renew_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>> {
        self.once_up(move || self.inner.renew_lease(lease))
    }

    fn revoke_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>> {
        self.once_up(move || self.inner.revoke_lease(lease))
    }
}
