//! The store that keeps everything in a directory on disk, in a redb database.
//!
//! Reads are served from a [`LocalStore`] in memory. Writes go to the thread in `committer`, which
//! saves them in batches through `disk`. `tables` defines the database's schema, and `directory`
//! manages the lock and the other files. `overlay` is a copy-on-write layer over the file, which
//! lets `disk` verify a database without changing it.

mod committer;
mod directory;
mod disk;
mod overlay;
mod tables;

use std::{fmt, path::Path, sync::Arc, time::Duration};

use self::{committer::Committer, disk::Disk};
use super::local::{contents::Request, state::LocalStore};
use crate::{
    parts::{
        store::{Commit, Outcome, Snapshot, Store},
        transaction::Transaction,
    },
    runtime::{
        BoxFuture,
        error::{Result, ResultExt},
        ready,
    },
};

/// A [`Store`] in a data directory, for one process at a time.
///
/// A write is on disk before it is acknowledged or visible to readers, and concurrent writes share
/// one commit. Reads are served from memory. When the disk fails, writes fail as `Unavailable`
/// until the disk works again.
///
/// Leases and their keys survive a restart. Each lease gets its full time to live again when the
/// store is opened.
///
/// Clones share the directory. Dropping the last clone blocks until the directory is closed and
/// unlocked.
#[derive(Clone)]
pub struct RedbStore {
    /// The state that readers see. It changes only after a commit is durable.
    visible: Arc<LocalStore>,
    committer: Arc<Committer>,
}

impl RedbStore {
    /// Opens `directory`, creating it if necessary, and makes it private to the current user.
    /// Blocks while it reads and verifies the whole database.
    ///
    /// # Errors
    ///
    /// Fails with `Conflict` if the directory is in use, `Unsupported` if its format is newer,
    /// `Internal` if it is damaged, and `Unavailable` on an I/O error. In the first three cases no
    /// file is changed.
    pub fn open(directory: impl AsRef<Path>) -> Result<Self> {
        let directory = directory.as_ref();
        let (disk, contents) = Disk::open(directory).context(format_args!(
            "cannot open the data directory {}",
            directory.display()
        ))?;
        let visible = Arc::new(LocalStore::new(contents));
        Ok(Self {
            committer: Arc::new(Committer::start(disk, visible.clone())?),
            visible,
        })
    }
}

impl Store for RedbStore {
    fn is_shared(&self) -> bool {
        false
    }

    fn snapshot(&self) -> BoxFuture<'_, Result<Snapshot>> {
        Box::pin(async move {
            Ok(self
                .visible
                .snapshot(|| self.committer.submit(Request::ExpireLeases))
                .await)
        })
    }

    fn commit(&self, transaction: Transaction) -> BoxFuture<'_, Result<Outcome>> {
        Box::pin(async move {
            Ok(self
                .committer
                .submit(Request::commit(transaction)?)
                .await?
                .outcome)
        })
    }

    fn changes(&self, revision: u64) -> BoxFuture<'_, Result<Option<Vec<Commit>>>> {
        Box::pin(async move {
            Ok(self
                .visible
                .changes(revision, || self.committer.submit(Request::ExpireLeases))
                .await)
        })
    }

    fn grant_lease(&self, ttl: Duration) -> BoxFuture<'_, Result<u64>> {
        Box::pin(async move {
            Ok(self
                .committer
                .submit(Request::GrantLease(ttl))
                .await?
                .last_lease)
        })
    }

    fn renew_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>> {
        ready(self.visible.renew_lease(lease))
    }

    fn revoke_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            self.committer
                .submit(Request::RevokeLease(lease))
                .await
                .map(drop)
        })
    }
}

impl fmt::Debug for RedbStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedbStore").finish_non_exhaustive()
    }
}
