//! The store that keeps everything in memory.

use std::{fmt, sync::Arc, time::Duration};

use super::local::{contents::Request, state::LocalStore};
use crate::{
    parts::{
        store::{Commit, Outcome, Snapshot, Store},
        transaction::Transaction,
    },
    runtime::{BoxFuture, error::Result, ready},
};

/// The default [`Store`], which keeps everything in memory. Clones share their contents, so a
/// cluster can be restarted on a clone of its store.
#[derive(Clone, Default)]
pub struct MemoryStore(Arc<LocalStore>);

impl MemoryStore {
    /// Creates an empty store.
    pub fn new() -> Self {
        Self::default()
    }
}

impl Store for MemoryStore {
    fn is_shared(&self) -> bool {
        false
    }

    fn is_durable(&self) -> bool {
        false
    }

    fn snapshot(&self) -> BoxFuture<'_, Result<Snapshot>> {
        Box::pin(async move {
            Ok(self
                .0
                .snapshot(|| ready(self.0.execute(Request::ExpireLeases)))
                .await)
        })
    }

    fn commit(&self, transaction: Transaction) -> BoxFuture<'_, Result<Outcome>> {
        ready(Request::commit(transaction).and_then(|request| Ok(self.0.execute(request)?.outcome)))
    }

    fn changes(&self, revision: u64) -> BoxFuture<'_, Result<Option<Vec<Commit>>>> {
        Box::pin(async move {
            Ok(self
                .0
                .changes(revision, || ready(self.0.execute(Request::ExpireLeases)))
                .await)
        })
    }

    fn grant_lease(&self, ttl: Duration) -> BoxFuture<'_, Result<u64>> {
        ready(
            self.0
                .execute(Request::GrantLease(ttl))
                .map(|reply| reply.last_lease),
        )
    }

    fn renew_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>> {
        ready(self.0.renew_lease(lease))
    }

    fn revoke_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>> {
        ready(self.0.execute(Request::RevokeLease(lease)).map(drop))
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").finish_non_exhaustive()
    }
}
