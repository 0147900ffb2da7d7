//! Follows the store's feed into in-memory tables, and commits writes made against them.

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
    generation::{Generation, POINTER},
    health::StoreHealth,
    record::{CHUNK_MARK, Envelope, Record, StoredPayload, chunk_key},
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

const WRITE_TIMEOUT: Duration = Duration::from_secs(30);

/// An index over the records under one prefix.
pub(crate) trait Table: Send + Sync {
    fn prefix(&self) -> &'static str;

    /// Takes in one transaction's updates. Must change nothing if it fails.
    fn apply(&self, updates: &[&Update], batch: &mut Batch) -> Result<()>;
}

/// A record that was written, or deleted.
pub(crate) struct Update {
    pub(crate) key: Arc<str>,
    pub(crate) record: Option<Record>,
}

pub(crate) struct Replica {
    pub(crate) store: Arc<dyn Store>,
    tables: Vec<Arc<dyn Table>>,
    /// Those that joined later, for as long as their owners keep them.
    attached: parking_lot::Mutex<Vec<Weak<dyn Table>>>,
    /// Write-locked while the tables change, so that a writer sees it and them at one revision.
    pub(super) contents: RwLock<ReplicaContents>,
    /// The revision that the tables show.
    pub(super) applied: watch::Sender<u64>,
    restored_at: Publisher<u64>,
    pub(super) contact: StoreHealth,
    pub(super) write_failure: Publisher<Option<Error>>,
    pub(super) freshness: Arc<Freshness>,
    /// Held from the first table's change until the last watch has heard of it.
    applying: parking_lot::Mutex<()>,
    /// Writers that lost a race take turns, so that each of them gets through.
    rematch: Mutex<()>,
    /// Whether the store was empty when it was opened.
    was_empty: AtomicBool,
    lifecycle: Lifecycle,
}

#[derive(Default)]
pub(crate) struct ReplicaContents {
    /// Each record with the revision that last wrote it.
    pub(super) records: BTreeMap<Arc<str>, (Record, u64)>,
    pub(super) chunks: BTreeMap<Bytes, Bytes>,
    /// The keys here are those within it.
    pub(super) generation: Generation,
}

impl Update {
    /// Parses the record, if there is one, naming its key in any error.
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
            attached: parking_lot::Mutex::default(),
            contents: RwLock::default(),
            applied: watch::Sender::new(0),
            restored_at: Publisher::new(0),
            contact: StoreHealth::default(),
            write_failure: Publisher::new(None),
            freshness: freshness.clone(),
            applying: parking_lot::Mutex::new(()),
            rematch: Mutex::new(()),
            was_empty: AtomicBool::new(false),
            lifecycle: lifecycle.clone(),
        });
        replica.reload().await.context("cannot open the store")?;
        replica.was_empty.store(
            replica.contents.read().records.is_empty(),
            Ordering::Relaxed,
        );
        lifecycle.spawn(replica.clone().follow(LivenessGuard(freshness)));
        lifecycle.spawn(replica.clone().await_recovery());
        Ok(replica)
    }

    /// Commits what `plan` writes, provided that nothing it read has changed; if something has,
    /// runs it again. Returns when the tables show the write.
    pub(crate) async fn write<T>(
        &self,
        plan: impl FnMut(&mut Writer<'_>) -> Result<T>,
    ) -> Result<T> {
        Ok(self.write_numbered(plan).await?.0)
    }

    /// [`write`](Self::write), with the index that it took if it changed anything.
    pub(crate) async fn write_numbered<T>(
        &self,
        mut plan: impl FnMut(&mut Writer<'_>) -> Result<T>,
    ) -> Result<(T, u64)> {
        let attempts = tokio::time::timeout(WRITE_TIMEOUT, async {
            let (mut turn, mut may_be_behind) = (None, self.store.is_shared());
            loop {
                if let Some(cut_off) = &*self.cut_off().get() {
                    return Err(cut_off.error.clone());
                }
                let planned = {
                    let contents = self.contents.read();
                    let mut writer = Writer::new(&contents);
                    plan(&mut writer)
                        .map(|value| (value, writer.finish(), contents.generation.offset))
                };
                // What it missed may have been written through another server a moment ago.
                if planned.is_err() && std::mem::take(&mut may_be_behind) {
                    self.sync().await?;
                    continue;
                }
                let (value, changes, offset) = planned?;
                let Some(changes) = changes else {
                    return Ok((value, 0));
                };
                let is_write = !changes.only_reads();
                let outcome = tokio::select! {
                    biased;
                    outcome = changes.commit(&*self.store) => outcome,
                    error = self.lost() => return Err(error.with_kind(ErrorKind::TimedOut)),
                };
                match &outcome {
                    Ok(outcome) if is_write && outcome.committed => self.note_committed_write(),
                    Err(error) if is_write => self.note_failed_write(error),
                    _ => {}
                }
                let outcome = outcome?;
                tokio::select! {
                    biased;
                    () = self.reached(outcome.revision) => {}
                    _ = self.lost() => {}
                }
                if outcome.committed {
                    return Ok((value, outcome.revision + offset));
                }
                if turn.is_none() {
                    turn = Some(self.rematch.lock().await);
                }
            }
        });
        tokio::select! {
            biased;
            () = self.lifecycle.reached(Phase::Stopped) => Err(Error::shutdown()),
            outcome = attempts => outcome.unwrap_or_else(|_| Err(error!(TimedOut, "writing to the store took more than {WRITE_TIMEOUT:?}"))),
        }
    }

    /// Deletes all that has been written, if the store was empty when it was opened and no other server shares it.
    pub(crate) async fn clear_if_new(&self) {
        if self.store.is_shared() || !self.was_empty.load(Ordering::Relaxed) {
            return;
        }
        let clear = async {
            let entries = self.store.snapshot().await?.entries;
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
        if let Err(error) = clock::within(WRITE_TIMEOUT, "clearing the store", clear).await {
            tracing::warn!(%error, "cannot undo what a failed first start has stored");
        }
    }

    /// The index at which a snapshot was last restored, or 0.
    pub(crate) fn restored_at(&self) -> Watch<u64> {
        self.restored_at.watch()
    }

    pub(crate) async fn reached(&self, revision: u64) {
        _ = self
            .applied
            .subscribe()
            .wait_for(|applied| *applied >= revision)
            .await;
    }

    /// Loads one more table, and keeps it current until it is dropped.
    pub(crate) fn attach(&self, table: Arc<dyn Table>) -> Result<()> {
        let (_applying, contents) = (self.applying.lock(), self.contents.read());
        let stored = contents.under(table.prefix());
        let updates = Vec::from_iter(stored.map(|(key, record)| Update {
            key: key.clone(),
            record: Some(record.clone()),
        }));
        table.apply(&Vec::from_iter(&updates), &mut Batch::default())?;
        self.attached.lock().push(Arc::downgrade(&table));
        Ok(())
    }

    /// The record at `key`, as far as this replica has followed the store.
    pub(crate) fn record(&self, key: &str) -> Option<Record> {
        self.contents
            .read()
            .records
            .get(key)
            .map(|(record, _)| record.clone())
    }

    /// Gives `table` the record at `key` again, for a table that shows more than is stored.
    pub(crate) fn reapply(&self, table: &dyn Table, key: &str) -> Result<()> {
        self.apply_unstored(table, key, Some)
    }

    /// Has `table` show what `edit` makes of the stored record at `key`, until that is next written or
    /// [reapplied](Self::reapply). `None` hides the record. Does nothing if there is no such record.
    pub(crate) fn apply_unstored(
        &self,
        table: &dyn Table,
        key: &str,
        edit: impl FnOnce(Record) -> Option<Record>,
    ) -> Result<()> {
        let _applying = self.applying.lock();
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

    /// Runs `read` at a moment when every watch shows exactly the index that it is given.
    pub(crate) fn settled<T>(&self, read: impl FnOnce(u64) -> T) -> T {
        let _applying = self.applying.lock();
        read(self.index())
    }

    pub(crate) fn index(&self) -> u64 {
        let revision = *self.applied.borrow();
        revision + self.contents.read().generation.offset
    }

    async fn follow(self: Arc<Self>, upkeep: LivenessGuard) {
        let freshness = &upkeep.0;
        let mut backoff = Backoff::NEARBY;
        let mut is_following = true;
        while self.contact.rewound.get().is_none() {
            let step = if is_following {
                self.catch_up().await
            } else {
                self.reload().await
            };
            match step {
                Ok(()) if is_following => {}
                Ok(()) => {
                    is_following = true;
                    backoff.reset();
                    freshness.set(None);
                }
                Err(error) => {
                    is_following = false;
                    freshness.mark_stale();
                    log::limited!(warn, %error, "lost the store; serving the last view");
                    backoff.wait().await;
                }
            }
            // A store that always has more must not keep the writers from their turn.
            tokio::task::coop::consume_budget().await;
        }
    }

    async fn catch_up(&self) -> Result<()> {
        let applied = *self.applied.borrow();
        let commits = self.store.changes(applied).await?;
        self.check_not_rewound(applied, applied)?;
        let restores = |commit: &Commit| commit.written.iter().any(|entry| entry.key == POINTER);
        match commits.filter(|commits| !commits.iter().any(restores)) {
            Some(commits) => commits.into_iter().try_for_each(|commit| {
                let generation = self.contents.read().generation.clone();
                self.apply(within(&generation, commit), generation)
            }),
            None => self.reload().await,
        }
    }

    /// Applies the difference from a new snapshot, so that what has not changed wakes nobody.
    async fn reload(&self) -> Result<()> {
        let applied = *self.applied.borrow();
        let Snapshot { revision, entries } = self.store.snapshot().await?;
        self.check_not_rewound(applied, revision)?;
        let pointer = entries
            .iter()
            .find(|entry| entry.key == POINTER)
            .map(|entry| {
                ReplicaContents::default()
                    .assemble(POINTER, entry.value.clone(), entry.revision)?
                    .json::<Generation>()
            });
        let generation = pointer
            .transpose()
            .map_err(|error| unreadable(POINTER, error))?
            .unwrap_or_default();
        let mut commit = within(&generation, Commit::new(revision, entries, Vec::new()));
        {
            let contents = self.contents.read();
            let present: HashSet<&[u8]> = commit.written.iter().map(|entry| &*entry.key).collect();
            let records = contents.records.keys().map(|key| key.as_bytes());
            let gone = records
                .chain(contents.chunks.keys().map(|key| &**key))
                .filter(|key| !present.contains(key));
            commit.deleted = gone.map(Bytes::copy_from_slice).collect();
            let known = |key: &[u8]| Some(contents.records.get(str::from_utf8(key).ok()?)?.1);
            commit
                .written
                .retain(|entry| known(&entry.key) != Some(entry.revision));
            // Every record that is as old as the tables must be in them, or the store's history is not theirs.
            let is_old_record =
                |entry: &Entry| entry.revision <= applied && !entry.key.contains(&CHUNK_MARK);
            if generation == contents.generation && commit.written.iter().any(is_old_record) {
                self.note_rollback("it holds a record that had been replaced or deleted");
            }
        }
        self.check_not_rewound(applied, revision)?;
        self.apply(commit, generation)
    }

    fn apply(&self, commit: Commit, generation: Generation) -> Result<()> {
        let (revision, _applying) = (commit.revision, self.applying.lock());
        let mut batch = Batch::default();
        {
            let contents = &mut *self.contents.write();
            self.apply_to(contents, commit, generation.offset, &mut batch)?;
            contents.generation = generation;
            let pointer = contents
                .records
                .get(POINTER)
                .map_or(0, |(record, _)| record.modify_index);
            self.restored_at.publish_in(pointer, &mut batch);
        }
        drop(batch);
        self.applied.send_replace(revision);
        Ok(())
    }

    fn apply_to(
        &self,
        contents: &mut ReplicaContents,
        commit: Commit,
        offset: u64,
        batch: &mut Batch,
    ) -> Result<()> {
        let (chunks, records): (Vec<_>, Vec<_>) = commit
            .written
            .into_iter()
            .partition(|entry| entry.key.contains(&CHUNK_MARK));
        contents
            .chunks
            .extend(chunks.into_iter().map(|entry| (entry.key, entry.value)));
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
                Err(_) => _ = contents.chunks.remove(&key),
            }
        }
        for entry in records {
            let key: Arc<str> = String::from_utf8_lossy(&entry.key).into();
            let record = contents
                .assemble(&key, entry.value, entry.revision + offset)
                .map_err(|error| unreadable(&key, error))?;
            updates.push((
                Update {
                    key,
                    record: Some(record),
                },
                entry.revision,
            ));
        }
        let attached = Vec::from_iter(self.attached.lock().iter().filter_map(Weak::upgrade));
        for table in self.tables.iter().chain(&attached) {
            let all = updates.iter().map(|(update, _)| update);
            let own: Vec<&Update> = all
                .filter(|update| update.key.starts_with(table.prefix()))
                .collect();
            if !own.is_empty() {
                table.apply(&own, batch)?;
            }
        }
        for (Update { key, record }, revision) in updates {
            match record {
                Some(record) => contents.records.insert(key, (record, revision)),
                None => contents.records.remove(&key),
            };
        }
        Ok(())
    }
}

impl ReplicaContents {
    pub(super) fn under<'a>(
        &'a self,
        prefix: &str,
    ) -> impl Iterator<Item = (&'a Arc<str>, &'a Record)> {
        let from = self
            .records
            .range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        from.take_while(move |(key, _)| key.starts_with(prefix))
            .map(|(key, (record, _))| (key, record))
    }

    fn assemble(&self, key: &str, value: Bytes, index: u64) -> Result<Record> {
        let Envelope {
            create_index,
            modify_index,
            content,
        } = Envelope::decode(value, index)?;
        let payload = match content {
            StoredPayload::Inline(payload) => payload,
            StoredPayload::Staged { set, chunks } => {
                let pieces = (0..chunks).map(|number| {
                    self.chunks
                        .get(&chunk_key(key, set, number))
                        .map(|piece| &**piece)
                });
                let pieces: Option<Vec<&[u8]>> = pieces.collect();
                pieces
                    .ok_or_else(|| error!(Internal, "a part of it is missing"))?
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

/// What `commit` did to `generation`, by the keys within it.
fn within(generation: &Generation, mut commit: Commit) -> Commit {
    let rename = |key: &mut Bytes| generation.own(key).map(|own| *key = own).is_some();
    commit.written.retain_mut(|entry| rename(&mut entry.key));
    commit.deleted.retain_mut(rename);
    commit
}

pub(super) fn unreadable(key: &str, error: Error) -> Error {
    error.context(format_args!(
        "the stored record {} cannot be read",
        Quoted(key)
    ))
}
