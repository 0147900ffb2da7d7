//! The [`Replica`]: this server's in-memory copy of the store.
//!
//! A background task follows the store's change feed, and passes each commit to the [`Table`]s that
//! index the records. Reads are served from those tables.
//!
//! A write is described by a *plan*: a closure that reads from the replica and makes changes
//! through a [`Writer`]. The changes are committed with compare-and-swap, and the plan runs again
//! after a conflict.
//!
//! A *generation* is the set of records that a snapshot restore replaces as a whole. A *revision*
//! is the store's number for a commit. An *index* is a revision plus the generation's offset, which
//! keeps indexes rising across a restore.

use std::{
    collections::{BTreeMap, HashSet},
    ops::Bound,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use parking_lot::RwLock;
use tokio::sync::{Mutex, watch};

use super::{
    generation::{GENERATION_KEY, Generation},
    health::StoreHealth,
    record::{CHUNK_SEPARATOR, Envelope, Record, StoredPayload, chunk_key},
    writer::Writer,
};
use crate::{
    parts::{
        store::{Commit, Entry, Snapshot, Store},
        transaction::Transaction,
    },
    runtime::{
        backoff::Backoff,
        clock,
        error::{Error, ErrorKind, Quoted, Result, ResultExt, error},
        lifecycle::{Lifecycle, Phase},
        log,
        watch::{Batch, Freshness, LivenessGuard, Publisher, Watch},
    },
};

/// The time limit for one write, including all of its retries.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);

/// Reads the tables, and says what to write.
type Plan<'a> = dyn FnMut(&mut Writer<'_>) -> Result<()> + Send + 'a;

/// An in-memory index over the records under one key prefix.
pub(crate) trait Table: Send + Sync {
    /// Returns the prefix of the keys whose updates this table receives.
    fn prefix(&self) -> &'static str;

    /// Applies the updates of one transaction. The table publishes its changes in `batch`, so that
    /// watchers see the whole transaction at once. If this method fails, it must leave the table
    /// unchanged.
    fn apply(&self, updates: &[&Update], batch: &mut Batch) -> Result<()>;
}

/// A record that was written or deleted.
pub(crate) struct Update {
    pub(crate) key: Arc<str>,
    /// The new record, or `None` if the record was deleted.
    pub(crate) record: Option<Record>,
}

/// An in-memory copy of the store's records, through which all reads and writes go.
///
/// Locks are taken in this order: `apply_lock`, `contents`, then a table's own lock.
pub(crate) struct Replica {
    pub(crate) store: Arc<dyn Store>,
    tables: Vec<Arc<dyn Table>>,
    /// The tables that were added by [`attach`](Self::attach). Each is updated for as long as its
    /// owner keeps it alive.
    attached_tables: parking_lot::Mutex<Vec<Weak<dyn Table>>>,
    /// The records. They are write-locked while the tables change, so that a [`Writer`] sees the
    /// records and the tables at the same revision.
    pub(super) contents: RwLock<ReplicaContents>,
    /// The revision that the tables show.
    pub(super) applied: watch::Sender<u64>,
    /// The index at which a snapshot was last restored, or 0 if none has been.
    restored_at: Publisher<u64>,
    pub(super) health: StoreHealth,
    /// The reason why the store refuses writes, if it does.
    pub(super) write_failure: Publisher<Option<Error>>,
    /// Whether the tables are stale, which the tables' watches report to their readers.
    pub(super) freshness: Arc<Freshness>,
    /// This lock is held from the first change to a table until every dependent watch has been
    /// updated.
    apply_lock: parking_lot::Mutex<()>,
    /// A write that has lost a compare-and-swap race holds this lock for its retries. The losers
    /// then retry one at a time, so that none of them starves.
    retry_lock: Mutex<()>,
    /// Whether the store was empty when it was opened.
    was_empty: AtomicBool,
    lifecycle: Lifecycle,
}

/// The records of the current generation. The keys do not include the generation's prefix.
#[derive(Default)]
pub(crate) struct ReplicaContents {
    pub(super) records: BTreeMap<Arc<str>, VersionedRecord>,
    /// The chunks of large payloads, by chunk key.
    pub(super) chunks: BTreeMap<Bytes, Bytes>,
    pub(super) generation: Generation,
}

/// A record, and the store revision that last wrote it.
pub(super) struct VersionedRecord {
    record: Record,
    revision: u64,
}

impl Update {
    /// Parses the record, or returns `None` for a deletion. An error names the record's key.
    pub(crate) fn parse<T>(&self, parse: impl FnOnce(&Record) -> Result<T>) -> Result<Option<T>> {
        self.record
            .as_ref()
            .map(parse)
            .transpose()
            .map_err(|error| unreadable(&self.key, error))
    }
}

impl Replica {
    /// Loads the tables, and keeps them current for as long as `lifecycle` runs.
    pub(crate) async fn open(
        store: Arc<dyn Store>,
        tables: Vec<Arc<dyn Table>>,
        freshness: Arc<Freshness>,
        lifecycle: &Lifecycle,
    ) -> Result<Arc<Self>> {
        let replica = Arc::new(Self {
            store,
            tables,
            attached_tables: parking_lot::Mutex::default(),
            contents: RwLock::default(),
            applied: watch::Sender::new(0),
            restored_at: Publisher::new(0),
            health: StoreHealth::default(),
            write_failure: Publisher::new(None),
            freshness: freshness.clone(),
            apply_lock: parking_lot::Mutex::new(()),
            retry_lock: Mutex::new(()),
            was_empty: AtomicBool::new(false),
            lifecycle: lifecycle.clone(),
        });
        replica.reload().await.context("cannot open the store")?;
        replica.was_empty.store(
            replica.contents.read().records.is_empty(),
            Ordering::Relaxed,
        );
        lifecycle.spawn(replica.clone().follow_store(LivenessGuard(freshness)));
        lifecycle.spawn(replica.clone().probe_until_writable());
        Ok(replica)
    }

    /// Runs `plan` and commits its writes, provided that no record that it read has changed. If one
    /// has changed, runs `plan` again. Returns once the tables show the write.
    ///
    /// `plan` runs under the replica's read lock, and may run several times.
    pub(crate) async fn write<T: Send>(
        &self,
        plan: impl FnMut(&mut Writer<'_>) -> Result<T> + Send,
    ) -> Result<T> {
        let (value, _index) = self.write_with_index(plan).await?;
        Ok(value)
    }

    /// Runs `plan` to find out whether it fails, and writes nothing.
    pub(crate) fn dry_run(&self, plan: impl FnOnce(&mut Writer<'_>) -> Result<()>) -> Result<()> {
        plan(&mut Writer::new(&self.contents.read()))
    }

    /// Like [`write`](Self::write), but also returns an index. If the write changed anything, that
    /// is the index of the write. Otherwise it is the store's current index, or 0 if `plan` neither
    /// read nor wrote a record.
    pub(crate) async fn write_with_index<T: Send>(
        &self,
        mut plan: impl FnMut(&mut Writer<'_>) -> Result<T> + Send,
    ) -> Result<(T, u64)> {
        let mut last_value = None;
        let mut plan = |writer: &mut Writer<'_>| plan(writer).map(|value| last_value = Some(value));
        let index = self.write_within_timeout(&mut plan).await?;
        let value =
            last_value.ok_or_else(|| error!(Internal, "a write succeeded without its plan"))?;
        Ok((value, index))
    }

    /// This function is not generic, so it is compiled once for all kinds of write.
    async fn write_within_timeout(&self, plan: &mut Plan<'_>) -> Result<u64> {
        let attempts = tokio::time::timeout(WRITE_TIMEOUT, self.write_until_committed(plan));
        let timed_out = |_| {
            error!(
                TimedOut,
                "writing to the store took more than {WRITE_TIMEOUT:?}"
            )
        };
        tokio::select! {
            biased;
            () = self.lifecycle.reached(Phase::Stopped) => Err(Error::shutdown()),
            outcome = attempts => outcome.map_err(timed_out)?,
        }
    }

    /// Plans and commits a write, and repeats that after each conflict. There is no backoff: a
    /// conflict is resolved as soon as the replica has applied the write that won. Fails while this
    /// server is *cut off*, which means that it cannot reach a shared store (see `health`).
    async fn write_until_committed(&self, plan: &mut Plan<'_>) -> Result<u64> {
        let mut retry_guard = None;
        let mut may_be_behind = self.store.is_shared();
        loop {
            if let Some(cut_off) = &*self.cut_off().get() {
                return Err(cut_off.error.clone());
            }
            let planned = {
                let contents = self.contents.read();
                let mut writer = Writer::new(&contents);
                plan(&mut writer).map(|()| (writer.finish(), contents.generation.offset))
            };
            // The plan may have failed only because the replica lacks a write that another server
            // made a moment ago. Catch up once, and try again.
            if planned.is_err() && std::mem::take(&mut may_be_behind) {
                self.sync().await?;
                continue;
            }
            let (prepared, index_offset) = planned?;
            let Some(prepared) = prepared else {
                return Ok(0);
            };
            let is_write = !prepared.is_read_only();
            let outcome = tokio::select! {
                biased;
                outcome = prepared.commit(&*self.store) => outcome,
                // The commit may still take effect, so report a timeout rather than a refusal.
                error = self.wait_until_cut_off() => return Err(error.with_kind(ErrorKind::TimedOut)),
            };
            match &outcome {
                Ok(outcome) if is_write && outcome.committed => self.note_committed_write(),
                Err(error) if is_write => self.note_failed_write(error),
                _ => {}
            }
            let outcome = outcome?;
            tokio::select! {
                biased;
                () = self.wait_for_revision(outcome.revision) => {}
                _ = self.wait_until_cut_off() => {}
            }
            if outcome.committed {
                return Ok(outcome.revision + index_offset);
            }
            if retry_guard.is_none() {
                retry_guard = Some(self.retry_lock.lock().await);
            }
        }
    }

    /// Deletes everything in the store, provided that the store was empty when it was opened and is
    /// not shared. This undoes a first start that has failed.
    pub(crate) async fn clear_if_new(&self) {
        if self.store.is_shared() || !self.was_empty.load(Ordering::Relaxed) {
            return;
        }
        let clear = async {
            let entries = self.store.snapshot().await?.entries;
            // A prefix cannot be empty, so delete by each first byte that is in use.
            let first_bytes: HashSet<Bytes> =
                entries.iter().map(|entry| entry.key.slice(..1)).collect();
            self.store
                .commit(
                    first_bytes
                        .into_iter()
                        .fold(Transaction::default(), Transaction::delete_prefix),
                )
                .await
        };
        if let Err(error) = clock::with_timeout(WRITE_TIMEOUT, "clearing the store", clear).await {
            tracing::warn!(%error, "cannot undo what a failed first start has stored");
        }
    }

    /// Watches the index at which a snapshot was last restored. The value is 0 if none has been.
    pub(crate) fn restored_at(&self) -> Watch<u64> {
        self.restored_at.watch()
    }

    /// Waits until the tables show `revision`.
    pub(super) async fn wait_for_revision(&self, revision: u64) {
        _ = self
            .applied
            .subscribe()
            .wait_for(|applied| *applied >= revision)
            .await;
    }

    /// Loads an additional table, and keeps that table current until it is dropped.
    pub(crate) fn attach(&self, table: Arc<dyn Table>) -> Result<()> {
        let _applying = self.apply_lock.lock();
        let contents = self.contents.read();
        let updates: Vec<Update> = contents
            .records_under(table.prefix())
            .map(|(key, record)| Update {
                key: key.clone(),
                record: Some(record.clone()),
            })
            .collect();
        let updates: Vec<&Update> = updates.iter().collect();
        table.apply(&updates, &mut Batch::default())?;
        self.attached_tables.lock().push(Arc::downgrade(&table));
        Ok(())
    }

    /// Returns the replica's copy of the record at `key`. The copy may lag behind the store.
    pub(crate) fn record(&self, key: &str) -> Option<Record> {
        self.contents.read().record(key).cloned()
    }

    /// Passes the stored record at `key` to `table` again. This refreshes a table that combines the
    /// record with state that is not stored.
    pub(crate) fn reapply(&self, table: &dyn Table, key: &str) -> Result<()> {
        self.apply_unstored(table, key, Some)
    }

    /// Passes `table` an edited copy of the record at `key`, without changing the store. The table
    /// shows the copy until the record is next written or [reapplied](Self::reapply).
    ///
    /// If `edit` returns `None`, the table sees a deletion. Does nothing if there is no such
    /// record.
    pub(crate) fn apply_unstored(
        &self,
        table: &dyn Table,
        key: &str,
        edit: impl FnOnce(Record) -> Option<Record>,
    ) -> Result<()> {
        let _applying = self.apply_lock.lock();
        let Some(stored) = self.record(key) else {
            return Ok(());
        };
        table.apply(
            &[&Update {
                key: key.into(),
                record: edit(stored),
            }],
            &mut Batch::default(),
        )
    }

    /// Runs `read` while no commit is being applied, and passes it the current index. Every watch
    /// shows the state at exactly that index until `read` returns.
    pub(crate) fn read_consistent<T>(&self, read: impl FnOnce(u64) -> T) -> T {
        let _applying = self.apply_lock.lock();
        read(self.index())
    }

    /// Returns the index that the tables show: the applied revision plus the generation's offset.
    pub(crate) fn index(&self) -> u64 {
        let revision = *self.applied.borrow();
        revision + self.contents.read().generation.offset
    }

    /// Applies the store's change feed to the tables. After a failure, marks the tables as stale
    /// and reloads them. Returns only if the store has been rolled back, which means that it has
    /// lost commits that this replica had already applied.
    async fn follow_store(self: Arc<Self>, liveness: LivenessGuard) {
        let freshness = &liveness.0;
        let mut backoff = Backoff::NEARBY;
        let mut is_following = true;
        while self.health.rollback.get().is_none() {
            let step = if is_following {
                self.apply_changes().await
            } else {
                self.reload().await
            };
            match step {
                Ok(()) if is_following => {}
                Ok(()) => {
                    is_following = true;
                    backoff.reset();
                    freshness.set_stale_since(None);
                }
                Err(error) => {
                    is_following = false;
                    freshness.mark_stale();
                    log::limited!(warn, %error, "cannot follow the store; serving stale data");
                    backoff.wait().await;
                }
            }
            // Yield now and then, or a feed that is always ready would starve the writers.
            tokio::task::coop::consume_budget().await;
        }
    }

    /// Waits for the next commits and applies them. Reloads instead if the feed no longer has those
    /// commits, or if one of them switches to a restored generation.
    async fn apply_changes(&self) -> Result<()> {
        let applied = *self.applied.borrow();
        let commits = self.store.changes(applied).await?;
        // A rollback may have been found while this task was waiting.
        self.health.fail_if_rolled_back()?;
        let is_restore = |commit: &Commit| {
            commit
                .written
                .iter()
                .any(|entry| entry.key == GENERATION_KEY)
        };
        match commits.filter(|commits| !commits.iter().any(is_restore)) {
            Some(commits) => commits.into_iter().try_for_each(|commit| {
                let generation = self.contents.read().generation.clone();
                self.apply(strip_generation(&generation, commit), generation)
            }),
            None => self.reload().await,
        }
    }

    /// Takes a new snapshot of the store and applies only its differences from the replica, so that
    /// the watchers of unchanged records are not woken.
    async fn reload(&self) -> Result<()> {
        let applied = *self.applied.borrow();
        let Snapshot { revision, entries } = self.store.snapshot().await?;
        self.check_no_rollback(applied, revision)?;
        let stored_generation = entries
            .iter()
            .find(|entry| entry.key == GENERATION_KEY)
            .map(|entry| {
                ReplicaContents::default()
                    .assemble(GENERATION_KEY, entry.value.clone(), entry.revision)?
                    .json::<Generation>()
            });
        let generation = stored_generation
            .transpose()
            .map_err(|error| unreadable(GENERATION_KEY, error))?
            .unwrap_or_default();
        let mut commit = strip_generation(&generation, Commit::new(revision, entries, Vec::new()));
        {
            let contents = self.contents.read();
            let snapshot_keys: HashSet<&[u8]> =
                commit.written.iter().map(|entry| &*entry.key).collect();
            let records = contents.records.keys().map(|key| key.as_bytes());
            let deleted = records
                .chain(contents.chunks.keys().map(|key| &**key))
                .filter(|key| !snapshot_keys.contains(key));
            commit.deleted = deleted.map(Bytes::copy_from_slice).collect();
            let applied_revision =
                |key: &[u8]| Some(contents.records.get(str::from_utf8(key).ok()?)?.revision);
            commit
                .written
                .retain(|entry| applied_revision(&entry.key) != Some(entry.revision));
            // Only records that differ from the replica's are left. If one of them was written at a
            // revision that the replica has already applied, the store's history has diverged from
            // the replica's.
            let is_old_record =
                |entry: &Entry| entry.revision <= applied && !entry.key.contains(&CHUNK_SEPARATOR);
            if generation == contents.generation && commit.written.iter().any(is_old_record) {
                self.note_rollback("it holds a record that had been replaced or deleted");
            }
        }
        self.check_no_rollback(applied, revision)?;
        self.apply(commit, generation)
    }

    /// Applies `commit`, whose keys have no generation prefix, and makes `generation` current.
    fn apply(&self, commit: Commit, generation: Generation) -> Result<()> {
        let revision = commit.revision;
        let _applying = self.apply_lock.lock();
        let mut batch = Batch::default();
        {
            let contents = &mut *self.contents.write();
            self.apply_to(contents, commit, generation.offset, &mut batch)?;
            contents.generation = generation;
            let restored_at = contents
                .record(GENERATION_KEY)
                .map_or(0, |record| record.modify_index);
            self.restored_at.publish_in(restored_at, &mut batch);
        }
        // Dropping the batch refreshes the derived watches. That must finish before waiting writers
        // learn that their revision is applied.
        drop(batch);
        self.applied.send_replace(revision);
        Ok(())
    }

    /// Updates `contents` and every table from `commit`.
    fn apply_to(
        &self,
        contents: &mut ReplicaContents,
        commit: Commit,
        index_offset: u64,
        batch: &mut Batch,
    ) -> Result<()> {
        let (chunks, records): (Vec<_>, Vec<_>) = commit
            .written
            .into_iter()
            .partition(|entry| entry.key.contains(&CHUNK_SEPARATOR));
        contents
            .chunks
            .extend(chunks.into_iter().map(|entry| (entry.key, entry.value)));
        // Each update is paired with the revision that wrote it, or with 0 for a deletion.
        let mut updates = Vec::new();
        for key in commit.deleted {
            match str::from_utf8(&key) {
                Ok(key) => updates.push((
                    Update {
                        key: key.into(),
                        record: None,
                    },
                    0,
                )),
                // Only the keys of chunks are not UTF-8.
                Err(_) => _ = contents.chunks.remove(&key),
            }
        }
        for entry in records {
            let key: Arc<str> = String::from_utf8_lossy(&entry.key).into();
            let record = contents
                .assemble(&key, entry.value, entry.revision + index_offset)
                .map_err(|error| unreadable(&key, error))?;
            updates.push((
                Update {
                    key,
                    record: Some(record),
                },
                entry.revision,
            ));
        }
        let attached_tables: Vec<_> = self
            .attached_tables
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .collect();
        for table in self.tables.iter().chain(&attached_tables) {
            let table_updates: Vec<&Update> = updates
                .iter()
                .map(|(update, _)| update)
                .filter(|update| update.key.starts_with(table.prefix()))
                .collect();
            if !table_updates.is_empty() {
                table.apply(&table_updates, batch)?;
            }
        }
        for (Update { key, record }, revision) in updates {
            match record {
                Some(record) => contents
                    .records
                    .insert(key, VersionedRecord { record, revision }),
                None => contents.records.remove(&key),
            };
        }
        Ok(())
    }
}

impl ReplicaContents {
    pub(super) fn record(&self, key: &str) -> Option<&Record> {
        self.records.get(key).map(|versioned| &versioned.record)
    }

    /// Returns the revision that last wrote `key`, or 0 if there is no such record.
    pub(super) fn revision_of(&self, key: &str) -> u64 {
        self.records
            .get(key)
            .map_or(0, |versioned| versioned.revision)
    }

    /// Returns the records whose keys start with `prefix`, in key order.
    pub(super) fn records_under<'a>(
        &'a self,
        prefix: &str,
    ) -> impl Iterator<Item = (&'a Arc<str>, &'a Record)> {
        self.records
            .range::<str, _>((Bound::Included(prefix), Bound::Unbounded))
            .take_while(move |(key, _)| key.starts_with(prefix))
            .map(|(key, versioned)| (key, &versioned.record))
    }

    /// Decodes `value`, which was written at `index`, and joins its chunks if it has any.
    fn assemble(&self, key: &str, value: Bytes, index: u64) -> Result<Record> {
        let Envelope {
            create_index,
            modify_index,
            content,
        } = Envelope::decode(value, index)?;
        let payload = match content {
            StoredPayload::Inline(payload) => payload,
            StoredPayload::Chunked { set, chunks } => {
                let pieces = (0..chunks).map(|number| {
                    self.chunks
                        .get(&chunk_key(key, set, number))
                        .map(|piece| &**piece)
                });
                let pieces: Option<Vec<&[u8]>> = pieces.collect();
                pieces
                    .ok_or_else(|| error!(Internal, "one of its chunks is missing"))?
                    .concat()
                    .into()
            }
        };
        Ok(Record {
            payload,
            create_index,
            modify_index,
        })
    }
}

/// Removes the prefix of `generation` from the keys of `commit`, and drops the keys of other
/// generations.
fn strip_generation(generation: &Generation, mut commit: Commit) -> Commit {
    let strip = |key: &mut Bytes| {
        let Some(record_key) = generation.record_key(key) else {
            return false;
        };
        *key = record_key;
        true
    };
    commit.written.retain_mut(|entry| strip(&mut entry.key));
    commit.deleted.retain_mut(strip);
    commit
}

/// Adds the key of the record that could not be decoded to `error`.
pub(super) fn unreadable(key: &str, error: Error) -> Error {
    error.context(format_args!(
        "the stored record {} cannot be read",
        Quoted(key)
    ))
}
